"""The Arrow schemas of the catalog and chunk views."""

import pyarrow as pa

_DESCRIPTION = [("name", pa.string()), ("dtype", pa.string()), ("shape", pa.list_(pa.int64()))]

CATALOG_SCHEMA = pa.schema(
    [*_DESCRIPTION, ("nbytes", pa.int64()), ("file", pa.string()), ("alias_of", pa.string())]
)
CHUNK_SCHEMA = pa.schema(
    [*_DESCRIPTION, ("offset", pa.int64()), ("count", pa.int64()), ("data", pa.large_binary())]
)
