"""S3 and stores like it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptio._core.errors import AccessDeniedError, ArgumentError, NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._storage.endpoints import endpoint_name
from ckptio._storage.objects import ObjectStore, Page, StoredObject, bucket_and_key, quoted_etag
from ckptio._storage.retry import MAX_BAD_REPLIES, RetryableError
from ckptio._storage.s3.client import Client, is_directory_bucket, target
from ckptio._storage.s3.session import check_options
from ckptio._storage.s3.upload import WRITER_ENTRY, S3Upload, abort_uploads
from ckptio._storage.store import File, FileVersion, Location
from ckptio._storage.web.ranged import WebFile
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.workers import parallel_map


def _listed(entry: Mapping[str, Any]) -> FileVersion:
    modified = entry["LastModified"].timestamp() if "LastModified" in entry else 0.0
    return FileVersion(entry["Size"], quoted_etag(entry.get("ETag", "")), modified)


class S3File(WebFile):
    store: "S3Store"

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        store = self.store
        headers |= self._condition() if store.takes_if_match else {}
        try:
            return store.client.get(
                self.path, lambda url, own: store.get(url, url, own.copy, headers, receive)
            )
        except AccessDeniedError as error:
            raise RetryableError(error, tries=MAX_BAD_REPLIES if self._ranges_work else 2) from None


class S3Store(ObjectStore):
    file_class = S3File
    copies = True

    def __init__(self, options: Mapping[str, Any], limits: Limits) -> None:
        options = check_options(options)
        self.client = Client(self, options)
        connection = self.client.connection()
        super().__init__(limits, connection.settings)
        self.endpoint = endpoint_name(connection.client.meta.endpoint_url)
        self.takes_if_match = not options.get("local_expiry_check")

    def url(self, path: str) -> str:
        return f"s3://{path}"

    def identities(self, path: str) -> set[str]:
        return {f"{self.endpoint} {self.url(path)}"}

    def describe(self, path: str) -> StoredObject:
        found = self.client.call("read", path, "head_object", cleanup=False, **target(path))
        info = FileVersion(found.get("ContentLength", 0), found.get("ETag", ""))
        return StoredObject(info, found.get("Metadata", {}).get(WRITER_ENTRY, ""))

    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page:
        optional = {"Delimiter": delimiter, "ContinuationToken": following}
        params = {"Bucket": bucket_and_key(path)[0], "Prefix": prefix} | {
            name: value for name, value in optional.items() if value
        }
        page = self.client.call("list", path, "list_objects_v2", cleanup=False, **params)
        following = page.get("NextContinuationToken", "") if page.get("IsTruncated") else ""
        if page.get("IsTruncated") and not following:
            raise StorageError(f"cannot list {self.url(path)}: the store gives no way to ask for the rest")
        files = {each["Key"]: _listed(each) for each in page.get("Contents", [])}
        return Page(files, [each["Prefix"] for each in page.get("CommonPrefixes", [])], following)

    def walk(self, path: str) -> Iterator[tuple[str, FileVersion]]:
        # Directory buckets list in no order.
        yield from sorted(super().walk(path)) if is_directory_bucket(path) else super().walk(path)

    def can_copy(self, source: File) -> bool:
        same = isinstance(source.store, S3Store) and source.store.endpoint == self.endpoint
        return same and source.pin.version.startswith('"')

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> S3Upload:
        return S3Upload(self, self.client, path, size, memory)

    def delete(self, path: str) -> None:
        with suppress(NotFoundError):  # GCS says so, where S3 does not
            self.client.call("delete", path, "delete_object", cleanup=False, **target(path))

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        # Writing must not need the right to list or abort uploads.
        with suppress(StorageError):
            parallel_map(lambda path: abort_uploads(self.client, path), paths, 8)


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    path = url.partition("://")[2].strip("/")
    if not path:
        raise ArgumentError("an S3 address needs a bucket: write s3://bucket/key")
    return Location(S3Store(options, limits), path)
