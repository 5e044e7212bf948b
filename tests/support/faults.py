"""A file server that misbehaves on request. With its folders as buckets, it also passes for S3."""

import gzip
import socket
import struct
import threading
from contextlib import contextmanager
from itertools import pairwise

from support.web import FileHandler, serving

PAGE = b"<!DOCTYPE html><html><body>Please sign in</body></html>"


class FaultHandler(FileHandler):
    """Each public method is one fault. `times` is how many requests meet it."""

    def serve(self):
        server = self.server
        with server.lock:
            fault = server.fault if server.times > 0 else None
            server.times -= bool(fault)
        if fault is None:
            super().serve()
        elif callable(fault):
            fault(self)
        else:
            getattr(self, fault)(*self.answer())

    def _begin(self, status, headers, body, sent):
        self.reply(status, {"Content-Length": len(body)} | headers, body[:sent])
        self.close_connection = True

    def _range(self, headers, shift=0, length=None):
        span, size = headers["Content-Range"].removeprefix("bytes ").split("/")
        first, last = (int(edge) + shift for edge in span.split("-"))
        last = min(last, int(size) - 1) if length is None else first + length - 1
        return headers | {"Content-Range": f"bytes {first}-{last}/{size}"}, first, last + 1

    def range_ignored(self, status, headers, body):
        self.reply(200, {"ETag": headers["ETag"]}, self.file().read_bytes())

    def wrong_range(self, status, headers, body):
        headers, start, stop = self._range(headers, shift=1)
        self.reply(206, headers, self.file().read_bytes()[start:stop])

    def shortened_range(self, status, headers, body):
        half = -(-len(body) // 2)
        self.reply(206, self._range(headers, length=half)[0], body[:half])

    def one_byte_ranges(self, status, headers, body):
        self.reply(206, self._range(headers, length=1)[0], body[:1])

    def short_body(self, status, headers, body):
        self.reply(206, headers, body[: len(body) // 2])

    def long_body(self, status, headers, body):
        self._begin(206, headers | {"Content-Length": None}, b"!" + body, None)

    def no_content_range(self, status, headers, body):
        self.reply(206, headers | {"Content-Range": None}, body)

    def cut(self, status, headers, body):
        self._begin(status, headers, body, len(body) // 2)

    def reset(self, status, headers, body):
        self.cut(status, headers, body)
        self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.connection.close()

    def hang_up(self, status, headers, body):
        self.close_connection = True

    def garbage(self, status, headers, body):
        self.wfile.write(b"\x00\x01 this is not HTTP\r\n\r\n")
        self.close_connection = True

    def silence(self, status, headers, body):
        self.server.stopping.wait()
        self.close_connection = True

    def stall(self, status, headers, body):
        self.cut(status, headers, body)
        self.server.stopping.wait()

    def _trickle(self, data, step, seconds):
        for start in range(0, len(data), step):
            if self.server.stopping.wait(seconds):
                return
            self.wfile.write(data[start : start + step])

    def drip(self, status, headers, body):
        self._begin(status, headers, body, 0)
        self._trickle(body, 1, 0.02)

    def drip_headers(self, status, headers, body):
        self._trickle(b"HTTP/1.1 200 OK\r\nX-Padding: " + b"x" * 60_000, 1, 0.02)

    def slow(self, status, headers, body):
        self._begin(status, headers, body, 0)
        self._trickle(body, 8192, 0.04)

    def busy_429(self, status, headers, body):
        self.reply(429, {"Retry-After": 0})

    def busy_503(self, status, headers, body):
        self.reply(503, {"Retry-After": 0}, b"<Error><Code>SlowDown</Code></Error>")

    def error_500(self, status, headers, body):
        self.reply(500)

    def denied(self, status, headers, body):
        self.reply(403, {}, b"<Error><Code>AccessDenied</Code><Message>Access Denied</Message></Error>")

    def no_length(self, status, headers, body):
        self._begin(status, headers | {"Content-Length": None}, body, None)

    def no_length_cut(self, status, headers, body):
        self._begin(status, headers | {"Content-Length": None}, body, len(body) // 2)

    def chunked(self, status, headers, body):
        framing = {"Content-Length": None, "Transfer-Encoding": "chunked"}
        self.reply(status, headers | framing, b"%x\r\n%s\r\n0\r\n\r\n" % (len(body), body))

    def gzip(self, status, headers, body):
        # Of the very length asked for, so that only the header gives it away.
        self.reply(status, headers | {"Content-Encoding": "gzip"}, gzip.compress(body, 0)[: len(body)])

    def gzip_transfer(self, status, headers, body):
        framing = {"Content-Length": None, "Transfer-Encoding": "gzip"}
        self._begin(status, headers | framing, gzip.compress(body, 0), len(body))

    def login_page(self, status, headers, body):
        self.reply(200, {"Content-Type": "text/html"}, PAGE)

    def redirect(self, status, headers, body):
        if self.path.endswith("moved=1"):
            self.reply(status, headers, body)
        else:
            self.reply(302, {"Location": self.path.partition("?")[0] + "?moved=1"})

    def redirect_loop(self, status, headers, body):
        self.reply(302, {"Location": self.path})


@contextmanager
def misbehaving(root, handler=FaultHandler, tls=None):
    """It behaves until `server.fail(fault, times)`, which takes a method's name or a function."""
    with serving(root, handler, tls) as server:

        def fail(fault, times=float("inf")):
            with server.lock:
                server.fault, server.times = fault, times

        server.lock, server.stopping, server.fail = threading.Lock(), threading.Event(), fail
        fail(None, 0)
        try:
            yield server
        finally:
            server.stopping.set()


def gaps(server):
    """The seconds between one request and the next."""
    times = [request.time for request in server.log]
    return [later - earlier for earlier, later in pairwise(times)]
