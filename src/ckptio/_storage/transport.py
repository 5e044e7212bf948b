"""One HTTP exchange on urllib3: no retries, no redirects, no decoding."""

import http.client
import os
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
from urllib.parse import unquote, urlsplit
from urllib.request import getproxies, proxy_bypass

import urllib3
from urllib3.connection import HTTPConnection, HTTPSConnection

from ckptio._model.sizes import KIB, MIB
from ckptio._storage.redact import redact
from ckptio._storage.retry import Fault
from ckptio._storage.store import Store
from ckptio._storage.tls import tls_context
from ckptio._storage.watchdog import Watch, guard

# A connection that moves less than this in `Limits.stall_seconds` has stalled.
LEAST_PROGRESS = 4 * KIB
_NETWORK_ERRORS = (urllib3.exceptions.HTTPError, http.client.HTTPException, OSError)


@dataclass(frozen=True)
class Route:
    """How to reach a host. Unset fields come from the usual environment variables."""

    verify: bool | str = True
    client_cert: str | tuple[str, str] | None = None
    proxies: tuple[tuple[str, str], ...] = ()


class _Guarded(HTTPConnection):
    def getresponse(self) -> Any:
        guard(self.sock)
        return super().getresponse()


class _GuardedTls(_Guarded, HTTPSConnection):
    pass


class _Pool(urllib3.HTTPConnectionPool):
    ConnectionCls = _Guarded


class _TlsPool(urllib3.HTTPSConnectionPool):
    ConnectionCls = _GuardedTls


@cache
def _manager(tls: tuple[Any, ...], proxy: str | None, process: int) -> urllib3.PoolManager:
    """Connections are shared between checkpoints, but never with a forked child."""
    options: dict[str, Any] = {"num_pools": 32, "maxsize": 256}
    if tls:
        context = tls_context(*tls)
        options |= {"ssl_context": context, "cert_reqs": context.verify_mode}
    if proxy is None:
        manager = urllib3.PoolManager(**options)
    else:
        proxy = proxy if "://" in proxy else f"http://{proxy}"
        login = urllib3.util.parse_url(proxy).auth
        headers = urllib3.make_headers(proxy_basic_auth=unquote(login) if login else None)
        manager = urllib3.ProxyManager(proxy, proxy_headers=headers, **options)
    manager.pool_classes_by_scheme = {"http": _Pool, "https": _TlsPool}
    return manager


class Reply:
    def __init__(self, response: Any, watch: Watch, store: Store) -> None:
        self.status: int = response.status
        self.headers: Mapping[str, str] = response.headers
        self.received = 0
        # urllib3's own readinto copies everything through a temporary; the response beneath it does not.
        self._body: http.client.HTTPResponse = response._fp
        self._watch, self._store = watch, store
        self._step = self._due = LEAST_PROGRESS
        self._began = self._step_began = time.monotonic()

    @property
    def finished(self) -> bool:
        return self._body.isclosed() and not self._body.length and not self._watch.fired

    @property
    def stalled(self) -> bool:
        return self._watch.fired or time.monotonic() - self._step_began >= self._watch.seconds

    @property
    def flowing_seconds(self) -> float:
        """For how long the body came at a healthy rate."""
        return self._step_began - self._began

    @property
    def length(self) -> int | None:
        text = self.headers.get("Content-Length", "")
        return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else None

    def _next_step(self) -> None:
        """Feed the watch, and ask next for what should take a small part of its patience."""
        now = time.monotonic()
        affordable = self._step * self._watch.seconds / 50 / max(now - self._step_began, 1e-6)
        self._step = self._due = int(max(LEAST_PROGRESS, min(affordable, 16 * self._step, 4 * MIB)))
        self._step_began = now
        self._watch.feed()

    def read_into(self, buffers: Sequence[memoryview], most: int) -> int:
        """Read until `most` bytes have come, the buffers are full or the body ends."""
        start = self.received
        try:
            for buffer in buffers:
                while buffer and (left := start + most - self.received):
                    count = self._body.readinto(buffer[: min(self._due, left)])
                    if not count:
                        return self.received - start
                    self.received += count
                    self._due -= count
                    buffer = buffer[count:]
                    if not self._due:
                        self._next_step()
            return self.received - start
        finally:
            self._store.count(nbytes=self.received - start)

    def pieces(self) -> Iterator[memoryview]:
        """The whole body, or a `Fault`."""
        size = min(MIB, self.length or MIB)
        while count := self.read_into([buffer := memoryview(bytearray(size))], size):
            yield buffer[:count]
        if self._watch.fired or self.received < (self.length or 0):
            raise self.broke_off()

    def broke_off(self) -> Fault:
        return _stalled(self._watch) if self._watch.fired else Fault("the connection broke off in mid-reply")

    def text(self) -> str:
        """The start of an error's body."""
        buffer = bytearray(LEAST_PROGRESS)
        return buffer[: self.read_into([memoryview(buffer)], len(buffer))].decode(errors="replace")

    def describe(self) -> str:
        return _describe(self.status)

    def raise_if_busy(self) -> None:
        if fault := busy(self.status, self.headers):
            raise fault


