"""The checked read over HTTP, shared by plain servers, the Hub and S3."""

import re
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import IO
from urllib.parse import urljoin, urlsplit

from ckptio._model.errors import Error, NotFoundError, StorageError, warn
from ckptio._model.limits import Limits
from ckptio._storage.local import read_exactly
from ckptio._storage.retry import FEW, Fault, Retry
from ckptio._storage.store import HEAD_BYTES, File, Info, Store, after
from ckptio._storage.transport import LEAST_PROGRESS, Reply, Route, Transport

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


class WebStore(Store):
    def __init__(self, limits: Limits, route: Route) -> None:
        super().__init__(limits)
        self.transport = Transport(self, route)

    @contextmanager
    def get(
        self, url: str, home: str, credentials: Mapping[str, str], headers: Mapping[str, str]
    ) -> Iterator[tuple[Reply, str]]:
        """The reply at the end of any redirects, and its URL. Only `home`'s host gets the `credentials`."""
        for _ in range(_MOST_REDIRECTS):
            own = credentials if _same_host(home, url) else {}
            with self.transport.exchange("GET", url, {**own, **headers}) as reply:
                # A bucket in another region needs another signature, not just another address.
                onward = None if "x-amz-bucket-region" in reply.headers else reply.headers.get("Location")
                if reply.status not in _REDIRECTS or not onward:
                    reply.raise_if_busy()
                    yield reply, url
                    return
                reply.text()
                url = urljoin(url, onward)
        raise Fault("the server redirects in a loop", tries=2)


def _same_host(home: str, url: str) -> bool:
    (scheme, host), (new_scheme, new_host) = urlsplit(home)[:2], urlsplit(url)[:2]
    return host.lower() == new_host.lower() and new_scheme in (scheme, "https")


def _validator(reply: Reply) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


def _is_date(validator: str) -> bool:
    return validator.endswith(" GMT")


def is_the_file(reply: Reply) -> bool:
    """As opposed to an error or a login page."""
    page = "text/html" in reply.headers.get("Content-Type", "")
    return reply.status == 206 or (reply.status == 200 and not page)


