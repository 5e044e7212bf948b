"""The first format: one table, whose first entry lists the tensors and whose others hold their slices."""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod
from operator import attrgetter

from ckptio._core.blobs import Encoded, Source
from ckptio._core.errors import FormatError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, Deferred, Node, Stored, Tile, byte_range, source_of
from ckptio._core.sizes import KIB
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._formats.base import Contents
from ckptio._formats.protobuf import BYTES, Field, Walker, parse
from ckptio._formats.tally import Tally
from ckptio._formats.tensorflow.table import Block, SortedTable, beside, damaged, entries, key_tally, unmasked
from ckptio._formats.tensorflow.tensors import Catalog, Described, slice_of

# Field numbers of saved_tensor_slice.proto.
_META, _TENSOR, _NAME, _SHAPE, _DTYPE, _SLICES = 1, 1, 1, 2, 3, 4
_SAVED_SLICE, _VALUES = 2, 3
# The field of a TensorProto that has each dtype's values. Narrow integers share that of int32.
_FIXED_FIELDS = {"float32": 5, "float64": 6, "complex64": 9, "complex128": 12}
_VARINT_FIELDS = {"int64": 10, "bool": 11, "float16": 13, "bfloat16": 13, "uint32": 16, "uint64": 17}
_INT32_FIELD = 7

_SHARD = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})", re.DOTALL)
_TAIL_BYTES, _BLOCK_BYTES = 64 * KIB, 256 * KIB


def _shards(source: Source) -> Iterator[Source]:
    """Each file of the save. One that was sharded may have the slices of a tensor in several."""
    if not (match := _SHARD.fullmatch(source.name)) or int(match[2]) < 2:
        yield source
        return
    for number in range(int(match[2])):
        if (shard := beside(source, name := f"{match[1]}-{number:05}-of-{match[2]}")) is None:
            raise FormatError(f"the shard {quote(name)} is missing. Download or copy it too")
        yield shard


def _listed(source: Source, table: SortedTable, limits: Limits) -> list[bytes]:
    """The description of each tensor, from the first entry."""
    first, walker = table.blocks[0], Walker(source, limits)
    key, start, stop = next(entries(walker.read, first.offset, first.stop, key_tally(limits)), (None, 0, 0))
    if key != b"":
        raise damaged("it has no list of its tensors")
    # A block is closed only after the value that fills it, which may be a huge tensor.
    if first.stop - stop <= _BLOCK_BYTES:
        value = table.content(first)[start - first.offset : stop - first.offset]
    else:
        value = walker.content(Field(0, BYTES, start, stop))
    return parse(b"".join(parse(value)[1].get(_META, ())))[1].get(_TENSOR, [])


def _checksums(source: Source, blocks: Sequence[Block]) -> list[Checksum]:
    stored = source.read_many([(block.stop + 1, 4) for block in blocks])
    crcs = (unmasked(int.from_bytes(crc, "little")) for crc in stored)
    return [
        Checksum(block.label, byte_range(source, block.offset, block.size + 1), crc, "crc32c")
        for block, crc in zip(blocks, crcs)
    ]


def _checksums_of(blocks: Sequence[Block], tensors: Sequence[Stored]) -> list[Checksum]:
    """The CRCs of the blocks that hold these tensors, which are of one file."""
    source = source_of(tensors[0])
    assert source is not None
    offsets = (each.blob.offset if isinstance(each.blob, Encoded) else each.offset for each in tensors)
    used = {bisect_right(blocks, offset, key=attrgetter("offset")) - 1 for offset in offsets}
    return _checksums(source, [blocks[number] for number in sorted(used)])


def read(source: Source, limits: Limits) -> Contents:
    catalog, keys = Catalog(limits), key_tally(limits)
    slices = Tally(limits, "max_file_tensors", "the number of tensors")
    tiles: dict[str, tuple[Described, list[Tile]]] = {}
    blocks: dict[Source, list[Block]] = {}

    def add(shard: Source, table: SortedTable, message: bytes) -> None:
        numbers, parts = parse(message)
        key = parts.get(_NAME, [b""])[-1]
        slices.add(max(1, len(parts.get(_SLICES, ()))))
        if (tensor := catalog.describe(key, numbers.get(_DTYPE, 0), parts.get(_SHAPE, ()))) is None:
            return
        known, found = tiles.setdefault(tensor.name, (tensor, []))
        if known != tensor:
            raise damaged(f"tensor {quote(tensor.name)} has two dtypes or shapes")
        for part in map(partial(slice_of, key, tensor), parts.get(_SLICES, ())):
            keys.add(len(part.key))
            number = bisect_left(table.last_keys, part.key)
            # Each value takes at least a byte.
            if number == len(table.blocks) or prod(part.shape) > table.blocks[number].size:
                raise damaged(f"the values of tensor {quote(tensor.name)} are missing")
            args = (*table.blocks[number], part.key.hex(), tensor.name)
            found.append(Tile(part.origin, Deferred(tensor.dtype, part.shape, "tensorflow", shard, args)))

    for shard in _shards(source):
        with error_prefix(shard.url):
            table = SortedTable(shard, limits, _TAIL_BYTES)
            blocks[shard], shard.checksums_of = table.blocks, partial(_checksums_of, table.blocks)
            for message in _listed(shard, table, limits):
                add(shard, table, message)
    contents = catalog.contents
    contents.tensors = catalog.joined(tiles)
    contents.checksums = lambda: [each for shard in blocks for each in _checksums(shard, blocks[shard])]
    contents.data_files = [shard for shard in blocks if shard is not source]
    return contents


def _values(walker: Walker, entry: Field, node: Deferred) -> Stored:
    number = _FIXED_FIELDS.get(node.dtype) or _VARINT_FIELDS.get(node.dtype, _INT32_FIELD)
    runs = [
        run
        for saved in walker.within(entry, _SAVED_SLICE)
        for values in walker.within(saved, _VALUES)
        for run in walker.within(values, number)
    ]
    with error_prefix(f"tensor {quote(str(node.args[3]))}"):
        return walker.array(runs, node.dtype, node.shape, is_varint=node.dtype not in _FIXED_FIELDS)


def _locate_in_block(limits: Limits, nodes: Sequence[Deferred]) -> dict[Deferred, Node]:
    """Hop from entry to entry, as far as the last that is wanted."""
    walker, block = Walker(nodes[0].source, limits), Block(*map(int, nodes[0].args[:2]))
    coming = entries(walker.read, block.offset, block.stop, key_tally(limits))
    found: dict[Deferred, Node] = {}
    key, start, stop = b"", 0, 0
    for node in sorted(nodes, key=lambda node: str(node.args[2])):
        wanted = bytes.fromhex(str(node.args[2]))
        while key < wanted:
            key, start, stop = next(coming, (b"\xff", 0, 0))
        if key != wanted:
            raise damaged(f"the values of tensor {quote(str(node.args[3]))} are missing")
        found[node] = _values(walker, Field(0, BYTES, start, stop), node)
    return found


def locate(nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
    by_block = defaultdict(list)
    for node in nodes:
        by_block[node.args[0]].append(node)
    threads = HEADER_THREADS if nodes[0].source.remote else 1
    found: dict[Deferred, Node] = {}
    for located in parallel_map(partial(_locate_in_block, limits), by_block.values(), threads):
        found |= located
    return [found[node] for node in nodes]
