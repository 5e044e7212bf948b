"""What GCS and Azure have in common: a plain HTTP API, whose requests we make ourselves."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

from ckptio._core.errors import NotFoundError
from ckptio._storage.accounts import Account
from ckptio._storage.objects import ObjectStore, bucket_and_key
from ckptio._storage.refusals import Reason, refusal
from ckptio._storage.upload import Body
from ckptio._storage.web.ranged import WebFile
from ckptio._storage.web.reply import Receiver, Reply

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


class CloudAccount(Account):
    """One that gcsfs or adlfs works out."""

    # We run nothing on the filesystem's event loop, and fsspec's own cache overlooks the variables.
    forced: Mapping[str, Any] = {"asynchronous": False, "loop": None, "skip_instance_cache": True}

    @abstractmethod
    def query(self) -> str:
        """What every URL must carry. It may be a secret."""

    @abstractmethod
    def authorize(self, method: str, url: str, headers: Mapping[str, str]) -> Mapping[str, str]:
        """The headers to add to this request. It renews a token that is about to expire."""


class CloudStore(ObjectStore):
    @abstractmethod
    def resource(self, path: str) -> str:
        """Where the API has this object."""

    @abstractmethod
    def _explain(self, reply: Reply, anonymous: bool) -> tuple[Reason | None, str]:
        """What a refusal means beyond its status, and the store's words for it, which must hold no secret."""

    def send(self, action: str, path: str, request: Request, receive: Receiver | None = None) -> Reply:
        """Send the request once. A refusal is raised."""
        failure = f"cannot {action} {self.url(path)}"
        return self.authorized(failure, partial(self._send, failure, request, receive))

    def _send(self, failure: str, request: Request, receive: Receiver | None, account: CloudAccount) -> Reply:
        if body := request.body:
            body.seek(0)
        given = {name: value for name, value in request.query.items() if value}
        query = "&".join(filter(None, (urlencode(given, quote_via=quote, errors="replace"), account.query())))
        url = f"{account.endpoint}/{request.resource}?{query}".removesuffix("?")
        headers = {**request.headers, **({"Content-Length": str(body.size)} if body else {})}

        def authorize() -> Mapping[str, str]:
            try:
                return account.authorize(request.method, url, headers)
            except Exception as error:
                raise account.not_authorized(failure, error) from None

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

        def attempt(headers: dict[str, str]) -> R | None:
            asking = replace(request, headers={**request.headers, **headers}) if request.body else request
            reply = self.send(action, path, asking)
            with suppress(ValueError, LookupError, TypeError, AttributeError, SyntaxError, RecursionError):
                return parse(reply)
            return None

        return self.retried(action, path, attempt, cleanup=cleanup)

    def _delete(self, path: str, cleanup: bool) -> object:
        return self.call("delete", path, Request("DELETE", self.resource(path)), id, cleanup=cleanup)


class CloudFile(WebFile):
    store: CloudStore

    @abstractmethod
    def _request(self, headers: dict[str, str]) -> Request:
        """The request for a range, of the pinned version if there is a pin yet."""

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        if not bucket_and_key(self.path)[1]:
            raise NotFoundError(f"cannot read {self.url}: it is a folder")
        return self.store.send("read", self.path, self._request(headers), receive)

    def _read_head(self) -> bytes:
        pinned, head = self._pin is not None, super()._read_head()
        if pinned or (self.size and self.pin.version):
            return head
        # An empty object has no range, so the reply told neither its version nor whether it marks a folder.
        self._pin = None
        self._pin = self.store.describe(self.path).info
        self._validator = self._pin.version
        return super()._read_head()
