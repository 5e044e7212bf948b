"""Plain HTTP and HTTPS servers."""

import posixpath
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote, unquote, urlsplit

import urllib3

from ckptio._model.errors import ArgumentError
from ckptio._model.limits import Limits
from ckptio._storage.ranged import WebStore
from ckptio._storage.store import Location
from ckptio._storage.transport import Route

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


class HttpStore(WebStore):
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
