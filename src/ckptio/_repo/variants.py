"""A model's variants, such as `.fp16`, with the edits that its own weights have had."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ckptio._core.errors import AccessDeniedError, FormatError, NotFoundError
from ckptio._core.nodes import Node
from ckptio._repo import filenames
from ckptio._repo.companions import Wanted
from ckptio._repo.filenames import Role, WeightName
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.model import Component, Model
from ckptio._repo.opening import open_whole_or_set
from ckptio._repo.roles import roles_beside
from ckptio._storage.store import File, Listing

Names = dict[str, WeightName]


@dataclass
class Variants:
    models: dict[str, list[Model]] = field(default_factory=dict)
    """Those to convert, by the folder of their component."""
    files: list[File] = field(default_factory=list)
    """What those are read from."""
    left_out: dict[str, Role] = field(default_factory=dict)
    """By path, the variants' files that are left for another reason than the edits."""


def _by_variant(weights: WeightFiles) -> Iterator[Names]:
    """The files of each variant in the model's folder, in all its formats."""
    names = filenames.weights_among(f for f, role in roles_beside(weights).items() if role is Role.VARIANT)
    for variant in sorted({name.variant for name in names.values()}):
        yield {file: name for file, name in names.items() if name.variant == variant}


def _opened(plain: WeightFiles, names: Names) -> WeightFiles | None:
    """The first of a variant's formats that is whole. A partial download often has an index alone."""
    entries = [file for file, name in names.items() if name.role != "shard"]
    for file in sorted(entries, key=lambda file: names[file].precedence()):
        try:
            found = open_whole_or_set((plain.folder / file).file(), plain.listing or Listing(), None)
        except (FormatError, NotFoundError, AccessDeniedError):
            continue
        if found.contents.tensors and found.contents.skipped.keys() <= plain.contents.skipped.keys():
            return found
    return None


def _origins(nodes: Mapping[str, Node], plain: WeightFiles) -> dict[str, list[str]] | None:
    """The stored names that each tensor may have had. None if an edit has computed any of them."""
    stored: dict[Node, list[str]] = {}
    for name, node in plain.contents.tensors.items():
        stored.setdefault(node, []).append(name)
    if not all(node in stored for node in nodes.values()):
        return None
    return {name: [name] if name in stored[node] else stored[node] for name, node in nodes.items()}


def _edited(variant: WeightFiles, plain: WeightFiles, origins: Mapping[str, list[str]]) -> dict[str, Node]:
    """The variant's tensors, chosen and named as the plain ones were. Empty if that is not known of all."""
    theirs, ours = variant.contents.tensors, plain.contents.tensors
    if origins == {name: [name] for name in ours}:
        return theirs
    # One format may hold a tied head that the other does without.
    if not {theirs[name] for name in theirs if name in ours}.issuperset(theirs.values()):
        return {}
    found = {new: next((old for old in olds if old in theirs), None) for new, olds in origins.items()}
    return {new: theirs[old] for new, old in found.items() if old is not None}


def _model_of(model: Model, component: Component, variant: WeightFiles, nodes: dict[str, Node]) -> Model:
    is_as_stored = component.stored is not None and model.metadata is component.stored.contents.metadata
    metadata = variant.contents.metadata if is_as_stored else model.metadata
    components = {"": replace(component, stored=variant)}
    return Model(nodes, model.limits, model.stores, components, metadata)


def _without_excluded(names: Names, folder: str, wanted: Wanted) -> Names:
    """A set of shards goes whole, if any of its files is excluded."""
    excluded = {name.family for file, name in names.items() if wanted.choice.excludes(folder + file)}
    return {file: name for file, name in names.items() if name.family not in excluded}


def variants_of(model: Model, wanted: Wanted) -> Variants:
    """The variants to convert. They follow edits that choose and rename tensors, and none that compute."""
    result = Variants()
    if model.dtype or model.source is None:
        return result
    for prefix, component, nodes in model.parts():
        plain, folder = component.stored, prefix and f"{prefix[:-1]}/"
        if not (plain and (every := list(_by_variant(plain))) and (origins := _origins(nodes, plain))):
            continue
        for names in every:
            is_converted = any(name.extension == wanted.extension for name in names.values())
            if is_converted and wanted.is_in(model.source.folder):
                continue
            paths, usable = [folder + file for file in names], _without_excluded(names, folder, wanted)
            if (variant := _opened(plain, usable)) is None:
                result.left_out |= dict.fromkeys(paths, Role.DAMAGED if usable else Role.EXCLUDED)
            elif tensors := _edited(variant, plain, origins):
                result.models.setdefault(folder[:-1], []).append(
                    _model_of(model, component, variant, tensors)
                )
                result.files += variant.files
                result.left_out |= dict.fromkeys(paths, Role.COPY)
    return result
