"""The weights beside a model's own: are they a copy of it, a part of it, or something else that it needs?"""

from collections.abc import Collection, Iterator, Mapping

from ckptio._core.errors import Error, StorageError
from ckptio._core.nodes import Node
from ckptio._repo import filenames, shards
from ckptio._repo.filenames import Role, WeightName
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.opening import open_input
from ckptio._storage.store import FileVersion, Listing, Location

# Publishers keep the same model here, in another layout or for another runtime.
_COPY_FOLDERS = ("original", "onnx", "openvino", "coreml", "gguf", "tflite", "metal", "mlx")


def _tensors_in(location: Location) -> Mapping[str, Node]:
    """The file's tensors. There are none if it cannot be read: carrying it over then says why."""
    try:
        return shards.open_file(location.file(), None).contents.tensors
    except Error:
        return {}


def _names_in_folder(location: Location) -> Collection[str]:
    try:
        found = open_input(StoredFolder(location), None)
    except StorageError:
        raise
    except Error:
        return ()
    return [name for weights in found.weights.values() for name in weights.contents.tensors]


def _suffixes(name: str) -> Iterator[str]:
    """The name, and what is left of it without the few prefixes that wrappers add."""
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(min(4, len(parts))))


def _holds_most_of(other: Collection[str], weights: WeightFiles) -> bool:
    names = {suffix for name in other for suffix in _suffixes(name)}
    trunk = {
        name: name.partition(".")[2] if name.count(".") > 1 else name for name in weights.contents.tensors
    }
    return 2 * sum(name in names or shorter in names for name, shorter in trunk.items()) > len(trunk)


def _is_named_as_copy(name: WeightName, own: WeightName | None) -> bool:
    stems = name.stem.partition(".")[0], own.stem.partition(".")[0] if own else ""
    if own and name.stem == own.stem and (name.variant == own.variant or name.is_known_variant):
        return True
    # A GGUF file is a whole model for another runtime, under whatever name.
    is_export = name.format.splits_without_index and not (own and own.format is name.format)
    return name.is_known_variant or is_export or (stems[0] == filenames.NATIVE_STEM != stems[1])


def _is_named_as_variant(name: WeightName, own: WeightName | None) -> bool:
    """Whether a loader that is asked for a variant would take this file in place of the model's own."""
    # No loader globs for diffusers' files. Elsewhere, `model.old.safetensors` is likelier a stray.
    is_variant = name.is_known_variant or (name.is_conventional and name.stem == filenames.DIFFUSERS_STEM)
    if not (own and own.is_known_variant and is_variant) or name.variant in ("", own.variant):
        return False
    is_same_kind = name.stem == own.stem or {name.stem, own.stem} <= set(filenames.TRANSFORMERS_STEMS)
    return is_same_kind and not (name.format.splits_without_index or own.format.splits_without_index)


def _role_of_family(weights: WeightFiles, name: WeightName, first: str) -> Role:
    own = weights.name
    # Whoever names an index wants that set of shards alone.
    same_model = Role.VARIANT if weights.listing and _is_named_as_variant(name, own) else Role.COPY
    if _is_named_as_copy(name, own) or filenames.format_of_rank(first):
        return same_model
    if own is None and name.role == "shard":  # its format knows the files of its folder
        return Role.COPY
    # The model's own file was then chosen from its siblings by nothing but the alphabet.
    is_sibling = own and (name.stem, name.extension) == (own.stem, own.extension) and not own.is_known_variant
    held = _tensors_in(weights.folder / first)
    if _holds_most_of(held, weights):
        return Role.RIVAL if is_sibling else same_model
    if is_sibling:
        return Role.PART
    return Role.SIDE if weights.contents.tensors.keys().isdisjoint(held) else Role.STRAY


def roles_in(weights: WeightFiles, listing: Listing) -> dict[str, Role]:
    """The role of each other weight file in the model's folder. Only odd names cost a request."""
    used = {file.path for file in weights.files}
    families: dict[tuple[str, str, str], dict[str, WeightName]] = {}
    for file, name in sorted(filenames.weights_among(listing.files).items()):
        if not name.may_be_data and (weights.folder / file).path not in used:
            families.setdefault(name.family, {})[file] = name
    roles: dict[str, Role] = {}
    for family, files in families.items():
        if weights.name and family == weights.name.family:
            for file, name in files.items():
                held = _tensors_in(weights.folder / file) if name.role == "shard" else {}
                roles[file] = Role.UNINDEXED if set(held) - weights.contents.tensors.keys() else Role.COPY
            continue
        first = min(files, key=lambda file: files[file].precedence())
        # One part settles the matter, and a model may have hundreds.
        known = Role.PART if Role.PART in roles.values() else None
        roles |= dict.fromkeys(files, known or _role_of_family(weights, files[first], first))
    return roles


def roles_beside(weights: WeightFiles) -> Mapping[str, Role]:
    """The role of each other weight file in the model's folder. Empty if the user named one file."""
    if weights.roles is None:
        weights.roles = roles_in(weights, weights.listing or Listing())
    return weights.roles


def roles_beside_pipeline(
    folder: Location, files: Mapping[str, FileVersion], models: Collection[WeightFiles]
) -> dict[str, Role]:
    """The roles of the weights at a pipeline's top, where publishers keep all of it again as one file."""
    nodes = [node for model in models for node in model.contents.tensors.values()]
    shapes, nbytes = {node.shape for node in nodes}, sum(node.nbytes for node in nodes)

    def is_side(file: str) -> bool:
        # Such a copy has other names and fuses some layers, but many of its shapes are the pipeline's.
        held = _tensors_in(folder / file).values() if models else ()
        is_alike = 3 * sum(node.shape in shapes for node in held) >= len(held)
        return bool(held) and not (is_alike and 4 * files[file].size >= nbytes)

    return {
        file: Role.SIDE if is_side(file) else Role.COPY
        for file, name in filenames.weights_among(files).items()
        if not name.may_be_data
    }


def role_of_folder(folder: Location, listing: Listing, models: Collection[WeightFiles]) -> Role | None:
    """The role of a repo's subfolder, or None if it has no weights."""
    readable = [name for name in filenames.weights_among(listing.files).values() if not name.may_be_data]
    # It is an earlier conversion's output, or another step, whether or not that is complete.
    if filenames.STATE_FOLDER in listing.folders or any(map(filenames.format_of_rank, listing.files)):
        return Role.COPY
    if not readable:
        left_over = any(filenames.is_leftover(file) and filenames.parse(file) for file in listing.files)
        return Role.COPY if left_over or any(map(filenames.is_foreign_weights, listing.files)) else None
    if folder.name.lower() in _COPY_FOLDERS or all(name.format.splits_without_index for name in readable):
        return Role.COPY
    names = _names_in_folder(folder)
    return Role.COPY if any(_holds_most_of(names, model) for model in models) else Role.SIDE
