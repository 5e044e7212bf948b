"""From an fsspec URL or chain to the store that reads it."""

from collections.abc import Mapping
from typing import Any

from fsspec import get_filesystem_class
from fsspec.core import strip_protocol, url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem

from ckptio._core.limits import Limits
from ckptio._storage.chains import links_of
from ckptio._storage.generic.archives import ArchiveStore
from ckptio._storage.generic.store import GenericStore
from ckptio._storage.local import LocalStore
from ckptio._storage.store import Location

# Only these very classes: a subclass registered in their place is left to do its own reading.
_ARCHIVES = {ZipFileSystem: "zip", TarFileSystem: "tar"}


def mount(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    first, *rest = links_of(url)
    protocol, _, member = first.partition("://")
    if rest and (kind := _ARCHIVES.get(get_filesystem_class(protocol))):
        path = strip_protocol(f"{protocol}://{member}")
        archive = _archive(rest, options, limits).file()
        compression = options.get(protocol, {}).get("compression")
        return Location(ArchiveStore(kind, archive, compression, url, limits), path)
    if "::" in first:
        # fsspec would cut the name at "::".
        fs, path = url_to_fs(url.partition("::")[0], **options)[0], strip_protocol(url)
    else:
        fs, path = url_to_fs(url, **options)
    return Location(GenericStore(fs, url, limits), path.rstrip("/") or path)


def _archive(links: list[str], options: Mapping[str, Any], limits: Limits) -> Location:
    """The file that the rest of a chain names. Each of its links gets the options under its protocol."""
    protocols = {
        "file" if at == len(links) and "://" not in link else link.partition("://")[0]
        for at, link in enumerate(links, 1)
    }
    place = mount("::".join(links), {name: options[name] for name in protocols & options.keys()}, limits)
    if isinstance(place.store, GenericStore) and type(place.store.fs) is LocalFileSystem:
        return Location(LocalStore(limits), place.path)  # it reads without a copy
    return place
