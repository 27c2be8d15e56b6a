"""A local mock of a paid vision API, with a rate limit and a quota."""

import io
import json
import threading
import time
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer

from PIL import Image

DOLLARS_PER_IMAGE = 0.01
MAX_REQUESTS_PER_SECOND = 10


class MockVisionService(HTTPServer):
    """A server on the loopback interface that classifies at most `quota` images."""

    def __init__(self, quota: int) -> None:
        super().__init__(("127.0.0.1", 0), ClassificationHandler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.quota = quota
        self.billed_count = 0
        self.last_billed_time = 0.0
        threading.Thread(target=self.serve_forever, daemon=True).start()


class ClassificationHandler(BaseHTTPRequestHandler):
    """A handler that labels the posted image by the brightness of its top-left pixel."""

    server: MockVisionService

    def do_POST(self) -> None:
        service = self.server
        image_data = self.rfile.read(int(self.headers["Content-Length"]))
        if service.billed_count >= service.quota:
            self.send_error(HTTPStatus.PAYMENT_REQUIRED, "Quota exceeded")
            return
        if time.monotonic() - service.last_billed_time < 1 / MAX_REQUESTS_PER_SECOND:
            self.send_error(HTTPStatus.TOO_MANY_REQUESTS)
            return
        service.billed_count += 1
        service.last_billed_time = time.monotonic()
        brightness = Image.open(io.BytesIO(image_data)).convert("L").getpixel((0, 0))
        label = "slide" if brightness > 127 else "speaker"
        self.send_response(HTTPStatus.OK)
        self.end_headers()
        self.wfile.write(json.dumps({"label": label, "cost": DOLLARS_PER_IMAGE}).encode())

    def log_message(self, *_: object) -> None:
        """Suppress the request log, which would appear in the notebook's output."""
