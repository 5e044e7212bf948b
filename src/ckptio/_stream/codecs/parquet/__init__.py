"""Parquet pages, decoded here since pyarrow neither reads a column without its footer nor bounds its work."""
