"""Turning documents of earlier versions into current ones, as they load. No other module knows of those.

Claims and receipts of version 1 only lack fields, whose defaults are right for them: a receipt with no
`revisions` has revision 1 of everything. An outcome of version 1 does not load, so its job is planned again.
A report's rows have only gained columns.
"""

from typing import Any

import msgspec
from msgspec import Raw

from ckptio._core.notes import Note, noted

# These reasons to leave a file out mean that the source still has it, which an update must know.
_LEFT_OUT_CODES = {
    "converted by another job": "left-out-other-job",
    "a broken link, or no permission to read it": "left-out-unreadable",
}


def _taken(body: dict[str, Raw], key: str, kind: Any, default: bytes = b"null") -> Any:
    return msgspec.json.decode(body.pop(key, default), type=kind)


def plan(document: dict[str, Raw]) -> dict[str, Raw]:
    """A plan of version 1 or 2 as one of version 3."""
    body = _taken(document, "body", dict[str, Raw])
    # Doubts then stopped a run only if it asked for that.
    options = {"strict": False} | _taken(body, "settings", dict[str, Any])
    doubts = _taken(body, "doubts", set[str], b"[]")
    notes = [
        Note("uncoded", "doubt" if text in doubts else "warning", (), text)
        for text in _taken(body, "warnings", list[str])
    ]
    for path, reason in _taken(body, "left_out", dict[str, str]).items():
        notes.append(noted(_LEFT_OUT_CODES.get(reason, "left-out"), reason, [path]))
    blobs = _taken(document, "blobs", list[dict[str, Any]])
    for blob in blobs:
        # The codec had a second name, and three limits among its arguments.
        if blob.get("codec") in ("parquet", "parquet-column") and isinstance(blob.get("args"), list):
            blob |= {"codec": "parquet", "args": blob["args"][:3]}
    parts = {"body": body | {"notes": notes}, "options": options, "blobs": blobs}
    return document | {key: Raw(msgspec.json.encode(part)) for key, part in parts.items()}
