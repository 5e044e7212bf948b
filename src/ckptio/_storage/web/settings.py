"""How to reach a host: which certificates to trust, and which proxy to go through."""

import os
import ssl
from dataclasses import dataclass
from functools import cache
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import certifi
import pycurl

from ckptio._core.errors import StorageError

Certificate = str | tuple[str, str]
"""One file with the certificate and its key, or the two apart."""
CurlOptions = tuple[tuple[int, object], ...]
"""libcurl's options, with their values."""


@cache
def _takes_folders() -> bool:
    """Whether libcurl's TLS library reads a folder of certificates. Windows' own refuses the very option."""
    try:
        pycurl.Curl().setopt(pycurl.CAPATH, os.curdir)
    except pycurl.error:
        return False
    return True


def trusted_roots(bundle: str | None) -> tuple[str | None, str | None]:
    """The file and the folder of the authorities to trust. A named bundle is trusted alone."""
    bundle = bundle or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    if not bundle:
        # These follow SSL_CERT_FILE and SSL_CERT_DIR, and are None where the system has no roots.
        system = ssl.get_default_verify_paths()
        return system.cafile or certifi.where(), system.capath
    if not os.path.exists(bundle):
        raise StorageError(f"cannot load the certificates in {bundle}: there is no such file")
    if os.path.isdir(bundle) and not _takes_folders():
        raise StorageError(f"cannot load the certificates in {bundle}: on this system they must be one file")
    return (None, bundle) if os.path.isdir(bundle) else (bundle, None)


def _files(certificate: Certificate | None) -> tuple[str, ...]:
    return (certificate,) if isinstance(certificate, str) else tuple(certificate or ())


@dataclass(frozen=True)
class ConnectionSettings:
    """Certificates and proxies. Unset fields come from the usual environment variables."""

    verify: bool | str | os.PathLike[str] = True
    client_cert: Certificate | None = None
    proxies: dict[str, str] | None = None
    """By scheme. An empty one means no proxy, whatever the environment says."""
    obeys_all_proxy: bool = True
    """huggingface_hub reads ALL_PROXY, and botocore does not."""
    proxy_ca_bundle: str | None = None
    proxy_client_cert: Certificate | None = None

    def _proxy(self, scheme: str, host: str) -> str:
        if self.proxies is not None:
            return self.proxies.get(scheme) or ""
        proxy = (found := getproxies()).get(scheme) or (found.get("all", "") if self.obeys_all_proxy else "")
        return "" if not proxy or proxy_bypass(host) else proxy

    def curl_options(self, origin: str) -> CurlOptions:
        scheme, host = urlsplit(origin)[:2]
        proxy = self._proxy(scheme, host)
        # Empty values keep libcurl from reading the variables again, by rules of its own.
        options: list[tuple[int, object]] = [(pycurl.PROXY, proxy), (pycurl.NOPROXY, "")]
        paths: list[tuple[int, str | None]] = []
        bundle = None if isinstance(self.verify, bool) else os.fspath(self.verify)
        if scheme == "https":
            paths += zip((pycurl.SSLCERT, pycurl.SSLKEY), _files(self.client_cert))
            if self.verify:
                paths += zip((pycurl.CAINFO, pycurl.CAPATH), trusted_roots(bundle))
            else:
                options += [(pycurl.SSL_VERIFYPEER, 0), (pycurl.SSL_VERIFYHOST, 0)]
                paths += [(pycurl.CAINFO, None), (pycurl.CAPATH, None)]
        if proxy.startswith("https:"):
            paths += zip((pycurl.PROXY_SSLCERT, pycurl.PROXY_SSLKEY), _files(self.proxy_client_cert))
            paths += zip(
                (pycurl.PROXY_CAINFO, pycurl.PROXY_CAPATH), trusted_roots(self.proxy_ca_bundle or bundle)
            )
        lacking = () if not paths or _takes_folders() else (pycurl.CAPATH, pycurl.PROXY_CAPATH)
        return (*options, *((key, path and os.fsencode(path)) for key, path in paths if key not in lacking))
