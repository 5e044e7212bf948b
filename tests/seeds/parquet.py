"""Small Parquet files: our own, and the same rows as other tools store them."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import ckptio

ARRAYS = {
    "weight": np.arange(24, dtype="float32").reshape(2, 3, 4),
    "scalar": np.array(7, "int64"),
    "empty": np.zeros((0, 3), "float16"),
    "a.name.too.long.to.inline": np.arange(10, dtype="uint8"),
}

# Every codec, page version and encoding that pyarrow can use for these columns.
PYARROW_OPTIONS = {
    "default": {},
    "plain": {
        "compression": "none",
        "use_dictionary": False,
        "data_page_version": "1.0",
        "row_group_size": 3,
    },
    "checksums": {"compression": "gzip", "write_page_checksum": True, "write_page_index": True},
    "small-pages": {"compression": "lz4", "data_page_size": 1, "write_batch_size": 2},
    "old-lists": {
        "compression": "brotli",
        "version": "1.0",
        "data_page_version": "1.0",
        "use_compliant_nested_type": False,
    },
    "deltas": {
        "compression": "zstd",
        "data_page_version": "2.0",
        "use_dictionary": False,
        "column_encoding": {
            "name": "DELTA_BYTE_ARRAY",
            "dtype": "DELTA_LENGTH_BYTE_ARRAY",
            "shape.list.element": "DELTA_BINARY_PACKED",
            "offset": "DELTA_BINARY_PACKED",
            "count": "BYTE_STREAM_SPLIT",
            "data": "DELTA_BYTE_ARRAY",
        },
    },
}


def chunk_table(arrays: dict[str, np.ndarray] = ARRAYS, step: int = 7) -> pa.Table:
    """Rows of `step` elements, made without ckptio."""
    rows = [
        {
            "name": name,
            "dtype": array.dtype.name,
            "shape": array.shape,
            "offset": offset,
            "count": min(step, array.size - offset),
            "data": array.reshape(-1)[offset : offset + step].tobytes(),
        }
        for name, array in arrays.items()
        for offset in range(0, array.size or 1, step)
    ]
    return pa.Table.from_pylist(rows)


def write(folder: Path) -> list[Path]:
    paths = [folder / "ours.parquet"]
    ckptio.convert(ckptio.Checkpoint(ARRAYS, metadata={"step": 3}), paths[0])
    for label, options in PYARROW_OPTIONS.items():
        paths.append(folder / f"{label}.parquet")
        pq.write_table(chunk_table(), paths[-1], store_schema=False, **options)
    # Mutations of compressed pages seldom get past the codec.
    paths.append(folder / "bare-deltas.parquet")
    bare = PYARROW_OPTIONS["deltas"] | {"compression": "none"}
    pq.write_table(chunk_table(), paths[-1], store_schema=False, **bare)
    paths.append(folder / "bare-dictionary.parquet")
    pq.write_table(chunk_table(), paths[-1], store_schema=False, compression="none", data_page_version="1.0")
    return paths
