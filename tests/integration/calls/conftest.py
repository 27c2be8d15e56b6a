"""A loopback API that counts its requests, and one kernel for all tests of cached calls."""

import itertools
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from notebook_driver import Notebook

_case_numbers = itertools.count()

API_MODULE = """
import urllib.request

def request_label(url, text):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"{url}/{text}") as response:
        return response.read().decode()
"""


class CountingAPI(ThreadingHTTPServer):
    """Answers with the upper-cased path, after it has called `before_reply` with its number."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.texts = []
        self.before_reply = lambda _: None
        self.lock = threading.Lock()

    def take_texts(self):
        texts, self.texts = self.texts, []
        return texts

    def handle_error(self, request, client_address):
        """Ignore the broken connections of killed kernels."""


class RequestHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        text = self.path[1:]
        with self.server.lock:
            self.server.texts.append(text)
            number = len(self.server.texts)
        self.send_response(self.server.before_reply(number) or 200)
        self.end_headers()
        self.wfile.write(text.upper().encode())

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with CountingAPI() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="package")
def kernel(tmp_path_factory):
    """Yield a running notebook that caches slow calls too, and can import `label_api`."""
    notebook = Notebook(tmp_path_factory.mktemp("calls"), tmp_path_factory.mktemp("home"))
    del notebook.env["NBCHECKPOINT_CACHE_CALLS"]
    (notebook.directory / "label_api.py").write_text(API_MODULE)
    try:
        notebook.start()
        yield notebook
    finally:
        notebook.kill()


@pytest.fixture
def name():
    """Return a checkpoint name that no other test uses."""
    return f"case{next(_case_numbers)}"
