"""GCS's JSON API on loopback, after Google's reference for objects, preconditions and transcoding."""

import gzip
import json
import re
import threading
from base64 import b64encode
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import count
from urllib.parse import parse_qsl, unquote, urlsplit

import google_crc32c

from support.web import FileHandler, serving

_PATH = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)/o/?(?:([^/]+)(/compose)?)?")
_generations = count(1_700_000_000_000_000)


class Refusal(Exception):
    """Its arguments are a status and a message."""


def _crc32c(data):
    return b64encode(google_crc32c.value(data).to_bytes(4)).decode()


@dataclass
class _Object:
    data: bytes
    settings: dict
    generation: int = field(default_factory=lambda: next(_generations))
    metageneration: int = 1
    created: datetime = field(default_factory=lambda: datetime.now(UTC))

    def resource(self, bucket, name):
        return self.settings | {
            "kind": "storage#object",
            "bucket": bucket,
            "name": name,
            "size": str(len(self.data)),
            "generation": str(self.generation),
            "metageneration": str(self.metageneration),
            "etag": b64encode(f"{self.generation}/{self.metageneration}".encode()).decode(),
            "crc32c": _crc32c(self.data),
            "timeCreated": self.created.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            "updated": "2024-01-01T00:00:00.000Z",
        }


def _json(value, status=200):
    return status, {"Content-Type": "application/json; charset=UTF-8"}, json.dumps(value).encode()


class _Api(FileHandler):
    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        try:
            with self.server.lock:
                answer = self.route(url.path)
        except Refusal as refusal:
            status, message = refusal.args
            answer = _json({"error": {"code": status, "message": message}}, status)
            if self.query.get("alt") == "media":
                answer = status, {"Content-Type": "text/html; charset=UTF-8"}, message.encode()
        self.reply(*answer)

    do_POST = do_DELETE = do_PATCH = do_GET

    def route(self, path):
        match = _PATH.fullmatch(path)
        if not match or match[2] not in self.server.buckets:
            raise Refusal(404, "The specified bucket does not exist.")
        self.bucket, self.objects, name = match[2], self.server.buckets[match[2]], unquote(match[3] or "")
        if match[1] == "/upload":
            return self.insert()
        if match[4]:
            return self.compose(name)
        if not name:
            return self.list()
        found = self.find(name, self.query.get("generation"))
        self.check_condition(name)
        if self.command == "DELETE":
            del self.objects[name]
            return 204, {}, b""
        if self.command == "PATCH":
            found.settings |= json.loads(self.body)
            found.metageneration += 1
        return (
            self.media(found)
            if self.query.get("alt") == "media"
            else _json(found.resource(self.bucket, name))
        )

    def find(self, name, generation):
        if name not in self.objects or generation not in (None, str(self.objects[name].generation)):
            raise Refusal(404, f"No such object: {self.bucket}/{name}")
        return self.objects[name]

    def check_condition(self, name):
        live = str(self.objects[name].generation if name in self.objects else 0)
        if self.query.get("ifGenerationMatch", live) != live:
            raise Refusal(412, "At least one of the pre-conditions you specified did not hold.")

    def media(self, found):
        data, encoding = found.data, found.settings.get("contentEncoding", "identity")
        headers = {"x-goog-generation": found.generation, "x-goog-stored-content-encoding": encoding}
        headers |= {"ETag": f"{found.generation}/{found.metageneration}"}
        if encoding == "gzip":
            if "gzip" not in self.headers.get("Accept-Encoding", ""):
                return 200, headers, gzip.decompress(data)
            headers["Content-Encoding"] = "gzip"
        wanted = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not wanted:
            return 200, headers, data
        first, last = int(wanted[1]), min(int(wanted[2] or len(data)), len(data) - 1)
        if first >= len(data):
            raise Refusal(416, "Request range not satisfiable")
        return 206, headers | {"Content-Range": f"bytes {first}-{last}/{len(data)}"}, data[first : last + 1]

    def list(self):
        prefix, delimiter = self.query.get("prefix", ""), self.query.get("delimiter")
        entries = set()
        for name in (name for name in self.objects if name.startswith(prefix)):
            cut = name.find(delimiter, len(prefix)) if delimiter else -1
            entries.add((name, "items") if cut < 0 else (name[: cut + 1], "prefixes"))
        left = sorted(entry for entry in entries if entry[0] > self.query.get("pageToken", ""))
        page, size = {"kind": "storage#objects"}, self.server.page_size
        for name, kind in left[:size]:
            entry = self.objects[name].resource(self.bucket, name) if kind == "items" else name
            page.setdefault(kind, []).append(entry)
        return _json(page | ({"nextPageToken": left[size - 1][0]} if left[size:] else {}))

    def store(self, name, data, settings):
        if settings.get("crc32c", actual := _crc32c(data)) != actual:
            given = settings["crc32c"]
            raise Refusal(400, f'Provided CRC32C "{given}" doesn\'t match calculated CRC32C "{actual}".')
        self.check_condition(name)
        self.objects[name] = _Object(data, settings)
        return _json(self.objects[name].resource(self.bucket, name))

    def insert(self):
        if (
            self.query.get("uploadType") != "multipart"
            or self.headers.get_content_type() != "multipart/related"
        ):
            raise Refusal(400, "This mock takes only multipart uploads.")
        boundary = re.escape(self.headers.get_boundary().encode())
        # gcsfs ends its lines with a bare line feed, which GCS takes too.
        newline = b"\r\n" if b"\r\n" in self.body[:100] else b"\n"
        _, *parts, end = re.split(newline + b"--" + boundary, newline + self.body)
        if len(parts) != 2 or not end.startswith(b"--"):
            raise Refusal(400, "Invalid multipart request.")
        about, data = (part.partition(newline * 2)[2] for part in parts)
        settings = json.loads(about)
        return self.store(self.query.get("name") or settings["name"], data, settings)

    def compose(self, name):
        wanted = json.loads(self.body)
        sources = wanted["sourceObjects"]
        if not 1 <= len(sources) <= 32:
            raise Refusal(400, "The number of source components provided exceeds the maximum (32).")
        data = b"".join(self.find(each["name"], each.get("generation")).data for each in sources)
        answer = self.store(name, data, wanted.get("destination", {}))
        if wanted.get("deleteSourceObjects") and self.server.deletes_sources:
            for each in sources:
                del self.objects[each["name"]]
        return answer


@contextmanager
def gcs_server():
    with serving(None, _Api) as server:
        server.buckets, server.lock = {}, threading.Lock()
        server.page_size, server.deletes_sources = 1000, True
        server.endpoint = server.url().rstrip("/")
        yield server