def _describe(status: int) -> str:
    return f"HTTP {status} {http.client.responses.get(status, '')}".strip()


def busy(status: int, headers: Mapping[str, str]) -> Fault | None:
    """The fault, if the status says to come back later."""
    if status not in (408, 425, 429) and (status < 500 or status in (501, 507)):
        return None
    wait = 0.0
    with suppress(urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        wait = urllib3.Retry().parse_retry_after(headers.get("retry-after", "0"))
    reset = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", "")) if status == 429 else None
    wait = max(wait, int(reset[1])) if reset else wait
    return Fault(f"the server answers {_describe(status)}", wait=wait, rate_limit=bool(reset))


def _stalled(watch: Watch) -> Fault:
    return Fault(f"the server stalled, sending next to nothing for {watch.seconds:g} s")


class Transport:
    def __init__(self, store: Store, route: Route) -> None:
        self._store, self._route = store, route
        self._managers: dict[tuple[str, str], urllib3.PoolManager] = {}
        self._reached = False

    def _manager_for(self, url: str) -> urllib3.PoolManager:
        scheme, host = key = urlsplit(url)[:2]
        if key not in self._managers:
            route = self._route
            proxy = dict(route.proxies).get(scheme) or (
                None if proxy_bypass(host) else getproxies().get(scheme)
            )
            verify = route.verify
            if verify is True:
                verify = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE") or True
            tls = (verify, route.client_cert) if scheme == "https" else ()
            self._managers[key] = _manager(tls, proxy, os.getpid())
        return self._managers[key]

    @contextmanager
    def exchange(
        self, method: str, url: str, headers: Mapping[str, str], body: Iterable[memoryview] | None = None
    ) -> Iterator[Reply]:
        """Network failures, in the request or in the block, come out as `Fault`."""
        # An upload's reply also waits for the socket's buffers to drain.
        seconds = self._store.limits.stall_seconds * (1 if body is None else 2)
        headers = {"User-Agent": "ckptio", **headers, "Accept-Encoding": "identity"}
        watch = Watch(self._store, seconds)
        response = reply = None
        self._store.count(requests=1)
        try:
            with watch:
                response = self._manager_for(url).urlopen(
                    method,
                    url,
                    headers=headers,
                    body=body,
                    # The watch must bite first, since a socket's timeout loses what was read.
                    timeout=urllib3.Timeout(connect=seconds, read=2 * seconds + 1),
                    retries=False,
                    redirect=False,
                    preload_content=False,
                    decode_content=False,
                )
                self._reached = True
                if watch.fired:  # its headers may end anywhere
                    raise _stalled(watch)
                yield (reply := Reply(response, watch, self._store))
        except (*_NETWORK_ERRORS, ValueError) as error:
            raise self._fault(error, watch) from None
        finally:
            if response is not None:
                if reply is None or not reply.finished:
                    response.close()
                response.release_conn()

    def _fault(self, error: Exception, watch: Watch) -> Fault:
        errors = urllib3.exceptions
        cause = redact(re.sub(r"^(<.*?>|\w+\(host=.*?\)): ", "", str(error))) or type(error).__name__
        if isinstance(error, errors.NewConnectionError | errors.ProxyError | errors.ConnectTimeoutError):
            # A host that has never answered is more likely mistyped than briefly down.
            return Fault(f"no connection ({cause})", tries=0 if self._reached else 3)
        if watch.fired or isinstance(error, TimeoutError | errors.TimeoutError):
            return _stalled(watch)
        if isinstance(error, errors.LocationValueError):
            return Fault("the address is not a valid URL", tries=1)
        if isinstance(error, errors.SSLError) and not self._reached:
            return Fault(f"TLS failed ({cause}). For a private authority, set SSL_CERT_FILE", tries=3)
        if isinstance(error, ValueError) and not isinstance(error, errors.HTTPError):
            # Its text may quote a header, which may be a token.
            return Fault("a header of the request or the reply is malformed", tries=2)
        return Fault(f"the connection failed ({cause})")
