"""Small Arrow IPC files: our own, and the same rows as other tools store them."""

from pathlib import Path

import pyarrow as pa

import ckptio
from seeds.parquet import ARRAYS, chunk_table

COLUMN_TYPES = {
    "small": {},
    "large": {"name": pa.large_string(), "shape": pa.large_list(pa.int32()), "data": pa.large_binary()},
    "views": {"name": pa.string_view(), "dtype": pa.string_view(), "data": pa.binary_view()},
    "narrow": {"shape": pa.list_(pa.uint32()), "offset": pa.uint32(), "count": pa.int32()},
    "dictionaries": {
        "name": pa.dictionary(pa.int32(), pa.string()),
        "dtype": pa.dictionary(pa.int8(), pa.string()),
        "data": pa.dictionary(pa.int32(), pa.binary()),
    },
}


def retyped(table: pa.Table, label: str) -> pa.Table:
    types = COLUMN_TYPES[label]
    return table.cast(pa.schema((field.name, types.get(field.name, field.type)) for field in table.schema))


def save(table: pa.Table, path: Path, compression: str | None = None, rows: int | None = None) -> Path:
    with pa.ipc.new_file(path, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as file:
        file.write_table(table, max_chunksize=rows)
    return path


def write(folder: Path) -> list[Path]:
    ckptio.convert(ckptio.Checkpoint(ARRAYS, metadata={"step": 3}), folder / "ours.arrow")
    table = chunk_table()
    extra = table.add_column(0, "extra", pa.array([{"list": [1.0], "text": "x"}] * len(table)))
    return [
        folder / "ours.arrow",
        *(save(retyped(table, label), folder / f"{label}.arrow") for label in COLUMN_TYPES),
        save(extra, folder / "zstd.arrow", "zstd"),
        save(retyped(table, "views"), folder / "lz4.arrow", "lz4", rows=5),
    ]
