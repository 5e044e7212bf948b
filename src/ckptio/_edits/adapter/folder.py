"""The rest of an adapter's folder. Each file is used, is a known leftover, or is a doubt."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress

from ckptio._core.errors import Error, FormatError, LimitError, PlanError, StorageError, quote, quote_list
from ckptio._core.notes import Note, noted
from ckptio._edits.adapter.opening import RANKS_SETTINGS
from ckptio._edits.adapter.roles import Trained, has_factors, sorted_by_role
from ckptio._repo import filenames, hazards, pipelines
from ckptio._repo.companions import why_private
from ckptio._repo.config import Json, names_a_model, read_json
from ckptio._repo.filenames import ADAPTER_CONFIG, ADAPTER_STEM, CHAT_TEMPLATE, CONFIG, VOCABULARY_NAMES, Role
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import Input
from ckptio._repo.model import Files, Model
from ckptio._repo.opening import open_model
from ckptio._repo.probing import probe_repo
from ckptio._storage.store import File, Listing, Location, is_relative

_TEMPLATES, _OLD_TEMPLATE, _TOKENIZER_CONFIG = (
    "additional_chat_templates",
    "chat_template.json",
    "tokenizer_config.json",
)
_ADDITIONS = {_TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"}
_USED = re.compile(
    r"(generation|sentence_bert|audio_tokenizer)_config\.json|config_sentence_transformers\.json|modules\.json"
    r"|(modeling|configuration|tokenization|\w*processing|feature_extraction)_\w+\.py|.*\.model|bpe\.codes"
    r"|(normalizer|entity_vocab)\.json"
)
# What people and trainers write about a run.
_ABOUT = re.compile(
    r".*\.(md|rst|txt|log|out|err|html|pdf|png|jpe?g|gif|webp|svg|mp4|csv|tsv|jsonl|ya?ml|toml|sh|py|ipynb)"
    r"|(licen[cs]e|notice).*|.*(results?|metrics|args|arguments|params|parameters|state|logs?|history|info|meta"
    r"|metadata|summary|train\w*_config)\.json|(configuration|ds_config|deepspeed\w*|fsdp_config)\.json"
    r"|\.git\w+|custom_checkpoint_\d+\.pkl",
    re.IGNORECASE,
)
_DEEPEST = 4


def _why_unused(name: str) -> Role | None:
    is_leftover = filenames.is_leftover(name) or _ABOUT.fullmatch(name)
    return why_private(name) or (Role.LEFTOVER if is_leftover else None)


def _holds_a_model(listing: Listing) -> bool:
    """Whether a subfolder has another adapter, a model, or the output of an earlier merge."""
    return filenames.STATE_FOLDER in listing.folders or any(n in listing.files for n in filenames.ENTRY_NAMES)


def _opened(location: Location) -> Model | None:
    """None unless the file has tensors, and all of them can be read."""
    try:
        model = open_model(location)
    except StorageError:
        raise
    except Error:
        return None
    return model if model.stored and not model.skipped else None


class RunFolder:
    """What a run saved beside the adapter `own`, sorted by what it is to the `base`."""

    def __init__(self, own: Input, base: Model) -> None:
        self.config: Json | None = None
        self.sides: dict[str, Model] = {}
        """The other weights, by their files."""
        self._own, self._base, self._root = own, base, own.folder
        self._is_bases = bool(base.source and base.source.folder.identities() & own.folder.identities())
        self._used, self._unused, self._unknown = dict[str, File](), dict[str, Role](), list[str]()
        stored = StoredFolder(self._root)
        if own.listing or stored.is_listed():
            self._listings = {"": own.listing or stored.listing or Listing()}
        else:
            self._listings = probe_repo(self._root, filenames.SIDE_WEIGHTS)[0]
        if self._is_bases:  # Its other files are the base's own.
            files = self._listings[""].files
            self._listings = {
                "": Listing({name: files[name] for name in filenames.SIDE_WEIGHTS if name in files})
            }
        self._modules = pipelines.module_folders(self._root, self._listings[""])
        self._sort_out()

    def _list(self, folder: str) -> Listing:
        if folder not in self._listings:
            self._listings[folder] = (self._root / folder).list() or Listing()
        return self._listings[folder]

    def _files_in(self, folder: str) -> Iterator[tuple[str, File]]:
        """The files at the top, or all those below a subfolder."""
        listing = self._list(folder)
        for name, info in sorted(listing.files.items()):
            if is_relative(path := f"{folder}/{name}".removeprefix("/")):
                # Some of the Hub's mirrors list no sizes, and a file must not pass for empty.
                yield path, (self._root / path).file(info if info.size else None)
        for name in sorted(listing.folders) if folder and folder.count("/") < _DEEPEST else ():
            yield from self._files_in(f"{folder}/{name}")

    def _sort_out(self) -> None:
        own = {file.path for file in self._own.files}
        for name, file in self._files_in(""):
            if file.path in own or name in (ADAPTER_CONFIG, RANKS_SETTINGS):
                continue
            if name == CONFIG and names_a_model(config := read_json(file, finite=False)):
                self.config = None if "peft_type" in config else config
            elif name == CONFIG:
                self._unused[name] = Role.LEFTOVER
            elif filenames.is_tokenizer_file(name) or _USED.fullmatch(name):
                self._use(name, file)
            elif role := _why_unused(name):
                self._unused[name] = role
            elif parsed := filenames.parse(name):
                self._sort_weights(name, parsed)
            else:
                self._unknown.append(name)
        for name in sorted(self._listings[""].folders):
            self._sort_folder(name)

    def _use(self, path: str, file: File) -> None:
        name = file.location.name
        if role := why_private(name) or (Role.KEY if hazards.holds_key(file) else None):
            self._unused[path] = role
        else:
            self._used[path] = file

    def _sort_weights(self, name: str, parsed: filenames.WeightName) -> None:
        is_shard, is_export = parsed.role != "whole", parsed.format.splits_without_index
        is_again = any(parsed.stem == each.partition(".")[0] for each in self.sides)
        if is_again or is_export or parsed.stem == ADAPTER_STEM or (is_shard and parsed.is_conventional):
            self._unused[name] = Role.COPY
            return
        side = None if is_shard else _opened(self._root / name)
        # It may have been merged already, or hold the adapter once more.
        is_whole = side and (has_factors(side.stored) or 2 * len(side.stored) > len(self._base.stored))
        if is_whole and parsed.stem.startswith(filenames.TRANSFORMERS_STEMS):
            self._unused[name] = Role.COPY
        elif side and (name in filenames.SIDE_WEIGHTS or not is_whole) and not self._base.is_pipeline:
            self.sides[name] = side
        else:
            self._unknown.append(name)

    def _sort_folder(self, name: str) -> None:
        if name == _TEMPLATES or name in self._modules:
            for path, file in self._files_in(name):
                self._use(path, file)
        elif role := _why_unused(name) or (Role.LEFTOVER if filenames.is_leftover_folder(name) else None):
            self._unused[f"{name}/"] = role
        elif _holds_a_model(self._list(name)):
            self._unused[f"{name}/"] = Role.COPY
        elif all(_why_unused(file.location.name) for _, file in self._files_in(name)):
            self._unused[f"{name}/"] = Role.LEFTOVER
        else:
            self._unknown.append(f"{name}/")

    def trained(self, has: Callable[[str], bool]) -> Iterator[Trained]:
        """The other weights that are part of the model. A file with none, as a value head's, is carried."""
        tops, seen = {name.partition(".")[0] for name in self._base.stored}, dict[str, str]()
        for name, side in self.sides.items():
            trained, parsed = sorted_by_role(side.stored), filenames.parse(name)
            paths = [*trained.wholes, *trained.copies]
            # Carried under a usual name, it would be taken for the model's own weights.
            if (parsed and parsed.is_conventional) or any(
                p.partition(".")[0] in tops or has(p) for p in paths
            ):
                if path := next((path for path in paths if seen.setdefault(path, name) != name), None):
                    raise PlanError(f"both {quote(seen[path])} and {quote(name)} have {quote(path)}")
                yield trained
            else:
                self._used[name] = (self._root / name).file()

    @property
    def has_tokenizer(self) -> bool:
        return not VOCABULARY_NAMES.isdisjoint(self._used)

    def _has_old_template(self) -> bool:
        with suppress(KeyError, FormatError, LimitError):
            return bool(read_json(self._used[_TOKENIZER_CONFIG], finite=False).get("chat_template"))
        return False

    def files(self) -> Files:
        """Its files, and those of the base's that a loader would mix with them or prefer to them."""
        superseded = {*self.sides, *(f"{folder}/" for folder in self._modules)}
        if self._used.keys() & (VOCABULARY_NAMES - _ADDITIONS):
            superseded |= VOCABULARY_NAMES | {"tekken.json"}
        if self._used.keys() & {CHAT_TEMPLATE, _OLD_TEMPLATE}:
            superseded |= {CHAT_TEMPLATE, _OLD_TEMPLATE, f"{_TEMPLATES}/"}
        elif self._has_old_template():
            superseded |= {CHAT_TEMPLATE, f"{_TEMPLATES}/"}
        return Files(replacing=self._used, superseded=frozenset(superseded), unused=self._unused)

    def doubts(self) -> Iterator[Note]:
        if self._unknown:
            text = f"the adapter's folder has {quote_list(self._unknown)}, which ckptio cannot use in a merge"
            yield noted("adapter-file-unknown", text, self._unknown)
