"""A scan: what each repo under a prefix is, from listings and headers."""

import os
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import xxhash

from ckptio._bulk import search
from ckptio._bulk.choice import Choice
from ckptio._bulk.survey import ancestors, join, surveyed
from ckptio._checks.config import config_notes
from ckptio._checks.source import share_of_megatron, split_inputs
from ckptio._checks.tensors import empty_parameters
from ckptio._core.errors import Error, FormatError, LimitError, UnsupportedError
from ckptio._core.limits import Limits
from ckptio._core.notes import Note, doubts_of
from ckptio._core.workers import CONNECTIONS
from ckptio._edits.slots import optimizer_state
from ckptio._edits.subtree import is_foreign, pick_model
from ckptio._explore.overview import architecture, parameters
from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._formats.diagnose import UNREAD_EXTENSIONS, NoCheckpoint
from ckptio._records import rows
from ckptio._repo import filenames, hazards, pickles
from ckptio._repo.config import json_if_present
from ckptio._repo.filenames import ADAPTER_CONFIG, PIPELINE_INDEX
from ckptio._repo.folder_map import EmptyArchive, NoWeights
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.model import Model
from ckptio._repo.opening import open_model
from ckptio._repo.training import OPTIMIZER
from ckptio._storage.store import Listing, Location, NotUnpacked
from ckptio._storage.urls import StorageOptions, Url, locate

COLUMNS: rows.Columns = {
    "source": "string",
    "kind": "string",
    "format": "string",
    "architecture": "string",
    "quantization": "string",
    "tensors": "int64",
    "parameters": "int64",
    "dtypes": "strings",
    "bytes": "int64",
    "pickles": "strings",
    "status": "string",
    "error": "string",
    "structure": "string",
    "refused_imports": "strings",
}

Row = dict[str, Any]


def _is_optimizers(name: str) -> bool:
    """Whether the tensor is an optimizer's. A wrapper may put that one level down."""
    return any(map(OPTIMIZER.fullmatch, name.split(".", 2)[:-1]))


def _kind(model: Model, names: Collection[str]) -> str:
    """The repo's kind. `names` are those of the files in its own folder."""
    if (stored := model.components[""].stored) is None:
        return "pipeline" if PIPELINE_INDEX in names else "model"
    if stored.is_adapter or ADAPTER_CONFIG in names:
        return "adapter"
    has_optimizer = any(map(_is_optimizers, model.stored))
    has_optimizer |= is_foreign(model) and bool(optimizer_state(model.stored))
    has_ranks = isinstance(registry.named(stored.format), RankFormat)
    beside = any(filenames.is_leftover(name) and name.startswith("optim") for name in names)
    return "training" if has_optimizer or has_ranks or beside else "model"


def _architecture(model: Model) -> str | None:
    """The architecture. It raises for a config that is damaged, with which no loader would take the repo."""
    assert model.source
    if model.is_pipeline and (index := json_if_present(model.source.folder / PIPELINE_INDEX)) is not None:
        return architecture(index, {})
    # The config beside a loose file may be any neighbour's.
    config = list(model.components.values())[-1].config.value if model.source.is_repo else None
    return architecture(config or {}, model.metadata.values)


def _from_headers(model: Model, names: list[str]) -> Row:
    own = model if model.is_pipeline else pick_model(model)
    own = own.with_tensors({name: node for name, node in own.stored.items() if not _is_optimizers(name)})
    sizes = Counter[str]()
    for node in (own.stored or model.stored).values():
        sizes[str(node.dtype)] += node.nbytes
    shapes = sorted((name, str(node.dtype), node.shape) for name, node in model.stored.items())
    return {
        "kind": _kind(model, names),
        "format": model.format,
        "tensors": len(model.stored),
        "parameters": parameters(own),
        "dtypes": [dtype for dtype, _ in sizes.most_common()],
        "bytes": sum(node.nbytes for node in model.stored.values()),
        "structure": xxhash.xxh3_64_hexdigest(ascii(shapes).encode()),
    }


