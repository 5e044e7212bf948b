"""Azure Blob Storage, and Data Lake Storage through the same API."""

from collections.abc import Mapping
from typing import Any

from ckptio._addresses import azure_address
from ckptio._core.errors import ArgumentError, NotFoundError
from ckptio._core.limits import Limits
from ckptio._storage.cloud import azure_api
from ckptio._storage.cloud.azure_account import AzureAccount, options_for
from ckptio._storage.cloud.azure_upload import AzureUpload
from ckptio._storage.cloud.store import WRITER_KEY, CloudFile, CloudStore, Request, escape
from ckptio._storage.objects import Page, StoredObject, bucket_and_key, quoted_etag
from ckptio._storage.store import FileVersion, Location
from ckptio._storage.web.reply import Reply


class AzureFile(CloudFile):
    def _request(self, headers: dict[str, str]) -> Request:
        # The SDK's signature is wrong for a request with the usual Range header.
        ranged = {"x-ms-range": headers["Range"]} if headers else {}
        return Request("GET", self.store.resource(self.path), {}, ranged | self._condition())

    def _validator_of(self, reply: Reply) -> str:
        return quoted_etag(reply.headers.get("etag", ""))


class AzureStore(CloudStore):
    file_class, account_class = AzureFile, AzureAccount
    _explain = staticmethod(azure_api.explain)

    def __init__(self, around: tuple[str, str], options: Mapping[str, Any], limits: Limits) -> None:
        """`around` is what stands before and after the container in a URL."""
        super().__init__(options, limits)
        self._around = around

    def url(self, path: str) -> str:
        container, slash, key = path.partition("/")
        return container.join(self._around) + slash + key

    def identities(self, path: str) -> set[str]:
        return {azure_address.identity(self.account().endpoint, path)}

    def resource(self, path: str) -> str:
        return escape(path, safe="/")

    def describe(self, path: str) -> StoredObject:
        def parse(reply: Reply) -> StoredObject:
            headers = reply.headers
            if azure_api.marks_folder(headers.items()):
                raise NotFoundError(f"cannot read {self.url(path)}: it is a folder")
            info = FileVersion(int(headers["content-length"]), quoted_etag(headers["etag"]))
            return StoredObject(info, headers.get(azure_api.METADATA + WRITER_KEY, ""))

        return self.call("read", path, Request("HEAD", self.resource(path)), parse)

    def _page(self, path: str, prefix: str, delimiter: str, following: str) -> Page:
        query = {"restype": "container", "comp": "list", "include": "metadata"}
        query |= {"prefix": prefix, "delimiter": delimiter, "marker": following}
        request = Request("GET", escape(bucket_and_key(path)[0]), query)
        return self.call("list", path, request, azure_api.parse_page)

    def create(self, path: str, *, size: int, memory: int, fsync: bool) -> AzureUpload:
        return AzureUpload(self, path, size, memory)


def locate(url: str, options: Mapping[str, Any], limits: Limits) -> Location:
    address = azure_address.AzureAddress.parse(url)
    if not address.path:
        raise ArgumentError("an Azure address needs a container: write az://container/blob")
    return Location(AzureStore(address.around, options_for(address, options), limits), address.path)
