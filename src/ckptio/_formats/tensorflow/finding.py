"""From the file or the folder that was named to the table that lists the tensors."""

import re
from collections.abc import Callable
from functools import partial

from ckptio._core.blobs import Folder, Source
from ckptio._core.errors import FormatError, error_prefix, quote, quote_list
from ckptio._core.limits import Limits
from ckptio._core.notes import noted
from ckptio._formats.base import Contents
from ckptio._formats.diagnose import explain
from ckptio._formats.tensorflow import bundle, single_file
from ckptio._formats.tensorflow.files import (
    BUNDLE,
    DATA_FILE,
    INDEX,
    SAVED_INDEX,
    SINGLE_FILE,
    index_beside,
    latest_path,
)
from ckptio._formats.tensorflow.table import beside

_EARLIER = re.compile(rb"""^all_model_checkpoint_paths[ \t]*:[ \t]*["'](.+)["']""", re.MULTILINE)
_ESCAPE = re.compile(rb"\\(?:([0-3][0-7]{2})|(.))")
# Where there is no listing, each earlier save costs a request to look for.
_MOST_PROBES = 16


class _NoTable(FormatError):
    pass


def _read_table(source: Source, limits: Limits) -> Contents:
    with error_prefix(source.url):
        if SINGLE_FILE.match(source.head()):
            return single_file.read(source, limits)
        if BUNDLE.match(source.head()):
            return bundle.read(source, limits)
        raise explain(source)


def _base_name(written: bytes) -> str:
    """The last part of a path in protobuf's text format. The rest is where some other machine kept it."""
    path = _ESCAPE.sub(lambda match: match[2] or bytes([int(match[1], 8)]), written)
    return re.split(r"[/\\]", path.decode(errors="replace"))[-1]


def _table_of(find: Callable[[str], Source | None], prefix: str) -> Source | None:
    if prefix in ("", ".", ".."):
        return None
    if index := find(prefix + INDEX):
        return index
    # The first format's shards are named by a pattern.
    single = find(prefix.replace("?????", "00000"))
    return single if single and SINGLE_FILE.match(single.head()) else None


def read_file(source: Source, limits: Limits) -> Contents:
    """The whole checkpoint that this file is a part of."""
    if name := index_beside(source):
        table = beside(source, name)
    elif path := latest_path(source):
        table = _table_of(partial(beside, source), name := _base_name(path))
    else:
        return _read_table(source, limits)
    if table is None:
        frozen = ", unless the weights are constants in the graph, which ckptio does not read"
        raise _NoTable(
            f"this TensorFlow file lists no tensors, and {quote(name)}, which does, is missing. "
            f"Download or copy that too{frozen if name == SAVED_INDEX else ''}"
        )
    contents = _read_table(table, limits)
    contents.data_files = [file for file in (table, *contents.data_files) if file is not source]
    return contents


def read_saved_model(folder: Folder, found: Source, limits: Limits) -> Contents | None:
    """`found` is its graph or its index. A graph with no variables may lie beside some other model."""
    try:
        return read_file(found, limits)
    except _NoTable:
        if all(name.endswith((".pb", ".pbtxt")) for name in folder.names or ()):
            raise
        return None


def read_latest(folder: Folder, pointer: Source, limits: Limits) -> Contents | None:
    """The save that the text file `checkpoint` names, or else the only one that is left."""
    if not (path := latest_path(pointer)):
        return None
    if table := _table_of(folder.find, latest := _base_name(path)):
        return _read_table(table, limits)
    if folder.names is None:
        limits.check("max_header_bytes", pointer.size, f"the size of {pointer.url}")
        history = set(map(_base_name, _EARLIER.findall(pointer.read(0, pointer.size))[-_MOST_PROBES:]))
        left = sorted(each.name for each in folder.map(partial(_table_of, folder.find), history) if each)
    else:
        indexes = {data[1] + INDEX for name in folder.names if (data := DATA_FILE.fullmatch(name))}
        left = sorted(name for name in indexes.intersection(folder.names) if "/" not in name)
    gone = f"{pointer.url} names the save {quote(latest)}, which is not there"
    if len(left) > 1:
        raise FormatError(f"{gone}. Name the one that you mean: {quote_list(left)}")
    if not left or not (table := folder.find(left[0])):
        return None
    contents = _read_table(table, limits)
    contents.notes = [noted("stale-index", f"{gone}, so {quote(left[0])} was taken", left)]
    return contents
