"""Checked reads and atomic writes: the only user of fsspec and HTTP."""
