"""From what a user typed to a store and a path in it."""

import os
import re
from collections.abc import Mapping
from importlib import import_module
from typing import Any
from urllib.parse import unquote

from ckptio._addresses.chains import links_of
from ckptio._addresses.options import ONLY_OURS, flattened, foreign_names, not_understood, without_unset
from ckptio._addresses.parts import KINDS, Address, hub_address
from ckptio._addresses.redact import redact, shown
from ckptio._addresses.services import Assigned
from ckptio._core.errors import ArgumentError, Error, StorageError, UnsupportedError, missing_extra
from ckptio._core.limits import DEFAULT_LIMITS, Limits
from ckptio._core.log import log
from ckptio._storage.local import LocalStore, with_slashes
from ckptio._storage.store import Location

Url = str | os.PathLike[str]
Readable = Url | Any
"""A URL, a seekable binary file or an fsspec `OpenFile`."""
StorageOptions = Mapping[str, Any]

# Each kind's module, the extra that it needs, and the fsspec package that it stands in for.
_OWN_STORES = {
    "http": ("web.site", "http", "fsspec.implementations.http"),
    "s3": ("s3.store", "s3", "s3fs"),
    "hf": ("web.hub", "hf", "huggingface_hub"),
    "gs": ("cloud.gcs", "gcs", "gcsfs"),
    "az": ("cloud.azure", "azure", "adlfs"),
}


def is_open_file(source: object) -> bool:
    """Whether it is a file object or an `OpenFile`. Some of those also pass for paths."""
    is_stream = hasattr(source, "read") and not isinstance(source, os.PathLike)
    return is_stream or hasattr(source, "seek") or hasattr(source, "fobjects")


def or_filesystem(options: StorageOptions | None, filesystem: Any) -> StorageOptions | None:
    """The storage options; or if there is a filesystem, options that lead to it."""
    if filesystem is None:
        return options
    if options:
        raise ArgumentError("give storage options or a filesystem, not both")
    from ckptio._storage.generic.instances import Instances
    from ckptio._storage.generic.mounts import as_fsspec

    result = Assigned()
    result.filesystem = Instances(as_fsspec(filesystem))
    return result


def locate(
    url: Readable, options: StorageOptions | None = None, limits: Limits | None = None, filesystem: Any = None
) -> Location:
    """The place that a URL names, in a new store with its own pins and its own count of traffic."""
    if not isinstance(limits := limits or DEFAULT_LIMITS, Limits):
        raise TypeError(f"limits must be a ckptio.Limits, not a {type(limits).__name__}")
    if not isinstance(url, str) and is_open_file(url):
        if filesystem is not None or (options and not isinstance(options, Assigned)):
            raise ArgumentError("an open file takes neither storage options nor a filesystem")
        from ckptio._storage.generic.mounts import in_open_file

        return in_open_file(url, limits)
    text, options = os.fspath(url), or_filesystem(options, filesystem)
    filesystem = options.filesystem_of(text) if isinstance(options, Assigned) else None
    options = options.of(text) if isinstance(options, Assigned) else options or {}
    if not text:
        raise ArgumentError("the path is empty")
    if url == "-":
        raise ArgumentError(
            "ckptio needs files, and cannot use standard input or output. For a file, write ./-"
        )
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
        from ckptio._storage.generic.mounts import in_filesystem

        return in_filesystem(text, filesystem, limits)
    if len(links) > 1:
        return _in_archive(text, options, limits) or _through_fsspec(text, options, limits)
    if not scheme:
        return _local(text, limits)
    if scheme in ("file", "local") and _is_stock(scheme, "fsspec.implementations.local"):
        path = links[0].place.removeprefix("localhost")
        # Path.as_uri() quotes, and fsspec does not.
        return _local(path if os.path.lexists(path) else unquote(path), limits)
    if scheme not in KINDS or not _is_stock(scheme, _OWN_STORES[KINDS[scheme]][2]):
        return _through_fsspec(text, options, limits)
    text = scheme + text[len(scheme) :]
    if page := hub_address(text, flattened(options, "hf").get("endpoint")):
        return locate(page, options, limits)
    return _own_or_fsspec(scheme, text, options, limits)


def _local(path: str, limits: Limits) -> Location:
    if os.name == "nt" and re.match(r"/[a-zA-Z]:", path):
        path = path[1:]  # A file URL has a slash before the drive.
    path = os.path.expanduser(path)
    # Only the system can say where ".." leads after a link.
    if ".." in path.split(os.sep):
        path = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    return Location(LocalStore(limits), with_slashes(os.path.abspath(path)))


def _is_stock(scheme: str, package: str) -> bool:
    """Whether the scheme still leads to this package, and not to a class that the program has registered."""
    from fsspec.registry import known_implementations, registry

    named = known_implementations.get(scheme, {}).get("class", package)
    return f"{registry[scheme].__module__ if scheme in registry else named}.".startswith(f"{package}.")


def _in_archive(url: str, options: StorageOptions, limits: Limits) -> Location | None:
    """The member of a zip or a tar; None for any other chain, and for an archive's other options."""
    first, *rest = links_of(url)
    kind, _, member = first.partition("://")
    if kind in ("zip", "tar") and _is_stock(kind, f"fsspec.implementations.{kind}"):
        own = without_unset(options.get(kind, {}))
        if own.keys() <= ({"compression"} if kind == "tar" else set()):
            from ckptio._storage.archives import ArchiveStore

            inner = {name: value for name, value in options.items() if name != kind}
            archive = locate("::".join(rest), inner, limits).file()
            return Location(ArchiveStore(url, archive, own.get("compression"), limits), member.strip("/"))
    return None


def _own_or_fsspec(scheme: str, url: str, options: StorageOptions, limits: Limits) -> Location:
    """The place in one of our own stores, if that understands the URL and every option."""
    from fsspec.config import conf

    kind = KINDS[scheme]
    (module, extra, _), options = _OWN_STORES[kind], flattened(options, kind)
    # Some filesystems overlook what they do not know, and would then send another's token as their own.
    if foreign := foreign_names(kind, options):
        raise ArgumentError(
            f"{scheme}:// has no storage option {foreign[0]!r}. If it is for another place, give it under "
            "that store's scheme, as in hf.token=TOKEN or {'hf': {'token': TOKEN}}"
        )
    # fsspec's configuration may name a filesystem by its usual scheme, and the extras have those names.
    options = without_unset({**conf.get(extra, {}), **conf.get(scheme, {}), **options})
    if others := not_understood(kind, url, options):
        if kind == "http" and options.get("verify") is False:
            options["ssl"] = options.pop("verify")
        if lost := sorted(ONLY_OURS.get(kind, set()) & options.keys()):
            raise ArgumentError(
                f"{others[0]!r} is no storage option of ckptio's, and {lost[0]!r} none of fsspec's"
            )
        log.info("reaching %s through fsspec, because of %s", shown(url), others[0])
        return _through_fsspec(url, options, limits)
    try:
        store = import_module(f"ckptio._storage.{module}")
    except ImportError:
        if kind == "http":
            raise
        raise missing_extra(extra, f"{scheme}://") from None
    location: Location = store.locate(url, options, limits)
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