class WebFile(File):
    store: WebStore

    def __init__(self, store: WebStore, path: str, pin: Info | None) -> None:
        super().__init__(store, path, pin)
        self._validator = pin.version if pin else ""
        self._link_lock, self._download_lock = threading.Lock(), threading.Lock()
        self._ranges_work = False
        self._download: IO[bytes] | None = None

    @abstractmethod
    def _get(self, headers: dict[str, str]) -> AbstractContextManager[Reply]:
        """A reply with the status 200, 206 or 416."""

    @contextmanager
    def _finding_link(self) -> Iterator[None]:
        """One thread finds where to ask for the file; the others wait and use its link."""
        if not self._link_lock.acquire(timeout=self.store.limits.stall_seconds):
            raise Fault("the server stalled")
        try:
            self.store.check_open()
            yield
        finally:
            self._link_lock.release()

    def _condition(self) -> dict[str, str]:
        return {"If-Match": self._validator} if self._validator.startswith('"') else {}

    def _raise_if_gone(self, reply: Reply, error: Error) -> None:
        if reply.status == 412:
            raise self.changed()
        if isinstance(error, NotFoundError):
            raise self.changed("was deleted") if self._pin else error

    def release(self) -> None:
        super().release()
        # The temporary file goes with its last reader.
        self._download = None

    def _read_head(self) -> bytes:
        buffer = bytearray(HEAD_BYTES)
        self._fill(0, [memoryview(buffer)], HEAD_BYTES)
        return bytes(buffer[: self.size])

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        """`length` passes the end of the file only for the head."""
        retry = Retry(self.store, "read", self.url)
        done = 0

        def left() -> int:
            return (length if self._pin is None else min(length, self._pin.size - offset)) - done

        def attempt() -> None:
            nonlocal done
            while left() and not self._read_download(offset + done, after(buffers, done), left()):
                with self._get({"Range": f"bytes={offset + done}-{offset + done + left() - 1}"}) as reply:
                    expected = self._accept(reply, offset + done, left(), retry)
                    try:
                        reply.read_into(after(buffers, done), expected)
                        if expected and reply.length is None and reply.text():
                            reply.received = 0
                            raise Fault("the server sends more bytes than the range it names", tries=FEW)
                    finally:
                        done += min(expected, reply.received)
                        # Time lost in stalls adds up, or a few bytes before each would keep us for hours.
                        if reply.stalled:
                            retry.extend(reply.flowing_seconds)
                        elif expected and reply.received >= LEAST_PROGRESS:
                            retry.progressed()
                    if reply.received < expected:
                        raise reply.broke_off()
                if 0 < expected < min(LEAST_PROGRESS, left() // 8):
                    raise Fault("the server sends only a few bytes of each range")

        retry.run(attempt)

    def _check_identity(self, size: int, validator: str) -> None:
        if self._pin is None:
            self._pin = Info(size, validator)
        # Caches weaken ETags, and some replies have only the date.
        ours, theirs = (each.removeprefix("W/").strip('"') for each in (self._validator, validator))
        comparable = ours and theirs and _is_date(ours) == _is_date(theirs)
        if size != self._pin.size or (comparable and ours != theirs):
            raise self.changed()
        self._validator = self._validator or validator

    def _accept(self, reply: Reply, offset: int, length: int, retry: Retry) -> int:
        """How many bytes of the body are the file's from `offset`, once its headers prove that they are."""
        for header, plain in (("Content-Encoding", "aws-chunked"), ("Transfer-Encoding", "chunked")):
            if (encoding := reply.headers.get(header, "")).lower() not in ("", "identity", plain):
                raise Fault(
                    f"the server sends it with {header} {encoding!r}, so its ranges are not the file's "
                    "bytes. Store or serve it uncompressed",
                    tries=FEW,
                )
        if reply.status == 416:
            if offset:
                raise self.changed("was cut short")
            self._check_identity(0, "")
            return 0
        if reply.status == 200:
            self._accept_whole(reply, retry)
            return 0
        match = _CONTENT_RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if match is None:
            raise Fault("the server's reply has no usable Content-Range", tries=FEW)
        first, last, size = map(int, match.groups())
        count = last - first + 1
        if first != offset or not 0 < count <= length or last >= size:
            raise Fault(f"asked for bytes from {offset} and got the wrong range, {first}-{last}", tries=FEW)
        if reply.length not in (None, count):
            raise Fault("the server's Content-Length disagrees with its Content-Range", tries=FEW)
        self._check_identity(size, _validator(reply))
        self._ranges_work = True
        return count

    def _accept_whole(self, reply: Reply, retry: Retry) -> None:
        """The server ignored the range: keep the whole file, once."""
        if self._pin is not None:
            if (self._ranges_work or reply.length != self._pin.size) and not is_the_file(reply):
                raise Fault("the server sends an HTML page, perhaps a login page, in its place", tries=FEW)
            if self._ranges_work and retry.wrong_answers < FEW - 1:
                raise Fault("the server ignored the range", tries=FEW)
            if reply.length is not None:
                self._check_identity(reply.length, _validator(reply))
        with self._download_lock:
            if self._download is None:
                self._download = self._keep(reply)

    def _keep(self, reply: Reply) -> IO[bytes]:
        # Faults of our own disk must not pass for the network's.
        def on_disk(error: OSError) -> StorageError:
            return StorageError(f"cannot keep a temporary copy of {self.url}: {error.strerror}. Set TMPDIR")

        try:
            copy = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError as error:
            raise on_disk(error) from None
        warned = False
        for piece in reply.pieces():
            if reply.received > HEAD_BYTES and not warned:
                warned = True
                warn(f"the server of {self.url} ignores ranges: downloading it once to a temporary file")
            try:
                copy.write(piece)
                copy.flush()
            except OSError as error:
                raise on_disk(error) from None
        if self._pin is not None and reply.received < self._pin.size:
            raise reply.broke_off()
        self._check_identity(reply.received, _validator(reply))
        return copy

    def _read_download(self, offset: int, buffers: Sequence[memoryview], length: int) -> bool:
        download = self._download
        if download is not None and not read_exactly(download.fileno(), offset, buffers, length):
            raise StorageError(f"the temporary copy of {self.url} was cut short")
        return download is not None
