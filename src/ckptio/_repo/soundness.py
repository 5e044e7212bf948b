"""What headers and listings show of a source that is not a whole, loadable model."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckptio._model.errors import StorageError, quote, quote_list
from ckptio._model.nodes import Node, sources
from ckptio._model.sizes import counted
from ckptio._repo import filenames
from ckptio._repo.config import WEIGHTS_KEY
from ckptio._repo.neighbours import Kind
from ckptio._repo.origin import Model
from ckptio._storage.store import File, is_relative

_PARAMETER = re.compile(r"(^|[._])(weight|bias)$")
_RANK_FOLDER = re.compile(r"([mtpde]p_?)?rank|[mt]p_?\d")
_ONLY_SHARD = re.compile(r"-0*1-of-0*1\.")


def _another_rank(file: File) -> str | None:
    """Megatron numbers a rank's folder, and other trainers its file."""
    location = file.location
    folder = location.parent.name
    paths = [f"{folder}/{name}" for name in filenames.other_ranks(location.name)]
    paths += [
        f"{name}/{location.name}" for name in filenames.other_ranks(folder) if _RANK_FOLDER.match(folder)
    ]
    for path in paths:
        with suppress(StorageError):  # a signed link reaches no neighbour
            if (location.parent.parent / path).stat():
                return path
    return None


def named_alone(model: Model, nodes: Iterable[Node]) -> Iterator[str]:
    """Doubts about one file of a set. Tensors that draw on other files too may well have joined them."""
    file, name = model.files[0], model.name
    if name is None or name.role == "index" or model.doubts:
        return
    if name.role == "shard" and not _ONLY_SHARD.search(file.location.name):
        doubt = f"{file.url} is one shard of a set, and not a whole model: name its folder or its index"
    elif other := _another_rank(file):
        doubt = f"{file.url} is one of several ranks or parts, beside {quote(other)}, and may not be whole"
    else:
        return
    if set(sources(list(nodes))) <= set(model.files):
        yield doubt


def rivals(model: Model, kinds: Mapping[str, Kind]) -> Iterator[str]:
    if files := [file for file, kind in kinds.items() if kind is Kind.RIVAL]:
        yield (
            f"{quote(model.files[0].location.name)} was taken, and not {quote_list(files)}, with the same "
            "tensors: name the file that you mean"
        )
    if files := [file for file, kind in kinds.items() if kind is Kind.STRAY]:
        yield f"no index names {quote_list(files)}, with tensors that the model lacks: list them in the index"


def empty_parameters(nodes: Mapping[str, Node]) -> str | None:
    if empty := [name for name, node in nodes.items() if node.shape == (0,) and _PARAMETER.search(name)]:
        return (
            f"{counted(len(empty), 'parameter')} with no values ({quote_list(empty, 3)}), as "
            "DeepSpeed ZeRO-3 "
            "saves them when they are not gathered: convert the run's global_step folder instead"
        )
    return None


def misnamed_variant(variant: str, nodes: Iterable[Node]) -> str | None:
    if variant not in filenames.VARIANT_DTYPES:
        return None
    counts = Counter[str]()
    for node in nodes:
        counts[node.dtype] += node.count if node.dtype.kind == "float" else 0
    # Tensors that must stay float32 may outweigh the rest, as in T5.
    if counts[filenames.VARIANT_DTYPES[variant]] or not counts.total():
        return None
    return f"the files are named as the variant {quote(variant[1:])}, but hold {counts.most_common(1)[0][0]}"


def misleads_loader(model: Model, config: Mapping[str, Any] | None) -> Iterator[str]:
    """What is sure to keep a repo's loader from finding its weights."""
    if model.name and model.name.role == "index" and model.name.stem in filenames.UNSHARDED_STEMS:
        yield f"{model.files[0].url} is an adapter in shards, which its loaders do not read: convert it again"
    named = (config or {}).get(WEIGHTS_KEY)
    if isinstance(named, str) and not (is_relative(named) and (model.folder / named).stat()):
        yield f"the config's {WEIGHTS_KEY} names {quote(named)}, which is not in {model.folder.url}"


def other_weights_named(config: Mapping[str, Any] | None, model: Model) -> str | None:
    """Where a folder cannot be listed, the usual names are tried before the config is read."""
    named = (config or {}).get(WEIGHTS_KEY)
    if not isinstance(named, str) or named == model.files[0].location.name:
        return None
    return f"the config's {WEIGHTS_KEY} says that transformers loads {quote(named)}: name that file instead"
