"""Which folders are Orbax's. The reader is imported when one is found."""

import re
from collections.abc import Sequence

from ckptio._core.blobs import Folder, Source
from ckptio._core.errors import FormatError, quote_list
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node
from ckptio._formats.base import Contents
from ckptio._formats.flax.sniffing import TREE_START, has_arrays
from ckptio._formats.foreign import ForeignFormat
from ckptio._formats.orbax.files import AGGREGATE, MANIFEST_MAGIC, NODE_MAGIC, PLACEHOLDER, TREE

_STEP = "_CHECKPOINT_METADATA"
_USUAL_ITEMS = frozenset(("default", "params", "state", "items"))
# T5X has TensorStore's description of an array where Orbax has a placeholder.
_POINTER = re.compile(re.escape(PLACEHOLDER.encode()) + rb"|\xa6driver\xa4zarr")
_UNFINISHED = re.compile(r"\.orbax-checkpoint-tmp[^/\\]*([/\\][^/\\]+){1,2}(::|$)")


def _points_to_arrays(head: bytes) -> bool:
    return bool(TREE_START.match(head) and _POINTER.search(head))


def _check_finished(source: Source) -> None:
    if _UNFINISHED.search(source.url):
        raise FormatError(
            "Orbax has not finished saving this checkpoint, as '.orbax-checkpoint-tmp' in its name shows. "
            "Wait for the save to end, or take an earlier step"
        )


def _tree_file(folder: Folder, prefix: str = "") -> tuple[str, Source] | None:
    """The file that lists the arrays, after its name. TensorFlow has a text file named as the older one."""
    if tree := folder.find(prefix + TREE):
        return TREE, tree
    old = folder.find(prefix + AGGREGATE)
    return (AGGREGATE, old) if old and (_points_to_arrays(old.head()) or has_arrays(old.head())) else None


def _items(folder: Folder, limits: Limits) -> Sequence[str]:
    """If this is a manager's step, the folders of the things that it saved."""
    if step := folder.find(_STEP):
        from ckptio._formats.orbax.metadata import item_names

        _check_finished(step)
        return item_names(step, limits) or folder.folders or sorted(_USUAL_ITEMS)
    # Before 2024 a step had no file of its own.
    is_step = not _USUAL_ITEMS.isdisjoint(folder.folders) and all(n[0] == "." for n in folder.names or ())
    return folder.folders if is_step else ()


class OrbaxFormat(ForeignFormat):
    name = "orbax"
    step_mark = _STEP
    folder_pattern = f"{TREE}|{AGGREGATE}"
    part_pattern = r"_\w+|checkpoint|manifest\.ocdbt|commit_success\.txt|.+/"

    def sniff(self, source: Source) -> bool:
        return source.head().startswith((MANIFEST_MAGIC, NODE_MAGIC)) or _points_to_arrays(source.head())

    def read(self, source: Source, limits: Limits) -> Contents:
        raise FormatError("this file is only a part of an Orbax checkpoint: name the checkpoint's folder")

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        prefix, tree = "", _tree_file(folder)
        if tree is None:
            names = _items(folder, limits)
            files = folder.map(lambda name: _tree_file(folder, f"{name}/"), names)
            items = {name: file for name, file in zip(names, files) if file}
            if len(items) > 1:
                raise FormatError(
                    f"this step holds several trees of arrays ({quote_list(sorted(items))}): name the folder "
                    "of the one that you mean"
                )
            if not items:
                return None
            name, tree = items.popitem()
            prefix = f"{name}/"
        _check_finished(tree[1])
        from ckptio._formats.orbax.reader import read

        return read(folder, prefix, *tree, limits)

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        from ckptio._formats.orbax.chunks import locate

        return locate(nodes, limits)


FORMAT = OrbaxFormat()
