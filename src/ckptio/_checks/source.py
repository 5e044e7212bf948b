"""What listings and headers show of an input that is not a whole, loadable model."""

import re
from collections.abc import Iterator
from contextlib import suppress

from ckptio._core.errors import StorageError, quote, quote_list
from ckptio._core.nodes import sources
from ckptio._core.notes import Note, noted
from ckptio._repo import filenames
from ckptio._repo.config import WEIGHTS_KEY, Config
from ckptio._repo.filenames import Role
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.loaders import loader_of
from ckptio._repo.model import Component, Model
from ckptio._repo.roles import roles_beside
from ckptio._storage.store import File, is_relative

_RANK_FOLDER = re.compile(r"([mtpde]p_?)?rank|[mt]p_?\d")
_ONLY_SHARD = re.compile(r"-0*1-of-0*1\.")


def _another_rank(file: File) -> str | None:
    """The path of a neighbouring rank. Megatron numbers a rank's folder, and other trainers its file."""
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


def _named_alone(weights: WeightFiles, model: Model) -> Iterator[Note]:
    """A doubt if the user named one file of a set, and has not joined it with other files."""
    file, name = weights.files[0], weights.name
    if name is None or name.role == "index" or weights.contents.notes:
        return
    if name.role == "shard" and not _ONLY_SHARD.search(file.location.name):
        text = f"{file.url} is one shard of a set, and not a whole model"
        remedy = "name its folder or its index"
    elif other := _another_rank(file):
        text = f"{file.url} is one of several ranks or parts, beside {quote(other)}, and may not be whole"
        remedy = "name their folder, or join them with ckptio.Checkpoint"
    else:
        return
    if set(sources(list(model.stored.values()))) <= {file for each in model.inputs for file in each.files}:
        yield noted("partial-source", text, [file.url], remedy)


def with_role(weights: WeightFiles, *roles: Role) -> list[str]:
    return [file for file, found in roles_beside(weights).items() if found in roles]


def input_notes(model: Model) -> Iterator[Note]:
    """The doubts about each input of the model."""
    for source in model.inputs:
        for weights in source.weights.values():
            yield from weights.contents.notes
            # The output would take a variant's name, though that variant may be the better source.
            variant = weights.name.variant if weights.name else ""
            is_renamed = model.dtype and filenames.variant_after_cast(variant, model.dtype) != variant
            if rivals := with_role(weights, Role.RIVAL, *([Role.VARIANT] if is_renamed else [])):
                own = quote(weights.files[0].location.name)
                text = f"{own} was taken, and not {quote_list(rivals)}, with the same tensors"
                yield noted("ambiguous-source", text, rivals)
            if strays := with_role(weights, Role.UNINDEXED):
                text = f"no index names {quote_list(strays)}, with tensors that the model lacks"
                yield noted("unindexed-shard", text, strays)
            yield from () if source.is_repo else _named_alone(weights, model)


def split_inputs(model: Model) -> Iterator[str]:
    """For each input that is surely only a part of its model, why. No option goes on with one."""
    for weights in (each for source in model.inputs for each in source.weights.values()):
        own = weights.files[0].location.name
        ranks = [file for file in with_role(weights, Role.RIVAL) if file in filenames.other_ranks(own)]
        if parts := sorted([*with_role(weights, Role.PART), *ranks]):
            yield (
                f"the model is split over {quote_list([own, *parts])} with no index, and one file is not all "
                "of it: join them with ckptio.Checkpoint, or name one file to convert it alone"
            )


def misleads_loader(weights: WeightFiles) -> Iterator[str]:
    """What is sure to keep a repo's loader from finding its weights."""
    loader = loader_of(Component(Config(weights.config_file), weights))
    if weights.name and weights.name.role == "index" and loader and not loader.reads_shards:
        what = "an adapter" if weights.is_adapter else f"a model of {loader.name}"
        yield f"{weights.files[0].url} is {what} in shards, which no loader reads: convert it again"
    yield from (
        f"{each.text}. No loader does so" for each in weights.contents.notes if each.code == "stale-index"
    )
    named = (Config(weights.config_file).readable or {}).get(WEIGHTS_KEY)
    if isinstance(named, str) and not (is_relative(named) and (weights.folder / named).stat()):
        yield f"the config's {WEIGHTS_KEY} names {quote(named)}, which is not in {weights.folder.url}"
