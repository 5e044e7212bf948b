"""A well-behaved file server with ranges and ETags, which keeps a log. It refuses HEAD."""

import re
import ssl
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import unquote, urlsplit


class Request(NamedTuple):
    path: str
    headers: dict
    time: float


class FileHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *args):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def reply(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in ({"Content-Length": len(body)} | (headers or {})).items():
            if value is not None:
                self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(body)

    def file(self):
        return self.server.root / unquote(urlsplit(self.path).path).lstrip("/")

    def answer(self):
        """The right status, headers and body for this request."""
        path = self.file()
        if not path.is_file():
            return 404, {}, b""
        status = path.stat()
        size, headers = status.st_size, {"ETag": f'"{status.st_mtime_ns}-{status.st_size}"'}
        if self.headers.get("If-Match", headers["ETag"]) != headers["ETag"]:
            return 412, {}, b""
        wanted = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if wanted is None:
            return 200, headers, path.read_bytes()
        first, last = int(wanted[1]), min(int(wanted[2]), size - 1)
        if first >= size:
            return 416, {"Content-Range": f"bytes */{size}"}, b""
        with path.open("rb") as file:
            file.seek(first)
            return (
                206,
                headers | {"Content-Range": f"bytes {first}-{last}/{size}"},
                file.read(last - first + 1),
            )

    def serve(self):
        self.reply(*self.answer())

    def do_GET(self):
        self.server.log.append(Request(self.path, dict(self.headers), time.monotonic()))
        self.serve()


class Server(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, root, handler, tls=None):
        super().__init__(("127.0.0.1", 0), handler)
        self.root, self.log, self.scheme = root, [], "https" if tls else "http"
        if tls:
            self.socket = tls.context.wrap_socket(
                self.socket, server_side=True, do_handshake_on_connect=False
            )

    def url(self, path=""):
        return f"{self.scheme}://127.0.0.1:{self.server_port}/{path}"


@contextmanager
def serving(root, handler=FileHandler, tls=None):
    with Server(root, handler, tls) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
