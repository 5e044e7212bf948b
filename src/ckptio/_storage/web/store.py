"""What the stores that speak HTTP have in common."""

from collections.abc import Callable, Mapping
from urllib.parse import urljoin, urlsplit

from ckptio._core.limits import Limits
from ckptio._storage.disk_cache import DiskCache, cache_for
from ckptio._storage.retry import RetryableError
from ckptio._storage.store import File, FileVersion, Store
from ckptio._storage.web.connections import pool
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.web.settings import ConnectionSettings
from ckptio._storage.web.transport import Transport

_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10


def same_host(home: str, url: str) -> bool:
    (scheme, host), (new_scheme, new_host) = urlsplit(home)[:2], urlsplit(url)[:2]
    return host.lower() == new_host.lower() and new_scheme in (scheme, "https")


def redirect_of(reply: Reply) -> str | None:
    # A bucket in another region needs another signature, not just another address.
    if reply.status not in _REDIRECTS or "x-amz-bucket-region" in reply.headers:
        return None
    try:
        return urljoin(reply.url, reply.headers["location"]) if reply.headers.get("location") else None
    except ValueError:
        raise RetryableError("the server redirects to an address that is not a valid URL", tries=1) from None


class WebStore(Store):
    cache: DiskCache | None = None
    has_packed = False
    """Whether some file has turned out to be stored with gzip encoding."""

    def __init__(self, limits: Limits, settings: ConnectionSettings) -> None:
        super().__init__(limits)
        self.transport = Transport(self, settings)

    def close(self) -> None:
        super().close()
        pool().trim()

    def file(self, path: str, pin: FileVersion | None = None) -> File:
        # A listing gives a packed file's packed size, and does not say which files those are.
        return super().file(path, None if pin and pin.modified and self.has_packed else pin)

    def use_cache(self, setting: object) -> None:
        self.cache = cache_for(setting)

    def cache_identity(self, path: str) -> str:
        """What tells this file from every other one, on any server, whoever reads it."""
        return min(self.identities(path))

    def get(
        self,
        url: str,
        home: str,
        credentials: Callable[[], Mapping[str, str]],
        headers: Mapping[str, str],
        receive: Receiver | None = None,
        *,
        stay_home: bool = False,
    ) -> Reply:
        """The reply at the end of any redirects, or with `stay_home` the first one to another host.

        Only `home`'s host gets the `credentials`.
        """
        for _ in range(_MOST_REDIRECTS):
            own = credentials() if same_host(home, url) else {}
            reply = self.transport.send("GET", url, {**own, **headers}, receive=receive)
            onward = redirect_of(reply)
            if onward is None or (stay_home and not same_host(home, onward)):
                if busy := reply.busy():
                    raise busy
                return reply
            url = onward
        raise RetryableError("the server redirects in a loop", tries=2)
