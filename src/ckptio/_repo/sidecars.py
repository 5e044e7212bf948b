"""The files of a repo that are not its weights: which to carry over, and which to leave."""

import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ckptio._formats.diagnose import is_html
from ckptio._model.errors import AccessDeniedError, NotFoundError, StorageError
from ckptio._model.sizes import MIB, format_size
from ckptio._repo import filenames, neighbours
from ckptio._repo.neighbours import Kind, Kinds
from ckptio._repo.origin import Origin
from ckptio._storage.store import PARTIAL_SUFFIX, File, Info, Listing, Location, is_relative
from ckptio._storage.workers import parallel_map

_LARGEST = 256 * MIB
MODULES = "modules.json"
UNREADABLE = "a broken link, or no permission to read it"
LARGE_WEIGHTS = "large weights of another model"
_LEFTOVER, OTHER_JOB = "left over from training", "converted by another job"
# What to try where a folder cannot be listed.
USUAL_NAMES = """config.json generation_config.json adapter_config.json tokenizer.json tokenizer_config.json
    special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt tokenizer.model spiece.model
    sentencepiece.bpe.model chat_template.jinja preprocessor_config.json processor_config.json
    scheduler_config.json model_index.json README.md LICENSE""".split()  # noqa: SIM905


class Sidecars(NamedTuple):
    files: dict[str, File]
    """By path from the repo's folder."""
    left_out: dict[str, str]


class Borrowed(NamedTuple):
    """Companion files from another repo."""

    files: dict[str, File]
    replaces: bool = False
    """Whether they take the place of the checkpoint's own."""
    config: dict[str, Any] | None = None
    """What the config.json among them holds."""


def _probe(folder: Location) -> Listing:
    def info(name: str) -> Info | None:
        with suppress(NotFoundError, AccessDeniedError):
            file = (folder / name).file()
            return None if is_html(file.head()) and not name.endswith(".md") else file.pin
        return None

    return Listing(
        {name: found for name, found in zip(USUAL_NAMES, parallel_map(info, USUAL_NAMES)) if found}
    )


def _module_folders(root: Location, listing: Listing) -> set[str]:
    """sentence-transformers keeps small layers, with weights of their own, in the folders that it names."""
    file = (root / MODULES).file()
    if MODULES not in listing.files or file.size > MIB:
        return set()
    with suppress(ValueError, TypeError, KeyError, RecursionError):
        return {module["path"] for module in json.loads(file.read(0, file.size))} - {""}
    return set()


def _is_adapter(name: str) -> bool:
    parsed = filenames.parse(name)
    return parsed is not None and parsed.stem == filenames.ADAPTER_STEM


