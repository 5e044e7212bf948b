"""The files of a repo that cannot be listed: those with usual names, and those that its own files name."""

import json
import posixpath
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

from ckptio._core.errors import FormatError
from ckptio._core.sizes import MIB
from ckptio._quant.scheme import FILES
from ckptio._repo import filenames
from ckptio._repo.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CONFIG,
    MODULES,
    PIPELINE_INDEX,
    TRANSFORMERS_FILES,
)
from ckptio._repo.folder import StoredFolder
from ckptio._storage.store import File, FileVersion, Listing, Location, is_relative
from ckptio._storage.tree import listing_in

_MOST_ASKED, _MOST_GUESSES, _LARGEST_READ = 5000, 100, 16 * MIB
_ROUTER = "router_config.json"
_LOADED = (
    *sorted(filenames.LOADED_NAMES | set(FILES)),
    *("chat_template.json", "video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
_AT_TOP = (*_LOADED, MODULES, filenames.NATIVE_CONFIG, "tekken.json", "README.md", "LICENSE")
_MODULE_CONFIGS = (
    CONFIG,
    _ROUTER,
    *(f"{kind}_config.json" for kind in ("sentence_bert", "wordembedding", "cnn", "lstm")),
)
_WEIGHTS = tuple(f"{name}{end}" for name in TRANSFORMERS_FILES for end in ("", ".index.json"))
# What a loader that finds the first file goes on to look for.
_IMPLIED = {
    ADAPTER_CONFIG: " ".join(ADAPTER_FILES),
    MODULES: "config_sentence_transformers.json sentence_bert_config.json",
    "tokenizer_config.json": """bpe.codes byte_maps.json dict.txt emoji.json entity_vocab.json normalizer.json
        prophetnet.tokenizer sentencepiece.model source.spm spm.model spm_char.model target.spm
        target_vocab.json tiktoken.model vocab-src.json vocab-tgt.json word_pronunciation.json
        word_shape.json""",
}
_LANGUAGE_MODELS = tuple(f"language_model/{n}gram.{end}" for n in (5, 4, 3) for end in ("bin", "arpa"))
_QUOTED_FILE = re.compile(r"""["']((?:\./)?\w[\w./-]{0,200}\.[a-z][a-z0-9]{1,11})["']""")
_RELATIVE_IMPORT = re.compile(r"^[ \t]*from[ \t]+\.(\w[\w.]*)?[ \t]+import[ \t]+(\([^)]*|.*)", re.M)


class _Named(NamedTuple):
    """Paths to try."""

    paths: tuple[str, ...]
    is_needed: bool = False
    """Whether the repo does not load without one of them."""


def _module(dotted: str, *, is_needed: bool = True) -> _Named:
    path = dotted.replace(".", "/")
    return _Named((f"{path}.py", f"{path}/__init__.py"), is_needed)


def _below(folder: str, names: Iterable[str], *, is_needed: bool = False) -> _Named:
    return _Named(tuple(f"{folder}/{name}" for name in names), is_needed)


def _named_by_code(text: str) -> Iterator[_Named]:
    for module, names in _RELATIVE_IMPORT.findall(text):
        if module:
            yield _module(module)
        else:  # These may be modules, or else names in the package.
            yield from (_module(name, is_needed=False) for name in re.findall(r"\w+", names))


def _named_by_config(config: dict[str, Any], *, is_needed: bool = True) -> Iterator[_Named]:
    """The code of its classes. A nested config often names that of the repo that it was copied from."""
    classes = config.get("auto_map") or ()
    pipelines = [each["impl"] for each in (config.get("custom_pipelines") or {}).values()]
    for each in (*(classes.values() if isinstance(classes, dict) else classes), *pipelines):
        for name in each if isinstance(each, list) else [each]:
            if name and "." in name and "--" not in name:  # "owner/repo--module.Class" is another repo's
                yield _module(name.rpartition(".")[0], is_needed=is_needed)
    if config.get("processor_class") == "Wav2Vec2ProcessorWithLM":
        yield _Named(("alphabet.json", "language_model/attrs.json", "language_model/unigrams.txt"))
        yield _Named(_LANGUAGE_MODELS, True)
    for nested in config.values():
        yield from _named_by_config(nested, is_needed=False) if isinstance(nested, dict) else ()


def _named_by_pipeline(index: dict[str, Any]) -> Iterator[_Named]:
    for key, each in index.items():
        if key == "_class_name" and isinstance(each, list):
            yield _module(each[0])
        elif isinstance(each, list) and len(each) == 2 and all(isinstance(part, str) for part in each):
            yield _below(key, (CONFIG, *_LOADED), is_needed=True)
            yield _below(key, [f"{each[0]}.py"])


def _named_by_layers(layers: Iterable[tuple[str, str]]) -> Iterator[_Named]:
    """The folders and the code of a sentence-transformer's layers, each of which has a path and a class."""
    for folder, kind in layers:
        module, _, name = kind.rpartition(".")
        if module and not module.startswith("sentence_transformers"):
            yield _module(module, is_needed="." not in module)  # Otherwise it may be an installed package.
        if folder:
            yield _below(folder, (*_MODULE_CONFIGS, *_WEIGHTS, *_LOADED), is_needed=name != "Normalize")
            yield _below(folder, _WEIGHTS, is_needed=name in ("Dense", "LayerNorm", "StaticEmbedding"))


def _named_by_json(name: str, value: Any) -> Iterator[_Named]:
    if name == MODULES:
        yield from _named_by_layers((each["path"], each.get("type", "")) for each in value)
    elif name == _ROUTER:
        yield from _named_by_layers(value["types"].items())
    elif name == PIPELINE_INDEX:
        yield from _named_by_pipeline(value)
    elif filenames.parse(name):
        yield from (_Named((shard,), True) for shard in sorted(set(value["weight_map"].values())))
    else:
        yield from _named_by_config(value)


def _named_by(file: File) -> Iterator[_Named]:
    """What a file names, by paths from its own folder."""
    name = file.location.name
    yield _Named(tuple(_IMPLIED.get(name, "").split()))
    is_code, is_index = name.endswith(".py"), name.endswith(".index.json")
    if not (is_code or is_index or filenames.is_config(name)) or file.size > _LARGEST_READ:
        return
    text = file.read(0, file.size).decode("utf-8-sig", errors="replace")
    # Vocabularies and tables go by no fixed key, so whatever looks like a file's name is tried.
    yield _Named(tuple(islice(dict.fromkeys(_QUOTED_FILE.findall(text)), _MOST_GUESSES)))
    with suppress(ValueError, TypeError, LookupError, AttributeError, RecursionError):  # it is damaged
        yield from _named_by_code(text) if is_code else _named_by_json(name, json.loads(text))


def _from_top(folder: str, named: _Named) -> _Named:
    """The same paths from the repo's top, without any that lead out of it."""
    paths = (posixpath.normpath(posixpath.join(folder, path)) for path in named.paths)
    return named._replace(paths=tuple(path for path in paths if is_relative(path) and path.isprintable()))


def probe_repo(root: Location, also: Iterable[str]) -> tuple[dict[str, Listing], list[str]]:
    """A listing of each folder, and the files that are needed and missing. `also` has more paths to try."""
    stored, found, asked = StoredFolder(root), dict[str, FileVersion](), set[str]()
    named, missing = [_from_top("", _Named((*_AT_TOP, *also)))], list[str]()
    while named:
        paths = sorted({path for each in named for path in each.paths} - asked)
        asked.update(paths)
        if len(asked) > _MOST_ASKED:
            raise FormatError(f"{root.url} cannot be listed, and its files name over {_MOST_ASKED:,} others")
        found |= (new := stored.probe(paths).files)
        missing += [e.paths[0] for e in named if e.is_needed and e.paths and found.keys().isdisjoint(e.paths)]
        named = [
            _from_top(posixpath.dirname(path), each)
            for path in new
            for each in _named_by((root / path).file())
        ]
    listings = {"": Listing()}
    for path, info in found.items():
        folder, _, name = path.rpartition("/")
        listing_in(listings, folder).files[name] = info
    return listings, list(dict.fromkeys(missing))
