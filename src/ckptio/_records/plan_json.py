"""Plans as versioned JSON, with no credentials; and the stamps that identify each file's work."""

from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import xxhash
from msgspec import Raw, Struct
from msgspec.structs import astuple, replace

from ckptio._addresses.chains import Chain
from ckptio._addresses.owners import assign
from ckptio._core.blobs import Arguments, Blob, Encoded, Memory
from ckptio._core.dtypes import DType, as_dtype
from ckptio._core.errors import FormatError, PlanError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Map, Node, Stored, Tiled, children, flatten, resolve, unflatten, walk
from ckptio._core.options import STORED, Options
from ckptio._formats.base import Entry
from ckptio._formats.registry import writer_for
from ckptio._ops.table import operation
from ckptio._ops.user_function import UserFunction
from ckptio._records import upgrade
from ckptio._records.records import Count, Stamp
from ckptio._records.spec import Extra, Spec, Task
from ckptio._records.validation import check_spec
from ckptio._storage.store import File, FileVersion, Location
from ckptio._storage.urls import StorageOptions, locate
from ckptio._stream.codecs.decoders import REVISIONS

VERSION = 4
# A plan has the lowest version that says it rightly. This one names no CRC's algorithm: all are CRC-32.
_USUAL_VERSION = 3


class _FileBlob(Struct, tag="file"):
    url: str
    size: Count
    version: str


class _BytesBlob(Struct, tag="bytes"):
    data: bytes


class _EncodedBlob(Struct, tag="encoded"):
    file: Count
    offset: Count
    length: Count
    size: Count
    codec: str
    args: Arguments


class _Document(Struct, omit_defaults=True):
    ckptio_plan: int
    blobs: list[_FileBlob | _BytesBlob | _EncodedBlob]
    """Nodes name their blobs by position here, since thousands share one file."""
    body: Raw
    nodes: Raw = Raw()
    """Each after its inputs. Those, and the tensors of the body, may be a `Ref` to one of them."""
    options: Raw = Raw()


class _NamedSource(Struct):
    source: str | None = None


class _StoredOptions(Struct):
    memory: Count
    server_copy: bool
    fsync: bool
    limits: Limits
    strict: bool
    allow: tuple[str, ...] = ()


def _is_inline(node: Node, levels: int = 4, *, in_tile: bool = False) -> bool:
    """Whether the node is written where it is used: a file's tensor, at most joined, decoded and cast."""
    is_tiled = type(node) is Tiled
    if not levels or (is_tiled and in_tile) or (type(node) is Map and not operation(node.op).from_file):
        return False
    return all(_is_inline(each, levels - 1, in_tile=in_tile or is_tiled) for each in children(node))


def _with_nodes(task: Task, change: Callable[[Node], Node]) -> Task:
    return replace(task, entries=tuple(Entry(entry.name, change(entry.node)) for entry in task.entries))


def not_portable(what: str) -> PlanError:
    return PlanError(
        f"this plan uses {what}, which another process cannot reach without secrets or state from this one: "
        "run it here, or plan from plain URLs"
    )


def _document(value: Spec | Task | Extra | str, *, portable: bool) -> _Document:
    """The value with its blobs and shared nodes. Every stored fingerprint is a hash of this very text."""
    positions: dict[Blob, int] = {}
    table: list[_FileBlob | _BytesBlob | _EncodedBlob] = []

    def describe(blob: Blob) -> _FileBlob | _BytesBlob | _EncodedBlob:
        if isinstance(blob, Encoded):
            file = position(blob.source)
            return _EncodedBlob(file, blob.offset, blob.length, blob.size, blob.codec, blob.args)
        if isinstance(blob, File):
            if portable and not blob.store.portable:
                raise not_portable("a signed URL, a filesystem object or an in-memory store")
            url = blob.url if portable else blob.url.encode(errors="backslashreplace").decode()
            return _FileBlob(url, blob.pin.size, blob.pin.version)
        assert isinstance(blob, Memory)
        if portable and not blob.portable:
            raise not_portable("arrays in memory")
        return _BytesBlob(bytes(blob.data) if portable else xxhash.xxh3_128_digest(blob.data))

    def position(blob: Blob) -> int:
        if blob not in positions:
            table.append(describe(blob))
            positions[blob] = len(table) - 1
        return positions[blob]

    def plain(item: Any) -> object:
        if type(item) is not UserFunction:
            return str(item) if type(item) is DType else position(item)
        if portable:
            raise PlanError(
                f"this plan calls your function {quote(item.name)}, and a stored plan never imports code: "
                "run it here"
            )
        return item.name, item.revision

    def encode(part: object) -> Raw:
        try:
            return Raw(msgspec.json.encode(part, enc_hook=plain))
        except UnicodeEncodeError as error:
            raise PlanError(
                f"{quote(error.object)} is not valid Unicode, so a plan cannot name it: rename it"
            ) from None

    tasks = value.tasks if isinstance(value, Spec) else (value,) if isinstance(value, Task) else ()
    roots = (entry.node for task in tasks for entry in task.entries)
    graphs = dict.fromkeys(node for node in roots if type(node) is not Stored and not _is_inline(node))
    if not graphs:
        return _Document(1, table, encode(value))
    nodes, refs = flatten(graphs)
    tasks = tuple(_with_nodes(task, lambda node: refs[node] if node in graphs else node) for task in tasks)
    body = encode(replace(value, tasks=tasks) if isinstance(value, Spec) else tasks[0])
    return _Document(2, table, body, encode(nodes))


