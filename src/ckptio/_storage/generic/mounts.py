"""From an fsspec URL or chain to the store that reads it."""

import re
from collections.abc import Mapping
from typing import Any

from fsspec import get_filesystem_class
from fsspec.core import url_to_fs
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.tar import TarFileSystem
from fsspec.implementations.zip import ZipFileSystem

from ckptio._core.limits import Limits
from ckptio._storage.addresses import Address
from ckptio._storage.chains import Chain, links_of
from ckptio._storage.generic.archives import ArchiveStore
from ckptio._storage.generic.store import GenericStore, check_account
from ckptio._storage.local import LocalStore
from ckptio._storage.options import is_section
from ckptio._storage.store import Location

# Only these very classes: a subclass registered in their place is left to do its own reading.
_ARCHIVES = {ZipFileSystem: "zip", TarFileSystem: "tar"}


def mount(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    first, *rest = links_of(url)
    protocol, _, member = first.partition("://")
    if rest and (kind := _ARCHIVES.get(get_filesystem_class(protocol))):
        path = get_filesystem_class(protocol)._strip_protocol(f"{protocol}://{member}")
        archive = _archive(rest, options, limits).file()
        compression = options.get(protocol, {}).get("compression")
        return Location(ArchiveStore(kind, archive, compression, url, limits), path)
    chain = Chain.parse(url)
    address = Address.parse(chain.link)
    # fsspec would cut a name at these. HTTP has its query apart, and the clouds' own filesystems read a "?".
    odd = re.search("::" if address.kind in ("s3", "gs", "az") else r"::|\?|#", address.place)
    tail = address.place[odd.start() :] + address.query if odd else ""
    link = chain.link.removesuffix(tail) + ("_" if tail else "")
    fs, path = url_to_fs(chain.with_link(link), **_unshared(options))
    if tail:
        # Where a filesystem keeps the whole name, it may spell such a path in a way of its own.
        own = fs._strip_protocol(url) if chain.is_plain else ""
        path = own if own.endswith(tail) else path[:-1] + tail
    check_account(url, fs)
    return Location(GenericStore(fs, url, limits), path.rstrip("/") or path)


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, list, tuple):
        return all(map(_is_plain, value.values() if isinstance(value, dict) else value))
    return value is None or type(value) in (str, bytes, int, float, bool)


def _unshared(options: Mapping[str, Any]) -> dict[str, Any]:
    """fsspec shares a filesystem between options with one `repr`, which tells only plain values apart."""
    if _is_plain(dict(options)):
        return dict(options)
    sections = {name: _unshared(value) for name, value in options.items() if is_section(name, value)}
    return {**options, **sections, "skip_instance_cache": True}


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
