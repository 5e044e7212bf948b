"""Parallel multipart uploads to S3, with parts that the store may copy from its own objects."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from ckptio._model.errors import Error, StorageError
from ckptio._model.sizes import KIB, MIB, round_up
from ckptio._storage.retry import Fault, Retry
from ckptio._storage.s3 import S3Store, SignedUrlRefused, error_code
from ckptio._storage.store import MOST_PARTS, CopyRefused, File, Info, Sink
from ckptio._storage.workers import CONNECTIONS, Workers, gather, uncancellable

_COPY_PART = 256 * MIB
# A socket's timeout covers a whole send, so a slow link needs small ones.
_SEND_BYTES = 256 * KIB


def part_size(size: int) -> int:
    # The margin is for files whose size is only an estimate.
    return max(8 * MIB, round_up(size // (MOST_PARTS - 1000) + 1, MIB))


class Upload(Sink):
    def __init__(self, store: S3Store, path: str, size: int, memory: int) -> None:
        self._store, self._path, self._memory = store, path, memory
        self._usual_part = self._part = part_size(size)
        self._pending: list[memoryview] = []
        self._pending_bytes = self._size = 0
        self._id: str | None = None
        self._parts: list[Future[str]] = []
        self._in_flight: deque[Future[str]] = deque()
        self._workers = Workers(CONNECTIONS)
        self._copied = False

    def _call(self, method: str, **params: Any) -> Any:
        return self._store.call("write", self._path, method, **self._store.target(self._path), **params)

    def write(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        self._size += len(view)
        while view:
            if self._pending_bytes == self._part:
                self._send_pending()
            piece = view[: self._part - self._pending_bytes]
            self._pending.append(piece)
            self._pending_bytes += len(piece)
            view = view[len(piece) :]

    def expect(self, length: int) -> None:
        # Equal parts, so that the last one before the copy is not too small.
        self._part = -(-length // max(1, length // self._usual_part))

    def copy(self, source: File, offset: int, length: int) -> None:
        self._send_pending()
        self._copied = True
        self._size += length
        self._part = self._usual_part
        count = -(-length // _COPY_PART)
        for index in range(count):
            start, stop = (offset + length * edge // count for edge in (index, index + 1))
            self._submit(self._copy_part, source, start, stop)

    def _submit(self, function: Any, *args: Any) -> Future[str]:
        if self._id is None:
            self._id = self._call("create_multipart_upload")["UploadId"]
        self._parts.append(self._workers.submit(function, len(self._parts) + 1, *args))
        return self._parts[-1]

    def _send_pending(self) -> None:
        if self._pending:
            self._in_flight.append(self._submit(self._send_part, self._pending))
            self._pending, self._pending_bytes = [], 0
            while len(self._in_flight) > max(1, min(CONNECTIONS, self._memory // self._part - 1)):
                self._in_flight.popleft().result()

    def _send_part(self, number: int, pieces: list[memoryview]) -> str:
        params = {"UploadId": self._id, "PartNumber": number}
        retry = Retry(self._store, "write", self._store.url(self._path))

        def body() -> Iterator[memoryview]:
            for piece in pieces:
                for start in range(0, len(piece), _SEND_BYTES):
                    self._store.check_open()
                    yield piece[start : start + _SEND_BYTES]

        def attempt() -> str:
            url = self._store.sign(self._path, "upload_part", **params)
            headers = {"Content-Length": str(sum(map(len, pieces)))}
            with self._store.transport.exchange("PUT", url, headers, body()) as reply:
                reply.raise_if_busy()
                code = error_code(reply)
                if reply.status == 200 and "ETag" in reply.headers:
                    return reply.headers["ETag"]
                if code == "RequestTimeout" or self._store.follow_region(
                    reply.headers.get("x-amz-bucket-region")
                ):
                    raise Fault(f"the store answers {code}")
                raise SignedUrlRefused

        if self._store.can_sign(self._path):
            with suppress(SignedUrlRefused):
                return retry.run(attempt)
        etag: str = self._call("upload_part", Body=b"".join(pieces), **params)["ETag"]
        self._store.signs = False
        return etag

    def _copy_part(self, number: int, source: File, start: int, stop: int) -> str:
        try:
            reply = self._call(
                "upload_part_copy",
                UploadId=self._id,
                PartNumber=number,
                CopySource=S3Store.target(source.path),
                CopySourceRange=f"bytes={start}-{stop - 1}",
                CopySourceIfMatch=source.pin.version,
            )
            return str(reply["CopyPartResult"]["ETag"])
        except (StorageError, KeyError):
            # Streaming will name the cause, if it is a changed source or a lasting fault.
            raise CopyRefused from None

    def commit(self) -> Info:
        if self._id is None:
            reply = self._call("put_object", Body=b"".join(self._pending))
        else:
            self._send_pending()
            parts = [{"PartNumber": n, "ETag": etag} for n, etag in enumerate(gather(self._parts), 1)]
            try:
                reply = self._call(
                    "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}
                )
            except StorageError:
                if self._copied:  # some stores take only parts of equal size, and say so only now
                    raise CopyRefused from None
                raise
        self._workers.close()
        return Info(self._size, reply.get("ETag", ""))

    def abort(self) -> None:
        self._workers.close()
        if self._id is not None:
            with suppress(Error), uncancellable():
                self._call("abort_multipart_upload", UploadId=self._id)
