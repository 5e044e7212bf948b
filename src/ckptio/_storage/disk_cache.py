"""Fetched ranges of remote files, kept on disk between runs.

An entry is one file, which appears by a rename and carries its checksum in its name. So processes share the
folder with no lock, and whatever goes wrong with an entry only makes it a miss.
"""

import hashlib
import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import xxhash

from ckptio._core.errors import ArgumentError, StorageError
from ckptio._core.log import log
from ckptio._core.process import PerProcess
from ckptio._core.ranges import merged
from ckptio._core.sizes import KIB, MIB
from ckptio._core.workers import check_cancelled
from ckptio._storage.buffers import after, first, scatter
from ckptio._storage.store import FileVersion

Fetch = Callable[[int, Sequence[memoryview], int], None]

MOST_BYTES = 20 * 10**9
# A read checks every entry that it touches, so they are small. It lists every region, so those are too.
_ENTRY_BYTES, _REGION_BYTES = MIB, 64 * MIB
_BLOCK_BYTES = 4 * KIB
# Fetching this much again costs less than a second request does.
_SMALLEST_ISLAND = 64 * KIB
_ENTRY = re.compile(r"([0-9a-f]{32})-([0-9]{1,20})-([0-9]{1,20})-([0-9a-f]{32})(\.[0-9a-f]{8})?")


class _CachedRange(NamedTuple):
    start: int
    stop: int
    checksum: str
    path: Path


def _digest(*parts: object) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:32]


def _checksum(key: str, start: int, data: bytes | memoryview) -> str:
    """A hash of the bytes and their place, so that sound bytes under the wrong name do not pass."""
    running = xxhash.xxh3_128(f"{key} {start} ".encode())
    running.update(data)
    return running.hexdigest()


