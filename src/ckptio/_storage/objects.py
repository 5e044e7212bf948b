"""What S3, GCS and Azure have in common: buckets of objects, which are listed in pages."""

import re
from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from ckptio._addresses.endpoints import endpoint_name
from ckptio._core.errors import ArgumentError, NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.process import PerProcess
from ckptio._storage.accounts import Account, connect
from ckptio._storage.refusals import StaleCredentialsError
from ckptio._storage.retry import BadReplyError, Retry
from ckptio._storage.store import FileVersion, Listing, Location, Sink, Staged
from ckptio._storage.web.store import WebStore

R = TypeVar("R")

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
    has_packed: bool = False
    """Whether it shows a file with gzip encoding."""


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
    scheme: str
    account_class: type[Account]

    def __init__(self, options: Mapping[str, Any], limits: Limits) -> None:
        super().__init__(limits, self.account_class.settings)
        self.options, self._account = options, PerProcess(list[Account])
        self.transport.settings = self.account().settings

    @classmethod
    def locate(cls, url: str, options: Mapping[str, Any], limits: Limits) -> Location:
        if not (path := url.partition("://")[2].strip("/")):
            raise ArgumentError(f"the address needs a bucket: write {cls.scheme}://bucket/key")
        return Location(cls(options, limits), path)

    def account(self) -> Any:
        if not (held := self._account()):
            retry = Retry(self, "reach", self.account_class.service)
            held[:] = [retry.run(partial(connect, self.account_class, self.options))]
        return held[0]

    def authorized(self, failure: str, send: Callable[[Any], R]) -> R:
        """Call `send` with the account. Where that is stale, call it again with new credentials."""
        try:
            return send(account := self.account())
        except StaleCredentialsError:
            try:
                is_renewed = account.renew()
            except Exception as error:
                raise account.not_authorized(failure, error) from None
        if not is_renewed:
            self._account()[:] = [connect(self.account_class, self.options, account)]
        return send(self.account())

    def retried(
        self, action: str, path: str, send: Callable[[dict[str, str]], R | None], *, cleanup: bool = False
    ) -> R:
        """Make a request until it succeeds. `send` gets the headers to add if it has a body.

        It gives None for a reply that is not the service's.
        """
        retry = Retry(self, action, self.url(path), cleanup=cleanup)

        def attempt() -> R:
            # A store that refuses an upload may hang up before its reason is read, unless we ask first.
            if (result := send({"Expect": "100-continue"} if retry.failures else {})) is None:
                service = self.account_class.service
                raise BadReplyError(f"the reply is not one of {service}'s; perhaps it is an HTML login page")
            return result

        return retry.run(attempt)

    def url(self, path: str) -> str:
        return f"{self.scheme}://{path}"

    def identities(self, path: str) -> set[str]:
        return {f"{endpoint_name(self.account().endpoint)} {self.url(path)}"}

    @abstractmethod
    def _delete(self, path: str, cleanup: bool) -> object: ...

    def delete(self, path: str, *, cleanup: bool = False) -> None:
        if bucket_and_key(path)[1]:
            with suppress(NotFoundError):
                self._delete(path, cleanup)

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        with suppress(StorageError):  # Writing must not need the right to list.
            super().clear_partial(paths, small)

    def _names_in(self, folder: str) -> Iterable[str]:
        """Only the hidden names, as the folder may hold millions of files."""
        return (name for page in self._pages(folder, "/", ".") for name in page.files)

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
            files, folders, following, packed = self._page(
                path, prefix + start, delimiter, asked := following
            )
            self.has_packed |= packed
            if following and following == asked:
                raise StorageError(
                    f"cannot list {self.url(path)}: the store gives no way to ask for the rest"
                )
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
