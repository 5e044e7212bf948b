"""From what a user typed to a store and a path in it."""

import os
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import unquote, urlsplit

from ckptio._core.errors import ArgumentError, Error, StorageError, UnsupportedError, missing_extra
from ckptio._core.limits import Limits
from ckptio._storage.chains import is_protocol
from ckptio._storage.local import LocalStore, with_slashes
from ckptio._storage.redact import redact
from ckptio._storage.store import Location

Url = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

_SCHEME = re.compile(r"([a-zA-Z][\w+.-]+)(://|::)")
# Each scheme's module, and the extra that it needs.
_OWN_STORES = {
    "http": ("web.site", None),
    "https": ("web.site", None),
    "s3": ("s3.store", "s3"),
    "s3a": ("s3.store", "s3"),
    "hf": ("web.hub", "hf"),
    **dict.fromkeys(("gs", "gcs"), ("cloud.gcs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("cloud.azure", "azure")),
}
# The fsspec packages that these modules stand in for.
_STOCK_PACKAGES = {"cloud.gcs": "gcsfs", "cloud.azure": "adlfs"}
_STOCK_CLOUDS = {
    "s3fs.core.S3FileSystem": "s3",
    "gcsfs.core.GCSFileSystem": "gs",
    "gcsfs.extended_gcsfs.ExtendedGcsFileSystem": "gs",
    "adlfs.spec.AzureBlobFileSystem": "az",
}
_HUB_PAGE = re.compile(
    r"/(?P<repo>(?:(?:datasets|spaces)/)?[\w.-]+/[\w.-]+)"
    r"(?:/(?:blob|tree|resolve)/(?P<revision>refs/pr/\d+|[^/]+)(?P<path>/.*)?)?/?"
)


def locate(
    url: Url, options: StorageOptions | None = None, limits: Limits | None = None, filesystem: Any = None
) -> Location:
    """The place that a URL names, in a new store with its own pins and its own count of traffic."""
    text, options, limits = os.fspath(url), options or {}, limits or Limits()
    if not text:
        raise ArgumentError("the path is empty")
    if url == "-":
        raise ArgumentError(
            "ckptio needs files, and cannot use standard input or output. For a file, write ./-"
        )
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a ckptio.Limits, not a {type(limits).__name__}")
    if filesystem is not None:
        if options:
            raise ArgumentError("give storage_options or a filesystem, not both")
        return _in_filesystem(text, filesystem, limits)
    if re.match(r"(s3|hf|gs|https?):/[^/]", text) and not os.path.exists(text.partition("/")[0]):
        raise ArgumentError(
            f"a URL needs two slashes after {text.partition('/')[0]!r}. pathlib drops one: give URLs as text"
        )
    match = _SCHEME.match(text)
    if match is None or (match[2] == "::" and not is_protocol(match[1])):
        return _local(text, limits)
    scheme = match[1].lower()
    if match[2] == "://" and scheme in ("file", "local"):
        path = text[match.end() :].removeprefix("localhost")
        # Path.as_uri() quotes, and fsspec does not.
        return _local(path if os.path.lexists(path) else unquote(path), limits)
    if match[2] == "::" or scheme not in _OWN_STORES or _is_taken_over(scheme):
        return _through_fsspec(text, options, limits)
    text = scheme + text[len(scheme) :]
    if page := _hub_address(text, options):
        text, scheme = page, "hf"
    return _own(scheme, text, options, limits) or _through_fsspec(text, options, limits)


def _local(path: str, limits: Limits) -> Location:
    if os.name == "nt" and re.match(r"/[a-zA-Z]:", path):
        path = path[1:]  # A file URL has a slash before the drive.
    path = os.path.expanduser(path)
    # Only the system can say where ".." leads after a link.
    if ".." in path.split(os.sep):
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return Location(LocalStore(limits), with_slashes(os.path.abspath(path)))


def _is_taken_over(scheme: str) -> bool:
    """Whether the program has registered another filesystem for GCS or Azure, which takes other options."""
    from fsspec.registry import known_implementations, registry

    if (stock := _STOCK_PACKAGES.get(_OWN_STORES[scheme][0])) is None:
        return False
    named = known_implementations.get(scheme, {}).get("class", stock)
    return bool((registry[scheme].__module__ if scheme in registry else named).partition(".")[0] != stock)


def _own(scheme: str, url: str, options: StorageOptions, limits: Limits) -> Location | None:
    """The place in one of our own stores; None if that leaves this URL, with these options, to fsspec."""
    from fsspec.config import conf

    module, extra = _OWN_STORES[scheme]
    try:
        store = import_module(f"ckptio._storage.{module}")
    except ImportError:
        if extra is None:
            raise
        raise missing_extra(extra, f"{scheme}://") from None
    # fsspec's configuration may name a filesystem by its usual scheme, and the extras have those names.
    configured = {**conf.get(extra or "http", {}), **conf.get(scheme, {})}
    location: Location | None = store.locate(url, {**configured, **options}, limits)
    return location


def _hub_address(url: str, options: StorageOptions) -> str | None:
    """The hf:// form of a link to a repo, folder or file on the Hub's site."""
    if not url.startswith("http"):
        return None
    try:
        parts = urlsplit(url)
    except ValueError:
        raise ArgumentError(f"{redact(url)!r} is not a valid URL") from None
    endpoint = urlsplit(options.get("endpoint") or os.environ.get("HF_ENDPOINT", "")).netloc
    match = _HUB_PAGE.fullmatch(parts.path)
    if match is None or parts.netloc not in ("huggingface.co", "www.huggingface.co", "hf.co", endpoint):
        return None
    return f"hf://{match['repo']}@{match['revision'] or 'main'}{unquote(match['path'] or '')}"


def _through_fsspec(url: str, options: StorageOptions, limits: Limits) -> Location:
    from ckptio._storage.generic.mounts import mount

    try:
        return mount(url, options, limits)
    except Error:
        raise
    except Exception as error:
        kind = UnsupportedError if isinstance(error, ImportError | ValueError) else StorageError
        raise kind(f"cannot reach {redact(url)}: {redact(error)}") from None


def _in_filesystem(url: str, fs: Any, limits: Limits) -> Location:
    """The place in a ready filesystem. Our own stores stand in for the stock ones, but for no subclass."""
    from ckptio._storage.generic.store import GenericStore
    from ckptio._storage.web.site import unknown_options

    path = fs._strip_protocol(url)
    kind = f"{type(fs).__module__}.{type(fs).__name__}"
    location: Location | None = None
    if kind == "fsspec.implementations.local.LocalFileSystem":
        location = _local(path, limits)
    elif kind == "fsspec.implementations.http.HTTPFileSystem" and not unknown_options(fs.storage_options):
        location = _own("http", url, fs.storage_options, limits)
    elif kind in _STOCK_CLOUDS and not fs.storage_args:
        location = _own(_STOCK_CLOUDS[kind], f"{_STOCK_CLOUDS[kind]}://{path}", fs.storage_options, limits)
    location = location or Location(GenericStore(fs, "", limits), path)
    location.store.portable = False
    return location
