"""The replies of Azure's Blob service."""

import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from urllib.parse import parse_qs, unquote, urlsplit
from xml.etree.ElementTree import Element, ParseError, fromstring

from ckptio._storage.objects import Page, quoted_etag
from ckptio._storage.refusals import Reason
from ckptio._storage.store import FileVersion
from ckptio._storage.web.reply import Reply

METADATA = "x-ms-meta-"
"""How the headers with a blob's metadata begin."""

_REASONS = {
    "BlobArchived": Reason.ARCHIVED,
    "BlobBeingRehydrated": Reason.ARCHIVED,
    "Md5Mismatch": Reason.DAMAGED,
    "BlobAlreadyExists": Reason.CONFLICT,
    "InvalidBlockList": Reason.PARTS_GONE,
    "PublicAccessNotPermitted": Reason.DENIED,
    # Its status is 412, but it is no condition of ours that fails.
    "LeaseIdMissing": Reason.DENIED,
}
_EXPIRED = re.compile(r"expired|expiry|specified time frame", re.IGNORECASE)


def marks_folder(metadata: Iterable[tuple[str, str | None]]) -> bool:
    return any(
        name.lower().removeprefix(METADATA) in ("hdi_isfolder", "is_directory") and value == "true"
        for name, value in metadata
    )


def _name(entry: Element) -> str:
    [name] = entry.findall("Name")
    # A name is quoted if it has characters that XML cannot hold.
    return unquote(name.text or "") if name.get("Encoded") == "true" else name.text or ""


def parse_page(reply: Reply) -> Page:
    root = fromstring(reply.body)
    if root.tag != "EnumerationResults":
        raise ValueError("it is not a listing")
    page = Page({}, [*map(_name, root.iterfind("Blobs/BlobPrefix"))], root.findtext("NextMarker", ""))
    for blob in root.iterfind("Blobs/Blob"):
        if marks_folder((each.tag, each.text) for each in blob.iterfind("Metadata/*")):
            page.folders.append(_name(blob))
        else:
            names = "Content-Length", "Etag", "Last-Modified"
            size, etag, date = (blob.findtext(f"Properties/{name}", "") for name in names)
            modified = parsedate_to_datetime(date).timestamp() if date else 0.0
            page.files[_name(blob)] = FileVersion(int(size), quoted_etag(etag), modified)
    return page._replace(has_packed=root.find("Blobs/Blob/Properties[Content-Encoding='gzip']") is not None)


def _sas_has_expired(url: str) -> bool:
    with suppress(KeyError, ValueError):
        expiry = datetime.fromisoformat(parse_qs(urlsplit(url).query)["se"][0])
        return expiry.replace(tzinfo=expiry.tzinfo or UTC) < datetime.now(UTC)
    return False


def explain(reply: Reply, anonymous: bool) -> tuple[Reason | None, str]:
    try:
        error = fromstring(reply.body)
    except (ParseError, ValueError, LookupError):
        error = Element("Error")
    code = reply.headers.get("x-ms-error-code") or error.findtext("Code", "")
    message = error.findtext("Message", "").partition("\n")[0]
    reason = _REASONS.get(code)
    # The detail may quote a signature, so it is read but never shown.
    detail = error.findtext("AuthenticationErrorDetail", "")
    if reply.status in (401, 403) and (_EXPIRED.search(detail) or _sas_has_expired(reply.url)):
        reason = Reason.EXPIRED
    elif anonymous and code == "ResourceNotFound":  # this is how a private container hides from strangers
        reason = Reason.DENIED
    elif reply.status == 400 and "contentmd5 doesn't match" in message.lower():  # Azurite has no code for it
        reason = Reason.DAMAGED
    return reason, f"{code}: {message}".strip(": ")
