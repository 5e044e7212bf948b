"""A model's optimizer state, from its own file or from one beside it, under its parameters' names."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckptio._core.errors import FormatError, UnsupportedError, error_prefix
from ckptio._core.nodes import Node
from ckptio._edits.subtree import pick_model
from ckptio._formats import registry
from ckptio._formats.base import Metadata
from ckptio._repo import filenames, numbering
from ckptio._repo.config import Config, Json
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import Input, WeightFiles
from ckptio._repo.model import Component, Lacking, Model
from ckptio._repo.opening import open_model
from ckptio._repo.parameters import ModuleParameter
from ckptio._repo.series import ITEMS
from ckptio._repo.training import OPTIMIZER_KEY, unwrapped
from ckptio._storage.store import Location

_INSIDE = re.compile(rf"((?:\w+\.){{0,2}}?(?:{OPTIMIZER_KEY})(?:\.\d+(?=\.state\.))?\.)")
_NUMBERED = re.compile(r"([0-9]{1,18})\.(.+)", re.S)
_FIRST_WORD = re.compile(r"^[a-zA-Z]*")


def _is_optimizer(name: str) -> bool:
    """Whether the file or folder is named as one."""
    return bool(re.fullmatch(OPTIMIZER_KEY, parsed.stem if (parsed := filenames.parse(name)) else name))


def _beside(source: Input, weights: WeightFiles) -> list[Location]:
    """The optimizers that were saved with these weights. A lone `optimizer.pt` may be of any loose step."""
    if not (source.is_repo or (weights.name and weights.name.is_conventional)):
        rest = _FIRST_WORD.sub("", source.location.name)
        names = [word + rest for word in ("optimizer", "optim")] if re.search(r"\d", rest) else []
        return [source.folder / name for name in StoredFolder(source.folder).probe(names).files][:1]
    home = weights.files[0].location.parent if weights.name else weights.folder
    for place in (home, home.parent) if home.name in ITEMS else (home,):
        folder = StoredFolder(place)
        listing = (folder.listing if folder.is_listed() else None) or folder.probe(filenames.OPTIMIZER_FILES)
        if names := sorted(filter(_is_optimizer, [*listing.files, *listing.folders])):
            return [place / name for name in names]
    return []


def _optimizers_in(tensors: Mapping[str, Node]) -> dict[str, dict[str, Node]]:
    """The tensors of each optimizer, by the prefix that they had."""
    found: dict[str, dict[str, Node]] = defaultdict(dict)
    for name, node in tensors.items():
        if match := _INSIDE.match(name):
            found[match[1]][name[match.end() :]] = node
    return found


def _groups_at(values: Any, prefix: str) -> list[Json]:
    """What torch's `param_groups` says, if it lists the parameters by number."""
    for key in (*prefix.split(".")[:-1], "param_groups"):
        values = dict(zip(map(str, range(len(values))), values)) if isinstance(values, list) else values
        values = values.get(key) if isinstance(values, dict) else None
    groups = values if isinstance(values, list) else []
    lists = [each.get("params") if isinstance(each, dict) else None for each in groups]
    return groups if all(isinstance(n, list) and all(type(at) is int for at in n) for n in lists) else []


def _weights_of(weights: WeightFiles, model: Model) -> Mapping[str, Node]:
    """The model's own tensors as they were saved, whatever the user has done with them since."""
    components = {"": Component(stored=weights)}
    return pick_model(Model(weights.contents.tensors, model.limits, model.stores, components)).stored


def _orders(nodes: Mapping[str, Node], weights: WeightFiles) -> list[list[ModuleParameter]]:
    if weights.is_adapter:
        raise numbering.unsure("the weights are an adapter, and the order of its parameters is not known")
    is_in_order = weights.format == "torch" and len(weights.files) == 1
    config = Config(weights.config_file).readable
    if orders := numbering.by_table(nodes, config) + (numbering.as_saved(nodes) if is_in_order else []):
        return orders
    what = "this config and these tensors" if config else "a model with no config"
    raise numbering.unsure(f"the file may not keep the parameters' order, and none is known for {what}")


