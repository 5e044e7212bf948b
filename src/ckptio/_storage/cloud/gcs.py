"""Google Cloud Storage."""

from collections.abc import Mapping
from typing import Any

from ckptio._core.errors import ArgumentError, StorageError
from ckptio._core.limits import Limits
from ckptio._core.log import log
from ckptio._storage.cloud import gcs_api
from ckptio._storage.cloud.gcs_account import GcsAccount, check_options, needs_own_client
from ckptio._storage.cloud.gcs_upload import GcsUpload
from ckptio._storage.cloud.store import CloudFile, CloudStore, Request, escape
from ckptio._storage.endpoints import endpoint_name
from ckptio._storage.objects import Page, StoredObject, bucket_and_key
from ckptio._storage.store import Location
from ckptio._storage.web.reply import Reply

_LISTED_FIELDS = "items(name,size,generation,timeCreated),prefixes,nextPageToken"


class GcsFile(CloudFile):
    """An object, pinned by its generation. A stored plan may hold the ETag, which metadata changes too."""

    def _generation(self) -> str:
        if self._validator and not self._validator.isdecimal():  # the pin comes from such a plan
            stored = self.store.describe(self.path)
            if stored.etag != self.pin.version:
                raise self.changed()
            self._validator = stored.info.version
        return self._validator

    def _request(self, byte_range: str) -> Request:
        query = {"alt": "media", "ifGenerationMatch": self._generation()}
        return Request("GET", f"download/{self.store.resource(self.path)}", query, {"Range": byte_range})

    def _check_reply(self, reply: Reply) -> None:
        # GCS unpacks such an object as it sends it, with no Content-Encoding to show for that.
        if reply.headers.get("x-goog-stored-content-encoding") == "gzip":
            raise StorageError(
                f"cannot read {self.url}: it is stored with Content-Encoding 'gzip', so its ranges are not "
                "the file's bytes. Store it uncompressed"
            )
        super()._check_reply(reply)

    def _validator_of(self, reply: Reply) -> str:
        return reply.headers.get("x-goog-generation", "")


class GcsStore(CloudStore):
    file_class = GcsFile
    _explain = staticmethod(gcs_api.explain)

    def url(self, path: str) -> str:
        return f"gs://{path}"

    def identities(self, path: str) -> set[str]:
        return {f"{endpoint_name(self.account().endpoint)} {self.url(path)}"}

    def resource(self, path: str) -> str:
        return f"{gcs_api.objects_in(path)}/{escape(bucket_and_key(path)[1])}"

    def describe(self, path: str) -> StoredObject:
        return self.call("read", path, Request("GET", self.resource(path)), gcs_api.parse_object)

    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page:
        query = {"prefix": prefix, "delimiter": delimiter, "pageToken": following, "fields": _LISTED_FIELDS}
        return self.call("list", path, Request("GET", gcs_api.objects_in(path), query), gcs_api.parse_page)

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> GcsUpload:
        return GcsUpload(self, path, size, memory)


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location | None:
    """The place that the URL names; None for what only gcsfs itself can do."""
    path, options = url.partition("://")[2].strip("/"), check_options(options)
    if not path:
        raise ArgumentError("a GCS address needs a bucket: write gs://bucket/key")
    if needs_own_client(options):
        log.info("session_kwargs or a client certificate is set: reaching GCS through gcsfs's own client")
        return None
    return Location(GcsStore(GcsAccount, options, limits), path)
