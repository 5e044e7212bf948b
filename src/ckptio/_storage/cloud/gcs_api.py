"""The addresses and the replies of GCS's JSON API."""

from contextlib import suppress
from datetime import datetime

import msgspec
from msgspec import Struct

from ckptio._storage.cloud.store import WRITER_KEY, escape
from ckptio._storage.objects import Page, StoredObject, bucket_and_key
from ckptio._storage.refusals import Reason
from ckptio._storage.store import FileVersion
from ckptio._storage.web.reply import Reply


class _Object(Struct, rename="camel"):
    name: str
    size: int
    generation: int
    etag: str = ""
    content_encoding: str | None = None
    metadata: dict[str, str | None] | None = None
    time_created: datetime | None = None

    @property
    def info(self) -> FileVersion:
        created = self.time_created.timestamp() if self.time_created else 0.0
        return FileVersion(self.size, str(self.generation), created)


class _Objects(Struct, rename="camel"):
    items: list[_Object] | None = None
    prefixes: list[str] | None = None
    next_page_token: str = ""


def objects_in(path: str) -> str:
    """The collection of the path's bucket."""
    return f"storage/v1/b/{escape(bucket_and_key(path)[0])}/o"


def parse_object(reply: Reply) -> StoredObject:
    # The API gives its numbers as text, which only the lax mode reads.
    found = msgspec.json.decode(reply.body, type=_Object, strict=False)
    return StoredObject(found.info, (found.metadata or {}).get(WRITER_KEY) or "", found.etag)


def parse_page(reply: Reply) -> Page:
    found = msgspec.json.decode(reply.body, type=_Objects, strict=False)
    files = {each.name: each.info for each in found.items or ()}
    has_packed = any(each.content_encoding == "gzip" for each in found.items or ())
    return Page(files, found.prefixes or [], found.next_page_token, has_packed)


def explain(reply: Reply, anonymous: bool) -> tuple[Reason | None, str]:
    # A refused download is explained in plain text, and anything else in JSON.
    message = "" if reply.text.lstrip().startswith(("<", "{")) else reply.text.strip()
    with suppress(ValueError, LookupError, TypeError, RecursionError):
        message = str(msgspec.json.decode(reply.body)["error"]["message"])
    if reply.status == 401 and not anonymous:
        return Reason.EXPIRED, message
    if reply.status == 400 and "CRC32C" in message:
        return Reason.DAMAGED, message
    if reply.status == 400 and "requester pays" in message.lower():
        return Reason.DENIED, f"{message} Set the storage option requester_pays to the project to bill"
    return None, message
