"""A model in a tar or a zip. Such a file is a folder, which `_repo` opens once this has recognised it."""

import re
import zlib
from contextlib import suppress

from ckptio._archives.magic import is_tar
from ckptio._archives.zip_records import LOCAL_MAGIC, local_name
from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents
from ckptio._formats.foreign import ForeignFormat, IsArchive
from ckptio._formats.torch.sniffing import is_exported

_GZIP_MAGIC = b"\x1f\x8b"
_TAR_BLOCK = 512
_MEMBERS = ("model_weights.ckpt", "model.weights.h5")  # NeMo's and Keras'
# PyTorch's own files are tars and zips too.
_IN_TORCH_TAR, _IN_TORCH_ZIP = {"sys_info", "storages", "tensors", "pickle"}, "data.pkl"
# Another program may have zipped the members in any order. These spare a look at the directory.
_FIRST_IN_TORCH_ZIP = re.compile(rb"(.*/)?(data\.pkl|data/\d+|byteorder|\.data/serialization_id)")


class ArchiveFormat(ForeignFormat):
    name = "archive"
    extensions = (".nemo", ".keras")
    checkpoint_pattern = r"(model)\.tar\.gz"
    is_archive = True

    def sniff(self, source: Source) -> bool:
        head = source.head()
        if head.startswith(_GZIP_MAGIC):
            with suppress(zlib.error):
                block = zlib.decompressobj(16 + zlib.MAX_WBITS).decompress(head, _TAR_BLOCK)
                return is_tar(block) or (block == bytes(_TAR_BLOCK) and source.name.endswith(".tar.gz"))
        elif head.startswith(LOCAL_MAGIC):
            if not (_FIRST_IN_TORCH_ZIP.fullmatch(local_name(head)) or is_exported(head)):
                from ckptio._archives.zip_reader import Archive

                names = Archive(source, source.limits, strict=False).members
                return not any(name.rpartition("/")[2] == _IN_TORCH_ZIP for name in names)
        elif is_tar(head):
            from ckptio._archives.tar_reader import members

            with suppress(FormatError, StopIteration):
                first = next(members(lambda at, length: head[at : at + length], source.limits))
                return first.name not in _IN_TORCH_TAR
            return True
        return False

    def read(self, source: Source, limits: Limits) -> Contents:
        error = IsArchive("this is an archive of other files, and not a file of weights: open it by itself")
        error.source, error.format, error.members = source, self.name, _MEMBERS
        error.kind = "zip" if source.head().startswith(LOCAL_MAGIC) else "tar"
        raise error


FORMAT = ArchiveFormat()