def _blocks(nbytes: int) -> int:
    return max(1, -(-nbytes // _BLOCK_BYTES))


class _RangeLocks:
    """Makes a read wait for one that overlaps it: the sides of a diff often want the same bytes at once."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken: set[tuple[str, int, int]] = set()

    @contextmanager
    def take(self, key: str, start: int, stop: int) -> Iterator[None]:
        with self._changed:
            while any(key == other and low < stop and start < high for other, low, high in self._taken):
                self._changed.wait(0.1)
                check_cancelled()
            self._taken.add((key, start, stop))
        try:
            yield
        finally:
            with self._changed:
                self._taken.remove((key, start, stop))
                self._changed.notify_all()


_locks = PerProcess(_RangeLocks)


class DiskCache:
    """Keeps ranges of files, each known by its `identity` and its pin. Only hashes of those are stored."""

    def __init__(self, folder: Path) -> None:
        # The user's folder may hold other things, and nothing outside this one is ever deleted.
        self._root = folder.expanduser().absolute() / "ranges-1"
        self._known = PerProcess(dict[tuple[str, int], set[_CachedRange]])
        self._patience: dict[tuple[str, int], int] = {}
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._capacity = min(MOST_BYTES, shutil.disk_usage(self._root).total // 10) // _BLOCK_BYTES
        except (OSError, ValueError) as error:
            cause = getattr(error, "strerror", error)
            raise StorageError(f"cannot keep a cache in {folder}: {cause}") from None

    def knows(self, identity: str) -> bool:
        """Whether it is likely to have the start of some version of the file."""
        return os.path.isdir(self._region(identity, 0))

    def fill(
        self,
        identity: str,
        pin: FileVersion,
        offset: int,
        buffers: Sequence[memoryview],
        stop: int,
        fetch: Fetch,
    ) -> None:
        """Fill `buffers` with the bytes from `offset` to `stop`, and `fetch` only those that are not here."""

        def part(start: int, end: int) -> list[memoryview]:
            return first(after(buffers, start - offset), end - start)

        key, done, gaps = _digest(identity, pin.size, pin.version), offset, []
        with _locks().take(key, offset, stop):
            for entry in sorted(self._entries(identity, key, offset, stop), key=lambda e: (e.start, -e.stop)):
                start, end = max(done, entry.start), min(stop, entry.stop)
                if start < end and (data := self._read(key, entry)):
                    gaps.append((done, start - done))
                    scatter(memoryview(data)[start - entry.start :], part(start, end))
                    done = end
            lacking = (gap for gap in (*gaps, (done, stop - done)) if gap[1])
            for start, end, _ in merged(lacking, _SMALLEST_ISLAND - 1):
                targets = part(start, end)
                # Among several buffers, one that takes unwanted bytes may come up again and be overwritten.
                fetched = targets[0] if len(targets) == 1 else memoryview(bytearray(end - start))
                fetch(start, [fetched], end - start)
                self.keep(identity, pin, start, fetched)
                if len(targets) > 1:
                    scatter(fetched, targets)

    def keep(self, identity: str, pin: FileVersion, offset: int, data: memoryview) -> None:
        """Store these bytes, ignoring disk errors."""
        key = _digest(identity, pin.size, pin.version)
        try:
            while data:
                piece = data[: _ENTRY_BYTES - offset % _ENTRY_BYTES]
                name = f"{key}-{offset}-{offset + len(piece)}-{_checksum(key, offset, piece)}"
                self._write((folder := self._region(identity, offset // _REGION_BYTES)) / name, piece)
                self._note(key, folder, [name])
                offset, data = offset + len(piece), data[len(piece) :]
        except OSError as error:
            log.info("cannot write to the cache in %s: %s", self._root, error.strerror)

    def _region(self, identity: str, number: int) -> Path:
        return self._root / f"{_digest(identity)}-{number}"

    def _note(self, key: str, folder: Path, names: list[str]) -> None:
        for match in filter(None, map(_ENTRY.fullmatch, names)):
            if match[1] == key and not match[5]:
                entry = _CachedRange(int(match[2]), int(match[3]), match[4], folder / match[0])
                self._known().setdefault((key, entry.start // _ENTRY_BYTES), set()).add(entry)

    def _noted(self, key: str, start: int, stop: int) -> list[_CachedRange]:
        numbers = range(start // _ENTRY_BYTES, (stop - 1) // _ENTRY_BYTES + 1)
        near = (entry for number in numbers for entry in list(self._known().get((key, number), ())))
        return sorted(entry for entry in near if entry.start < stop and start < entry.stop)

    def _entries(self, identity: str, key: str, start: int, stop: int) -> list[_CachedRange]:
        """The entries in a range. A miss looks for those of other writers, though seldom in a long folder."""
        held = merged(((each.start, each.stop - each.start) for each in self._noted(key, start, stop)), 0)
        if not any(low <= start and stop <= high for low, high, _ in held):
            for number in range(start // _REGION_BYTES, (stop - 1) // _REGION_BYTES + 1):
                folder, left = self._region(identity, number), self._patience.get((key, number), 0)
                with suppress(OSError):
                    self._note(key, folder, names := [] if left else os.listdir(folder))
                    self._patience[key, number] = left - 1 if left else len(names) // 256
        return self._noted(key, start, stop)

    def _read(self, key: str, entry: _CachedRange) -> bytes | None:
        check_cancelled()
        try:
            with entry.path.open("rb") as file:
                data = file.read(_ENTRY_BYTES)
        except OSError:
            return None
        sound = len(data) == entry.stop - entry.start and _checksum(key, entry.start, data) == entry.checksum
        with suppress(OSError):
            if sound:
                os.utime(entry.path)
            else:
                log.info("the cache's entry %s is damaged: fetching its bytes again", entry.path)
                entry.path.unlink()
        return data if sound else None

    def _write(self, path: Path, data: memoryview) -> None:
        self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
        path.parent.mkdir(exist_ok=True)
        unfinished = path.with_suffix(f".{os.urandom(4).hex()}")
        try:
            unfinished.write_bytes(data)
            unfinished.replace(path)
        finally:
            unfinished.unlink(missing_ok=True)
        # Every process adds a byte here for each block that it writes, so the size tells when to make room.
        tally = self._root / "tally"
        with tally.open("ab", buffering=0) as file:
            file.write(bytes(_blocks(len(data))))
            due = file.tell() > self._capacity // 8
        if due:
            tally.unlink(missing_ok=True)
            self._trim(self._capacity * 7 // 8)

    def _trim(self, most_blocks: int) -> None:
        """Delete the least recently used entries, and what killed writers left, until the rest fit."""
        found = []
        for path in self._root.glob("*/*"):
            with suppress(OSError):
                if _ENTRY.fullmatch(path.name):
                    status = path.stat()
                    found.append((status.st_mtime_ns, _blocks(status.st_size), path))
        held = sum(blocks for _, blocks, _ in found)
        for _, blocks, path in sorted(found):
            if held <= most_blocks:
                break
            held -= blocks
            with suppress(OSError):
                path.unlink()
                path.parent.rmdir()


def cache_for(setting: object) -> DiskCache | None:
    """The cache that the `cache` argument of `open` asks for. With None, CKPTIO_CACHE decides."""
    variable = os.environ.get("CKPTIO_CACHE", "")
    named = {"": False, "0": False, "false": False, "1": True, "true": True}.get(variable.lower(), variable)
    if setting is None or (setting is True and named):
        setting = named
    if setting is False:
        return None
    if setting is True:
        return DiskCache(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "ckptio"))
    if not isinstance(setting, str | os.PathLike) or not setting or "://" in os.fspath(setting):
        raise ArgumentError("cache takes True, False, or the path of a folder on this machine")
    return DiskCache(Path(setting))
