"""Azure's uploads: blocks that the store checks, and that stay unseen until their list is committed."""

from base64 import b64encode
from functools import partial

from ckptio._storage.cloud.azure_api import METADATA
from ckptio._storage.cloud.store import WRITER_KEY, CloudStore, Request
from ckptio._storage.objects import quoted_etag
from ckptio._storage.store import Expected
from ckptio._storage.upload import Body, Upload


def _condition(expected: Expected | None) -> dict[str, str]:
    if expected is None:
        return {}
    return {"If-Match": expected.info.version} if expected.info else {"If-None-Match": "*"}


class AzureUpload(Upload[str]):
    """No request removes blocks alone. Azure drops them at the blob's next commit, or after a week."""

    _store: CloudStore

    def _request(self, query: dict[str, str], headers: dict[str, str], body: Body) -> Request:
        headers = headers | {"Content-MD5": body.content_md5()}
        return Request("PUT", self._store.resource(self._path), query, headers, body)

    def _publish(
        self, query: dict[str, str], headers: dict[str, str], body: Body, expected: Expected | None
    ) -> str:
        headers = headers | _condition(expected) | {METADATA + WRITER_KEY: self._writer}
        request = self._request(query, headers, body)
        send = partial(self._store.call, "write", self._path, request, lambda reply: reply.headers["etag"])
        return self._create(self._path, expected, lambda: quoted_etag(send()))

    def _put(self, body: Body, expected: Expected | None) -> str:
        return self._publish({}, {"x-ms-blob-type": "BlockBlob"}, body, expected)

    def _send_part(self, number: int, body: Body) -> str:
        # All writers of a blob share its block ids, which must be of one length. adlfs's have 32 bytes too.
        block = b64encode(f"{self._writer}{number:08}".encode()).decode()
        self._store.call(
            "write", self._path, self._request({"comp": "block", "blockid": block}, {}, body), id
        )
        return block

    def _complete(self, parts: list[str], expected: Expected | None) -> str:
        blocks = "".join(f"<Latest>{block}</Latest>" for block in parts)
        text = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{blocks}</BlockList>'
        body, headers = Body([memoryview(text.encode())]), {"Content-Type": "application/xml"}
        return self._publish({"comp": "blocklist"}, headers, body, expected)