def _saved_names(groups: list[Json], nodes: Mapping[str, Node]) -> list[str] | None:
    """The `param_names`, without the wrappers that the saved weights do not have."""
    if not all("param_names" in each for each in groups):
        return None
    lists = [(each["param_names"], len(each["params"])) for each in groups]
    if not all(isinstance(names, list) and len(names) == count for names, count in lists):
        raise FormatError("its param_names are not one for each parameter")
    names = [str(name) for each, _ in lists for name in each]
    plain = list(map(unwrapped, names))
    return plain if sum(map(nodes.__contains__, plain)) > sum(map(nodes.__contains__, names)) else names


def _named(
    state: dict[str, Node], groups: list[Json], nodes: Mapping[str, Node], weights: WeightFiles
) -> dict[str, Node]:
    """One optimizer's tensors as `PARAMETER.SLOT`. Those that are keyed by name already keep their names."""
    state = {name[6:]: node for name, node in state.items() if name.startswith("state.")} or state
    matches = {match: node for name, node in state.items() if (match := _NUMBERED.fullmatch(name))}
    if not groups:
        if len(matches) == len(state) and not any("." in match[2] for match in matches):
            raise numbering.unsure("it has no param_groups")
        return state
    shapes: dict[int, numbering.Shapes] = defaultdict(set)
    for match, node in matches.items():
        shapes[int(match[1])].add(node.shape)
    numbers = [number for each in groups for number in each["params"]]
    if len(set(numbers)) < len(numbers) or not shapes.keys() <= set(numbers):
        raise numbering.unsure("its param_groups do not list each of its parameters once")
    names = _saved_names(groups, nodes) or numbering.names_of(
        [[shapes[number] for number in each["params"]] for each in groups],
        _orders(nodes, weights),
    )
    if len(set(names)) < len(names):
        raise numbering.unsure("its param_names give two parameters one name")
    name_of = dict(zip(numbers, names))
    return {f"{name_of[int(match[1])]}.{match[2]}": node for match, node in matches.items()}


def _holders(source: Input, weights: WeightFiles) -> Iterator[tuple[Input, str, dict[str, Node]]]:
    """Each optimizer's file, its prefix there, and its tensors."""
    if inside := _optimizers_in(weights.contents.tensors):
        yield from ((source, prefix, state) for prefix, state in inside.items())
    elif _is_optimizer(source.location.name):
        yield source, "", weights.contents.tensors
    else:
        for opened in map(open_model, _beside(source, weights)):
            assert opened.source
            found = _optimizers_in(opened.stored) or {"": opened.stored}
            yield from ((opened.source, prefix, state) for prefix, state in found.items() if state)


def optimizer_of(model: Model) -> Model:
    """The state that was saved with the checkpoint that the `model` was opened from."""
    if not (source := model.source) or not (weights := source.weights.get("")):
        raise Lacking("only a model that was opened from a training checkpoint has optimizer state")
    trainers, files = registry.of_ranks(), weights.listing.files if weights.listing else {}
    is_of_ranks = any(weights.format == each.name for each in trainers)
    if is_of_ranks or not (holders := list(_holders(source, weights))):
        if is_of_ranks or any(each.pointer in files for each in trainers):
            raise UnsupportedError(
                f"{model.url}: ckptio does not join the optimizer state of ZeRO's or FSDP's ranks"
            )
        raise Lacking(f"{model.url} has no optimizer state, inside it or in a file beside it")
    nodes, states, listed = _weights_of(weights, model), {}, []
    for holder, prefix, state in holders:
        groups = _groups_at(holder.weights[""].contents.metadata.values, prefix)
        with error_prefix(holder.location.url):
            label = prefix if holder is source else f"{holder.location.name}.{prefix}"
            states[label] = _named(state, groups, nodes, weights)
        listed += [{k: v for k, v in each.items() if k not in ("params", "param_names")} for each in groups]
    named = {name: node for state in states.values() for name, node in state.items()}
    if len(named) < sum(map(len, states.values())):  # Each was given the names within its own network.
        named = {label + name: node for label, state in states.items() for name, node in state.items()}
    first, *others = {id(holder): holder for holder, _, _ in holders}.values()
    held, metadata = first.weights[""], Metadata({"param_groups": listed} if listed else {})
    held = replace(held, contents=replace(held.contents, tensors=named, metadata=metadata, skipped={}))
    own = replace(first, weights={"": held}, is_repo=False)
    return Model(named, model.limits, model.stores, metadata=metadata, source=own, other_inputs=tuple(others))
