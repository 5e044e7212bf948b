"""Plans and jobs as versioned JSON, with no credentials; and their fingerprints."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any, TypeVar

import msgspec
import xxhash
from msgspec import Struct
from msgspec.structs import replace

from ckptio._convert.spec import Spec, Task
from ckptio._convert.validation import check_spec
from ckptio._formats.base import Entry
from ckptio._model.blobs import Arguments, Blob, Encoded, Memory
from ckptio._model.dtypes import DType, as_dtype
from ckptio._model.errors import FormatError, PlanError, quote
from ckptio._model.limits import Limits
from ckptio._model.nodes import Map, Node, Stored, children, flatten, resolve, unflatten, walk
from ckptio._ops.table import operation
from ckptio._storage.chains import Chain
from ckptio._storage.store import File, Info, Location
from ckptio._storage.urls import Options, locate

T = TypeVar("T")

VERSION = 2
"""It adds `nodes`. A plan that has no use for them is written as version 1, with the same fingerprints."""
# Beyond these, a tensor written out as a tree would be too deep for a parser, or mostly repeats.
_DEEPEST_TREE, _MOST_REPEATS = 100, 16

_Count = Annotated[int, msgspec.Meta(ge=0)]


class _File(Struct, tag="file"):
    url: str
    size: _Count
    version: str


class _Bytes(Struct, tag="bytes"):
    data: bytes


class _Encoded(Struct, tag="encoded"):
    file: _Count
    offset: _Count
    length: _Count
    size: _Count
    codec: str
    args: Arguments


class _Version(Struct):
    ckptio_plan: int


class _Document(_Version, omit_defaults=True):
    blobs: list[_File | _Bytes | _Encoded]
    body: msgspec.Raw
    nodes: msgspec.Raw = msgspec.Raw()
    """Each after its inputs. Those, and the tensors of the body, may be a `Ref` to one of them."""


def _is_tree(root: Node) -> bool:
    """Whether version 1 can hold it, with each input written out wherever it is used."""
    depths: dict[Node, int] = {}
    sizes: dict[Node, int] = {}
    for node in walk([root]):
        if isinstance(node, Map) and not operation(node.op).in_version_1:
            return False
        depths[node] = 1 + max((depths[child] for child in children(node)), default=0)
        sizes[node] = 1 + sum(sizes[child] for child in children(node))
    edges = 1 + sum(len(children(node)) for node in sizes)
    return depths[root] <= _DEEPEST_TREE and sizes[root] <= _MOST_REPEATS * edges


def _tasks_of(value: Any) -> Sequence[Task]:
    if isinstance(value, Task):
        return [value]
    return value.tasks if isinstance(value, Spec) else [value.task] if hasattr(value, "task") else []


def _with_nodes(value: Any, change: Callable[[Node], Node]) -> Any:
    """A task, or what holds tasks, with each tensor's node changed."""
    tasks = tuple(
        replace(task, entries=tuple(Entry(entry.name, change(entry.node)) for entry in task.entries))
        for task in _tasks_of(value)
    )
    if isinstance(value, Spec):
        return replace(value, tasks=tasks)
    return tasks[0] if isinstance(value, Task) else replace(value, task=tasks[0])


def not_portable(what: str) -> PlanError:
    return PlanError(
        f"this plan uses {what}, which another process cannot reach without secrets or state from this one: "
        "run it here, or plan from plain URLs"
    )


