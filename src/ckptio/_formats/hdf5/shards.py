"""The two ways in which an HDF5 model is cut into files. Neither index lists the datasets by their paths."""

import re
from collections.abc import Set

from ckptio._core.notes import Note, noted
from ckptio._formats.base import Contents
from ckptio._formats.hdf5.messages import Hdf5Group, Object

_KERAS_SHARD = re.compile(r"([^/]*)_(\d{5})\.weights\.h5(\?|$)")


def indexed_names(listed: Set[str], contents: Contents) -> set[str]:
    """The paths that an index means by the keys `listed`. A key that means none is kept as it is.

    Keras 3 lists groups, with a leading slash. transformers lists variables, and mostly stores them without
    their first scope, so the metadata gets each one's whole name.
    """
    held = contents.tensors.keys() | contents.skipped.keys()
    groups = {path: "/" + path.rpartition("/")[0] for path in held}
    names = {path for path, group in groups.items() if group in listed}
    for key in listed - set(groups.values()):
        if key not in held and (path := key.partition("/")[2]) in held:
            contents.metadata.values[f"{path}@variable"] = key
            names.add(path)
        else:
            names.add(key)
    return names


def notes_on_shard(url: str, objects: dict[int, Object]) -> list[Note]:
    """Say so if this is one of Keras 3's shards. Whole files have such names too, with an epoch from 1 on."""
    root = next(iter(objects.values()))
    if not (match := _KERAS_SHARD.search(url)) or not isinstance(root, Hdf5Group):
        return []
    # A whole file has the model's own group. That gets into a later shard only by its weights, and unnamed.
    own = objects.get(link) if isinstance(link := root.links.get(b"vars"), int) else None
    if int(match[2]) and isinstance(own, Hdf5Group) and (own.attributes or not own.links):
        return []
    text = f"{url} is one shard of a Keras model"
    return [noted("partial-source", text, [url], f"name its index, {match[1]}.weights.json")]
