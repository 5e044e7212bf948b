"""From a location to the model there: a file, an index, a model's folder or a pipeline's."""

import os
import re
from collections.abc import Set
from contextlib import suppress
from dataclasses import replace

from ckptio._core.collector import collector_paused
from ckptio._core.errors import (
    AccessDeniedError,
    Error,
    FormatError,
    NotFoundError,
    error_prefix,
    quote,
    quote_list,
)
from ckptio._core.log import log
from ckptio._core.nodes import sources
from ckptio._core.notes import Note, noted
from ckptio._formats import registry
from ckptio._formats.base import Format, RankFormat
from ckptio._formats.diagnose import explain, is_html
from ckptio._formats.foreign import ForeignFormat, IsArchive
from ckptio._repo import filenames, pipelines, runs, shards
from ckptio._repo.config import WEIGHTS_KEY, Config, json_if_present
from ckptio._repo.filenames import CONFIG, PIPELINE_INDEX
from ckptio._repo.folder import StoredFolder
from ckptio._repo.folder_map import FolderMap, Kind, NoWeights, weights_in
from ckptio._repo.inputs import Input, WeightFiles
from ckptio._repo.model import Component, Model
from ckptio._repo.switching import refuse_half_switched
from ckptio._storage.store import File, Listing, Location


def open_model(location: Location, format: str | None = None, hidden: Set[str] = frozenset()) -> Model:
    """List the checkpoint from its headers. `hidden` has the paths of files to overlook."""
    log.info("opening %s", location.url)
    source, limits = open_input(StoredFolder(location, hidden), format), location.store.limits
    if "" in source.weights:
        contents = source.weights[""].contents
    else:
        prefixed = [(f"{name}.", each.contents) for name, each in source.weights.items()]
        contents = shards.merge(prefixed, limits)
    components = {name: Component(Config(each.config_file), each) for name, each in source.weights.items()}
    components = {"": Component()} | components
    model = Model(contents.tensors, limits, [location.store], components, contents.metadata)
    return replace(model, skipped=contents.skipped, source=source).with_scales_found()


def open_input(folder: StoredFolder, format: str | None) -> Input:
    """Open a file, a folder or an archive."""
    try:
        return _open_place(folder, format)
    except IsArchive as found:
        from ckptio._repo.archives import open_archive

        return open_archive(folder, found, format, _open_folder)


def _open_place(folder: StoredFolder, format: str | None) -> Input:
    """Open the place as a file or as a folder. The likelier comes first, which spares requests."""
    location, file = folder.location, folder.location.file()
    if not location.store.remote and location.store.is_folder(location.path):
        return _open_folder(folder, format)
    named_as_file = filenames.parse(location.name) or location.name.lower().endswith(".json")
    if not named_as_file and folder.is_listed():
        return _open_folder(folder, format)
    failure: Error | None = None
    try:
        if is_html(file.head()):
            failure = FormatError(f"{location.url}: {explain(file)}")
    except (NotFoundError, AccessDeniedError) as error:
        failure = error
    if failure is None:
        if location.name == PIPELINE_INDEX:
            return _open_folder(StoredFolder(location.parent), format)
        return Input(location, location.parent, {"": shards.open_file(file, format)}, shards.is_json(file))
    if folder.is_listed():
        return _open_folder(folder, format)
    may_be_folder = folder.listing is None and not named_as_file
    if parts := None if may_be_folder or folder.denial else _open_parts(location, format):
        return Input(location, location.parent, {"": parts}, False)
    typed = re.fullmatch(r"(\w[\w.-]*)/[\w.-]+", location.url.removeprefix(f"{os.getcwd()}/"))
    if typed and not (named_as_file or os.path.lexists(typed[1])):
        raise NotFoundError(f"{failure}. For a repo on the Hugging Face Hub, write hf://{typed[0]}")
    if named_as_file or folder.denial or folder.listing is not None:
        raise failure if named_as_file else folder.denial or failure
    try:
        return _open_folder(folder, format)
    except NoWeights as error:
        if parts := _open_parts(location, format):
            return Input(location, location.parent, {"": parts}, False)
        raise folder.denial or type(failure)(f"{failure}. Nor is it a model's folder: {error}") from None


