"""The weights beside a model's own: are they a copy of it, a part of it, or something else that it needs?"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from enum import Enum

from ckptio._formats.base import Contents
from ckptio._model.errors import Error, StorageError, quote_list
from ckptio._repo import filenames, runs, shards
from ckptio._repo.discovery import Discovery
from ckptio._repo.filenames import WeightName
from ckptio._repo.origin import Model, Origin
from ckptio._storage.store import Info, Listing, Location

# Publishers keep the same model here, in another layout or for another runtime.
_COPY_FOLDERS = ("original", "onnx", "openvino", "coreml", "gguf", "tflite", "metal", "mlx")


class Kind(Enum):
    COPY = "other weights, or another copy of them"
    RIVAL = "another version or rank of the model"
    """It has the same tensors under a name that does not say how it differs."""
    PART = "a part of the model"
    STRAY = "a shard that no index names"
    """It has tensors that the model lacks, so it is not left from an earlier save."""
    SIDE = "weights that the model may need"


Kinds = Mapping[str, Mapping[str, Kind]]
"""By component, the weight files beside each model's own."""


def _opened(read: Callable[[], tuple[object, Contents]]) -> Contents | None:
    """None for a file that is not weights, or that ckptio cannot read."""
    try:
        return read()[1]
    except StorageError:
        raise
    except Error:
        return None


def _suffixes(name: str) -> Iterator[str]:
    """The name, and what is left of it without the few prefixes that wrappers add."""
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(min(4, len(parts))))


def _holds_most_of(other: Contents | None, model: Model) -> bool:
    names = {suffix for name in (other.tensors if other else ()) for suffix in _suffixes(name)}
    trunk = {name: name.partition(".")[2] if name.count(".") > 1 else name for name in model.tensors}
    held = sum(name in names or shorter in names for name, shorter in trunk.items())
    return 2 * held > len(model.tensors)


def _is_named_as_copy(name: WeightName, own: WeightName | None) -> bool:
    stems = name.stem.partition(".")[0], own.stem.partition(".")[0] if own else ""
    if own and name.stem == own.stem and (name.variant == own.variant or name.is_known_variant):
        return True
    # A GGUF file is a whole model for another runtime, under whatever name.
    is_export = name.format.splits_without_index and not (own and own.format is name.format)
    return name.is_known_variant or is_export or (stems[0] == filenames.NATIVE_STEM != stems[1])


def _kind_of_family(model: Model, name: WeightName, first: str) -> Kind:
    own, folder = model.name, model.folder
    if _is_named_as_copy(name, own) or runs.format_of_rank(first):
        return Kind.COPY
    if own is None:  # its format knows the files of its folder
        return Kind.COPY if name.role == "shard" else Kind.SIDE
    contents = None
    with suppress(StorageError):  # carrying it over will name the cause
        contents = _opened(lambda: shards.open_file((folder / first).file(), None, folder.store.limits))
    # The model's own file was then chosen from its siblings by nothing but the alphabet.
    is_sibling = (name.stem, name.extension) == (own.stem, own.extension) and not own.is_known_variant
    if _holds_most_of(contents, model):
        return Kind.RIVAL if is_sibling else Kind.COPY
    return Kind.PART if is_sibling else Kind.SIDE


def _kind_of_shard(model: Model, file: str, name: WeightName) -> Kind:
    folder, contents = model.folder, None
    if name.role == "shard":
        with suppress(StorageError):
            contents = _opened(lambda: shards.open_file((folder / file).file(), None, folder.store.limits))
    return Kind.STRAY if contents and contents.tensors.keys() - model.tensors.keys() else Kind.COPY


def files_beside(model: Model, listing: Listing) -> dict[str, Kind]:
    """Each weight file in the model's folder that is not one of its own. Only odd names cost a request."""
    used = {file.path for file in model.files}
    families: dict[tuple[str, str, str], dict[str, WeightName]] = {}
    for file, name in sorted(filenames.weights_among(listing.files).items()):
        if not name.may_be_data and (model.folder / file).path not in used:
            families.setdefault(name.family, {})[file] = name
    kinds: dict[str, Kind] = {}
    for files in families.values():
        if model.name and next(iter(files.values())).family == model.name.family:
            kinds |= {file: _kind_of_shard(model, file, name) for file, name in files.items()}
            continue
        first = min(files, key=lambda file: files[file].precedence())
        # One part settles the matter, and a model may have hundreds.
        known = Kind.PART if Kind.PART in kinds.values() else None
        kinds |= dict.fromkeys(files, known or _kind_of_family(model, files[first], first))
    return kinds


def kinds_in(origin: Origin) -> Kinds:
    """Nothing for a file or an index that was named, since the user has then chosen."""
    return {
        component: files_beside(model, model.listing or Listing())
        for component, model in origin.models.items()
    }


def beside_pipeline(folder: Location, files: Mapping[str, Info], nbytes: int) -> dict[str, Kind]:
    """The whole pipeline as one file is a copy, even pruned and halved. An embedding or a LoRA is small."""

    def kind(file: str) -> Kind:
        is_small = 4 * files[file].size < nbytes
        opens = is_small and _opened(lambda: shards.open_file((folder / file).file(), None, limits))
        return Kind.SIDE if opens else Kind.COPY

    limits = folder.store.limits
    return {file: kind(file) for file, name in filenames.weights_among(files).items() if not name.may_be_data}


def folder_beside(folder: Location, listing: Listing, models: Collection[Model]) -> Kind | None:
    """None if the folder has no weights."""
    readable = [name for name in filenames.weights_among(listing.files).values() if not name.may_be_data]
    if filenames.STATE_FOLDER in listing.folders:  # an earlier conversion's output
        return Kind.COPY
    if any(map(runs.format_of_rank, listing.files)):  # another step, whether or not it is complete
        return Kind.COPY
    if not readable:
        is_weights = filenames.is_foreign_weights
        left_over = any(filenames.is_leftover(file) and filenames.parse(file) for file in listing.files)
        return Kind.COPY if left_over or any(map(is_weights, listing.files)) else None
    if folder.name.lower() in _COPY_FOLDERS or all(name.format.splits_without_index for name in readable):
        return Kind.COPY
    contents = _opened(lambda: Discovery(None).open(folder))
    return Kind.COPY if any(_holds_most_of(contents, model) for model in models) else Kind.SIDE


def only_a_part(model: Model, kinds: Mapping[str, Kind]) -> str | None:
    """Why the model's file must not be taken for the whole, if so."""
    own = model.files[0].location.name
    ranks = set(filenames.other_ranks(own))
    if parts := [f for f, kind in kinds.items() if kind is Kind.PART or (kind is Kind.RIVAL and f in ranks)]:
        return (
            f"the model is split over {quote_list([own, *parts])} with no index, and one file is not all of "
            "it: join them with ckptio.Checkpoint, or name one file to convert it alone"
        )
    return None
