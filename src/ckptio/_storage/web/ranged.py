"""The checked read over HTTP, shared by plain servers, the Hub and the object stores."""

import re
import zlib
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from ckptio._core.errors import NotFoundError, StorageError, warn
from ckptio._core.process import process_lock
from ckptio._core.sizes import MIB
from ckptio._storage.buffers import after, first
from ckptio._storage.disk_cache import DiskCache
from ckptio._storage.retry import MAX_BAD_REPLIES, BadReplyError, Retry, RetryableError
from ckptio._storage.store import HEAD_BYTES, Conflict, File, FileVersion
from ckptio._storage.temporary import TemporaryCopy
from ckptio._storage.web.reply import Receiver, Reply, broke_off
from ckptio._storage.web.store import WebStore
from ckptio._storage.web.transport import LEAST_PROGRESS

_CONTENT_RANGE = re.compile(r"bytes (\d{1,20})-(\d{1,20})/(\d{1,20})", re.IGNORECASE)
_MOST_UNPACKED = 64 * MIB
ANSWERS = (200, 206, 416)
"""The statuses that say something about the file's bytes, as opposed to refusals."""


def _is_date(validator: str) -> bool:
    return validator.endswith(" GMT")


def is_the_file(reply: Reply) -> bool:
    """Whether the body is the file's, and not an error or a login page."""
    page = "text/html" in reply.headers.get("content-type", "")
    return reply.status == 206 or (reply.status == 200 and not page)


def _is_packed(reply: Reply) -> bool:
    # GCS unpacks such an object as it sends it, with no Content-Encoding to show for that.
    return "gzip" in (reply.headers.get(f"{prefix}content-encoding") for prefix in ("", "x-goog-stored-"))