def _open_parts(location: Location, format: str | None) -> WeightFiles | None:
    """What a name that no file has stands for: `x.gguf` for a split set, and `ckpt-1` for `ckpt-1.index`."""
    folder = StoredFolder(location.parent)
    suffixes = (each.entry_suffix for each in registry.of_other_frameworks() if each.entry_suffix)
    if location.name and not filenames.is_split(location.name):
        names = list(folder.probe(location.name + suffix for suffix in suffixes).files)
        return shards.open_file((folder.location / names[0]).file(), format) if names else None
    if not (location.name and folder.is_listed()) or folder.listing is None:
        return None
    parts = {
        name: info for name, info in folder.listing.files.items() if filenames.set_name(name) == location.name
    }
    folder.listing = Listing(parts)
    return _offer_to_formats(folder, format, foreign=False)


def _open_folder(folder: StoredFolder, format: str | None, entry: str | None = None) -> Input:
    if not folder.is_own_destination:
        refuse_half_switched(folder.location, folder.listing)
    location, found, notes = folder.location, folder.classify(format), list[Note]()
    found = replace(found, entry=entry) if entry else found
    if found.kind is not Kind.PIPELINE:
        weights = _open_weights(folder, found, format, notes)
        listing = folder.listing if weights.folder == location else None
        return Input(location, weights.folder, {"": weights}, True, notes, listing=listing)

    def open_component(name: str, needs_weights: bool) -> WeightFiles | None:
        inner = (below := folder / name).classify(format)
        # An export in a tokenizer's folder is no part of the pipeline.
        if not needs_weights and filenames.is_export(inner.entry or ""):
            inner = replace(inner, entry=None)
        try:
            return _open_weights(below, inner, format, notes)
        except NoWeights:
            if needs_weights:
                raise
            return None

    weights_by_folder = pipelines.open_components(folder, found, open_component)
    return Input(location, location, weights_by_folder, True, notes, folder.listing)


def _open_weights(
    folder: StoredFolder, found: FolderMap, format: str | None, notes: list[Note]
) -> WeightFiles:
    """The one model in a folder. `notes` gets a warning about other weights beside it."""
    name = filenames.parse(found.entry or "")
    usual = name if name and name.is_conventional else None
    entry = _named_by_config(folder, usual, format)
    if not (entry or usual) and (spread := _open_spread(folder, found, format)):
        notes += [note for note in spread.contents.notes if note.code == "stale-index"]
        return spread
    if (entry := entry or found.entry or found.mark) is None:
        if folder.listing is None:
            example = registry.named(registry.DEFAULT).usual_names[0]
            raise NoWeights(f"{folder.location.url} has none of the usual names, such as {example}")
        raise found.error(folder.location.url, format)
    weights = open_whole_or_set((folder.location / entry).file(), found.listing, format)
    if (trainer := runs.format_of_share(weights)) and (joined := _open_ranks(folder, trainer, format)):
        return joined
    weights.folder, weights.listing = folder.location, folder.listing
    if folder.listing is not None and weights.name and (strays := _strays(weights, found.listing, format)):
        text = f"{weights.files[0].url} does not cover these weight files beside it: {quote_list(strays)}"
        notes.append(noted("weights-beside", text, strays))
    return weights


def _named_by_config(
    folder: StoredFolder, usual: filenames.WeightName | None, format: str | None
) -> str | None:
    """The file that `transformers_weights` names. The config is read only if there may be such a file."""
    files = folder.listing.files if folder.listing else {}
    extension = registry.named(registry.DEFAULT).extensions[0]
    others = weights_in((name for name in files if extension in name), format).values()
    if CONFIG not in files or all(usual and each.family == usual.family for each in others):
        return None
    with suppress(FormatError):  # a damaged config is no reason not to list the weights
        name = (json_if_present(folder.location / CONFIG) or {}).get(WEIGHTS_KEY)
        if isinstance(name, str) and name in files and weights_in([name], format):
            return name
    return None


