"""Telling an HDF5 file, whose signature may follow a user block."""

from ckptio._core.blobs import Source
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents
from ckptio._formats.foreign import ForeignFormat

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
# Where each version of the superblock records its own place in the file.
_OWN_PLACE = {b"\0": 24, b"\1": 28, b"\2": 12, b"\3": 12}


class Hdf5Format(ForeignFormat):
    name = "hdf5"
    extensions = (".h5", ".hdf5")
    data_extensions = extensions
    usual_names = ("tf_model.h5",)
    checkpoint_pattern = r"(.+)\.weights\.json"
    part_pattern = r".+_\d{5}\.weights\.h5"

    def _superblock(self, source: Source) -> int | None:
        """Its offset: 0, or the size of the user block, which is a power of two from 512 on."""
        head = source.head()
        is_named = source.url.lower().endswith(self.extensions)
        reach = (source.size if is_named else len(head)) - len(_SIGNATURE)
        for start in (0, *(1 << power for power in range(9, reach.bit_length()))):
            if start < len(head) and head.startswith(_SIGNATURE, start):
                # In another kind of file, such as a tar, a whole HDF5 file may lie here. It says 0.
                at = start + _OWN_PLACE.get(head[start + 8 : start + 9], 0)
                if not start or is_named or head[at : at + 8] == start.to_bytes(8, "little"):
                    return start
            elif len(head) <= start <= reach and source.read(start, len(_SIGNATURE)) == _SIGNATURE:
                return start
        return None

    def sniff(self, source: Source) -> bool:
        return self._superblock(source) is not None

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.hdf5.reader import read

        return read(source, self._superblock(source) or 0, limits)

    def indexed_names(self, listed: set[str], contents: Contents) -> set[str]:
        from ckptio._formats.hdf5.shards import indexed_names

        return indexed_names(listed, contents)


FORMAT = Hdf5Format()
