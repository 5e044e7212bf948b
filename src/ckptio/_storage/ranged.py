"""The checked read over HTTP, shared by plain servers, the Hub and S3."""

import re
import tempfile
import threading
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO
from urllib.parse import urljoin, urlsplit

from ckptio._model.errors import AccessDeniedError, NotFoundError, StorageError, warn
from ckptio._model.limits import Limits
from ckptio._storage.local import read_exactly
from ckptio._storage.retry import Fault, Retry
from ckptio._storage.store import HEAD_BYTES, File, Info, Store, after
from ckptio._storage.transport import LEAST_PROGRESS, Reply, Route, Transport

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
# Tries for a wrong answer, as opposed to a busy or a broken one.
_FEW = 4


class WebStore(Store):
    follows_redirects = True

    def __init__(self, limits: Limits, route: Route, headers: Mapping[str, str]) -> None:
        super().__init__(limits)
        self.transport, self._headers = Transport(self, route), headers

    @abstractmethod
    def address(self, path: str) -> str:
        """Where to ask for the file. It may hold credentials."""

    def _new_file(self, path: str, pin: Info | None) -> File:
        return WebFile(self, path, pin)

    @contextmanager
    def get(self, url: str, home: str, headers: Mapping[str, str]) -> Iterator[tuple[Reply, str]]:
        """The reply at the end of any redirects, and its URL. Only `home`'s host gets our own headers."""
        for _ in range(_MOST_REDIRECTS):
            own = self._headers if _same_host(home, url) else {}
            with self.transport.exchange("GET", url, {**own, **headers}) as reply:
                if (
                    reply.status not in _REDIRECTS
                    or "Location" not in reply.headers
                    or not self.follows_redirects
                ):
                    reply.raise_if_busy()
                    yield reply, url
                    return
                reply.text()
                url = urljoin(url, reply.headers["Location"])
        raise Fault("the server redirects in a loop", tries=2)

    def refusal(self, reply: Reply, url: str) -> Exception:
        """The error for a status that is neither success nor overload."""
        if reply.status in (401, 403):
            return AccessDeniedError(
                f"cannot read {url}: access denied ({reply.describe()}). Check the credentials, or "
                "whether a signed link has expired"
            )
        kind = NotFoundError if reply.status in (404, 410) else StorageError
        return kind(f"cannot read {url}: {reply.describe()}")


def _same_host(home: str, url: str) -> bool:
    (scheme, host), (new_scheme, new_host) = urlsplit(home)[:2], urlsplit(url)[:2]
    return host.lower() == new_host.lower() and new_scheme in (scheme, "https")


def _validator(reply: Reply) -> str:
    return reply.headers.get("ETag") or reply.headers.get("Last-Modified") or ""


class WebFile(File):
    store: WebStore

    def __init__(self, store: WebStore, path: str, pin: Info | None) -> None:
        super().__init__(store, path, pin)
        self._validator = pin.version if pin else ""
        self._home = self._link = ""
        self._link_lock, self._download_lock = threading.Lock(), threading.Lock()
        self._ranges_work = False
        self._download: IO[bytes] | None = None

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
        done = noted = 0

        def left() -> int:
            return (length if self._pin is None else min(length, self._pin.size - offset)) - done

        def attempt() -> None:
            nonlocal done, noted
            while left() and not self._read_download(offset + done, after(buffers, done), left()):
                with self._get(offset + done, left(), retry) as reply:
                    expected = self._accept(reply, offset + done, left(), retry)
                    try:
                        reply.read_into(after(buffers, done), expected)
                        if expected and reply.length is None and reply.text():
                            reply.received = 0
                            raise Fault("the server sends more bytes than the range it names", tries=_FEW)
                    finally:
                        done += min(expected, reply.received)
                        if done - noted >= LEAST_PROGRESS:
                            noted = done
                            retry.progressed()
                    if reply.received < expected:
                        raise reply.broke_off()

        retry.run(attempt)

    @contextmanager
    def _get(self, offset: int, length: int, retry: Retry) -> Iterator[Reply]:
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        with ExitStack() as stack:
            # One thread finds where the file really is; the others wait and use its link.
            with self._link_lock:
                link = self._link
                if not link:
                    self._home = self.store.address(self.path)
                    if self.store.follows_redirects:
                        reply, final = stack.enter_context(self.store.get(self._home, self._home, headers))
                        self._link = final if self._is_the_file(reply) else ""
                    else:
                        link = self._link = self._home
            if link:
                # Only the server that gave the ETag can match it.
                if self._validator.startswith('"'):
                    headers["If-Match"] = self._validator
                reply, final = stack.enter_context(self.store.get(link, self._home, headers))
            if not self._is_the_file(reply):
                with self._link_lock:
                    self._link = "" if self._link == link else self._link
                if reply.status not in (200, 206, 416):
                    raise self._refused(reply, retry, may_pass=self._ranges_work or final != self._home)
            yield reply

    def _is_the_file(self, reply: Reply) -> bool:
        """A login page must not be remembered as the file's address."""
        page = "text/html" in reply.headers.get("Content-Type", "")
        return reply.status == 206 or (reply.status == 200 and not page)

    def _refused(self, reply: Reply, retry: Retry, *, may_pass: bool) -> Exception:
        if reply.status == 412:
            return self.changed()
        if may_pass and retry.failures < _FEW - 1:
            return Fault(f"the server answers {reply.describe()}")  # a link that expired is found anew
        error = self.store.refusal(reply, self.url)
        return self.changed("was deleted") if isinstance(error, NotFoundError) and self._pin else error

    def _check_identity(self, size: int, validator: str) -> None:
        if self._pin is None:
            self._pin = Info(size, validator)
        # Caches weaken ETags, and some replies have only the date.
        ours, theirs = self._validator.removeprefix("W/"), validator.removeprefix("W/")
        comparable = ours and theirs and ours.startswith('"') == theirs.startswith('"')
        if size != self._pin.size or (comparable and ours != theirs):
            raise self.changed()
        self._validator = self._validator or validator

    def _accept(self, reply: Reply, offset: int, length: int, retry: Retry) -> int:
        """How many bytes of the body are the file's from `offset`, once its headers prove that they are."""
        encoding = reply.headers.get("Content-Encoding", "identity")
        if encoding.lower() not in ("identity", "aws-chunked", ""):
            raise Fault(
                f"the server sends it with Content-Encoding {encoding!r}, so its ranges are not the file's "
                "bytes. Store or serve it uncompressed",
                tries=_FEW,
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
            raise Fault("the server's reply has no usable Content-Range", tries=_FEW)
        first, last, size = map(int, match.groups())
        count = last - first + 1
        if first != offset or not 0 < count <= length or last >= size:
            raise Fault(f"asked for bytes from {offset} and got the wrong range, {first}-{last}", tries=_FEW)
        if reply.length not in (None, count):
            raise Fault("the server's Content-Length disagrees with its Content-Range", tries=_FEW)
        self._check_identity(size, _validator(reply))
        self._ranges_work = True
        return count

    def _accept_whole(self, reply: Reply, retry: Retry) -> None:
        """The server ignored the range: keep the whole file, once."""
        if self._pin is not None:
            if reply.length != self._pin.size and not self._is_the_file(reply):
                raise Fault("the server sends an HTML page, perhaps a login page, in its place", tries=_FEW)
            if self._ranges_work and retry.failures < _FEW - 1:
                raise Fault("the server ignored the range")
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
