"""A bulk run's report: one row a job, as JSON Lines or Parquet."""

import json
import os
from collections.abc import Sequence
from typing import Any

from ckptio._convert.report import Report
from ckptio._model.errors import ArgumentError
from ckptio._storage.store import Location

VERSION = 1
_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".parquet")


def row(report: Report) -> dict[str, Any]:
    return {
        "source": report.source,
        "dest": report.dest,
        "status": report.status,
        "bytes": report.bytes,
        "seconds": round(report.seconds, 3),
        "error": report.error,
        "warnings": report.warnings,
        "left_out": list(report.left_out),
        "report_version": VERSION,
        "doubts": report.doubts,
    }


def check_destination(location: Location) -> None:
    """Before the run, which may take hours."""
    if os.path.splitext(location.name)[1].lower() not in _EXTENSIONS:
        raise ArgumentError(f"a report is JSON Lines or Parquet: end {location.url} with .jsonl or .parquet")
    if location.store.is_folder(location.path):
        raise ArgumentError(f"{location.url} is a folder: the report needs a file's name")
    location.store.check_writable(location.path)
    location.store.create(location.path, size=0, memory=0, fsync=False).abort()


def _unicode(value: Any) -> Any:
    """A local file's name may not be."""
    if isinstance(value, list):
        return list(map(_unicode, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _parquet(rows: Sequence[dict[str, Any]]) -> bytes:
    import pyarrow as pa
    import pyarrow.parquet as pq

    text, texts = pa.string(), pa.list_(pa.string())
    types = {"source": text, "dest": text, "status": text, "bytes": pa.int64(), "seconds": pa.float64()}
    types |= {
        "error": text,
        "warnings": texts,
        "left_out": texts,
        "report_version": pa.int32(),
        "doubts": texts,
    }
    columns = {name: pa.array([_unicode(each[name]) for each in rows], kind) for name, kind in types.items()}
    stream = pa.BufferOutputStream()
    pq.write_table(pa.table(columns), stream)
    return bytes(stream.getvalue())


def save(rows: Sequence[dict[str, Any]], location: Location) -> None:
    if location.name.lower().endswith(".parquet"):
        location.put(_parquet(rows))
    else:
        location.put("".join(json.dumps(each) + "\n" for each in rows).encode())
