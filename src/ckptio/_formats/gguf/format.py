"""GGUF versions 2 and 3, in either byte order, whole or split."""

from ckptio._core.blobs import Folder, Source
from ckptio._core.limits import Limits
from ckptio._core.notes import noted
from ckptio._formats.base import Contents, Format
from ckptio._formats.gguf.reader import read_file
from ckptio._formats.gguf.spec import MAGIC, SPLIT_COUNT
from ckptio._formats.gguf.split import read_split
from ckptio._formats.gguf.writer import GgufWriter


class Gguf(Format):
    name = "gguf"
    extensions = (".gguf",)
    magic = MAGIC
    precedence = 2
    usual_names = ("model.gguf",)
    splits_without_index = has_own_config = True
    writer = GgufWriter()

    def read(self, source: Source, limits: Limits) -> Contents:
        contents = read_file(source, limits)
        count = contents.metadata.values.get(SPLIT_COUNT)
        if type(count) is int and count > 1:
            text = f"{source.url} is one of the {count:,} parts of a split GGUF model"
            remedy = "name their folder, or the file without its '-00001-of-…'"
            contents.notes = [noted("partial-source", text, [source.url], remedy)]
        return contents

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        return read_split(folder, limits)


FORMAT = Gguf()