def _hash(value: object) -> str:
    return xxhash.xxh3_128_hexdigest(msgspec.json.encode(value))


def hash_of_url(url: str) -> str:
    return _hash(_document(ascii(url), portable=False))  # A local path need not be valid Unicode.


def _revisions(task: Task, document: _Document) -> Iterator[tuple[str, int]]:
    yield f"write {task.format}", writer_for(task.format).revision
    for codec in {blob.codec for blob in document.blobs if type(blob) is _EncodedBlob}:
        yield f"decode {codec}", REVISIONS.get(codec, 1)
    for node in walk(entry.node for entry in task.entries if type(entry.node) is not Stored):
        if type(node) is Map and (revision := operation(node.op).revision(node)) > 1:
            yield f"{node.op} {node.inputs[0].dtype} {node.dtype}", revision


def stamp_of(work: Task | Extra) -> Stamp:
    """What identifies the work. No limit and no other setting is part of it."""
    document = _document(work, portable=False)
    revisions = dict(_revisions(work, document)) if isinstance(work, Task) else {}
    versions = sorted((blob.size, blob.version) for blob in document.blobs if type(blob) is _FileBlob)
    return Stamp(_hash(document), {key: n for key, n in sorted(revisions.items()) if n > 1}, _hash(versions))


def dumps(spec: Spec, options: Options) -> str:
    stored = Raw(msgspec.json.encode({name: getattr(options, name) for name in STORED}))
    version = VERSION
    if all(crc.algorithm == "crc32" for crcs in spec.crcs.values() for crc in crcs):
        unnamed = {file: [astuple(crc)[:-1] for crc in crcs] for file, crcs in spec.crcs.items()}
        version, spec = _USUAL_VERSION, replace(spec, crcs=unnamed)
    document = replace(_document(spec, portable=True), ckptio_plan=version, options=stored)
    return msgspec.json.encode(document).decode()


def _blobs(document: _Document, storage: StorageOptions | None, limits: Limits) -> list[Blob]:
    blobs: list[Blob] = []
    folders: dict[str, Location] = {}
    if storage:
        urls = [blob.url for blob in document.blobs if isinstance(blob, _FileBlob)]
        storage = assign(storage, [msgspec.json.decode(document.body, type=_NamedSource).source], urls)

    def reopen(url: str, pin: FileVersion) -> File:
        place = Chain.parse(url).split()
        if place is None or url.startswith("http"):
            return locate(url, storage, limits).file(pin)
        folder, name = place
        if folder not in folders:  # one store serves all of a folder's shards, or all of an archive
            folders[folder] = locate(folder, storage, limits)
        return (folders[folder] / name).file(pin)

    for blob in document.blobs:
        if isinstance(blob, _FileBlob):
            blobs.append(reopen(blob.url, FileVersion(blob.size, blob.version)))
        elif isinstance(blob, _BytesBlob):
            blobs.append(Memory(blob.data))
        elif isinstance(source := blobs[blob.file], File):
            blobs.append(Encoded(source, blob.offset, blob.length, blob.size, blob.codec, blob.args))
        else:
            raise ValueError("an encoded blob does not name a file")
    return blobs


def loads(text: str | bytes, storage: StorageOptions | None) -> tuple[Spec, Options]:
    """The plan in the text. It makes no request: each file is pinned to the version there."""

    def revive(wanted: type, item: Any) -> object:
        if wanted is DType and isinstance(item, str):
            return as_dtype(item)
        if wanted is DType or type(item) is not int or not 0 <= item < len(blobs):
            raise ValueError("it names a dtype or a file that it does not have")
        return blobs[item]

    try:
        parts = msgspec.json.decode(text, type=dict[str, Raw])
        version = msgspec.json.decode(parts.get("ckptio_plan", b"null"), type=int)
        if not 1 <= version <= VERSION:
            raise PlanError(
                f"this plan has version {version}, and this ckptio reads up to version {VERSION}: upgrade it"
            )
        current = text if version >= _USUAL_VERSION else msgspec.json.encode(upgrade.plan(parts))
        document = msgspec.json.decode(current, type=_Document)
        stored = msgspec.json.decode(document.options, type=_StoredOptions)
        blobs = _blobs(document, storage, stored.limits)
        spec = msgspec.json.decode(document.body, type=Spec, dec_hook=revive)
        if document.nodes:
            nodes = unflatten(msgspec.json.decode(document.nodes, type=list[Node], dec_hook=revive))
            tasks = (_with_nodes(task, lambda node: resolve(node, nodes)) for task in spec.tasks)
            spec = replace(spec, tasks=tuple(tasks))
        check_spec(spec, stored.limits)
        return spec, Options().parse(msgspec.structs.asdict(stored))
    except (ValueError, IndexError, RecursionError, FormatError) as error:
        raise PlanError(f"this is not a ckptio plan, or it is damaged: {error}") from None
