"""What listings and headers show of an input that is not a whole, loadable model."""

import re
from collections.abc import Iterator
from contextlib import suppress

from ckptio._core.errors import StorageError, quote, quote_list
from ckptio._core.nodes import sources
from ckptio._core.notes import Note, noted
from ckptio._formats.diagnose import MEGATRON_RANK
from ckptio._repo import filenames
from ckptio._repo.config import WEIGHTS_KEY, Config
from ckptio._repo.filenames import Role
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.loaders import loader_of
from ckptio._repo.model import Component, Model
from ckptio._repo.roles import roles_beside
from ckptio._repo.runs import format_of_share
from ckptio._storage.store import File, is_relative

_RANK_FOLDER = re.compile(r"([mtpde]p_?)?rank|[mt]p_?\d")
_MEGATRON_FILE = re.compile(r"model_(optim_)?rng\.\w+")
_SPLIT = re.compile(r"((tensor|pipeline|expert)_)?model_parallel_size")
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


def share_of_megatron(weights: WeightFiles) -> str | None:
    """Why this is only one rank of a Megatron run, if its neighbours or its own arguments show that."""
    location = weights.files[0].location
    if not (MEGATRON_RANK.fullmatch(location.parent.name) or _MEGATRON_FILE.fullmatch(location.name)):
        return None
    arguments = weights.contents.metadata.values.get("args")
    settings = arguments.items() if isinstance(arguments, dict) else ()
    split = (
        f"with {key} {size}" for key, size in settings if _SPLIT.fullmatch(key) and size not in (1, None)
    )
    other = _another_rank(weights.files[0])
    if sign := f"beside {quote(other)}" if other else next(split, None):
        return f"{location.url} is one of Megatron's ranks, {sign}, and ckptio does not join those"
    return None


def _named_alone(weights: WeightFiles, model: Model, is_repo: bool) -> Iterator[Note]:
    """A doubt if the user named one file of a set or one rank's folder, and has joined it with no others."""
    file, name = weights.files[0], weights.name
    if name is None or name.role == "index" or weights.contents.notes:
        return
    if text := share_of_megatron(weights):
        remedy = "export the model with Megatron's own tools, or join them with ckptio.Checkpoint"
    elif is_repo:
        return
    elif name.role == "shard" and not _ONLY_SHARD.search(file.location.name):
        text = f"{file.url} is one shard of a set, and not a whole model"
        remedy = "name its folder or its index"
    elif other := _another_rank(file):
        text = f"{file.url} is one of several ranks or parts, beside {quote(other)}, and may not be whole"
        remedy = "name their folder, or join them with ckptio.Checkpoint"
    elif format := format_of_share(weights):
        text = f"{file.url} is one of several ranks, as {format.settings} shows, and not a whole model"
        remedy = "copy the others beside it, and name their folder"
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
            yield from _named_alone(weights, model, source.is_repo)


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
