"""What GCS and Azure have in common: buckets of objects, behind a plain HTTP API."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote, urlencode

from ckptio._core.errors import NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.process import PerProcess
from ckptio._storage.cloud.accounts import Account, connect
from ckptio._storage.cloud.errors import CredentialsError, Reason, not_authorized, refusal
from ckptio._storage.retry import BadReplyError, Retry, RetryableError
from ckptio._storage.store import PARTIAL_SUFFIX, Conflict, Info, Listing
from ckptio._storage.upload import Body
from ckptio._storage.web.ranged import WebFile
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.web.settings import ConnectionSettings
from ckptio._storage.web.store import WebStore
from ckptio._storage.workers import CONNECTIONS, parallel_map

R = TypeVar("R")

WRITER_KEY = "ckptio_upload"
"""The entry in an object's metadata that names the upload which made it."""


@dataclass
class Request:
    method: str
    resource: str
    """The quoted path below the endpoint."""
    query: Mapping[str, str] = field(default_factory=dict)
    """Empty values are left out."""
    headers: Mapping[str, str] = field(default_factory=dict)
    body: Body | None = None


class StoredObject(NamedTuple):
    info: Info
    writer: str
    etag: str


class Page(NamedTuple):
    """Part of a listing, with whole keys."""

    files: dict[str, Info]
    folders: list[str]
    following: str
    """What asks for the next page; empty after the last."""


def bucket_and_key(path: str) -> tuple[str, str]:
    bucket, _, key = path.partition("/")
    return bucket, key


def escape(text: str, safe: str = "") -> str:
    return quote(text, safe, errors="surrogateescape")


def flatten(options: Mapping[str, Any], schemes: Iterable[str]) -> dict[str, Any]:
    """fsspec also takes a filesystem's options in a dict under its scheme."""
    nested = [scheme for scheme in schemes if isinstance(options.get(scheme), Mapping)]
    inner = {name: value for scheme in nested for name, value in options[scheme].items()}
    return inner | {name: value for name, value in options.items() if name not in nested}


def _stem(partial_path: str) -> str:
    """The part of a temporary name that is the same for every writer of a file."""
    return partial_path.removesuffix(PARTIAL_SUFFIX).rpartition(".")[0]


class CloudStore(WebStore):
    """Paths are `bucket/key`, taken literally. Azure calls a bucket a container."""

    def __init__(self, kind: type[Account], options: Mapping[str, Any], limits: Limits) -> None:
        super().__init__(limits, ConnectionSettings())
        self.account = PerProcess(partial(connect, kind, options))
        self.account()

    @abstractmethod
    def resource(self, path: str) -> str:
        """Where the API has this object."""

    @abstractmethod
    def describe(self, path: str) -> StoredObject:
        """What is there now, by one request that reads no data."""

    @abstractmethod
    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page: ...

    @abstractmethod
    def _explain(self, reply: Reply) -> tuple[Reason | None, str]:
        """What a refusal means beyond its status, and the store's words for it, which must hold no secret."""

    def cache_identity(self, path: str) -> str:
        return f"{self.account().endpoint} {path}"

    def send(self, action: str, path: str, request: Request, receive: Receiver | None = None) -> Reply:
        """One attempt. A refusal is raised."""
        account, failure, body = self.account(), f"cannot {action} {self.url(path)}", request.body
        given = {name: value for name, value in request.query.items() if value}
        query = "&".join(filter(None, (urlencode(given, quote_via=quote, errors="replace"), account.query())))
        url = f"{account.endpoint}/{request.resource}?{query}".removesuffix("?")
        headers = {**request.headers, **({"Content-Length": str(body.size)} if body else {})}
        authorize = partial(account.authorize, request.method, url, headers)
        try:
            if request.method == "GET":
                reply = self.get(url, url, authorize, headers, receive)
            else:
                reply = self.transport.send(request.method, url, {**headers, **authorize()}, body)
                reply.raise_if_busy()
        except CredentialsError as error:
            raise not_authorized(failure, error) from None
        if reply.status < 300 or (receive and reply.status == 416):
            return reply
        raise refusal(failure, reply, *self._explain(reply), anonymous=account.anonymous)

    def call(
        self, action: str, path: str, request: Request, parse: Callable[[Reply], R], *, cleanup: bool = False
    ) -> R:
        """A `cleanup` follows a failure, so it must not wait long for a store that is down."""

        def attempt() -> R:
            if request.body:
                request.body.seek(0)
            try:
                reply = self.send(action, path, request)
            except RetryableError as fault:
                if request.body:
                    # Unless we ask first, a store that refuses an upload may hang up on us with no reason.
                    request.headers = {**request.headers, "Expect": "100-continue"}
                raise RetryableError(fault.cause, tries=2) if cleanup else fault from None
            try:
                return parse(reply)
            except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError):
                service = self.account().service
                raise BadReplyError(
                    f"the reply is not one of {service}'s; perhaps it is an HTML login page"
                ) from None

        return Retry(self, action, self.url(path)).run(attempt)

    def _pages(self, path: str, delimiter: str, start: str = "") -> Iterator[Page]:
        """Of the names in a folder that begin with `start`, as paths from that folder."""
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

    def walk(self, path: str) -> Iterator[tuple[str, Info]]:
        for page in self._pages(path, ""):
            yield from page.files.items()

    def check_writable(self, path: str) -> None:
        pass

    def delete(self, path: str, *, cleanup: bool = False) -> None:
        if bucket_and_key(path)[1]:
            with suppress(NotFoundError):
                self.call("delete", path, Request("DELETE", self.resource(path)), id, cleanup=cleanup)

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        """A killed upload may have left thousands of parts, in a folder of millions of files."""
        stems = {_stem(self.partial_path(path)) for path in (*paths, *small)}
        # Writing must not need the right to list.
        with suppress(StorageError):
            hidden = [
                self.join(folder, name)
                for folder in {self.split(stem)[0] for stem in stems}
                for page in self._pages(folder, "/", ".")
                for name in page.files
            ]
            left = [path for path in hidden if path.endswith(PARTIAL_SUFFIX) and _stem(path) in stems]
            parallel_map(self.delete, left, CONNECTIONS)


class CloudFile(WebFile):
    store: CloudStore

    @abstractmethod
    def _request(self, byte_range: str) -> Request:
        """For a range of the pinned version, if there is a pin yet."""

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        if not bucket_and_key(self.path)[1]:
            raise NotFoundError(f"cannot read {self.url}: it is a folder")
        try:
            return self.store.send("read", self.path, self._request(headers["Range"]), receive)
        except Conflict:
            raise self.changed() from None
        except NotFoundError as error:
            raise self.changed("was deleted") if self._pin else error from None

    def _read_head(self) -> bytes:
        pinned, head = self._pin is not None, super()._read_head()
        if pinned or (self.size and self.pin.version):
            return head
        # An empty object has no range, so the reply told neither its version nor whether it marks a folder.
        self._pin = None
        self._pin = self.store.describe(self.path).info
        self._validator = self._pin.version
        return super()._read_head()
