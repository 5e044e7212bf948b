"""What a package needs to add a format, through the entry-point group `ckptio.formats`."""

from ckptio._core.blobs import Folder, Memory, Source
from ckptio._core.dtypes import as_dtype
from ckptio._core.nodes import Deferred, Map, Node, Sparse, Stored, Tile, Tiled, View
from ckptio._formats.base import Contents, Entry, Format, LayoutWriter, Metadata, Shard, checked_size
from ckptio._ops.tiling import assemble

__all__ = [
    "Contents",
    "Deferred",
    "Entry",
    "Folder",
    "Format",
    "LayoutWriter",
    "Map",
    "Memory",
    "Metadata",
    "Node",
    "Shard",
    "Source",
    "Sparse",
    "Stored",
    "Tile",
    "Tiled",
    "View",
    "as_dtype",
    "assemble",
    "checked_size",
]
