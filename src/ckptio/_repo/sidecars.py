"""The files of a repo that are not its weights: which to carry over, and which to leave."""

import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from ckptio._formats.diagnose import is_html
from ckptio._model.errors import AccessDeniedError, NotFoundError
from ckptio._model.sizes import MIB, format_size
from ckptio._repo import filenames
from ckptio._repo.origin import Origin
from ckptio._storage.store import PARTIAL_SUFFIX, File, Info, Listing, Location, is_relative
from ckptio._storage.workers import parallel_map

_LARGEST = 256 * MIB
MODULES = "modules.json"
UNREADABLE = "a broken link, or no permission to read it"
# What to try where a folder cannot be listed.
USUAL_NAMES = """config.json generation_config.json adapter_config.json tokenizer.json tokenizer_config.json
    special_tokens_map.json added_tokens.json vocab.json vocab.txt merges.txt tokenizer.model spiece.model
    sentencepiece.bpe.model chat_template.jinja preprocessor_config.json processor_config.json
    scheduler_config.json model_index.json README.md LICENSE""".split()  # noqa: SIM905


class Sidecars(NamedTuple):
    files: dict[str, File]
    """By path from the repo's folder."""
    left_out: dict[str, str]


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


def _is_weights(name: str) -> bool:
    parsed = filenames.parse(name)
    return filenames.is_foreign_weights(name) or (parsed is not None and not parsed.may_be_data)


def _is_adapter(name: str) -> bool:
    parsed = filenames.parse(name)
    return parsed is not None and parsed.stem == filenames.ADAPTER_STEM


def _reason_to_leave(name: str, info: Info, is_part: bool) -> str | None:
    """`is_part` says that the file adds to the converted weights, and is no copy of them."""
    if filenames.is_leftover(name):
        return "left over from training"
    if _is_weights(name) and not is_part:
        return "other weights, or another copy of them"
    if info.size > _LARGEST:
        return f"not a small file ({format_size(info.size)})"
    return None if is_relative(name) else "not a plain file name"


def collect(origin: Origin, dest: Location) -> Sidecars:
    root, found = origin.folder, Sidecars({}, {})
    used = {file.path for model in origin.models.values() for file in model.files}
    # Loaders that find an adapter's config beside a base model want the adapter too.
    is_base = not any(_is_adapter(path.rpartition("/")[2]) for path in used)
    top = origin.listing or root.list() or _probe(root)
    modules, destination = _module_folders(root, top), dest.identities()
    # With no listing, a pipeline's index names the folders.
    top = Listing(top.files, top.folders or origin.components)

    def visit(prefix: str, listing: Listing) -> Iterator[tuple[str, Info | str]]:
        """Each file with its size and version, or with the reason to leave it."""
        for name, info in sorted(listing.files.items()):
            if (root / (prefix + name)).path not in used and not name.endswith(PARTIAL_SUFFIX):
                is_part = prefix[:-1] in modules or (not prefix and is_base and _is_adapter(name))
                # Some of the Hub's mirrors list no sizes, and a file must not pass for empty.
                if not info.size and not _reason_to_leave(name, info, is_part):
                    try:
                        info = (root / (prefix + name)).file().pin
                    except NotFoundError:
                        yield prefix + name, UNREADABLE
                        continue
                yield prefix + name, _reason_to_leave(name, info, is_part) or info
        for name in sorted(listing.folders):
            path = prefix + name
            if name.startswith(".") or (root / path).identities() & destination:
                continue
            if filenames.is_leftover_folder(name) or not is_relative(name):
                yield f"{path}/", "left over from training"
                continue
            try:
                below = (root / path).list() or _probe(root / path)
            except AccessDeniedError:
                yield f"{path}/", UNREADABLE
                continue
            is_converted = (
                path in origin.models
                or path in modules
                or any(file.startswith(f"{(root / path).path}/") for file in used)
            )
            if not is_converted and (
                any(map(_is_weights, below.files)) or filenames.STATE_FOLDER in below.folders
            ):
                yield f"{path}/", "other weights, or another copy of them"
            else:
                yield from visit(f"{path}/", below)

    for path, verdict in visit("", top):
        if isinstance(verdict, str):
            found.left_out[path] = verdict
        else:
            found.files[path] = (root / path).file(verdict)
    return found
