"""GCS's uploads: each part is a temporary object, and the store composes the file from them.

GCS's multipart uploads take no condition, and its resumable ones are serial and fix theirs at the start.
"""

from base64 import b64encode
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import msgspec

from ckptio._core.crc32c import crc32c
from ckptio._core.errors import StorageError
from ckptio._core.log import log
from ckptio._core.sizes import MIB
from ckptio._core.workers import CONNECTIONS, parallel_map
from ckptio._storage.cloud.gcs_api import objects_in, parse_object
from ckptio._storage.cloud.store import WRITER_KEY, CloudStore, Request
from ckptio._storage.objects import bucket_and_key
from ckptio._storage.store import PARTIAL_SUFFIX, Expected
from ckptio._storage.upload import Body, Upload

# One request composes at most this many objects.
_MOST_SOURCES = 32
_CONTENT_TYPE = "application/octet-stream"


class _TemporaryObject(NamedTuple):
    name: str
    generation: str


def _crc32c(body: Body) -> str:
    value = 0
    body.seek(0)
    while data := body.read(MIB):
        value = crc32c(data, value)
    return b64encode(value.to_bytes(4)).decode()


def _condition(expected: Expected | None) -> dict[str, str]:
    if expected is None:
        return {}
    return {"ifGenerationMatch": expected.info.version if expected.info else "0"}


class GcsUpload(Upload[_TemporaryObject]):
    _store: CloudStore

    def __init__(self, store: CloudStore, path: str, size: int, memory: int) -> None:
        super().__init__(store, path, size, memory)
        self._prefix = store.partial_path(path).removesuffix(PARTIAL_SUFFIX)
        self._temporary: list[str] = []

    def _new_temporary(self, label: str) -> str:
        self._temporary.append(path := f"{self._prefix}-{label}{PARTIAL_SUFFIX}")
        return path

    def _metadata(self) -> dict[str, Any]:
        return {"contentType": _CONTENT_TYPE, "metadata": {WRITER_KEY: self._writer}}

    def _post(self, path: str, request: Request, expected: Expected | None) -> str:
        request.query = {**request.query, **_condition(expected)}
        send = partial(self._store.call, "write", self._path, request, parse_object)
        return self._create(path, expected, lambda: send().info.version)

    def _insert(self, path: str, data: Body, expected: Expected | None) -> str:
        about = self._metadata() | {"name": bucket_and_key(path)[1], "crc32c": _crc32c(data)}
        line = f"--{self._writer}\r\nContent-Type: "
        start = f"{line}application/json; charset=UTF-8\r\n\r\n".encode() + msgspec.json.encode(about)
        start += f"\r\n{line}{_CONTENT_TYPE}\r\n\r\n".encode()
        body = Body([memoryview(start), *data.pieces, memoryview(f"\r\n--{self._writer}--".encode())])
        headers = {"Content-Type": f"multipart/related; boundary={self._writer}"}
        request = Request("POST", f"upload/{objects_in(path)}", {"uploadType": "multipart"}, headers, body)
        try:
            return self._post(path, request, expected)
        finally:
            body.pieces.clear()  # an error's traceback must not hold the data

    def _compose(self, path: str, pieces: list[_TemporaryObject], expected: Expected | None) -> str:
        keys = [bucket_and_key(self._store.staged_path(self._path, name))[1] for name, _ in pieces]
        sources = [{"name": key, "generation": generation} for key, (_, generation) in zip(keys, pieces)]
        # Sources that are deleted this way are not kept, and billed, under the bucket's soft delete policy.
        wanted = {"sourceObjects": sources, "destination": self._metadata(), "deleteSourceObjects": True}
        body, headers = Body([memoryview(msgspec.json.encode(wanted))]), {"Content-Type": "application/json"}
        request = Request("POST", f"{self._store.resource(path)}/compose", {}, headers, body)
        return self._post(path, request, expected)

    def _put(self, body: Body, expected: Expected | None) -> str:
        return self._insert(self._path, body, expected)

    def _send_part(self, number: int, body: Body) -> _TemporaryObject:
        path = self._new_temporary(str(number))
        # The condition keeps a try that arrives late from replacing the generation that we note.
        return _TemporaryObject(self._store.split(path)[1], self._insert(path, body, Expected(None)))

    def _merge(self, pieces: list[_TemporaryObject]) -> _TemporaryObject:
        path = self._new_temporary(pieces[0].name.removesuffix(PARTIAL_SUFFIX).rpartition("-")[2] + "m")
        return _TemporaryObject(self._store.split(path)[1], self._compose(path, pieces, Expected(None)))

    def _gathered(self, parts: list[_TemporaryObject]) -> list[_TemporaryObject]:
        while len(parts) > _MOST_SOURCES:
            groups = [parts[at : at + _MOST_SOURCES] for at in range(0, len(parts), _MOST_SOURCES)]
            parts = parallel_map(self._merge, groups, CONNECTIONS)
        return parts

    def _complete(self, parts: list[_TemporaryObject], expected: Expected | None) -> str:
        paths = [self._store.staged_path(self._path, name) for name, _ in parts]
        self._temporary = self._temporary or paths  # Another process made them.
        version = self._compose(self._path, parts, expected)
        # The file is whole, so a failure to tidy up is not the upload's.
        with suppress(StorageError):
            self._store.describe(paths[0])  # "not found", if the store has deleted the parts
            log.info("the store keeps the parts of %s: deleting them", self._store.url(self._path))
            self._discard()
        return version

    def _discard(self) -> None:
        parallel_map(lambda path: self._store.delete(path, cleanup=True), self._temporary, CONNECTIONS)
