"""Which files are TensorFlow's. The readers are imported when one is."""

import re
from collections.abc import Sequence

from ckptio._core.blobs import Folder, Source
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node
from ckptio._formats.base import Contents
from ckptio._formats.foreign import ForeignFormat

INDEX, POINTER = ".index", "checkpoint"
SAVED_INDEX = "variables/variables.index"
DATA_FILE = re.compile(r"(.+)\.data-[0-9]{5}-of-[0-9]{5}")

# The magic number is in the footer, which would cost a request and is gone from a file that is cut short.
# The table's first entry tells as much: an empty key, and then the fields of the header.
_VARINT = rb"[\x80-\xff]{0,4}[\x00-\x7f]"
_SNAPPY_LITERAL = _VARINT + rb"([\x00-\xec]|\xf0.|\xf4..)"
BUNDLE = re.compile(rb"(%b)?\0\0[\x04-\x20]\x08%b(\x10.)?\x1a.\x08" % (_SNAPPY_LITERAL, _VARINT), re.DOTALL)
SINGLE_FILE = re.compile(rb"\0\0%b\x0a%b(\x0a%b\x0a|\x12.\x08)" % (_VARINT, _VARINT, _VARINT), re.DOTALL)
_GRAPHS = {"saved_model.pb": b"\x08\x01\x12", "saved_model.pbtxt": b"saved_model_schema_version"}
_LATEST = re.compile(rb"""(?m)^(?:\xef\xbb\xbf)?[ \t]*model_checkpoint_path[ \t]*:[ \t]*["'](.+)["']""")


def latest_path(source: Source) -> bytes | None:
    """The save that this file names, if it is TensorFlow's `checkpoint`. Orbax has a file of that name."""
    match = _LATEST.search(source.head()) if source.name == POINTER else None
    return match[1] if match else None


def index_beside(source: Source) -> str | None:
    """The name of the index, if this is a data file or a SavedModel's graph, which list no tensors."""
    name = source.name
    if data := DATA_FILE.fullmatch(name):
        return data[1] + INDEX
    return SAVED_INDEX if name in _GRAPHS and source.head().startswith(_GRAPHS[name]) else None


class TensorFlow(ForeignFormat):
    name = "tensorflow"
    entry_suffix, checkpoint_pattern = INDEX, DATA_FILE.pattern
    folder_pattern = r"saved_model\.pb(txt)?|checkpoint"
    part_pattern = r"checkpoint|.+\.(meta|index)|.+\.pbtxt|variables/"

    def sniff(self, source: Source) -> bool:
        is_table = BUNDLE.match(head := source.head()) or SINGLE_FILE.match(head)
        return bool(is_table or index_beside(source) or latest_path(source))

    def read(self, source: Source, limits: Limits) -> Contents:
        from ckptio._formats.tensorflow.finding import read_file

        return read_file(source, limits)

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        signs = (SAVED_INDEX, POINTER) if folder.names is None else (*_GRAPHS, POINTER)
        if (found := next(filter(None, map(folder.find, signs)), None)) is None:
            return None
        from ckptio._formats.tensorflow.finding import read_latest, read_saved_model

        return (read_latest if found.name == POINTER else read_saved_model)(folder, found, limits)

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        from ckptio._formats.tensorflow.single_file import locate

        return locate(nodes, limits)


FORMAT = TensorFlow()
