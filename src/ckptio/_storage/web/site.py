"""Plain HTTP and HTTPS servers."""

import posixpath
import re
from abc import abstractmethod
from base64 import b64encode
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, unquote_to_bytes, urlsplit

from ckptio._core.errors import AccessDeniedError, Error, NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.log import log
from ckptio._storage.retry import MAX_BAD_REPLIES, RetryableError
from ckptio._storage.store import Location
from ckptio._storage.web.ranged import ANSWERS, WebFile, is_the_file
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.web.settings import ConnectionSettings
from ckptio._storage.web.store import WebStore

# The parameters with which S3, CloudFront, GCS and Azure sign a link. Any other may choose the file.
_SIGNING = re.compile(
    r"(x-amz-[\w-]+|x-goog-[\w-]+|awsaccesskeyid|googleaccessid|signature|expires|policy|key-pair-id"
    r"|sig|se|st|sp|sv|sr|spr|sk(oid|tid|t|e|s|v))=",
    re.IGNORECASE,
)


class RedirectingStore(WebStore):
    """A server that may redirect to where a file really is, by a link that may expire."""

    @abstractmethod
    def credentials(self) -> Mapping[str, str]:
        """The headers that only this site may see."""

    @abstractmethod
    def address(self, path: str) -> str:
        """Where to ask for the file. It may hold credentials."""

    def refusal(self, reply: Reply, url: str) -> Error:
        """The error for a status that is neither success nor overload."""
        if reply.status in (401, 403):
            return AccessDeniedError(
                f"cannot read {url}: access denied ({reply.describe()}). Check the credentials, or "
                "whether a signed link has expired"
            )
        kind = NotFoundError if reply.status in (404, 410) else StorageError
        return kind(f"cannot read {url}: {reply.describe()}")


class RedirectedFile(WebFile):
    store: RedirectingStore
    _link = ""

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        home = self.store.address(self.path)
        if self._link not in ("", home) and (reply := self._get_by_link(self._link, headers, receive)):
            return reply
        # Only the server that gave the ETag can match it.
        condition = self._condition() if self._link == home else {}
        reply = self.store.get(home, home, self.store.credentials, headers | condition, receive)
        self._link = reply.url if is_the_file(reply) else ""
        return self._answered(reply, home)

    def _get_by_link(self, link: str, headers: dict[str, str], receive: Receiver) -> Reply | None:
        """The link's reply; None if it is stale, and the file's own address must have the last word."""
        reply = self.store.get(
            link,
            self.store.address(self.path),
            self.store.credentials,
            headers | self._condition(),
            lambda reply: receive(reply) if is_the_file(reply) else None,
        )
        if is_the_file(reply) or reply.status == 416:
            return reply
        if reply.status == 412:
            raise self.changed()
        log.info("the link to %s no longer works (%s): asking for another", self.url, reply.describe())
        if self._link == link:  # or another thread has renewed it
            self._link = ""
        return None

    def _answered(self, reply: Reply, home: str) -> Reply:
        """The reply, unless it is a refusal, which is raised."""
        if reply.status in ANSWERS:
            return reply
        if reply.status == 412:
            raise self.changed()
        if isinstance(error := self.store.refusal(reply, self.url), NotFoundError):
            raise error
        raise RetryableError(error, tries=MAX_BAD_REPLIES if self._ranges_work or reply.url != home else 1)


class HttpStore(RedirectingStore):
    """A web server. Paths stay as the URL spells them, since quoting them anew can break a signature."""

    file_class = RedirectedFile

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits) -> None:
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        super().__init__(limits, ConnectionSettings(verify=options.get("verify", True)))
        self._headers = {
            **({"Authorization": f"Basic {b64encode(unquote_to_bytes(login)).decode()}"} if login else {}),
            **options.get("client_kwargs", {}).get("headers", {}),
            **options.get("headers", {}),
        }
        self._origin, self._query = f"{parts.scheme}://{host}", parts.query
        self.portable = not login and not parts.query

    def credentials(self) -> Mapping[str, str]:
        return self._headers

    def url(self, path: str) -> str:
        return self._origin + path

    def address(self, path: str) -> str:
        return self.url(path) + (f"?{self._query}" if self._query else "")

    def cache_identity(self, path: str) -> str:
        parameters = self._query.split("&")
        if any(re.match(r"(x-amz-|x-goog-)?signature=|sig=", each, re.IGNORECASE) for each in parameters):
            parameters = [each for each in parameters if not _SIGNING.match(each)]
        return f"{self.url(path)}?{'&'.join(parameters)}"

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, quote(name))

    def split(self, path: str) -> tuple[str, str]:
        folder, name = posixpath.split(path)
        return folder, unquote(name)

    def list(self, path: str) -> None:
        return None


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    return Location(HttpStore(url, options, limits), urlsplit(url).path.rstrip("/") or "/")
