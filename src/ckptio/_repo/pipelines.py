"""Repos whose index names the folders that hold their weights: diffusers' and sentence-transformers'."""

import json
from collections.abc import Callable
from contextlib import suppress

from ckptio._core.errors import FormatError, error_prefix
from ckptio._core.sizes import MIB
from ckptio._repo import filenames
from ckptio._repo.config import read_json
from ckptio._repo.filenames import MODULES, PIPELINE_INDEX
from ckptio._repo.folder import StoredFolder
from ckptio._repo.folder_map import FolderMap, NoWeights
from ckptio._repo.inputs import WeightFiles
from ckptio._storage.store import Listing, Location, check_relative

# Each costs requests, even if it has no weights. Real pipelines have about ten.
_MOST_COMPONENTS = 256


def module_folders(root: Location, listing: Listing) -> list[str]:
    """The folders in which a sentence-transformers repo keeps its layers, in their order."""
    file = (root / MODULES).file()
    if MODULES in listing.files and file.size <= MIB:
        with suppress(ValueError, TypeError, KeyError, RecursionError):
            return [str(module["path"]) for module in json.loads(file.read(0, file.size)) if module["path"]]
    return []


def open_components(
    folder: StoredFolder, found: FolderMap, open_one: Callable[[str, bool], WeightFiles | None]
) -> dict[str, WeightFiles]:
    """The weights to convert, by their folders.

    `open_one` gets a folder's name, and whether it must have weights.
    """
    index = folder.location / str(found.entry)
    if found.entry == PIPELINE_INDEX:
        classes = {
            key: each[-1] for key, each in read_json(index.file()).items() if type(each) is list and each
        }
        names = sorted(key for key, kind in classes.items() if kind)
        needed = {name for name in names if not filenames.needs_no_weights(name, str(classes[name]))}
    else:
        names = [name for name in module_folders(folder.location, found.listing) if "." not in name]
        needed = set()
    if len(names) > _MOST_COMPONENTS:
        raise FormatError(f"{index.url} is damaged: it has {len(names):,} components")
    with error_prefix(index.url):
        for name in names:
            check_relative(name)
    opened = zip(names, folder.map(lambda name: open_one(name, name in needed), names))
    if not (weights := [(name, each) for name, each in opened if each]):
        raise NoWeights(f"{folder.location.url} is a pipeline, but none of its components has weights")
    # The layers after a sentence-transformer's first are small, and are carried over unchanged.
    return dict(weights if found.entry == PIPELINE_INDEX else weights[:1])
