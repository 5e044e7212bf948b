"""What other frameworks' files make of a folder."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace

from ckptio._formats.foreign import ForeignName
from ckptio._repo import filenames
from ckptio._repo.folder_map import (
    FolderMap,
    Kind,
    kind_by_checkpoints,
)

_DASHED_NUMBER = re.compile(r"-\d+(\.\D*)?$")


def foreign_model(found: FolderMap) -> str | None:
    """Another framework's weights under a loader's name, if any others are too small to be the model."""
    files = found.listing.files
    entry = next(filter(files.__contains__, filenames.usual_foreign_names()), None)
    if entry is None:
        return None
    size = sum(files[n].size for n in files if (each := filenames.foreign_name(n)) and each.entry == entry)
    others = (
        files[name].size for name, each in filenames.weights_among(files).items() if not each.may_be_data
    )
    return entry if 4 * sum(others) <= size else None


def _foreign_checkpoints(files: Iterable[str], format: str | None) -> Iterator[tuple[str, ForeignName]]:
    """Each with its entry. An index and shards whose names other files may have each need the other."""
    named = {name: each for name in sorted(files) if (each := filenames.foreign_name(name))}
    indexed = {each.format for name, each in named.items() if not filenames.is_foreign_weights(name)}
    sharded = {each.format for name, each in named.items() if each.format.has_part(name)}
    for name, each in named.items():
        is_shard = each.format in indexed and each.format.has_part(name)
        is_weights = filenames.is_foreign_weights(name) or each.format in sharded
        if is_weights and not is_shard and format in (None, each.format.name):
            yield each.entry, each


def with_foreign(found: FolderMap, format: str | None) -> FolderMap:
    """What other frameworks' files make of a folder that has no model without them."""
    files, taken = found.listing.files, set(found.checkpoints.values())
    named = {entry: each for entry, each in _foreign_checkpoints(files, format) if each.output not in taken}
    if usual := next(filter(named.__contains__, filenames.usual_foreign_names()), None):
        named = named if taken else {usual: named[usual]}
    has_archive = any(each.format.is_archive for each in named.values())
    takes_data = found.is_described and not (taken or has_archive)
    outputs, used = dict[str, str | None](), set[str]()
    for entry, each in sorted(named.items(), key=lambda item: bool(item[1].format.data_extensions)):
        is_job = (takes_data or not each.format.data_extensions) and each.output not in used
        outputs[entry] = each.output if is_job else None
        used.update([each.output] if is_job else [])
    jobs = [entry for entry, output in outputs.items() if output]
    # A saver that keeps a pointer to its last save puts the step after a dash.
    saves = outputs.values() if any(map(filenames.format_marked_by, files)) else ()
    numbered = tuple(output for output in saves if output and _DASHED_NUMBER.search(output))
    result = replace(found, foreign_entries=outputs, numbered=numbered)
    if taken:
        return result
    if jobs:
        kind = Kind.LOOSE if has_archive else kind_by_checkpoints(result)
        return replace(result, kind=kind, entry=jobs[0] if len(jobs) == 1 else None)
    if mark := next(filter(filenames.format_marked_by, sorted(files)), None):
        return replace(found, kind=Kind.MODEL, mark=mark)
    return replace(result, entry=found.entry or (next(iter(named)) if len(named) == 1 else None))
