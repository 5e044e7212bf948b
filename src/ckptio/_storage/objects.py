"""What S3, GCS and Azure have in common: buckets of objects, which are listed in pages."""

import re
from abc import abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

from ckptio._storage.store import FileVersion, Listing, Sink, Staged
from ckptio._storage.web.store import WebStore

# The ARN of one of S3's access points stands for a bucket, and has slashes of its own.
_ARN = re.compile(
    r"(arn:(?:[^:/]*:){4}(?:outpost[/:][^/:]+[/:])?(?:accesspoint|bucket)[/:][^/]+)/?(.*)", re.S
)


class StoredObject(NamedTuple):
    info: FileVersion
    writer: str
    """The upload that made it, as its metadata says; empty if it names none."""
    etag: str = ""


class Page(NamedTuple):
    """Part of a listing, with whole keys."""

    files: dict[str, FileVersion]
    folders: list[str]
    following: str
    """What asks for the next page; empty after the last."""


def bucket_and_key(path: str) -> tuple[str, str]:
    if arn := _ARN.fullmatch(path):
        return arn[1], arn[2]
    bucket, _, key = path.partition("/")
    return bucket, key


def quoted_etag(etag: str) -> str:
    """The ETag in quotes, as headers give it. Some listings give it bare."""
    bare = etag.strip('"')
    return bare and f'"{bare}"'


class ResumableSink(Sink):
    @abstractmethod
    def resume(self, staged: Staged) -> None:
        """Become the sink that has `staged` this."""


class ObjectStore(WebStore):
    """Paths are `bucket/key`, taken literally. Azure calls a bucket a container."""

    writable = True
    stages_in_files = False

    @abstractmethod
    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> ResumableSink: ...

    def resume(self, path: str, staged: Staged, *, fsync: bool) -> Sink:
        upload = self.create(path, size=staged.size, memory=0, fsync=fsync)
        upload.resume(staged)
        return upload

    @abstractmethod
    def describe(self, path: str) -> StoredObject:
        """What is there now, by one request that reads no data."""

    @abstractmethod
    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page: ...

    def _pages(self, path: str, delimiter: str, start: str = "") -> Iterator[Page]:
        """List the names in a folder that begin with `start`, as paths from that folder."""
        key, following = bucket_and_key(path)[1], ""
        prefix = f"{key}/" if key else ""
        while True:
            files, folders, following = self._page(path, prefix + start, delimiter, following)
            yield Page(
                {name[len(prefix) :]: info for name, info in files.items() if not name.endswith("/")},
                [name for each in folders if (name := each[len(prefix) :].removesuffix("/"))],
                following,
            )
            if not following:
                return

    def list(self, path: str) -> Listing:
        pages = [*self._pages(path, "/")]
        files = {name: info for page in pages for name, info in page.files.items()}
        return Listing(files, sorted({name for page in pages for name in page.folders}))

    def walk(self, path: str) -> Iterator[tuple[str, FileVersion]]:
        for page in self._pages(path, ""):
            yield from page.files.items()
