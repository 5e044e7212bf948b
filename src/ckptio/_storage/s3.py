"""S3 and stores like it. s3fs's client authenticates, signs and lists; the bytes go over our transport."""

import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from ckptio._model.errors import ArgumentError, StorageError
from ckptio._model.limits import Limits
from ckptio._storage.ranged import WebFile, WebStore
from ckptio._storage.retry import FEW, Fault
from ckptio._storage.s3_client import Client, Signed, target
from ckptio._storage.store import File, Info, Listing, Location, Sink
from ckptio._storage.transport import Reply
from ckptio._storage.upload import Upload, abort_uploads
from ckptio._storage.workers import parallel_map


class S3Store(WebStore):
    """Paths are `bucket/key`, taken literally."""

    copies = True

    def __init__(self, options: Mapping[str, Any], limits: Limits) -> None:
        self.client = Client(self, options, limits)
        super().__init__(limits, self.client.route)

    def url(self, path: str) -> str:
        return f"s3://{path}"

    def identities(self, path: str) -> set[str]:
        return {f"{self.client.endpoint} {self.url(path)}"}

    def new_file(self, path: str, pin: Info | None) -> File:
        return S3File(self, path, pin)

    def _pages(self, path: str, **params: str) -> Iterator[tuple[int, Any]]:
        bucket, _, key = path.partition("/")
        params |= {"Bucket": bucket, "Prefix": f"{key}/" if key else ""}
        while True:
            page = self.client.call("list", path, "list_objects_v2", cleanup=False, **params)
            yield len(params["Prefix"]), page
            if not page.get("IsTruncated"):
                return
            params["ContinuationToken"] = page["NextContinuationToken"]

    @staticmethod
    def _objects(skip: int, page: Any) -> Iterator[tuple[str, Info]]:
        for each in page.get("Contents", []):
            if not each["Key"].endswith("/"):
                etag = each.get("ETag", "").strip('"')  # some stores list them bare
                yield each["Key"][skip:], Info(each["Size"], etag and f'"{etag}"')

    def list(self, path: str) -> Listing:
        listing = Listing()
        for skip, page in self._pages(path, Delimiter="/"):
            listing.files.update(self._objects(skip, page))
            listing.folders += [
                name for each in page.get("CommonPrefixes", []) if (name := each["Prefix"][skip:-1])
            ]
        return listing

    def walk(self, path: str) -> Iterator[tuple[str, Info]]:
        for skip, page in self._pages(path):
            yield from self._objects(skip, page)

    def check_writable(self, path: str) -> None:
        pass

    def can_copy(self, source: File) -> bool:
        same = isinstance(source.store, S3Store) and source.store.client.endpoint == self.client.endpoint
        return same and source.pin.version.startswith('"')

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        return Upload(self, self.client, path, size, memory)

    def delete(self, path: str) -> None:
        self.client.call("delete", path, "delete_object", cleanup=False, **target(path))

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        # Writing must not need the right to list or abort uploads.
        with suppress(StorageError):
            parallel_map(lambda path: abort_uploads(self.client, path), paths, 8)


class S3File(WebFile):
    """Read through a signed URL or, where the store refuses that, with the headers that its API sends."""

    store: S3Store
    _signed: Signed | None = None

    def _signature(self) -> Signed:
        client = self.store.client
        with self._finding_link():
            old = self._signed
            if old is None or old.expires < time.monotonic() or old.region != client.region:
                in_url = client.url_serves("get_object")
                if old and not old.expires:  # it was refused, so try the other way
                    in_url = not old.in_url and not client.has_settings("get_object")
                old = (
                    client.sign_url("read", self.path, "get_object") if in_url else client.sign_get(self.path)
                )
                self._signed = old
            return old

    @contextmanager
    def _get(self, headers: dict[str, str]) -> Iterator[Reply]:
        signed = self._signature()
        with self.store.get(signed.url, signed.url, signed.headers, headers | self._condition()) as (
            reply,
            _,
        ):
            if reply.status not in (200, 206, 416):
                error = self.store.client.refused("read", self.path, signed, reply)
                self._raise_if_gone(reply, error)
                signed.expires = 0
                raise Fault(error, tries=FEW if self._ranges_work else 2)
            self.store.client.signs_urls = signed.in_url
            yield reply


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    path = url.partition("://")[2].strip("/")
    if not path:
        raise ArgumentError("an S3 address needs a bucket: write s3://bucket/key")
    return Location(S3Store(options, limits), path)
