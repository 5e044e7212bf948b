"""Asking an fsspec filesystem which version of a file it has now."""

import ftplib
import posixpath
from contextlib import suppress
from datetime import datetime
from typing import Any

from fsspec.implementations.ftp import FTPFileSystem

from ckptio._storage.generic.instances import innermost, protocols_of
from ckptio._storage.store import FileVersion

Details = dict[str, Any]

_TIME_KEYS = ("mtime", "LastModified", "last_modified", "created")
_OLD_PLAN_KEYS = ("ETag", "etag", "generation", "blob_id", "CRC", *_TIME_KEYS)
# The generation comes first, since GCS changes the ETag with the metadata too. FTP's time is "modify".
_KEYS = ("generation", *_OLD_PLAN_KEYS, "modify", "modificationTime", "Last-Modified")


def _first_of(details: Details, keys: tuple[str, ...]) -> Any:
    value = next((details[key] for key in keys if details.get(key)), "")
    # Some filesystems give a time as a number in one call and as a datetime in another.
    return value.timestamp() if isinstance(value, datetime) else value


def pin_of(details: Details, keys: tuple[str, ...] = _KEYS) -> FileVersion:
    time = _first_of(details, _TIME_KEYS)
    modified = time if isinstance(time, int | float) else 0.0
    return FileVersion(details.get("size") or 0, str(_first_of(details, keys)), modified)


def has_pin(details: Details, pin: FileVersion) -> bool:
    """Whether the file is still that version. A stored plan may name it by another of the keys."""
    return pin in (pin_of(details), pin_of(details, _OLD_PLAN_KEYS))


def _forget_listings(fs: Any, path: str) -> None:
    """Drop the cached listings of a path and of its parent, from which many filesystems answer for it."""
    inner, inner_path = innermost(fs, path)
    fs.invalidate_cache(path)
    # The Hub's has dropped the parent by now, and naming a repo to it would cost a request.
    if "hf" not in protocols_of(inner):
        fs.invalidate_cache(posixpath.dirname(path))
    # Some fill fsspec's cache and leave `invalidate_cache` as it comes, doing nothing.
    for stale in (inner_path, posixpath.dirname(inner_path)):
        with suppress(KeyError, AttributeError):
            del inner.dircache[stale]


def _stamp(fs: Any, path: str) -> object:
    """Something that changes with the file, for the filesystems whose `info` costs a listing."""
    if isinstance(fs, FTPFileSystem):
        with suppress(ftplib.error_perm):
            fs.ftp.voidcmd("TYPE I")  # servers refuse SIZE in text mode
            return fs.ftp.size(path), fs.ftp.sendcmd(f"MDTM {path}")
    elif "gcs" in protocols_of(fs) and hasattr(fs, "call"):
        bucket, key, generation = fs.split_path(path)
        if key and not generation:
            with suppress(OSError):
                found = fs.call("GET", "b/{}/o/{}", bucket, key, json_out=True)
                return found.get("generation"), found.get("size")
    return None


def _comparable(fs: Any, details: Details) -> Details:
    # pyarrow gives only a time, which S3 has in milliseconds in a listing, and otherwise in seconds.
    if isinstance(time := details.get("mtime"), datetime) and "s3" in protocols_of(innermost(fs, "")[0]):
        return details | {"mtime": time.replace(microsecond=0)}
    return details


def listed(fs: Any, path: str) -> list[Details]:
    _forget_listings(fs, path)
    return [_comparable(fs, details) for details in fs.ls(path, detail=True)]


def describe(fs: Any, path: str, stamped: dict[str, tuple[object, Details]]) -> Details:
    """What `info` says now. `stamped` keeps the answers that a cheaper request can show to be still true."""
    stamp = _stamp(*innermost(fs, path))
    if stamp and (known := stamped.get(path)) and known[0] == stamp:
        return known[1]
    _forget_listings(fs, path)
    inner, inner_path = innermost(fs, path)
    # Some caches would seek the file in a listing, which a web server does not have.
    details = _comparable(fs, inner.info(inner_path) if "http" in protocols_of(inner) else fs.info(path))
    if stamp:
        stamped[path] = stamp, details
    return details
