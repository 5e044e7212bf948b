"""From an fsspec URL, a ready filesystem or an open file to the store that reads it."""

import re
import sys
from collections.abc import Mapping
from typing import Any

from fsspec import AbstractFileSystem
from fsspec.core import OpenFile, url_to_fs
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.local import LocalFileSystem

from ckptio._addresses.chains import Chain
from ckptio._addresses.options import is_section
from ckptio._addresses.parts import Address
from ckptio._core.errors import ArgumentError
from ckptio._core.limits import Limits
from ckptio._storage.generic.open_files import OneFile
from ckptio._storage.generic.quirks import ArrowFilesystem, check_address, check_options
from ckptio._storage.generic.store import GenericStore
from ckptio._storage.local import LocalStore
from ckptio._storage.store import Location


def mount(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    check_options(url, options)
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
    check_address(url, fs)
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


def as_fsspec(filesystem: Any) -> Any:
    if (arrow := sys.modules.get("pyarrow.fs")) and isinstance(filesystem, arrow.FileSystem):
        return ArrowFilesystem(filesystem)
    if type(filesystem) is ArrowFSWrapper:
        return ArrowFilesystem(filesystem.fs)
    if not isinstance(filesystem, AbstractFileSystem):
        raise ArgumentError(f"a filesystem is fsspec's or pyarrow's, and not a {type(filesystem).__name__}")
    return filesystem


def in_filesystem(url: str, fs: Any, limits: Limits) -> Location:
    check_address(url, fs)
    path = fs._strip_protocol(url)
    # This class has no setting that changes what is read, and our own store can sync and lock.
    store = LocalStore(limits) if type(fs) is LocalFileSystem else GenericStore(fs, "", limits)
    return Location(store, path.rstrip("/") or path)


def in_open_file(file: Any, limits: Limits) -> Location:
    if not isinstance(file, OpenFile):
        fs = OneFile(file)
    elif file.mode != "rb":
        raise ArgumentError(f"the file must be opened with the mode 'rb', and not {file.mode!r}")
    elif file.compression:
        fs = OneFile((own := OpenFile(file.fs, file.path, compression=file.compression)).open(), own)
    else:
        return in_filesystem(file.path, file.fs, limits)
    return Location(GenericStore(fs, "", limits), fs.name)
