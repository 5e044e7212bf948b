"""Where filesystems depart from fsspec's contract, or from each other."""

import ftplib
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from difflib import get_close_matches
from inspect import signature
from typing import Any

from fsspec import get_filesystem_class
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from ckptio._addresses import azure_address
from ckptio._addresses.chains import links_of
from ckptio._addresses.endpoints import endpoint_name
from ckptio._addresses.options import flattened
from ckptio._addresses.parts import Address
from ckptio._addresses.redact import shown
from ckptio._core.errors import ArgumentError
from ckptio._core.limits import DEFAULT_LIMITS
from ckptio._storage.generic.instances import innermost, protocols_of, unwrapped
from ckptio._storage.generic.open_files import OneFile
from ckptio._storage.local import LocalStore

# Those of FTP, SSH and SMB, which one URL may spell out and another leave out.
_USUAL_PORTS = (None, 21, 22, 445)
# gcsfs and adlfs pass unnamed options on to other libraries, so there only a near miss is sure to be a slip.
_LIKENESS = {"gs": 0.8, "az": 0.8, "hf": 0.0, "ftp": 0.0}
_COMMON_OPTIONS = {"skip_instance_cache", "use_listings_cache", "listings_expiry_time", "max_paths"}
# aiohttp, botocore and paramiko each have errors of their own for a connection that breaks.
_BROKEN = re.compile(
    r"Connection(Closed)?Error|Disconnected|Timeout|Payload|IncompleteRead|ResponseStreaming"
)


class ArrowFilesystem(ArrowFSWrapper):  # type: ignore[misc]
    """A pyarrow filesystem. fsspec's wrapper reads a path as a URL, and drops a part of many."""

    cachable = False

    @classmethod
    def _strip_protocol(cls, path: str) -> str:
        return re.sub(r"^(hdfs://[^/]*|[\w+.-]+://)", "", path)


def is_broken(error: BaseException) -> bool:
    """Whether the error says that a connection broke."""
    names = (kind.__name__ for kind in type(error).__mro__)
    return isinstance(error, EOFError | ftplib.error_temp) or any(map(_BROKEN.search, names))


def reconnect(fs: Any) -> None:
    """FTP, SSH and SMB have one connection, which stays broken."""
    with suppress(Exception):
        if (inner := innermost(fs, "")[0]).protocol in ("ftp", "smb", ("sftp", "ssh")):
            inner._connect()


def read_range(fs: Any, path: str, start: int, end: int) -> Any:
    # From byte 0, the wrapper of pyarrow would open a stream and then try to seek in it.
    extra = {"seekable": True} if isinstance(innermost(fs, "")[0], ArrowFSWrapper) else {}
    return fs.cat_file(path, start=start, end=end, **extra)


def url_of(fs: Any, path: str) -> str:
    """Where a passed filesystem's path leads. Two roots or hosts must not give two files one URL."""
    fs, path = innermost(fs, path)
    if isinstance(fs, OneFile):
        folder = shown(url_of(*fs.origin)).rpartition("/")[0] if fs.origin else ""
        return folder + path if folder else path.lstrip("/")
    if isinstance(fs, ArrowFSWrapper):
        fs, path = unwrapped(fs, path)
        return os.path.abspath(path) if fs.type_name == "local" else f"{fs.type_name}://{path}"
    if isinstance(host := getattr(fs, "host", None), str) and path.startswith("/"):
        return str(fs.unstrip_protocol(host + path))
    return os.path.abspath(path) if isinstance(fs, LocalFileSystem) else str(fs.unstrip_protocol(path))


def check_options(url: str, options: Mapping[str, Any]) -> None:
    """Refuse an option that the filesystem would take without a word, and never use."""
    if (address := Address.parse(url)).kind in _LIKENESS and len(links_of(url)) == 1:
        kinds = get_filesystem_class(address.scheme).__mro__
        known = {name for kind in kinds for name in signature(kind.__init__).parameters} | _COMMON_OPTIONS
        is_stock = kinds[0].__module__.partition(".")[0] in ("gcsfs", "adlfs", "huggingface_hub", "fsspec")
        for name in sorted(flattened(options, address.kind).keys() - known) if is_stock else ():
            for alike in get_close_matches(name, known, 1, _LIKENESS[address.kind]):
                raise ArgumentError(
                    f"{address.scheme}:// has no storage option {name!r}: the nearest is {alike!r}"
                )


def can_list(fs: Any) -> bool:
    """Over HTTP, fsspec's listing would download the file, and search it for links."""
    return "http" not in protocols_of(innermost(fs, "")[0])


def version_in(fs: Any, path: str) -> str:
    """The end of the path, if that names a version of an object."""
    found = re.search(r"\?(versionid|generation)=[^/]*$", path, re.IGNORECASE)
    return found[0] if found and getattr(innermost(fs, "")[0], "version_aware", False) else ""


def _azure_endpoint(fs: Any) -> str:
    """Where an adlfs filesystem connects; empty for any other."""
    return Address.parse(getattr(getattr(fs, "service_client", None), "url", "")).shown


def check_address(url: str, fs: Any) -> None:
    """Refuse a filesystem that would overlook the version or the account that the address names."""
    link, inner = links_of(url)[-1], innermost(fs, "")[0]
    if "?versionid=" in link.lower() and not getattr(inner, "version_aware", True):
        raise ArgumentError(f"{shown(url)} names a version: set the storage option version_aware")
    if Address.parse(link).kind == "az" and (endpoint := _azure_endpoint(inner)):
        settings = {"connection_string": inner.connection_string, "account_host": endpoint}
        account = azure_address.account_named_in(settings | {"account_name": inner.account_name})
        azure_address.AzureAddress.parse(link).check(account, endpoint, "the filesystem's connection")


def identities(fs: Any, path: str) -> set[str]:
    """The names of the file behind any caches and wrappers, so that it is known however it is reached."""
    fs, path = innermost(fs, path)
    if isinstance(fs, OneFile) and fs.origin and path == fs.name:
        return identities(*fs.origin)
    if isinstance(fs, ArrowFSWrapper):
        fs, path = unwrapped(fs, path)
        if fs.type_name == "s3":
            endpoint = fs.__reduce__()[1][0].get("endpoint_override") or "s3.amazonaws.com"
            return {f"{endpoint_name(endpoint if '//' in endpoint else f'//{endpoint}')} s3://{path}"}
        if fs.type_name != "local":
            return {f"{fs.type_name}://{path}"}
    elif "s3" in protocols_of(fs) and hasattr(fs, "s3"):
        return {f"{endpoint_name(fs.s3.meta.endpoint_url)} s3://{path.removesuffix('?versionId=null')}"}
    elif "gcs" in protocols_of(fs) and hasattr(fs, "base"):
        return {f"{endpoint_name(fs.base)} gs://{path}"}
    elif endpoint := _azure_endpoint(fs):
        return {azure_address.identity(endpoint, path)}
    elif not getattr(fs, "local_file", False):
        url = shown(fs.unstrip_protocol(path))
        if not isinstance(host := getattr(fs, "host", None), str):
            return {url}
        port = fs.storage_options.get("port")
        return {f"{endpoint_name(f'//{host}' if port in _USUAL_PORTS else f'//{host}:{port}')} {url}"}
    return LocalStore(DEFAULT_LIMITS).identities(os.path.abspath(path))
