"""An HTTP proxy that adds to a DynamoDB emulator the faults that only the real service has."""

import json
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

THROTTLING_ERROR = "ProvisionedThroughputExceededException"


class DynamoDBProxy(ThreadingHTTPServer):
    """A proxy for the emulator on `target_port`.

    Attributes:
        requests: The operation and the arguments of each request so far.
        handler: A function that takes an operation and its arguments, and returns the response.
    """

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.port = self.server_address[1]
        self.requests = []
        self.handler = self.forward_request
        self._target_port = target_port

    def forward_request(self, operation, arguments):
        """Return the emulator's response."""
        headers = {
            "Content-Type": "application/x-amz-json-1.0",
            "X-Amz-Target": f"DynamoDB_20120810.{operation}",
            "X-Amz-Date": "20260101T000000Z",
            "Authorization": "AWS4-HMAC-SHA256 Credential=dummy, Signature=0, SignedHeaders=host",
        }
        with closing(HTTPConnection("127.0.0.1", self._target_port)) as connection:
            connection.request("POST", "/", json.dumps(arguments).encode(), headers)
            return json.load(connection.getresponse())

    def handle_error(self, request, client_address):
        """Ignore a client that was killed during its request."""


def make_error(code):
    return {"__type": f"com.amazonaws.dynamodb.v20120810#{code}", "message": "injected fault"}


@contextmanager
def run_proxy(target_port):
    with DynamoDBProxy(target_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _RequestHandler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        operation = self.headers["X-Amz-Target"].rpartition(".")[2]
        arguments = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append((operation, arguments))
        response = self.server.handler(operation, arguments)
        body = json.dumps(response).encode()
        error_type = response.get("__type", "")
        with suppress(OSError):
            self.send_response(500 if "Internal" in error_type else 400 if error_type else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
