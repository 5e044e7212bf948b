"""Which files are TensorFlow's. The readers are imported when one is."""

from collections.abc import Sequence

from ckptio._core.blobs import Folder, Source
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node
from ckptio._formats.base import Contents
from ckptio._formats.foreign import ForeignFormat
from ckptio._formats.tensorflow.files import (
    BUNDLE,
    DATA_FILE,
    GRAPHS,
    INDEX,
    POINTER,
    SAVED_INDEX,
    SINGLE_FILE,
    index_beside,
    latest_path,
)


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
        signs = (SAVED_INDEX, POINTER) if folder.names is None else (*GRAPHS, POINTER)
        if (found := next(filter(None, map(folder.find, signs)), None)) is None:
            return None
        from ckptio._formats.tensorflow.finding import read_latest, read_saved_model

        return (read_latest if found.name == POINTER else read_saved_model)(folder, found, limits)

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        from ckptio._formats.tensorflow.single_file import locate

        return locate(nodes, limits)


FORMAT = TensorFlow()
