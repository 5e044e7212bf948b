"""One HTTP exchange on libcurl: no retries, no redirects, no decoding."""

import re
import string
from collections.abc import Mapping
from typing import Protocol
from urllib.parse import quote, urlsplit

import pycurl

from ckptio._addresses import endpoints
from ckptio._addresses.redact import redact
from ckptio._core.process import PerProcess
from ckptio._core.sizes import KIB
from ckptio._storage.retry import BadReplyError, RetryableError
from ckptio._storage.store import Store
from ckptio._storage.web.connections import pool
from ckptio._storage.web.reply import Receiver, Reply, broke_off
from ckptio._storage.web.settings import ConnectionSettings, CurlOptions
from ckptio._storage.web.transfer import Transfer, Unwanted

# A connection that moves less than this in `Limits.stall_seconds` has stalled.
LEAST_PROGRESS = 4 * KIB
# pycurl has no names for these of libcurl, and takes their numbers.
_SUPPRESS_CONNECT_HEADERS, _REVOKE_BEST_EFFORT = 265, 8

_COMMON: CurlOptions = (
    # A redirect must not lead to file:// or to any other of libcurl's protocols.
    (pycurl.PROTOCOLS, pycurl.PROTO_HTTP | pycurl.PROTO_HTTPS),
    # Each connection carries one large body at a time, which HTTP/2's flow control would only slow.
    (pycurl.HTTP_VERSION, pycurl.CURL_HTTP_VERSION_1_1),
    # In an object's key, ".." is part of the name.
    (pycurl.PATH_AS_IS, 1),
    # A proxy's own reply must not pass for the server's.
    (_SUPPRESS_CONNECT_HEADERS, 1),
    # Windows would refuse a private authority for having no list of revoked certificates.
    (pycurl.SSL_OPTIONS, _REVOKE_BEST_EFFORT),
    (pycurl.NOSIGNAL, 1),
    (pycurl.NOPROGRESS, 0),
    (pycurl.BUFFERSIZE, 512 * KIB),
    (pycurl.UPLOAD_BUFFERSIZE, 256 * KIB),
)
_NO_CONNECTION = (
    pycurl.E_COULDNT_RESOLVE_PROXY,
    pycurl.E_COULDNT_RESOLVE_HOST,
    pycurl.E_COULDNT_CONNECT,
    pycurl.E_OPERATION_TIMEDOUT,
)
_NO_TRUST = (pycurl.E_PEER_FAILED_VERIFICATION, pycurl.E_SSL_CACERT_BADFILE, pycurl.E_SSL_CERTPROBLEM)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes | memoryview: ...


def _ascii(url: str) -> str:
    """Quote what cannot stand in a request. The rest stays as it is, since a signature may cover it."""
    parts = urlsplit(url)
    url = parts._replace(netloc=parts.netloc.encode("idna").decode()).geturl() if not url.isascii() else url
    return quote(url, safe=string.punctuation, errors="surrogateescape")


def _header_lines(headers: Mapping[str, str]) -> list[bytes]:
    # With no value, libcurl leaves out the Expect that it would add to an upload at the cost of a round trip.
    lines = {"user-agent": "User-Agent: ckptio", "expect": "Expect:"}
    for name, value in {**headers, "Accept-Encoding": "identity"}.items():
        lines[name.lower()] = f"{name};" if value == "" else f"{name}: {value}"
    if any(re.search(r"[\0\r\n]|[^\0-\xff]", line) for line in lines.values()):
        # The message must not quote it, as it may be a token.
        raise RetryableError("a header of the request is malformed", tries=1)
    return [line.encode("latin-1") for line in lines.values()]


def _explain(error: pycurl.error, origin: str, reply: Reply) -> RetryableError:
    code, cause = error.args[0], redact(error.args[1])
    if code == pycurl.E_BAD_CONTENT_ENCODING:
        return BadReplyError(f"the server encodes its reply ({cause})")
    if reply.status:
        return broke_off()
    if code in (pycurl.E_URL_MALFORMAT, pycurl.E_UNSUPPORTED_PROTOCOL) and "HTTP/" not in cause:
        return RetryableError("the address is not a valid HTTP URL", tries=1)
    # A host that has never answered is more likely mistyped than briefly down.
    tries = 0 if origin in endpoints.reached else 3
    if code in _NO_TRUST:
        advice = (
            "For a private authority, name its certificate in SSL_CERT_FILE, or REQUESTS_CA_BUNDLE if set"
        )
        return RetryableError(f"TLS failed ({cause}). {advice}", tries=3)
    if code == pycurl.E_SSL_CONNECT_ERROR:
        return RetryableError(f"TLS failed ({cause})", tries=tries)
    if code in _NO_CONNECTION or "CONNECT" in cause:
        return RetryableError(f"no connection ({cause})", tries=tries)
    return RetryableError(f"the connection failed ({cause})")


class Transport:
    def __init__(self, store: Store, settings: ConnectionSettings) -> None:
        self._store, self.settings = store, settings
        # Another machine has proxies and certificates of its own.
        self._options = PerProcess(dict[str, CurlOptions])

    def send(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: Readable | None = None,
        *,
        receive: Receiver | None = None,
        slow: bool = False,
    ) -> Reply:
        """The whole reply, whatever its status. A failure of the network is a `RetryableError`.

        A `body` needs a Content-Length, or goes in chunks. `slow` is for a request that the store works on
        before it answers, sending at most some spaces meanwhile.
        """
        try:
            origin, address = endpoints.origin(url), _ascii(url)
        except ValueError:
            raise RetryableError("the address is not a valid HTTP URL", tries=1) from None
        if origin not in (options := self._options()):
            options[origin] = _COMMON + self.settings.curl_options(origin)
        stall_seconds = self._store.limits.stall_seconds
        # An upload's reply also waits for the socket's buffers to drain.
        seconds = stall_seconds * (2 if slow or body is not None else 1)
        transfer = Transfer(self._store, url, receive, seconds, 1 if slow else LEAST_PROGRESS)
        reply, lines = transfer.reply, _header_lines(headers)
        self._store.count(requests=1)

        def perform(curl: pycurl.Curl) -> None:
            for option, value in options[origin]:
                curl.setopt(option, value)
            transfer.start()
            curl.setopt(pycurl.URL, address)
            curl.setopt(pycurl.CUSTOMREQUEST, method)
            curl.setopt(pycurl.HTTPHEADER, lines)
            curl.setopt(pycurl.NOBODY, method == "HEAD")
            curl.setopt(pycurl.CONNECTTIMEOUT_MS, int(1000 * stall_seconds))
            curl.setopt(pycurl.XFERINFOFUNCTION, transfer.on_progress)
            curl.setopt(pycurl.HEADERFUNCTION, transfer.on_header)
            curl.setopt(pycurl.WRITEFUNCTION, transfer.on_body, use_memoryview=True)
            if body is not None:
                curl.setopt(pycurl.UPLOAD, 1)
                curl.setopt(pycurl.INFILESIZE_LARGE, int(headers.get("Content-Length", -1)))
                curl.setopt(pycurl.READFUNCTION, body.read)
            try:
                curl.perform()
            except pycurl.error as error:
                # A store may refuse an upload and hang up while we are still sending.
                if not isinstance(transfer.error, Unwanted) and (transfer.error or reply.status < 300):
                    raise transfer.error or _explain(error, origin, reply) from None
            finally:
                transfer.end()
                transfer.error = None  # its traceback leads back to the transfer
                if reply.status:
                    endpoints.reached.add(origin)

        pool().run((origin, options[origin]), perform, self._store.check_open)
        if not reply.status:
            raise broke_off()
        return reply