class WebFile(File):
    store: WebStore

    def __init__(self, store: WebStore, path: str, pin: FileVersion | None) -> None:
        super().__init__(store, path, pin)
        self._validator = pin.version if pin else ""
        self._ranges_work = False
        self._download: TemporaryCopy | None = None
        self._download_lock = process_lock()

    @abstractmethod
    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        """Make the request. Returns a reply with one of the `ANSWERS`, or raises the refusal."""

    def _check_reply(self, reply: Reply) -> None:
        """Raises if its headers show that the body is not made of the file's bytes."""
        for header, plain in (("Content-Encoding", "aws-chunked"), ("Transfer-Encoding", "chunked")):
            if (encoding := reply.headers.get(header.lower(), "")).lower() not in ("", "identity", plain):
                raise BadReplyError(
                    f"the server sends it with {header} {encoding!r}, so its ranges are not the file's "
                    "bytes. Store or serve it uncompressed"
                )

    def _validator_of(self, reply: Reply) -> str:
        """What names the version of the file in a reply."""
        return reply.headers.get("etag") or reply.headers.get("last-modified") or ""

    def _condition(self) -> dict[str, str]:
        return {"If-Match": self._validator} if self._validator.startswith('"') else {}

    def release(self) -> None:
        super().release()
        self._download = None

    def _read_head(self) -> bytes:
        buffer, store = memoryview(bytearray(HEAD_BYTES)), self.store
        if self._pin is None and store.cache and store.cache.knows(store.cache_identity(self.path)):
            self.look_up()  # One byte is enough to learn which version is there now.
        if self._pin is None:
            self._fetch(0, [buffer], HEAD_BYTES)
            if cache := self._cache():
                cache.keep(store.cache_identity(self.path), self.pin, 0, buffer[: self.size])
        elif head := buffer[: self.size]:
            self._fill(0, [head], len(head))
        return bytes(buffer[: self.size])

    def _cache(self) -> DiskCache | None:
        """The disk cache, unless the version is a date or a weak ETag, which new bytes may leave the same."""
        version = self.pin.version
        return self.store.cache if version and not (_is_date(version) or version.startswith("W/")) else None

    def _fill(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        if cache := self._cache():
            identity = self.store.cache_identity(self.path)
            cache.fill(identity, self.pin, offset, buffers, offset + length, self._fetch)
        else:
            self._fetch(offset, buffers, length)

    def _fetch(self, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        """Read a range from the server. `length` passes the end of the file only for the head."""
        read = _RangedRead(self, offset, buffers, length)
        try:
            read.retry.run(read.attempt)
        except Conflict:
            raise self.changed() from None
        except NotFoundError as error:
            raise self.changed("was deleted") if self._pin else error from None

    def look_up(self) -> FileVersion:
        if self._pin is None:
            self._fetch(0, [memoryview(bytearray(1))], 1)
        return self.pin

    def _check_identity(self, size: int, validator: str) -> None:
        self._pin = self._pin or FileVersion(size, validator)
        # Caches weaken ETags, and some replies have only the date.
        pinned, given = (each.removeprefix("W/").strip('"') for each in (self._validator, validator))
        comparable = pinned and given and _is_date(pinned) == _is_date(given)
        if size != self._pin.size or (comparable and pinned != given):
            raise self.changed()
        self._validator = self._validator or validator

    def _accept_range(self, reply: Reply, offset: int, length: int) -> int:
        """How many bytes of the body are the file's from `offset`, once its headers prove that they are."""
        match = _CONTENT_RANGE.fullmatch(reply.headers.get("content-range", ""))
        if match is None:
            raise BadReplyError("the server's reply has no usable Content-Range")
        start, last, size = map(int, match.groups())
        count = last - start + 1
        if start != offset or not 0 < count <= length or last >= size:
            raise BadReplyError(f"asked for bytes from {offset} and got the wrong range, {start}-{last}")
        if reply.length not in (None, count):
            raise BadReplyError("the server's Content-Length disagrees with its Content-Range")
        self._check_identity(size, self._validator_of(reply))
        self._ranges_work = True
        return count

    def _accept_whole(self, reply: Reply, retry: Retry) -> None:
        """Check a reply that is no range: it is all of the file, or something else."""
        if self._pin is None:
            return
        if (self._ranges_work or reply.length != self._pin.size) and not is_the_file(reply):
            raise BadReplyError("the server sends an HTML page, perhaps a login page, in its place")
        if self._ranges_work and retry.bad_replies < MAX_BAD_REPLIES - 1:
            raise BadReplyError("the server ignored the range")
        if reply.length is not None:
            self._check_identity(reply.length, self._validator_of(reply))

    def _append(self, download: TemporaryCopy, data: memoryview) -> None:
        if download.size <= HEAD_BYTES < download.size + len(data):
            warn(f"the server of {self.url} ignores ranges: downloading it once to a temporary file")
        download.append(data)

    def _keep(self, download: TemporaryCopy, reply: Reply) -> None:
        if self._pin is not None and download.size < self._pin.size:
            raise broke_off()
        self._check_identity(download.size, self._validator_of(reply))
        self._download = download

    def _packed(self, problem: str) -> StorageError:
        return StorageError(
            f"cannot read {self.url}: its Content-Encoding is gzip, and {problem}. Store it uncompressed"
        )

    def _unpacked(self) -> TemporaryCopy:
        """Download a file that is stored with gzip encoding, whose ranges are not those of its content."""
        download, unpacker = TemporaryCopy(self.url), zlib.decompressobj(zlib.MAX_WBITS | 16)
        damaged = BadReplyError(self._packed("does not unpack"))

        def keep(reply: Reply, data: bytes | memoryview) -> None:
            try:
                if "content-encoding" in reply.headers:
                    data = unpacker.decompress(data, _MOST_UNPACKED + 1)
            except zlib.error:
                raise damaged from None
            if download.size + len(data) > _MOST_UNPACKED:
                raise self._packed(f"unpacks to more than {_MOST_UNPACKED // MIB} MiB")
            download.append(data)

        reply = self._get({}, lambda reply: partial(keep, reply) if _is_packed(reply) else None)
        is_whole = unpacker.eof and not unpacker.unused_data
        if not _is_packed(reply) or ("content-encoding" in reply.headers and not is_whole):
            raise damaged
        if self._pin and self._pin.modified and self._pin.size != download.size:
            raise self._packed("its store's listing gives only its packed size")
        # A weak ETag keeps the store from copying the packed bytes.
        self._check_identity(download.size, re.sub('^"', 'W/"', self._validator_of(reply)))
        self.store.has_packed = True
        return download


class _RangedRead:
    """One range of a file, over as many requests as it takes."""

    def __init__(self, file: WebFile, offset: int, buffers: Sequence[memoryview], length: int) -> None:
        self._file, self._offset, self._buffers, self._length = file, offset, buffers, length
        self.retry = Retry(file.store, "read", file.url)

    @property
    def _left(self) -> int:
        pin = self._file._pin
        return self._length if pin is None else min(self._length, pin.size - self._offset)

    def attempt(self) -> None:
        while self._left:
            if download := self._file._download:
                download.read_into(self._offset, self._buffers, self._left)
                return
            expected = self._request()
            if 0 < expected < min(LEAST_PROGRESS, self._left // 8):
                raise RetryableError("the server sends only a few bytes of each range")

    def _request(self) -> int:
        """Ask for all that is left, and return how much of it came."""
        file, accepted, expected = self._file, Reply(""), 0
        download: TemporaryCopy | None = None

        def receive(reply: Reply) -> Sequence[memoryview] | Callable[[memoryview], None] | None:
            nonlocal accepted, expected, download
            accepted = reply
            if _is_packed(reply) and not file._ranges_work:
                return None
            file._check_reply(reply)
            if reply.status == 206:
                expected = file._accept_range(reply, self._offset, self._left)
            elif file._pin and reply.length == self._left == file._pin.size and is_the_file(reply):
                file._check_identity(file._pin.size, file._validator_of(reply))
                expected = self._left
            else:
                file._accept_whole(reply, self.retry)
                # One thread downloads the file, and the others wait here to use its copy.
                stack.enter_context(file._download_lock())
                download = None if file._download else TemporaryCopy(file.url)
                return partial(file._append, download) if download else None
            return first(self._buffers, expected)

        with ExitStack() as stack:
            stack.callback(lambda: self._note_progress(accepted, expected))
            reply = file._get({"Range": f"bytes={self._offset}-{self._offset + self._left - 1}"}, receive)
            if download:
                file._keep(download, reply)
        if _is_packed(reply) and not file._ranges_work:
            with file._download_lock():
                file._download = file._download or file._unpacked()
        elif reply.status == 416 and self._offset:
            file._fetch(0, [memoryview(bytearray(1))], 1)  # A packed file ends early too, as its start shows.
            if not file._download:
                raise file.changed("was cut short")
        elif reply.status == 416:
            file._check_identity(0, "")
        elif reply.received < expected:
            raise broke_off()
        return expected

    def _note_progress(self, reply: Reply, expected: int) -> None:
        """Move past what came, so that a body that broke off is asked for again only from there."""
        count = min(expected, reply.received)
        self._offset, self._length = self._offset + count, self._length - count
        self._buffers = after(self._buffers, count)
        # Time lost in stalls adds up, or a few bytes before each would keep us for hours.
        if reply.stalled:
            self.retry.extend(reply.flowing_seconds)
        elif count >= LEAST_PROGRESS:
            self.retry.progressed()
