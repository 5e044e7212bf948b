"""A relay in front of an S3 server, which logs each request and lets a test step in."""

from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from urllib.parse import parse_qsl, unquote, urlsplit

from support.servers import S3
from support.web import FileHandler, serving


@dataclass
class Call:
    method: str
    key: str
    query: dict
    headers: object
    sent: int
    body: bytes = field(repr=False)
    received: int = 0

    @property
    def name(self):
        if "partNumber" in self.query:
            return "copy_part" if "x-amz-copy-source" in self.headers else "part"
        if "uploadId" in self.query:
            return {"POST": "complete", "DELETE": "abort", "GET": "list_parts"}[self.method]
        if "uploads" in self.query:
            return "create" if self.method == "POST" else "list_uploads"
        return "list" if "list-type" in self.query else self.method.lower()


def s3_error(status, code, **headers):
    return status, headers, f"<Error><Code>{code}</Code><Message>No</Message></Error>".encode()


class _Relay(FileHandler):
    def do_GET(self):
        length = int(self.headers.get("Content-Length", 0))
        body, url = self.rfile.read(length), urlsplit(self.path)
        if len(body) < length:
            raise ConnectionError
        query = dict(parse_qsl(url.query, keep_blank_values=True))
        call = Call(self.command, unquote(url.path)[1:].partition("/")[2], query, self.headers, length, body)
        self.server.log.append(call)

        def forward():
            del self.headers["Expect"]
            with closing(HTTPConnection(self.server.upstream)) as connection:
                # The store may refuse before it has read the body.
                with suppress(ConnectionError):
                    connection.request(self.command, self.path, call.body, dict(self.headers))
                reply = connection.getresponse()
                skipped = ("transfer-encoding", "connection", "date", "server", "content-length")
                headers = {name: value for name, value in reply.getheaders() if name.lower() not in skipped}
                if self.command == "HEAD":
                    headers["Content-Length"] = reply.getheader("Content-Length")
                return reply.status, headers, reply.read()

        answer = self.server.intercept(call, forward)
        if answer is None:
            raise ConnectionError
        call.body, call.received = b"", len(answer[2])
        self.reply(*answer)

    do_PUT = do_POST = do_DELETE = do_HEAD = do_GET


def behave(call, forward):
    return forward()


@contextmanager
def relayed(s3):
    """Set `intercept(call, forward)` to give (status, headers, body), or None to hang up."""
    with serving(None, _Relay) as server:
        server.upstream, server.intercept = urlsplit(s3.endpoint).netloc, behave
        server.options = S3(server.url().rstrip("/")).options
        server.calls = lambda *names: [call for call in server.log if call.name in names]
        yield server
