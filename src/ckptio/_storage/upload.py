"""Parallel multipart uploads to S3, with parts that the store may copy from its own objects."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ckptio._model.errors import AccessDeniedError, Error, StorageError
from ckptio._model.sizes import KIB, MIB, round_up
from ckptio._storage.ranged import WebStore
from ckptio._storage.retry import Retry
from ckptio._storage.s3_client import Client, target
from ckptio._storage.store import MOST_PARTS, CopyRefused, Expected, File, Info, Sink
from ckptio._storage.workers import CONNECTIONS, Workers, gather, uncancellable

_COPY_PART = 256 * MIB
_CROWDED_PART = 64 * MIB
# A socket's timeout covers a whole send, so a slow link needs small ones.
_SEND_BYTES = 256 * KIB
# Pieces below this size are cheaper to join than to send one by one.
_SMALL_BYTES = 32 * KIB


def part_size(size: int) -> int:
    # The margin is for files whose size is only an estimate.
    return max(8 * MIB, round_up(size // (MOST_PARTS - 1000) + 1, MIB))


def abort_uploads(client: Client, path: str, *, cleanup: bool = False) -> None:
    """Those of just this key. MinIO lists uploads by no shorter prefix."""
    bucket, _, key = path.partition("/")
    found = client.call("list", path, "list_multipart_uploads", cleanup=cleanup, Bucket=bucket, Prefix=key)
    for upload in found.get("Uploads", []):
        if upload["Key"] == key:
            params = target(path) | {"UploadId": upload["UploadId"]}
            client.call("abort", path, "abort_multipart_upload", cleanup=cleanup, **params)


class Upload(Sink):
    def __init__(self, store: WebStore, client: Client, path: str, size: int, memory: int) -> None:
        self._store, self._client, self._path, self._memory = store, client, path, memory
        # A file that fits can also wait in the memory that it was read into.
        fewer_parts = min(size, _CROWDED_PART) if store.crowded and size <= 2 * memory else 0
        self._usual_part = self._part = max(part_size(size), fewer_parts)
        self._pending: list[memoryview | bytearray] = []
        self._pending_bytes = self._size = 0
        self._id: str | None = None
        """Empty from when we ask for it until we know it."""
        self._parts: list[Future[str]] = []
        self._in_flight: deque[Future[str]] = deque()
        self._workers = Workers(CONNECTIONS)
        self._copied_from: set[File] = set()

    def _call(self, method: str, **params: Any) -> Any:
        params |= target(self._path)
        return self._client.call("write", self._path, method, **params)

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        self._size += len(view)
        while view:
            if self._pending_bytes == self._part:
                self._send_pending()
            piece = view[: self._part - self._pending_bytes]
            if len(piece) >= _SMALL_BYTES:
                self._pending.append(piece)
            elif self._pending and isinstance(last := self._pending[-1], bytearray):
                last += piece
            else:
                self._pending.append(bytearray(piece))
            self._pending_bytes += len(piece)
            view = view[len(piece) :]

    def expect(self, length: int) -> None:
        # Equal parts, so that the last one before the copy is not too small.
        self._part = -(-length // max(1, length // self._usual_part))

    def copy(self, source: File, offset: int, length: int) -> None:
        self._send_pending()
        self._copied_from.add(source)
        self._size += length
        self._part = self._usual_part
        count = -(-length // _COPY_PART)
        for index in range(count):
            start, stop = (offset + length * edge // count for edge in (index, index + 1))
            self._submit(self._copy_part, source, start, stop)

    def _submit(self, function: Any, *args: Any) -> Future[str]:
        if self._id is None:
            self._id = ""
            self._id = self._call("create_multipart_upload")["UploadId"]
        self._parts.append(self._workers.submit(function, len(self._parts) + 1, *args))
        return self._parts[-1]

    def _send_pending(self) -> None:
        if self._pending:
            self._in_flight.append(self._submit(self._send_part, self._pending))
            self._pending, self._pending_bytes = [], 0
            while len(self._in_flight) > max(1, min(CONNECTIONS, self._memory // self._part - 1)):
                self._in_flight.popleft().result()

    def _send_part(self, number: int, pieces: list[memoryview | bytearray]) -> str:
        return self._put("upload_part", pieces, UploadId=self._id, PartNumber=number)

    def _put(self, method: str, pieces: list[memoryview | bytearray], **params: Any) -> str:
        """The ETag. A signed URL costs a tenth of the CPU that the API does."""
        store, client = self._store, self._client

        def body() -> Iterator[memoryview]:
            for piece in pieces:
                for start in range(0, len(piece), _SEND_BYTES):
                    store.check_open()
                    yield memoryview(piece)[start : start + _SEND_BYTES]

        def attempt() -> str | None:
            signed = client.sign_url("write", self._path, method, **params)
            headers = {"Content-Length": str(sum(map(len, pieces)))}
            with store.transport.exchange("PUT", signed.url, headers, body()) as reply:
                reply.raise_if_busy()
                if reply.status == 200:
                    reply.text()
                    return reply.headers.get("ETag")
                client.refused("write", self._path, signed, reply)
                return None

        etag = None
        if client.url_serves(method):
            etag = Retry(store, "write", store.url(self._path)).run(attempt)
        if etag is None:
            etag = str(self._call(method, Body=b"".join(pieces), **params).get("ETag", ""))
            client.signs_urls &= client.has_settings(method)
        return etag

    def _copy_part(self, number: int, source: File, start: int, stop: int) -> str:
        try:
            reply = self._call(
                "upload_part_copy",
                UploadId=self._id,
                PartNumber=number,
                CopySource=target(source.path),
                CopySourceRange=f"bytes={start}-{stop - 1}",
                CopySourceIfMatch=source.pin.version,
            )
            return str(reply["CopyPartResult"]["ETag"])
        except (StorageError, KeyError):
            # Streaming will name the cause, if it is a changed source or a lasting fault.
            raise CopyRefused from None

    def _check_copies(self) -> None:
        """Stores that imitate S3 may ignore the version or the range of a copy."""
        for source in self._copied_from:
            source.read_into(0, [memoryview(bytearray(1))])
        stored, page = 0, {"IsTruncated": True, "NextPartNumberMarker": 0}
        with suppress(AccessDeniedError):
            while page.get("IsTruncated"):
                page = self._call(
                    "list_parts", UploadId=self._id, PartNumberMarker=page["NextPartNumberMarker"]
                )
                stored += sum(part["Size"] for part in page.get("Parts", ()))
            if stored != self._size:
                raise CopyRefused

    def commit(self, expected: Expected | None = None) -> Info:
        if self._id is None:
            return Info(self._size, self._put("put_object", self._pending))
        self._send_pending()
        parts = [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(gather(self._parts), 1)]
        self._workers.close()
        try:
            if self._copied_from:
                self._check_copies()
            reply = self._call(
                "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}
            )
        except StorageError:
            if self._copied_from:  # some stores take only parts of equal size, and say so only now
                raise CopyRefused from None
            raise
        return Info(self._size, reply.get("ETag", ""))

    def abort(self) -> None:
        self._workers.close()
        with suppress(Error), uncancellable():
            if self._id:
                self._call("abort_multipart_upload", cleanup=True, UploadId=self._id)
            elif self._id is not None:
                abort_uploads(self._client, self._path, cleanup=True)
