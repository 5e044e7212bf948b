"""From what a user typed to a store and a path in it."""

import os
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import unquote

from ckptio._core.errors import ArgumentError, Error, StorageError, UnsupportedError, missing_extra
from ckptio._core.limits import Limits
from ckptio._storage.addresses import KINDS, Address, hub_address
from ckptio._storage.chains import links_of
from ckptio._storage.local import LocalStore, with_slashes
from ckptio._storage.options import flattened, foreign_names
from ckptio._storage.redact import redact, shown
from ckptio._storage.services import Assigned
from ckptio._storage.store import Location

Url = str | os.PathLike[str]
StorageOptions = Mapping[str, Any]

# Each kind's module, and the extra that it needs.
_OWN_STORES = {
    "http": ("web.site", None),
    "s3": ("s3.store", "s3"),
    "hf": ("web.hub", "hf"),
    "gs": ("cloud.gcs", "gcs"),
    "az": ("cloud.azure", "azure"),
}
# The fsspec packages that these modules stand in for.
_STOCK_PACKAGES = {"gs": "gcsfs", "az": "adlfs"}
_STOCK_CLOUDS = {
    "s3fs.core.S3FileSystem": "s3",
    "gcsfs.core.GCSFileSystem": "gs",
    "gcsfs.extended_gcsfs.ExtendedGcsFileSystem": "gs",
    "adlfs.spec.AzureBlobFileSystem": "az",
}


def locate(
    url: Url, options: StorageOptions | None = None, limits: Limits | None = None, filesystem: Any = None
) -> Location:
    """The place that a URL names, in a new store with its own pins and its own count of traffic."""
    text, limits = os.fspath(url), limits or Limits()
    options = options.of(text) if isinstance(options, Assigned) else options or {}
    if not text:
        raise ArgumentError("the path is empty")
    if url == "-":
        raise ArgumentError(
            "ckptio needs files, and cannot use standard input or output. For a file, write ./-"
        )
    if not isinstance(limits, Limits):
        raise TypeError(f"limits must be a ckptio.Limits, not a {type(limits).__name__}")
    links = [Address.parse(link) for link in links_of(text)]
    start, scheme = links[0].start, links[0].scheme
    if start.endswith(":/"):
        if not os.path.exists(start):
            raise ArgumentError(
                f"a URL needs two slashes after {start[:-1]!r}. pathlib drops one: give URLs as text"
            )
        scheme, links = "", []
    for link in links:
        link.check()
    if filesystem is not None:
        if options:
            raise ArgumentError("give storage_options or a filesystem, not both")
        return _in_filesystem(text, filesystem, limits)
    if len(links) > 1:
        return _through_fsspec(text, options, limits)
    if not scheme:
        return _local(text, limits)
    if scheme in ("file", "local"):
        path = links[0].place.removeprefix("localhost")
        # Path.as_uri() quotes, and fsspec does not.
        return _local(path if os.path.lexists(path) else unquote(path), limits)
    if scheme not in KINDS or _is_taken_over(scheme):
        return _through_fsspec(text, options, limits)
    text = scheme + text[len(scheme) :]
    if page := hub_address(text, flattened(options, "hf").get("endpoint")):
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

    if (stock := _STOCK_PACKAGES.get(KINDS[scheme])) is None:
        return False
    named = known_implementations.get(scheme, {}).get("class", stock)
    return bool((registry[scheme].__module__ if scheme in registry else named).partition(".")[0] != stock)


def _own(scheme: str, url: str, options: StorageOptions, limits: Limits) -> Location | None:
    """The place in one of our own stores; None if that leaves this URL, with these options, to fsspec."""
    from fsspec.config import conf

    kind = KINDS[scheme]
    (module, extra), options = _OWN_STORES[kind], flattened(options, kind)
    # Some stores overlook what they do not know, and would then send another's token as their own.
    if foreign := foreign_names(kind, options):
        raise ArgumentError(
            f"{scheme}:// has no storage option {foreign[0]!r}. If it is for another place, give it under "
            "that store's scheme, as in hf.token=TOKEN or {'hf': {'token': TOKEN}}"
        )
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


def _through_fsspec(url: str, options: StorageOptions, limits: Limits) -> Location:
    from ckptio._storage.generic.mounts import mount

    try:
        return mount(url, options, limits)
    except Error:
        raise
    except Exception as error:
        kind = UnsupportedError if isinstance(error, ImportError | ValueError) else StorageError
        raise kind(f"cannot reach {shown(url)}: {redact(error)}") from None


def _in_filesystem(url: str, fs: Any, limits: Limits) -> Location:
    """The place in a ready filesystem. Our own stores stand in for the stock ones, but for no subclass."""
    from ckptio._storage.generic.store import GenericStore, check_account
    from ckptio._storage.web.site import unknown_options

    check_account(url, fs)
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
