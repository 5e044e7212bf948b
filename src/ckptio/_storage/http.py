"""Plain HTTP and HTTPS servers."""

import posixpath
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import urllib3

from ckptio._model.errors import AccessDeniedError, ArgumentError, Error, NotFoundError, StorageError
from ckptio._model.limits import Limits
from ckptio._storage.ranged import WebFile, WebStore, is_the_file
from ckptio._storage.retry import FEW, Fault
from ckptio._storage.store import File, Info, Location
from ckptio._storage.transport import Reply, Route

# fsspec's settings for its own caching and quoting, which have no meaning here.
_IGNORED = {
    "block_size",
    "cache_type",
    "cache_options",
    "encoded",
    "skip_instance_cache",
    "use_listings_cache",
}


def unknown_options(options: Mapping[str, Any]) -> list[str]:
    outer = options.keys() - _IGNORED - {"headers", "client_kwargs", "verify"}
    return sorted(outer | (options.get("client_kwargs", {}).keys() - {"headers", "trust_env"}))


class Site(WebStore):
    """A server that may redirect to where a file really is, by a link that may expire."""

    def __init__(self, limits: Limits, route: Route, credentials: Mapping[str, str]) -> None:
        super().__init__(limits, route)
        self.credentials = credentials

    @abstractmethod
    def address(self, path: str) -> str:
        """Where to ask for the file. It may hold credentials."""

    def new_file(self, path: str, pin: Info | None) -> File:
        return SiteFile(self, path, pin)

    def refusal(self, reply: Reply, url: str) -> Error:
        """The error for a status that is neither success nor overload."""
        if reply.status in (401, 403):
            return AccessDeniedError(
                f"cannot read {url}: access denied ({reply.describe()}). Check the credentials, or "
                "whether a signed link has expired"
            )
        kind = NotFoundError if reply.status in (404, 410) else StorageError
        return kind(f"cannot read {url}: {reply.describe()}")


class SiteFile(WebFile):
    store: Site
    _link = ""

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[Reply]:
        store = self.store
        home = store.address(self.path)
        with ExitStack() as stack:
            with self._finding_link():
                if not (link := self._link):
                    reply, final = stack.enter_context(store.get(home, home, store.credentials, headers))
                    self._link = final if is_the_file(reply) else ""
            if link:
                # Only the server that gave the ETag can match it.
                headers |= self._condition()
                reply, final = stack.enter_context(store.get(link, home, store.credentials, headers))
                if not is_the_file(reply) and self._link == link:
                    self._link = ""
            if reply.status not in (200, 206, 416):
                error = store.refusal(reply, self.url)
                # Whatever a stale link answers, the file's own address has the last word.
                if reply.status == 412 or link in ("", home):
                    self._raise_if_gone(reply, error)
                raise Fault(error, tries=FEW if self._ranges_work or final != home else 1)
            yield reply


class HttpStore(Site):
    """Paths stay as the URL spells them, since quoting them anew can break a signature."""

    def __init__(self, url: str, options: Mapping[str, Any], limits: Limits) -> None:
        if unknown := unknown_options(options):
            raise ArgumentError(f"HTTP has no storage option {unknown[0]!r}: it takes 'headers' and 'verify'")
        parts = urlsplit(url)
        login, _, host = parts.netloc.rpartition("@")
        headers = urllib3.make_headers(basic_auth=unquote(login) if login else None)
        headers |= options.get("client_kwargs", {}).get("headers", {}) | options.get("headers", {})
        super().__init__(limits, Route(verify=options.get("verify", True)), headers)
        self._origin, self._query = f"{parts.scheme}://{host}", parts.query
        self.portable = not login and not parts.query

    def url(self, path: str) -> str:
        return self._origin + path

    def address(self, path: str) -> str:
        return self.url(path) + (f"?{self._query}" if self._query else "")

    def join(self, folder: str, name: str) -> str:
        return posixpath.join(folder, quote(name))

    def split(self, path: str) -> tuple[str, str]:
        folder, name = posixpath.split(path)
        return folder, unquote(name)

    def list(self, path: str) -> None:
        return None


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    return Location(HttpStore(url, options, limits), urlsplit(url).path.rstrip("/") or "/")
