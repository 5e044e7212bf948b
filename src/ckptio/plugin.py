"""What a package needs to add a format, through the entry-point group `ckptio.formats`."""

from ckptio._formats.base import Contents, Entry, Format, LayoutWriter, Metadata, Shard, checked_size
from ckptio._model.blobs import Source
from ckptio._model.dtypes import as_dtype
from ckptio._model.nodes import Stored

__all__ = [
    "Contents",
    "Entry",
    "Format",
    "LayoutWriter",
    "Metadata",
    "Shard",
    "Source",
    "Stored",
    "as_dtype",
    "checked_size",
]
