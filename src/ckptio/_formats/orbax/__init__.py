"""Orbax's folders: a tree of Zarr arrays, in an OCDBT database or in folders of their own."""
