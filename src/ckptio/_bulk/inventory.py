"""`ckptio.scan`: what each repo under a prefix is, from listings and headers."""

import os
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import xxhash

from ckptio._bulk import rows, search
from ckptio._bulk.choice import Choice
from ckptio._checkpoint import dense
from ckptio._checkpoint.checkpoint import Checkpoint, state_of
from ckptio._checkpoint.state import State
from ckptio._edits.subtree import pick_model
from ckptio._explore.marking import marked
from ckptio._explore.overview import architecture, parameters
from ckptio._formats import registry
from ckptio._formats.base import RankFormat
from ckptio._model.errors import Error, FormatError, LimitError, UnsupportedError
from ckptio._model.limits import Limits
from ckptio._repo import filenames, hazards, neighbours, soundness
from ckptio._repo.discovery import NoWeights
from ckptio._repo.filenames import PIPELINE_INDEX
from ckptio._repo.opening import open_at
from ckptio._repo.origin import ADAPTER_CONFIG, Model, json_if_present
from ckptio._repo.training import OPTIMIZER
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate
from ckptio._storage.workers import CONNECTIONS, parallel_map

if TYPE_CHECKING:
    import pyarrow as pa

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
}

Row = dict[str, Any]


def _is_optimizers(name: str) -> bool:
    """A wrapper may put it one level down. A tensor's own name does not count."""
    return any(map(OPTIMIZER.fullmatch, name.split(".", 2)[:-1]))


def _kind(state: State, names: Iterable[str], has_optimizer: bool) -> str:
    """`names` are those of the files in the repo's own folder."""
    if "" not in state.models:
        return "pipeline"
    if state.models[""].is_adapter or ADAPTER_CONFIG in names:
        return "adapter"
    has_ranks = isinstance(registry.named(state.models[""].format), RankFormat)
    beside = any(filenames.is_leftover(name) and name.startswith("optim") for name in names)
    return "training" if has_optimizer or has_ranks or beside else "model"


def _architecture(state: State) -> str | None:
    """It raises for a config that is damaged, with which no loader would take the repo."""
    assert state.origin
    if "" not in state.models:
        return architecture(json_if_present(state.origin.folder / PIPELINE_INDEX) or {}, {})
    # The config beside a loose file may be any neighbour's.
    return architecture((state.config if state.origin.is_repo else None) or {}, state.metadata.values)


def _from_headers(checkpoint: Checkpoint, names: list[str]) -> Row:
    state = state_of(checkpoint)
    model = state_of(pick_model(checkpoint, []) if "" in state.models else checkpoint)
    model = model.with_nodes({name: node for name, node in model.nodes.items() if not _is_optimizers(name)})
    sizes = Counter[str]()
    for node in (model.nodes or state.nodes).values():
        sizes[str(node.dtype)] += node.nbytes
    shapes = sorted((name, str(node.dtype), node.shape) for name, node in state.nodes.items())
    return {
        "kind": _kind(state, names, any(map(_is_optimizers, state.nodes))),
        "format": state.format,
        "tensors": len(state.nodes),
        "parameters": parameters(model),
        "dtypes": [dtype for dtype, _ in sizes.most_common()],
        "bytes": checkpoint.nbytes,
        "structure": xxhash.xxh3_64_hexdigest(ascii(shapes).encode()),
    }


def _check_whole(state: State) -> None:
    assert state.origin
    kinds = neighbours.kinds_in(state.origin)
    problems = [neighbours.only_a_part(model, kinds[name]) for name, model in state.models.items()]
    for problem in filter(None, [*problems, soundness.empty_parameters(state.nodes)]):
        raise FormatError(problem)


def _pickles(folder: Location, paths: Iterable[str], models: Iterable[Model]) -> list[str]:
    """The content of the models' own files is known, whatever their names."""
    formats = {file.url: model.format for model in models for file in model.files}

    def is_pickle(path: str) -> bool:
        file = (folder / path).file()
        if (format := formats.get(file.url)) and filenames.parse(file.location.name):
            return registry.named(format).is_pickled and not path.endswith(".json")
        with suppress(Error):
            return hazards.is_pickle(file)
        return True

    return sorted(filter(is_pickle, paths))


