"""Parquet and Arrow IPC files in the chunk schema: one row for each piece of a tensor."""