def open_whole_or_set(file: File, listing: Listing, format: str | None) -> WeightFiles:
    """Open the entry, unless it is an index that was left where the model has since been saved anew."""
    name = filenames.parse(file.location.name)
    whole = filenames.shard_names(*name.family, 1)[0] if name and name.role == "index" else None
    if whole is None or whole not in listing.files or whole in shards.shards_of(file):
        try:
            return shards.open_file(file, format)
        except shards.MissingShard:
            numbered = sorted(each for each in listing.files if filenames.set_name(each) == whole != each)
            is_whole = name and numbered == filenames.shard_names(*name.family, max(2, len(numbered)))
            named = shards.shards_of(file)
            is_stale = all(filenames.parse(each) and each not in listing.files for each in named)
            if not (is_whole and is_stale):
                raise
            return shards.open_numbered(file, numbered, format)
    doubts = []
    with suppress(shards.MissingShard):
        indexed = shards.open_file(file, format)
        config = Config(indexed.config_file).value
        if config is None or "_class_name" in config:  # diffusers prefers the index
            return indexed
        text = (
            f"{file.location.parent.url} has both {quote(whole)} and a set of shards. The first was taken, "
            "as transformers takes it"
        )
        doubts.append(noted("ambiguous-source", text, [whole], "to convert the shards, name their index"))
    weights = shards.open_file(file.sibling(whole), format)
    weights.contents.notes = [*weights.contents.notes, *doubts]
    return weights


def _read_folder(format: Format, folder: StoredFolder) -> WeightFiles | None:
    folder.found.clear()
    with error_prefix(folder.location.url), collector_paused():
        contents = format.read_folder(folder, folder.location.store.limits)
    if contents is None:
        return None
    named = [*contents.data_files, *sources(list(contents.tensors.values()))]
    data = [file for file in named if isinstance(file, File)]
    carried = format.settings if isinstance(format, RankFormat) else None
    files = [file for file in dict.fromkeys([*folder.found, *data]) if file.location.name != carried]
    return WeightFiles(folder.location, files, None, format.name, contents)


def _offer_to_formats(folder: StoredFolder, format: str | None, *, foreign: bool) -> WeightFiles | None:
    """The checkpoint that a format, `foreign` or not, finds spread over the folder with no index."""
    wanted = (each for each in registry.of_files() if format in (None, each.name))
    formats = (each for each in wanted if isinstance(each, ForeignFormat) == foreign)
    return next(filter(None, (_read_folder(each, folder) for each in formats)), None)


def _open_spread(folder: StoredFolder, found: FolderMap, format: str | None) -> WeightFiles | None:
    """The checkpoint that has no one file to open: a folder format's, or a trainer's ranks."""
    weights = _offer_to_formats(folder, format, foreign=False)
    weights = weights or (_open_ranks(folder, found.ranks, format) if found.ranks else None)
    # A file that names the last save has its say even beside only one.
    is_marked = found.foreign_entries and any(map(filenames.format_marked_by, found.listing.files))
    is_foreign = found.mark or not found.entry or (is_marked and found.entry in found.foreign_entries)
    if weights is None and is_foreign and found.entry not in filenames.usual_foreign_names():
        return _offer_to_formats(folder, format, foreign=True)
    return weights


def _open_ranks(folder: StoredFolder, trainer: RankFormat, format: str | None) -> WeightFiles | None:
    """A step's ranks, or those of a run's last step."""
    step, run, weights = folder, None, _read_folder(trainer, folder)
    if weights is None and trainer.pointer and (name := runs.step_named_by(folder.find(trainer.pointer))):
        step, run = folder / name, folder.location
        weights = _read_folder(trainer, step)
        if weights is None and (format or filenames.is_step_folder(name)):
            raise NoWeights(
                f"{(run / trainer.pointer).url} names the step {quote(name)}, which is missing or has no "
                "ranks. Name another step's folder"
            )
    if weights:
        weights.folder = runs.home_of(step.location, run, trainer)
        if weights.folder is not step.location and step.listing:
            left = runs.left_behind(weights, step.location, step.listing, trainer)
            weights.contents.notes = [*weights.contents.notes, *left]
    return weights


def _strays(weights: WeightFiles, listing: Listing, format: str | None) -> list[str]:
    """The other files of the model's format and variant. Copies in other formats and variants are usual."""
    assert weights.name
    kind = (weights.name.variant, weights.name.extension)
    used = {file.location.name for file in weights.files}
    others = weights_in((n for n in listing.files if kind[1] in n.lower() and n not in used), format)
    alike = (name for name, each in others.items() if (each.variant, each.extension) == kind)
    return sorted(name for name in alike if others[name].role != "index")