def _describe(location: Location, files: list[str] | None) -> Row:
    """`files` are the telling ones among a folder's own, by their paths in it. A loose file has None."""
    row: Row = dict.fromkeys(COLUMNS) | {"source": location.url, "status": "ok"}
    models: list[Model] = []
    try:
        checkpoint = open_at(location)
        state = state_of(checkpoint)
        models += state.models.values()
        row |= _from_headers(checkpoint, [path for path in files or () if "/" not in path])
        row |= {"architecture": _architecture(state), "quantization": dense.method_of(state)}
        _check_whole(state)
    except Error as error:
        foreign = (filenames.is_foreign_weights(path) for path in files or () if not path.endswith(".distcp"))
        is_sound = isinstance(error, UnsupportedError | LimitError)
        is_sound |= isinstance(error, NoWeights) and any(foreign)
        is_sound |= files is None and isinstance(error, FormatError) and search.is_unread(location.name)
        row |= {"status": "unsupported" if is_sound else "broken", "error": str(error)}
    if files is not None:
        return row | {"pickles": _pickles(location, files, models)}
    own = [file.location.name for model in models for file in model.files] or [location.name]
    return row | {"pickles": _pickles(location.parent, own, models)}


def _files_by_repo(names: Mapping[str, list[str]], paths: set[str]) -> dict[str, list[str]]:
    """A file belongs to the nearest repo above it, unless it has a row of its own."""
    found: dict[str, list[str]] = defaultdict(list)
    for folder, held in names.items():
        above = (folder, *(top for top, _ in search.ancestors(folder)))
        if (owner := next((top for top in above if top in paths), None)) is not None:
            own = [path for name in held if (path := search.join(folder, name)) not in paths]
            found[owner] += [path.removeprefix(f"{owner}/") if owner else path for path in own]
    return found


def inventory(
    prefix: Url, options: Options | None, limits: Limits | None, choice: Choice
) -> tuple[list[Row], list[str]]:
    """The rows, and any warnings."""
    survey = search.survey(os.fspath(prefix), locate(prefix, options, limits))
    found = search.sort_out(survey)
    paths = {*(path for path, _ in found.paths), *found.weightless, *found.foreign, *found.odd}
    files, folders = _files_by_repo(survey.names, paths), survey.folders()
    own = threading.local()

    def describe(path: str) -> Row:
        if path in found.odd:
            source = f"{survey.root.url.rstrip('/')}/{path}"
            cause = {"status": "unsupported", "error": "its path is not a plain one: rename it"}
            return dict.fromkeys(COLUMNS) | {"source": source, "pickles": []} | cause
        # A store keeps only so many headers, and threads that shared one would push out each other's.
        if not hasattr(own, "root"):
            own.root = locate(prefix, options, limits) if survey.tree else survey.root
            own.root.store.tree = survey.tree
        return _describe(own.root / path, files.get(path, []) if path in folders else None)

    if not paths:
        raise survey.nothing_found(found.notes)
    chosen = sorted(filter(choice.takes, paths))
    notes = search.check_choice(choice, paths, bool(chosen), survey.root)
    return parallel_map(describe, chosen, CONNECTIONS if survey.root.store.remote else 1), notes


def scan(prefix: Url, *, storage_options: Options | None = None) -> "pa.Table":
    """A row for each repo or loose checkpoint under a prefix, from listings and headers alone.

    A repo that is broken, or in a format that ckptio does not read, is a row with its cause.

    Args:
        prefix: A folder, or a URL such as `s3://bucket/models`.
        storage_options: The credentials and settings of the store, as fsspec spells them.

    >>> ckptio.scan("model").select(["kind", "format", "tensors", "status"]).to_pylist()
    [{'kind': 'model', 'format': 'safetensors', 'tensors': 2, 'status': 'ok'}]
    """
    found, _ = inventory(prefix, storage_options, None, Choice())
    return marked(rows.as_table(found, COLUMNS), "scan")
