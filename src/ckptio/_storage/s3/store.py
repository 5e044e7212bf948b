"""S3 and stores like it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptio._core.errors import AccessDeniedError, ArgumentError, NotFoundError, StorageError
from ckptio._core.limits import Limits
from ckptio._storage.endpoints import endpoint_name
from ckptio._storage.retry import MAX_BAD_REPLIES, RetryableError
from ckptio._storage.s3.client import Client, is_directory_bucket, split, target
from ckptio._storage.s3.session import check_options
from ckptio._storage.s3.upload import S3Upload, abort_uploads
from ckptio._storage.store import Conflict, File, Info, Listing, Location, Sink
from ckptio._storage.web.ranged import WebFile
from ckptio._storage.web.reply import Receiver, Reply
from ckptio._storage.web.store import WebStore
from ckptio._storage.workers import parallel_map


class S3Store(WebStore):
    """Paths are `bucket/key`, taken literally."""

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

    def new_file(self, path: str, pin: Info | None) -> File:
        return S3File(self, path, pin)

    def _pages(self, path: str, **params: str) -> Iterator[tuple[int, Any]]:
        bucket, key = split(path)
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
        objects = (each for page in self._pages(path) for each in self._objects(*page))
        # Directory buckets list in no order.
        yield from sorted(objects) if is_directory_bucket(path) else objects

    def check_writable(self, path: str) -> None:
        pass

    def can_copy(self, source: File) -> bool:
        same = isinstance(source.store, S3Store) and source.store.endpoint == self.endpoint
        return same and source.pin.version.startswith('"')

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> Sink:
        return S3Upload(self, self.client, path, size, memory)

    def delete(self, path: str) -> None:
        with suppress(NotFoundError):  # GCS says so, where S3 does not
            self.client.call("delete", path, "delete_object", cleanup=False, **target(path))

    def clear_partial(self, paths: Iterable[str], small: Iterable[str] = ()) -> None:
        # Writing must not need the right to list or abort uploads.
        with suppress(StorageError):
            parallel_map(lambda path: abort_uploads(self.client, path), paths, 8)


class S3File(WebFile):
    store: S3Store

    def _get(self, headers: dict[str, str], receive: Receiver) -> Reply:
        store = self.store
        headers |= self._condition() if store.takes_if_match else {}
        try:
            return store.client.get(
                self.path, lambda url, own: store.get(url, url, own.copy, headers, receive)
            )
        except Conflict:
            raise self.changed() from None
        except NotFoundError as error:
            raise self.changed("was deleted") if self._pin else error from None
        except AccessDeniedError as error:
            raise RetryableError(error, tries=MAX_BAD_REPLIES if self._ranges_work else 2) from None


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    path = url.partition("://")[2].strip("/")
    if not path:
        raise ArgumentError("an S3 address needs a bucket: write s3://bucket/key")
    return Location(S3Store(options, limits), path)