class _Walk:
    def __init__(self, origin: Origin, dest: Location | None, nested: Collection[str], kinds: Kinds) -> None:
        self._origin, self._root, self._dest, self._nested = origin, origin.folder, dest, nested
        self._kinds, self._destination = kinds, dest.identities() if dest else set()
        self._used = {file.path for model in origin.models.values() for file in model.files}
        # Loaders that find an adapter's config beside a base model want the adapter too.
        self._is_base = bool(self._used) and not any(
            _is_adapter(path.rpartition("/")[2]) for path in self._used
        )
        top = origin.listing or self._root.list() or _probe(self._root)
        self._modules = _module_folders(self._root, top)
        # With no listing, a pipeline's index names the folders.
        self.top = Listing(top.files, top.folders or origin.components)

    def _weights_in(self, prefix: str, listing: Listing) -> Mapping[str, Kind]:
        origin, folder = self._origin, prefix[:-1]
        if model := origin.models.get(folder):
            kinds = dict(self._kinds[folder] if model.listing else neighbours.files_beside(model, listing))
        elif not folder:
            nbytes = sum(file.size for model in origin.models.values() for file in model.files)
            kinds = neighbours.beside_pipeline(self._root, listing.files, nbytes)
        elif self._holds_the_model(folder):
            kinds = dict.fromkeys(filenames.weights_among(listing.files), Kind.COPY)
        else:
            return dict.fromkeys(filenames.weights_among(listing.files), Kind.SIDE)
        kinds |= dict.fromkeys(filter(filenames.is_foreign_weights, listing.files), Kind.COPY)
        if not folder and self._is_base:
            kinds |= dict.fromkeys(filter(_is_adapter, listing.files), Kind.SIDE)
        return kinds

    def _holds_the_model(self, path: str) -> bool:
        return any(file.startswith(f"{(self._root / path).path}/") for file in self._used)

    def _file(self, path: str, info: Info, kind: Kind | None) -> Info | str:
        """Its size and version, or the reason to leave it."""
        if filenames.is_leftover(path.rpartition("/")[2]):
            return _LEFTOVER
        if kind is not None and kind is not Kind.SIDE:
            return str(kind.value)
        if not is_relative(path):
            return "not a plain file name"
        if path in self._nested:
            return OTHER_JOB
        # Some of the Hub's mirrors list no sizes, and a file must not pass for empty.
        if not info.size:
            try:
                info = (self._root / path).file().pin
            except NotFoundError:
                return UNREADABLE
        if info.size > _LARGEST:
            return f"{LARGE_WEIGHTS if kind else 'not a small file'} ({format_size(info.size)})"
        return info

    def _is_converted_apart(self, path: str) -> bool:
        with suppress(StorageError):  # a dry run needs no access to the destination
            listing = (self._dest / path).list() if self._dest else None
            return listing is not None and filenames.STATE_FOLDER in listing.folders
        return False

    def _folder(self, path: str) -> Listing | str:
        """What it holds, or the reason to leave it."""
        folder = self._root / path
        is_leftover = filenames.is_leftover_folder(folder.name) and not self._holds_the_model(path)
        if is_leftover or not is_relative(path):
            return _LEFTOVER
        if path in self._nested:
            return OTHER_JOB
        try:
            listing = folder.list() or _probe(folder)
        except AccessDeniedError:
            return UNREADABLE
        if path in self._origin.models or path in self._modules or self._holds_the_model(path):
            return listing
        kind = neighbours.folder_beside(folder, listing, self._origin.models.values())
        kind = Kind.COPY if kind and not self._used else kind  # only its small files were asked for
        if kind is Kind.SIDE and self._is_converted_apart(path):
            return OTHER_JOB
        if kind is Kind.SIDE:
            # Its config and its shards would pass for a model without the rest.
            nbytes = sum(listing.files[name].size for name in filenames.weights_among(listing.files))
            return f"{LARGE_WEIGHTS} ({format_size(nbytes)})" if nbytes > _LARGEST else listing
        return kind.value if kind else listing

    def visit(self, prefix: str, listing: Listing) -> Iterator[tuple[str, Info | str]]:
        kinds = self._weights_in(prefix, listing)
        for name, info in sorted(listing.files.items()):
            if (self._root / (prefix + name)).path not in self._used and not name.endswith(PARTIAL_SUFFIX):
                yield prefix + name, self._file(prefix + name, info, kinds.get(name))
        for name in sorted(listing.folders):
            path = prefix + name
            if not name.startswith(".") and not (self._root / path).identities() & self._destination:
                below = self._folder(path)
                yield from [(f"{path}/", below)] if isinstance(below, str) else self.visit(f"{path}/", below)


def collect(origin: Origin, dest: Location | None, kinds: Kinds, nested: Collection[str] = ()) -> Sidecars:
    """`nested` are the paths that other jobs convert."""
    found, walk = Sidecars({}, {}), _Walk(origin, dest, nested, kinds)
    for path, verdict in walk.visit("", walk.top):
        if isinstance(verdict, str):
            found.left_out[path] = verdict
        else:
            found.files[path] = (origin.folder / path).file(verdict)
    return found
