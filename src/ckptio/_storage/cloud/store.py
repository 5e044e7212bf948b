"""What GCS and Azure have in common: a plain HTTP API, whose requests we make ourselves."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from ckptio._core.errors import NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.process import PerProcess
from ckptio._storage.cloud.accounts import Account, connect
from ckptio._storage.objects import ObjectStore, bucket_and_key
from ckptio._storage.refusals import Reason, not_authorized, refusal
from ckptio._storage.retry import BadReplyError, Retry
from ckptio._storage.upload import Body
from ckptio._storage.web.ranged import WebFile
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.web.settings import ConnectionSettings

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


def escape(text: str, safe: str = "") -> str:
    return quote(text, safe, errors="surrogateescape")


class CloudStore(ObjectStore):
    def __init__(self, kind: type[Account], options: Mapping[str, Any], limits: Limits) -> None:
        super().__init__(limits, ConnectionSettings())
        self.account = PerProcess(partial(connect, kind, options))
        self.account()

    @abstractmethod
    def resource(self, path: str) -> str:
        """Where the API has this object."""

    @abstractmethod
    def _explain(self, reply: Reply, anonymous: bool) -> tuple[Reason | None, str]:
        """What a refusal means beyond its status, and the store's words for it, which must hold no secret."""

    def send(self, action: str, path: str, request: Request, receive: Receiver | None = None) -> Reply:
        """Send the request once. A refusal is raised."""
        account, failure, body = self.account(), f"cannot {action} {self.url(path)}", request.body
        given = {name: value for name, value in request.query.items() if value}
        query = "&".join(filter(None, (urlencode(given, quote_via=quote, errors="replace"), account.query())))
        url = f"{account.endpoint}/{request.resource}?{query}".removesuffix("?")
        headers = {**request.headers, **({"Content-Length": str(body.size)} if body else {})}

        def authorize() -> Mapping[str, str]:
            try:
                return account.authorize(request.method, url, headers)
            except account.network_errors:
                raise BadReplyError("the service that gives the credentials does not answer") from None
            except Exception as error:
                raise not_authorized(failure, error) from None

        if request.method == "GET":
            reply = self.get(url, url, authorize, headers, receive)
        else:
            reply = self.transport.send(request.method, url, {**headers, **authorize()}, body)
        if reply.status < 300 or (receive and reply.status == 416):
            return reply
        anonymous = account.anonymous
        raise reply.busy() or refusal(failure, reply, *self._explain(reply, anonymous), anonymous=anonymous)

    def call(
        self, action: str, path: str, request: Request, parse: Callable[[Reply], R], *, cleanup: bool = False
    ) -> R:
        """Send the request until it succeeds, and `parse` the reply."""
        retry = Retry(self, action, self.url(path), cleanup=cleanup)

        def attempt() -> R:
            if request.body:
                request.body.seek(0)
                if retry.failures:
                    # Unless we ask first, a store that refuses an upload may hang up on us with no reason.
                    request.headers = {**request.headers, "Expect": "100-continue"}
            reply = self.send(action, path, request)
            try:
                return parse(reply)
            except (ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError):
                service = self.account().service
                raise BadReplyError(
                    f"the reply is not one of {service}'s; perhaps it is an HTML login page"
                ) from None

        return retry.run(attempt)

    def delete(self, path: str, *, cleanup: bool = False) -> None:
        if bucket_and_key(path)[1]:
            with suppress(NotFoundError):
                self.call("delete", path, Request("DELETE", self.resource(path)), id, cleanup=cleanup)

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        # Writing must not need the right to list.
        with suppress(StorageError):
            super().clear_partial(paths, small)

    def _names_in(self, folder: str) -> Iterable[str]:
        """Only the hidden names, as the folder may hold millions of files."""
        return (name for page in self._pages(folder, "/", ".") for name in page.files)


class CloudFile(WebFile):
    store: CloudStore

    @abstractmethod
    def _request(self, byte_range: str) -> Request:
        """The request for a range, of the pinned version if there is a pin yet."""

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        if not bucket_and_key(self.path)[1]:
            raise NotFoundError(f"cannot read {self.url}: it is a folder")
        return self.store.send("read", self.path, self._request(headers["Range"]), receive)

    def _read_head(self) -> bytes:
        pinned, head = self._pin is not None, super()._read_head()
        if pinned or (self.size and self.pin.version):
            return head
        # An empty object has no range, so the reply told neither its version nor whether it marks a folder.
        self._pin = None
        self._pin = self.store.describe(self.path).info
        self._validator = self._pin.version
        return super()._read_head()
