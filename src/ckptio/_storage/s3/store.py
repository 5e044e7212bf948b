"""S3 and stores like it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptio._addresses.endpoints import endpoint_name
from ckptio._core.errors import AccessDeniedError, NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.workers import parallel_map
from ckptio._storage.objects import ObjectStore, Page, StoredObject, bucket_and_key, quoted_etag
from ckptio._storage.refusals import UnsupportedRequestError
from ckptio._storage.retry import MAX_BAD_REPLIES, RetryableError
from ckptio._storage.s3.client import Client, is_directory_bucket, target
from ckptio._storage.s3.session import S3Account
from ckptio._storage.s3.upload import WRITER_ENTRY, S3Upload, abort_uploads
from ckptio._storage.store import File, FileVersion
from ckptio._storage.web.ranged import WebFile
from ckptio._storage.web.reply import Receiver, Reply


def _listed(entry: Mapping[str, Any]) -> FileVersion:
    modified = entry["LastModified"].timestamp() if "LastModified" in entry else 0.0
    return FileVersion(entry["Size"], quoted_etag(entry.get("ETag", "")), modified)


class S3File(WebFile):
    store: "S3Store"

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        store = self.store
        headers |= {} if store.options.get("local_expiry_check") else self._condition()
        try:
            return store.client.get(
                self.path, lambda url, own: store.get(url, url, own.copy, headers, receive)
            )
        except NotFoundError as error:
            hint = ". To read a version, set the storage option version_aware" * ("?versionId=" in self.path)
            raise NotFoundError(f"{error}{hint}") from None
        except AccessDeniedError as error:
            raise RetryableError(error, tries=MAX_BAD_REPLIES if self._ranges_work else 2) from None


class S3Store(ObjectStore):
    file_class, account_class, scheme = S3File, S3Account, "s3"
    copies = True

    def __init__(self, options: Mapping[str, Any], limits: Limits) -> None:
        super().__init__(options, limits)
        self.client, self.endpoint = Client(self), endpoint_name(self.account().endpoint)

    def describe(self, path: str) -> StoredObject:
        found = self.client.call("read", path, "head_object", cleanup=False, **target(path))
        info = FileVersion(found.get("ContentLength", 0), found.get("ETag", ""))
        return StoredObject(info, found.get("Metadata", {}).get(WRITER_ENTRY, ""))

    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page:
        lacks = self.account().lacks
        is_old = following.startswith("after ") if following else "list_objects_v2" in lacks
        method, start = "list_objects" if is_old else "list_objects_v2", following.partition(" ")[2]
        optional = {"Delimiter": delimiter, "Marker" if is_old else "ContinuationToken": start}
        params = {"Bucket": bucket_and_key(path)[0], "Prefix": prefix} | {
            k: v for k, v in optional.items() if v
        }
        try:
            page = self.client.call("list", path, method, cleanup=False, **params)
        except UnsupportedRequestError:
            if is_old or following:
                raise
            lacks.add("list_objects_v2")
            return self._page(path, prefix, delimiter, following)
        files = {each["Key"]: _listed(each) for each in page.get("Contents", [])}
        folders = [each["Prefix"] for each in page.get("CommonPrefixes", [])]
        if not page.get("IsTruncated"):
            return Page(files, folders, "")
        if token := page.get("NextContinuationToken"):
            return Page(files, folders, f"token {token}")
        # An older store answers in version 1 whatever it is asked, and goes on after a key.
        lacks.add("list_objects_v2")
        return Page(files, folders, f"after {page.get('NextMarker') or max([*files, *folders], default='')}")

    def walk(self, path: str) -> Iterator[tuple[str, FileVersion]]:
        # Directory buckets list in no order.
        yield from sorted(super().walk(path)) if is_directory_bucket(path) else super().walk(path)

    def can_copy(self, source: File) -> bool:
        same = isinstance(source.store, S3Store) and source.store.endpoint == self.endpoint
        return same and source.pin.version.startswith('"')

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> S3Upload:
        return S3Upload(self, self.client, path, size, memory)

    def _delete(self, path: str, cleanup: bool) -> object:
        return self.client.call("delete", path, "delete_object", cleanup=cleanup, **target(path))

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        # Writing must not need the right to list or abort uploads.
        with suppress(StorageError):
            parallel_map(lambda path: abort_uploads(self.client, path), paths, 8)


locate = S3Store.locate