def _pickles(folder: Location, paths: Iterable[str], models: Iterable[WeightFiles]) -> list[str]:
    """The paths that are pickles. The content of the models' own files is known, whatever their names."""
    formats = {file.url: model.format for model in models for file in model.files}

    def is_pickle(path: str) -> bool:
        file = (folder / path).file()
        if (format := formats.get(file.url)) and filenames.parse(file.location.name):
            return registry.named(format).is_pickled and not path.endswith(".json")
        with suppress(Error):
            return hazards.is_pickle(file)
        return True

    return sorted(filter(is_pickle, paths))


def _describe(location: Location, files: list[str] | None, is_guess: bool) -> Row:
    """The row of a folder, which comes with the paths of its `files`, or of a loose file."""
    row: Row = dict.fromkeys(COLUMNS) | {"source": location.url, "status": "ok"}
    models: list[WeightFiles] = []
    model: Model | None = None
    location.store.unpacks = False
    try:
        model = open_model(location)
        assert model.source
        models += model.source.weights.values()
        if model.source.archives:
            location = Location(model.source.folder.store, "")
            files = location.paths()
        row |= _from_headers(model, [path for path in files or () if "/" not in path])
        row |= {"architecture": _architecture(model), "quantization": model.quantization}
        is_repo = model.source and model.source.is_repo
        unfit = doubts_of(config_notes(model if model.is_pipeline else pick_model(model)) if is_repo else ())
        for share in filter(None, map(share_of_megatron, models)):
            raise UnsupportedError(share)
        for problem in (*split_inputs(model), *empty_parameters(model), *unfit):
            raise FormatError(str(problem))
    except NotUnpacked as error:  # It may hold pickles, as most such archives do.
        row |= {"status": "unread", "error": f"{error}: ckptio ls does", "pickles": [location.name]}
    except Error as error:
        if isinstance(error, EmptyArchive):
            location, files = error.top, error.top.paths()
        foreign = (filenames.is_foreign_weights(path) for path in files or () if not path.endswith(".distcp"))
        is_sound = isinstance(error, UnsupportedError | LimitError | EmptyArchive)
        is_sound |= isinstance(error, NoWeights) and any(foreign)
        is_unread = files is None and location.name.lower().endswith(UNREAD_EXTENSIONS)
        is_sound |= is_unread and isinstance(error, FormatError)
        is_sound |= isinstance(error, NoCheckpoint) and is_guess
        row |= {"status": "unsupported" if is_sound else "broken", "error": str(error)}
    if files is None:
        files = [file.name for each in models for file in each.files] or [location.name]
        location = location.parent
    paths = row["pickles"] or _pickles(location, files, models)
    return row | {"pickles": paths, "refused_imports": pickles.refused_in_repo(model, paths)}


def _files_by_repo(listings: Mapping[str, Listing], paths: set[str]) -> dict[str, list[str]]:
    """Each repo's files. A file belongs to the nearest repo above it, unless it has a row of its own."""
    found: dict[str, list[str]] = defaultdict(list)
    for folder, held in listings.items():
        above = (folder, *(top for top, _ in ancestors(folder)))
        if (owner := next((top for top in above if top in paths), None)) is not None:
            own = [path for name in held.files if (path := join(folder, name)) not in paths]
            found[owner] += [path.removeprefix(f"{owner}/") if owner else path for path in own]
    return found


def inventory(
    prefix: Url, options: StorageOptions | None, limits: Limits | None, choice: Choice
) -> tuple[list[Row], list[Note]]:
    """The rows, and any warnings."""
    survey = surveyed(os.fspath(prefix), locate(prefix, options, limits))
    found = search.sort_out(survey)
    paths = {*(path for path, _ in found.paths), *found.weightless, *found.foreign, *found.odd}
    files, folders = _files_by_repo(survey.listings, paths), survey.listings

    def describe(root: Location, path: str) -> Row:
        if path in found.odd:
            source = f"{survey.root.url.rstrip('/')}/{path}"
            cause = {"status": "unsupported", "error": "its path is not a plain one: rename it"}
            return dict.fromkeys(COLUMNS) | {"source": source, "pickles": [], "refused_imports": []} | cause
        return _describe(root / path, files.get(path, []) if path in folders else None, found.is_guess(path))

    if not paths:
        raise survey.nothing_found(found.notes)
    chosen = sorted(filter(choice.takes, paths))
    notes = choice.check(paths, bool(chosen), survey.root.url)
    return survey.visit(describe, chosen, partial(locate, prefix, options, limits), CONNECTIONS), notes
