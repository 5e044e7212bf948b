"""From a location to the checkpoint there: a file, an index, a model's folder or a pipeline's."""

from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from itertools import chain
from os.path import splitext
from typing import TypeVar

from ckptio._formats import registry
from ckptio._formats.base import Contents, Format, RankFormat
from ckptio._formats.diagnose import explain, folder_hint, is_html
from ckptio._model.caching import cached_attribute
from ckptio._model.collector import collector_paused
from ckptio._model.errors import (
    AccessDeniedError,
    Error,
    FormatError,
    NotFoundError,
    error_prefix,
    quote,
    quote_list,
)
from ckptio._model.nodes import sources
from ckptio._repo import filenames, runs, shards
from ckptio._repo.config import WEIGHTS_KEY
from ckptio._repo.filenames import PIPELINE_INDEX, WeightName
from ckptio._repo.origin import CONFIG, Model, Origin, json_if_present, read_json
from ckptio._storage.store import File, Listing, Location, check_relative
from ckptio._storage.workers import HEADER_THREADS, parallel_map

T = TypeVar("T")
R = TypeVar("R")

# Each costs requests, even if it has no weights. Real pipelines have about ten.
_MOST_COMPONENTS = 256
_LIKELIEST = 4
"""How many of the conventional names are those of a whole model in the commonest format."""


class NoWeights(FormatError):
    pass


