"""Google Cloud Storage."""

from ckptio._storage.cloud import gcs_api
from ckptio._storage.cloud.gcs_account import GcsAccount
from ckptio._storage.cloud.gcs_upload import GcsUpload
from ckptio._storage.cloud.store import CloudFile, CloudStore, Request, escape
from ckptio._storage.objects import Page, StoredObject, bucket_and_key
from ckptio._storage.web.reply import Reply

_LISTED_FIELDS = "items(name,size,generation,timeCreated,contentEncoding),prefixes,nextPageToken"


class GcsFile(CloudFile):
    """An object, pinned by its generation. A stored plan may hold the ETag, which metadata changes too."""

    def _generation(self) -> str:
        if self._validator and not self._validator.isdecimal():  # the pin comes from such a plan
            stored = self.store.describe(self.path)
            if stored.etag != self.pin.version:
                raise self.changed()
            self._validator = stored.info.version
        return self._validator

    def _request(self, headers: dict[str, str]) -> Request:
        query = {"alt": "media", "ifGenerationMatch": self._generation()}
        return Request("GET", f"download/{self.store.resource(self.path)}", query, headers)

    def _validator_of(self, reply: Reply) -> str:
        return reply.headers.get("x-goog-generation", "")


class GcsStore(CloudStore):
    file_class, account_class, scheme = GcsFile, GcsAccount, "gs"
    _explain = staticmethod(gcs_api.explain)

    def resource(self, path: str) -> str:
        return f"{gcs_api.objects_in(path)}/{escape(bucket_and_key(path)[1])}"

    def describe(self, path: str) -> StoredObject:
        return self.call("read", path, Request("GET", self.resource(path)), gcs_api.parse_object)

    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page:
        query = {"prefix": prefix, "delimiter": delimiter, "pageToken": following, "fields": _LISTED_FIELDS}
        return self.call("list", path, Request("GET", gcs_api.objects_in(path), query), gcs_api.parse_page)

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> GcsUpload:
        return GcsUpload(self, path, size, memory)


locate = GcsStore.locate
