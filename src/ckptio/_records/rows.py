"""Reports of bulk runs and scans: one row a job or a repo, as JSON Lines or Parquet."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ckptio._core.errors import AccessDeniedError, ArgumentError, NotFoundError, StorageError
from ckptio._core.notes import Note
from ckptio._records.report import Report
from ckptio._storage.store import Conflict, Expected, Location
from ckptio._storage.urls import StorageOptions, Url, locate

if TYPE_CHECKING:
    import pyarrow as pa

VERSION = 2
ORPHAN, PASSED_OVER = "orphan", "passed_over"
_EXTENSIONS = (".jsonl", ".ndjson", ".json", ".parquet")

Columns = Mapping[str, str]
"""The type of each, by Arrow's name for it, or "strings" for a list."""

COLUMNS: Columns = {
    "source": "string",
    "dest": "string",
    "status": "string",
    "bytes": "int64",
    "seconds": "float64",
    "error": "string",
    "warnings": "strings",
    "left_out": "strings",
    "report_version": "int32",
    "doubts": "strings",
    "action": "string",
    "error_type": "string",
    "work_seconds": "float64",
    "requests": "int64",
    "retries": "int64",
    "would_write": "int64",
    "would_delete": "strings",
    "codes": "strings",
    "retryable": "bool",
}


def row(report: Report) -> dict[str, Any]:
    """A job's row. It repeats the options that the job set for itself, so that it is a job too."""
    values = vars(report) | {
        "seconds": round(report.seconds, 3),
        "work_seconds": round(report.work_seconds or 0.0, 3),
        "left_out": list(report.left_out),
        "report_version": VERSION,
    }
    return {name: values[name] for name in COLUMNS} | report.options


def folder_row(
    status: str, source: str | None, dest: str | None, notes: Sequence[Note] = ()
) -> dict[str, Any]:
    """The row of an orphan, or of a source that was passed over."""
    idle = row(Report(source=source, dest="", status="skipped", notes=notes))
    return idle | {"status": status, "dest": dest}


def is_job(line: object) -> bool:
    """Whether an item of a list of jobs is meant as one, which not every row of a report is."""
    return not (isinstance(line, Mapping) and line.get("status") in (ORPHAN, PASSED_OVER))


def _try_writing(location: Location) -> None:
    """Only a request shows whether a store takes a file. An earlier report stays as it is."""
    earlier, file = None, location.current()
    with suppress(NotFoundError, AccessDeniedError):  # One may have the right to write and not to read.
        earlier = file.read(0, file.size)
    with suppress(Conflict):
        location.put(earlier or b"", expected=Expected(None if earlier is None else file.pin))
        if earlier is None:
            with suppress(StorageError):
                location.store.delete(location.path)


def checked_location(url: Url, storage: StorageOptions | None) -> Location:
    """Where a report is to go. It is tried now, since the run may take hours."""
    location = locate(url, storage)
    if os.path.splitext(location.name)[1].lower() not in _EXTENSIONS:
        raise ArgumentError(f"a report is JSON Lines or Parquet: end {location.url} with .jsonl or .parquet")
    if location.store.is_folder(location.path):
        raise ArgumentError(f"{location.url} is a folder: the report needs a file's name")
    location.store.check_writable(location.path)
    if location.store.remote:
        _try_writing(location)
    else:
        location.store.create(location.path, size=0, memory=0, fsync=False).abort()
    return location


def _unicode(value: Any) -> Any:
    """A local file's name may not be."""
    if isinstance(value, list):
        return list(map(_unicode, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value)


def as_table(rows: Sequence[Mapping[str, Any]], columns: Columns) -> "pa.Table":
    """Other keys follow the `columns`. Where their values differ in type, they become JSON text."""
    import pyarrow as pa

    arrays = {}
    for name in dict.fromkeys([*columns, *(key for each in rows for key in each)]):
        values, kind = [_unicode(each.get(name)) for each in rows], columns.get(name)
        kinds = {type(value) for value in values if value is not None}
        if kind:
            arrays[name] = pa.array(values, pa.list_(pa.string()) if kind == "strings" else kind)
        elif len(kinds) == 1 and dict not in kinds:
            with suppress(pa.ArrowException, OverflowError):
                arrays[name] = pa.array(values)
        if name not in arrays:
            arrays[name] = pa.array(map(_as_text, values), pa.string())
    return pa.table(arrays)


def save(rows: Sequence[Mapping[str, Any]], location: Location, columns: Columns = COLUMNS) -> None:
    if location.name.lower().endswith(".parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq

        stream = pa.BufferOutputStream()
        pq.write_table(as_table(rows, columns), stream)
        location.put(bytes(stream.getvalue()))
    else:
        location.put("".join(json.dumps(each) + "\n" for each in rows).encode())