class _Folder:
    """Implements the `Folder` protocol."""

    def __init__(self, location: Location, hidden: Set[str]) -> None:
        self.location, self._hidden = location, hidden
        self.found: list[File] = []
        self.denial: Error | None = None

    @cached_attribute
    def listing(self) -> Listing | None:
        listing = self.location.list()
        if listing is not None and self._hidden:
            listing.files = {
                n: i for n, i in listing.files.items() if (self.location / n).path not in self._hidden
            }
        return listing

    def is_listed(self) -> bool:
        """Whether the store shows a folder here. One may read a file yet have no right to list."""
        try:
            return self.listing not in (None, Listing()) or self.location.store.is_folder(self.location.path)
        except AccessDeniedError as error:
            self.denial = error
            return False

    @cached_attribute
    def names(self) -> list[str] | None:
        if self.listing is None:
            return None
        names = list(self.listing.files)
        for name in self.listing.folders:
            if any(name in format.subfolders for format in registry.every()):
                names += (f"{name}/{file}" for file in ((self.location / name).list() or Listing()).files)
        return sorted(names)

    def find(self, name: str) -> File | None:
        check_relative(name)
        file = (self.location / name).file()
        if self.listing is None:
            try:
                if is_html(file.head()):
                    return None
            except NotFoundError:
                return None
            except AccessDeniedError as error:  # buckets served over HTTP say this of missing files too
                self.denial = self.denial or error
                return None
        elif name not in (self.names or () if "/" in name else self.listing.files):
            return None
        self.found.append(file)
        return file

    def afresh(self) -> "_Folder":
        """The same folder with nothing found yet, since what a format finds counts as its own."""
        folder = _Folder(self.location, self._hidden)
        folder.listing = self.listing
        return folder

    def first(self, names: list[str]) -> File | None:
        """The first of these that exists. With no listing, ask for the likeliest together, then the rest."""
        if self.listing is not None:
            return next(filter(None, map(self.find, names)), None)
        rounds = (self.map(self.find, each) for each in (names[:_LIKELIEST], names[_LIKELIEST:]))
        return next(filter(None, chain.from_iterable(rounds)), None)

    def map(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return parallel_map(function, items, HEADER_THREADS if self.location.store.remote else 1)


class Discovery:
    def __init__(self, format: str | None, hidden: Set[str] = frozenset()) -> None:
        """`hidden` has the paths of files to overlook."""
        self._format, self._hidden = format, hidden
        self._notes: list[str] = []

    def open(self, location: Location) -> tuple[Origin, Contents]:
        """Tries the likelier reading first, so that the usual cases waste no request."""
        folder, file = _Folder(location, self._hidden), location.file()
        if not location.store.remote and location.store.is_folder(location.path):
            return self._open_folder(folder)
        named_as_file = filenames.parse(location.name) or location.name.lower().endswith(".json")
        if not named_as_file and folder.is_listed():
            return self._open_folder(folder)
        failure: Error | None = None
        try:
            if is_html(file.head()):
                failure = FormatError(f"{location.url}: {explain(file)}")
        except (NotFoundError, AccessDeniedError) as error:
            failure = error
        if failure is None:
            return self._open_file(file)
        if folder.is_listed():
            return self._open_folder(folder)
        if named_as_file and (parts := self._open_parts(location)):
            return parts
        if named_as_file or folder.denial or folder.listing is not None:
            raise failure if named_as_file else folder.denial or failure
        try:
            return self._open_folder(folder)
        except NoWeights as error:
            raise folder.denial or type(failure)(f"{failure}. Nor is it a model's folder: {error}") from None

    def _open_file(self, file: File) -> tuple[Origin, Contents]:
        location, limits = file.location, file.store.limits
        if location.name == PIPELINE_INDEX:
            return self._open_folder(_Folder(location.parent, self._hidden))
        model, contents = shards.open_file(file, self._format, limits)
        return Origin(location, location.parent, {"": model}, shards.is_json(file)), contents

    def _open_parts(self, location: Location) -> tuple[Origin, Contents] | None:
        """`x.gguf`, if there is no such file, means `x-00001-of-00002.gguf` and the rest of that set."""
        folder = _Folder(location.parent, self._hidden)
        if not filenames.is_split(location.name) or not folder.is_listed() or folder.listing is None:
            return None
        folder.listing = Listing(
            {n: info for n, info in folder.listing.files.items() if filenames.set_name(n) == location.name}
        )
        opened = self._open_without_index(folder)
        return opened and (Origin(location, folder.location, {"": opened[0]}, False), opened[1])

    def _open_folder(self, folder: _Folder) -> tuple[Origin, Contents]:
        location = folder.location
        try:
            # Without a listing, a pipeline is tried last, as the rarer case.
            if folder.listing is None or PIPELINE_INDEX not in folder.listing.files:
                model, contents = self._open_model(folder)
                listing = folder.listing if model.folder == location else None
                return Origin(
                    location, model.folder, {"": model}, True, self._notes, listing=listing
                ), contents
        except NoWeights:
            if folder.find(PIPELINE_INDEX) is None:
                raise
        return self._open_pipeline(folder)

    def _open_pipeline(self, folder: _Folder) -> tuple[Origin, Contents]:
        location, limits = folder.location, folder.location.store.limits
        index = read_json((location / PIPELINE_INDEX).file(), limits)

        def open_component(name: str) -> tuple[Model, Contents] | None:
            with error_prefix((location / PIPELINE_INDEX).url):
                check_relative(name)
            weightless = filenames.needs_no_weights(name, str(index[name][-1]))
            try:
                return self._open_model(_Folder(location / name, self._hidden), exports=not weightless)
            except NoWeights:
                if weightless:
                    return None
                raise

        names = sorted(key for key, value in index.items() if isinstance(value, list) and value and value[-1])
        if len(names) > _MOST_COMPONENTS:
            raise FormatError(
                f"{(location / PIPELINE_INDEX).url} is damaged: it has {len(names):,} components"
            )
        opened = {name: each for name, each in zip(names, folder.map(open_component, names)) if each}
        if not opened:
            raise NoWeights(f"{location.url} is a pipeline, but none of its components has weights")
        contents = shards.merge([(f"{name}.", contents) for name, (_, contents) in opened.items()], limits)
        models = {name: model for name, (model, _) in opened.items()}
        return Origin(location, location, models, True, self._notes, names, folder.listing), contents

    def _is_wanted(self, extension: str) -> bool:
        return self._format is None or extension.lower() in registry.named(self._format).extensions

    def _weights(self, names: Iterable[str]) -> dict[str, WeightName]:
        """The weights among `names` that the chosen format may have, in order of precedence."""
        found = sorted(filenames.weights_among(names).items(), key=lambda item: item[1].precedence())
        return {name: parsed for name, parsed in found if self._is_wanted(parsed.extension)}

    def _open_model(self, folder: _Folder, *, exports: bool = True) -> tuple[Model, Contents]:
        names = filenames.conventional_names() if folder.listing is None else folder.listing.files
        usual = self._weights(filter(filenames.has_usual_stem, names))
        file = folder.first([n for n, each in usual.items() if each.is_conventional and each.role != "shard"])
        file = self._named_by_config(folder, file) or file
        if file is None:
            if spread := self._open_without_index(folder) or self._open_ranks(folder):
                return spread
            file = (folder.location / self._only_model(folder, exports)).file()
        model, contents = self._open_whole_or_set(folder, file)
        model.folder, model.listing = folder.location, folder.listing
        if folder.listing is not None:
            self._note_strays(model, names)
        return model, contents

    def _named_by_config(self, folder: _Folder, usual: File | None) -> File | None:
        """The file that `transformers_weights` names. The config is read only if there may be such a file."""
        files, wanted = folder.listing.files if folder.listing else {}, registry.named(registry.DEFAULT)
        family = usual and (parsed := filenames.parse(usual.location.name)) and parsed.family
        others = self._weights(name for name in files if wanted.extensions[0] in name).values()
        if CONFIG not in files or all(each.family == family for each in others):
            return None
        with suppress(FormatError):  # a damaged config is no reason not to list the weights
            name = (json_if_present(folder.location / CONFIG) or {}).get(WEIGHTS_KEY)
            if isinstance(name, str) and name in files and self._weights([name]):
                return (folder.location / name).file()
        return None

    def _open_whole_or_set(self, folder: _Folder, file: File) -> tuple[Model, Contents]:
        """Saving a model whole where its shards were leaves their index, which transformers then ignores."""
        limits, name = file.store.limits, filenames.parse(file.location.name)
        whole = filenames.shard_names(*name.family, 1)[0] if name and name.role == "index" else None
        present = folder.listing.files if folder.listing else [each.location.name for each in folder.found]
        if whole is None or whole not in present or whole in shards.shards_of(file, limits):
            return shards.open_file(file, self._format, limits)
        doubts = []
        with suppress(shards.MissingShard):
            indexed = shards.open_file(file, self._format, limits)
            # diffusers prefers the index.
            if indexed[0].config is None or "_class_name" in indexed[0].config:
                return indexed
            doubts.append(
                f"{folder.location.url} has both {quote(whole)} and a set of shards. The first was taken, as "
                "transformers takes it: to convert the shards, name their index"
            )
        model, contents = shards.open_file((folder.location / whole).file(), self._format, limits)
        model.doubts += doubts
        return model, contents

    def _open_without_index(self, folder: _Folder) -> tuple[Model, Contents] | None:
        formats = (format for format in self._formats() if not isinstance(format, RankFormat))
        return next(filter(None, (self._read_folder(format, folder) for format in formats)), None)

    def _formats(self) -> Iterable[Format]:
        return registry.every() if self._format is None else [registry.named(self._format)]

    def _read_folder(self, format: Format, folder: _Folder) -> tuple[Model, Contents] | None:
        with error_prefix(folder.location.url), collector_paused():
            contents = format.read_folder(folder, folder.location.store.limits)
        if contents is None:
            return None
        data = [file for file in sources(list(contents.tensors.values())) if isinstance(file, File)]
        files = list(dict.fromkeys([*folder.found, *data]))
        return Model.of(folder.location, files, None, format.name, contents), contents

    def _open_ranks(self, folder: _Folder) -> tuple[Model, Contents] | None:
        """A step's ranks, or those of a run's last step. Any other model that opens here comes first."""
        formats = [format for format in self._formats() if isinstance(format, RankFormat)]
        if self._format is None and folder.listing is None:
            signs = [sign for format in formats for sign in format.signs]
            found = dict(zip(signs, folder.map(folder.afresh().find, signs)))
            formats = [format for format in formats if any(map(found.get, format.signs))]
        elif self._format is None:
            with suppress(FormatError):
                if not runs.format_of_rank(self._only_model(folder, exports=True)):
                    return None
        return next(filter(None, (self._open_run(format, folder.afresh()) for format in formats)), None)

    def _open_run(self, format: RankFormat, folder: _Folder) -> tuple[Model, Contents] | None:
        step, run, whole = folder.location, None, format.whole_name
        if opened := self._read_folder(format, folder):
            # With a listing, this file is its folder's only model. It must mean the same without one.
            is_unlisted = self._format is None and folder.listing is None and not runs.format_of_rank(whole)
            if is_unlisted and (file := (step / whole).file()) in folder.found:
                return shards.open_file(file, None, file.store.limits)
        elif format.pointer and (name := runs.step_named_by(folder.find(format.pointer))):
            step, run = step / name, step
            opened = self._read_folder(format, folder := _Folder(step, self._hidden))
            if opened is None and (self._format or filenames.is_step_folder(name)):
                raise NoWeights(
                    f"{(run / format.pointer).url} names the step {quote(name)}, which is missing or has no "
                    "ranks. Name another step's folder"
                )
        if opened:
            model = opened[0]
            model.folder = runs.home_of(step, run, format)
            if model.folder is not step and folder.listing:
                model.doubts += runs.left_behind(model, step, folder.listing, format)
        return opened

    def _only_model(self, folder: _Folder, exports: bool) -> str:
        """With no conventional name to go by, the folder must hold one model, in however many formats."""
        url = folder.location.url
        if folder.listing is None:
            example = registry.named(registry.DEFAULT).usual_names[0]
            raise NoWeights(f"{url} has none of the usual names, such as {example}")
        weights = self._weights(folder.listing.files)
        entries = [name for name, parsed in weights.items() if parsed.role != "shard"]
        parts = sorted(name for name, parsed in weights.items() if parsed.role == "shard")
        sets = {filenames.set_name(name): weights[name].stem for name in parts if filenames.is_split(name)}
        likely = [name for name in entries if not weights[name].may_be_data]
        if parts and not likely and not sets:
            index = filenames.index_name(*weights[parts[0]].family)
            raise FormatError(
                f"{url} has shards, such as {quote_list(parts[:1])}, but not their index, "
                f"{quote_list([index])}: a "
                "download or a conversion did not finish. Run it again, or name one shard to open it alone"
            )
        entries = likely if likely or sets else entries
        stems = {name: weights[name].stem for name in entries} | sets
        if len(set(stems.values())) > 1 or (sets and not entries):
            choices = quote_list(sorted(stems))
            raise FormatError(
                f"{url} holds several checkpoints ({choices}): name the one that you mean, or list them all "
                "with ckptio scan"
            )
        if entries:
            return entries[0]
        programs = [
            n for n in folder.listing.files if filenames.is_export(n) and self._is_wanted(splitext(n)[1])
        ]
        if exports and len(programs) == 1 and not any(map(filenames.is_step_folder, folder.listing.folders)):
            return programs[0]
        raise self._no_weights(url, folder.listing)

    def _no_weights(self, url: str, listing: Listing) -> NoWeights:
        message = f"{url} is a folder with no weights{f' in {self._format}' if self._format else ''}"
        if below := sorted(name for name in listing.folders if not name.startswith(".")):
            message += f"; its folders are {quote_list(below)} (ckptio scan lists the repos under a prefix)"
        if programs := sorted(filter(filenames.is_export, listing.files)):
            message += f"; it has the exported models {quote_list(programs)}: name the one that you mean"
        elif foreign := sorted(filter(filenames.is_foreign_weights, listing.files)):
            message += f"; ckptio does not read the format of {quote_list(foreign)}"
        return NoWeights(message + folder_hint(listing.files, listing.folders))

    def _note_strays(self, model: Model, names: Iterable[str]) -> None:
        """Copies in other formats and variants are usual. Other files of this format may be a mistake."""
        if model.name is None:
            return
        weights = self._weights(name for name in names if model.name.extension in name.lower())
        used = {file.location.name for file in model.files}
        same_kind = model.name.variant, model.name.extension
        others = (
            n for n, p in weights.items() if (p.variant, p.extension) == same_kind and p.role != "index"
        )
        if strays := sorted(name for name in others if name not in used):
            self._notes.append(
                f"{model.files[0].url} does not cover these weight files beside it: {quote_list(strays)}"
            )