def _encode(value: object, *, portable: bool, released: bool = False) -> bytes:
    """Nodes name their blobs by position in a table, since thousands share one file."""
    positions: dict[Blob, int] = {}
    table: list[_File | _Bytes | _Encoded] = []

    def describe(blob: Blob) -> _File | _Bytes | _Encoded:
        if isinstance(blob, Encoded):
            return _Encoded(position(blob.source), blob.offset, blob.length, blob.size, blob.codec, blob.args)
        if isinstance(blob, File):
            if portable and not blob.store.portable:
                raise not_portable("a signed URL, a filesystem object or an in-memory store")
            url, pin = blob.released_identity() if released else (blob.url, blob.pin)
            return _File(url if portable else url.encode(errors="backslashreplace").decode(), *pin)
        assert isinstance(blob, Memory)
        if portable and not blob.portable:
            raise not_portable("arrays in memory")
        return _Bytes(bytes(blob.data) if portable else xxhash.xxh3_128_digest(blob.data))

    def position(blob: Blob) -> int:
        if blob not in positions:
            table.append(describe(blob))
            positions[blob] = len(table) - 1
        return positions[blob]

    def plain(item: Any) -> object:
        return str(item) if type(item) is DType else position(item)

    roots = (entry.node for task in _tasks_of(value) for entry in task.entries)
    graphs = dict.fromkeys(node for node in roots if type(node) is not Stored and not _is_tree(node))
    nodes, refs = flatten(graphs)
    if graphs:
        value = _with_nodes(value, lambda node: refs[node] if node in graphs else node)
    try:
        body = msgspec.Raw(msgspec.json.encode(value, enc_hook=plain))
        if not graphs:
            return msgspec.json.encode(_Document(1, table, body))
        return msgspec.json.encode(
            _Document(2, table, body, msgspec.Raw(msgspec.json.encode(nodes, enc_hook=plain)))
        )
    except UnicodeEncodeError as error:
        raise PlanError(
            f"{quote(error.object)} is not valid Unicode, so a plan cannot name it: rename it"
        ) from None


def dumps(value: object) -> str:
    return _encode(value, portable=True).decode()


def fingerprint(value: object, *, released: bool = False) -> str:
    """Equal for work that gives equal bytes: the same layout of the same versions of the same files.

    With `released`, as the first release computed it, which named the files of some stores otherwise.
    """
    return xxhash.xxh3_128_hexdigest(_encode(value, portable=False, released=released))


class _Settings(Struct):
    limits: Limits


class _HasSettings(Struct):
    settings: _Settings


def loads(text: str | bytes, kind: type[T], options: Options | None) -> T:
    """It makes no request: each file is pinned to the version in the text."""
    blobs: list[Blob] = []
    folders: dict[str, Location] = {}

    def reopen(url: str, pin: Info) -> File:
        place = Chain.parse(url).split()
        if place is None or url.startswith("http"):
            return locate(url, options, limits).file(pin)
        folder, name = place
        if folder not in folders:  # one store serves all of a folder's shards, or all of an archive
            folders[folder] = locate(folder, options, limits)
        return (folders[folder] / name).file(pin)

    def revive(wanted: type, item: Any) -> object:
        if wanted is DType and isinstance(item, str):
            return as_dtype(item)
        if wanted is DType or type(item) is not int or not 0 <= item < len(blobs):
            raise ValueError("it names a dtype or a file that it does not have")
        return blobs[item]

    try:
        version = msgspec.json.decode(text, type=_Version).ckptio_plan
        if not 1 <= version <= VERSION:
            raise PlanError(
                f"this plan has version {version}, and this ckptio reads up to version {VERSION}: upgrade it"
            )
        document = msgspec.json.decode(text, type=_Document)
        limits = msgspec.json.decode(document.body, type=_HasSettings).settings.limits
        for blob in document.blobs:
            if isinstance(blob, _File):
                blobs.append(reopen(blob.url, Info(blob.size, blob.version)))
            elif isinstance(blob, _Bytes):
                blobs.append(Memory(blob.data))
            elif isinstance(source := blobs[blob.file], File):
                blobs.append(Encoded(source, blob.offset, blob.length, blob.size, blob.codec, blob.args))
            else:
                raise ValueError("an encoded blob does not name a file")
        value = msgspec.json.decode(document.body, type=kind, dec_hook=revive)
        if document.nodes:
            nodes = unflatten(msgspec.json.decode(document.nodes, type=list[Node], dec_hook=revive))
            value = _with_nodes(value, lambda node: resolve(node, nodes))
        if isinstance(value, Spec):
            check_spec(value)
        return value
    except (ValueError, IndexError, RecursionError, FormatError) as error:
        raise PlanError(f"this is not a ckptio plan, or it is damaged: {error}") from None
