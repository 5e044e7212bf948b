"""The Arrow schemas of the catalog and chunk views."""

import pyarrow as pa

_DESCRIPTION = [("name", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64()))]

LAYER_AND_PART = [("layer", pa.int64()), ("part", pa.string())]
"""The last columns of every table that has a row for each tensor."""
CATALOG_SCHEMA = pa.schema(
    [*_DESCRIPTION, ("nbytes", pa.int64()), ("file", pa.string()), ("alias_of", pa.string()), *LAYER_AND_PART]
)
CHUNK_SCHEMA = pa.schema(
    [*_DESCRIPTION, ("offset", pa.int64()), ("count", pa.int64()), ("data", pa.large_binary())]
)
