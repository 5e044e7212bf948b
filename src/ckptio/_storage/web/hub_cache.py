"""What the Hugging Face libraries have already downloaded. ckptio reads it, and never writes there."""

import hashlib
import os
import re
from contextlib import suppress
from pathlib import Path

from huggingface_hub import _CACHED_NO_EXIST, constants, try_to_load_from_cache

from ckptio._core.errors import StorageError
from ckptio._core.limits import Limits
from ckptio._core.process import process_lock
from ckptio._core.sizes import MIB
from ckptio._storage.local import LocalStore
from ckptio._storage.store import is_relative

# SHA-256 for a large file, and git's SHA-1 for any other.
_DIGEST = re.compile(r"[0-9a-f]{64}|[0-9a-f]{40}")

_sound: set[tuple[object, ...]] = set()
"""The blobs that this process has checked. A worker opens one anew for each shard that it writes."""


class Download:
    """One downloaded file, with the hash that it should have, if that is known."""

    def __init__(self, path: str, digest: str, limits: Limits) -> None:
        self.file = LocalStore(limits).file(path)
        self.size, self._digest, self._read = self.file.size, digest, 0
        self._key = path, digest, self.file.pin, os.stat(path).st_ctime_ns
        self._is_damaged, self._lock = False, process_lock()

    def count(self, length: int) -> int:
        """Note a read, and return how much has been read so far."""
        self._read += length
        return self._read

    def _hash(self) -> str:
        is_gits = len(self._digest) == 40
        running = (
            hashlib.sha1(b"blob %d\0" % self.size, usedforsecurity=False) if is_gits else hashlib.sha256()
        )
        buffer = memoryview(bytearray(min(MIB, self.size)))
        for offset in range(0, self.size, MIB):
            self.file.read_into(offset, [piece := buffer[: self.size - offset]])
            running.update(piece)
        return running.hexdigest()

    def is_sound(self) -> bool:
        """Whether it has its hash. The first call reads all of it."""
        with self._lock():
            if _DIGEST.fullmatch(self._digest) and not (self._is_damaged or self._key in _sound):
                self._is_damaged = self._hash() != self._digest
                _sound.update(() if self._is_damaged else [self._key])
            return not self._is_damaged


class HubCache:
    """One repo's folder. huggingface_hub finds its files, but has no call that lists just one repo."""

    def __init__(self, kind: str, repo: str) -> None:
        self._kind, self._repo, self._name = kind[:-1], repo, "--".join([kind, *repo.split("/")])

    def _look_up(self, commit: str, name: str) -> object:
        if not is_relative(name):
            return None
        return try_to_load_from_cache(self._repo, name, revision=commit, repo_type=self._kind)

    def _path(self, *parts: str) -> Path:
        return Path(constants.HF_HUB_CACHE, self._name, *parts)

    def commit_of(self, revision: str) -> str:
        """What the revision was when it was last downloaded; empty if it never was."""
        with suppress(OSError, ValueError):
            return self._path("refs", revision).read_text().strip() if is_relative(revision) else ""
        return ""

    def find(self, commit: str, name: str, digest: str | None, limits: Limits) -> Download | None:
        """The file, if it is there. Without the Hub's `digest`, the name of its blob serves as that."""
        if isinstance(path := self._look_up(commit, name), str):
            with suppress(OSError, StorageError):
                # That blob may itself be a link, to one that is named by another kind of hash.
                blob = Path(path).readlink().name if os.path.islink(path) else ""
                return Download(os.path.realpath(path), digest or blob, limits)
        return None

    def lacks(self, commit: str, name: str) -> bool:
        """Whether the Hub is known to have no such file at that commit."""
        return self._look_up(commit, name) is _CACHED_NO_EXIST

    def sizes(self, commit: str) -> dict[str, int | None]:
        root = self._path("snapshots", commit)
        with suppress(OSError):
            files = filter(Path.is_file, root.rglob("*"))
            return {path.relative_to(root).as_posix(): path.stat().st_size for path in files}
        return {}
