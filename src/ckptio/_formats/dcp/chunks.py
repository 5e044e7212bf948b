"""Where a chunk's data is. Each chunk is a whole `torch.save` zip of one tensor, perhaps compressed.

The zip is read from its front, with no use of its directory: that takes one small read, and suits
a compressed range, which can only be read forward.
"""

import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckptio._archives import zip_records as records
from ckptio._core.blobs import Blob, Encoded, Source
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Checksum, Deferred, Node, Stored, byte_range, leaves
from ckptio._core.sizes import KIB, MIB
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._formats.base import check_data_file
from ckptio._formats.pickle.machine import Machine, Truncated
from ckptio._formats.torch.inner import read_inner
from ckptio._formats.torch.storages import Saved, sizes_by_key
from ckptio._formats.torch.walk import contents_of
from ckptio._stream.codecs.arrow_io import decompress_stream
from ckptio._stream.codecs.decoders import decode

_FIRST_TRY, _SECOND_TRY = 2 * KIB, 256 * KIB
_CHUNKS_AT_ONCE = 256
_DESCRIPTOR = struct.Struct("<4sII")
_ZSTD_BLOCK = 129 * KIB  # it is decoded only once all of it is there
_ZSTD_CEILING = 32 * KIB + 1  # four bytes can repeat one byte 128 Ki times

Range = tuple[Source, int, int, str]
"""A file, an offset, a length, and the codec if any."""


class Located(NamedTuple):
    node: Node
    storage: Stored
    """All the bytes of the zip member that holds the data."""


def _range(node: Deferred) -> tuple[int, int, str]:
    offset, length, codec = node.args
    return int(offset), int(length), str(codec)


def _fronts(nodes: Sequence[Deferred], most: int) -> list[bytes]:
    """The first `most` bytes of each chunk's zip."""
    source, ranges = nodes[0].source, [_range(node) for node in nodes]
    check_data_file(source, max(offset + length for offset, length, _ in ranges), "metadata")
    wanted = [(at, min(length, most + (_ZSTD_BLOCK if codec else 0))) for at, length, codec in ranges]
    return [
        _decompressed(data, most) if codec else data
        for data, (_, _, codec) in zip(source.read_many(wanted), ranges)
    ]


def _decompressed(data: bytes, most: int) -> bytes:
    return next(decompress_stream("zstd", iter([data]), most), b"")


def _members(front: bytes, at: int, prefix: bytes) -> Iterator[tuple[bytes, int]]:
    """The name and data offset of each member from `at` on. Those before the storage hold only short text."""
    while (at := front.find(records.LOCAL_MAGIC, at)) >= 0:
        header = front[at : at + KIB]
        start, name = records.data_start(header), records.local_name(header)
        if start is not None and at + start <= len(front) and name.startswith(prefix):
            yield name.removeprefix(prefix), at + start
        at += len(records.LOCAL_MAGIC)


def _parse(node: Deferred, front: bytes, limits: Limits) -> Located | None:
    """Locate a chunk's data from the `front` of its zip; or None, if that does not reach the data."""
    offset, length, codec = _range(node)
    start, first = records.data_start(front), records.local_name(front)
    if start is None or not first.endswith(b"data.pkl"):
        raise FormatError("it is not what torch.save writes: the file is damaged, or is from another save")
    machine = Machine(limits, node.source)
    try:
        loaded = machine.load(front, start)
    except Truncated:
        return None
    sizes = sizes_by_key([reference.id for reference in loaded.references])
    if len(sizes) != 1:
        raise UnsupportedError("it is not one dense tensor. Leave its tensor out with --exclude")
    (key, size), big_endian = sizes.popitem(), False
    for name, at in _members(front, start + loaded.length, first.removesuffix(b"data.pkl")):
        if name == b"byteorder":
            big_endian = front.startswith(b"big", at)
        elif name.startswith(b"data/"):
            break
    else:
        return None
    if at + size > length * (_ZSTD_CEILING if codec else 1):
        raise FormatError(f"its {length:,} bytes cannot hold the {size:,} of its tensor: the file is damaged")
    blob: Blob = Encoded(node.source, offset, length, at + size, codec) if codec else node.source
    place = blob, at if codec else offset + at, size
    saved = Saved(loaded.value, machine, {key: place}, big_endian=big_endian)
    found = contents_of(saved).tensors.get("tensor")
    if found is None or (found.dtype, found.shape) != (node.dtype, node.shape):
        raise FormatError(
            f"it is not the {node.dtype} tensor of shape {node.shape} that the metadata describes"
        )
    return Located(found, byte_range(*place))


def locate(nodes: Sequence[Deferred], limits: Limits) -> Iterator[Located]:
    """Find the data of some chunks of one file."""
    for first in range(0, len(nodes), _CHUNKS_AT_ONCE):
        batch = nodes[first : first + _CHUNKS_AT_ONCE]
        with error_prefix(batch[0].source.url):
            fronts = _fronts(batch, _FIRST_TRY)
            found = [_locate_one(node, front, limits) for node, front in zip(batch, fronts)]
        yield from found


def _locate_one(node: Deferred, front: bytes, limits: Limits) -> Located:
    with error_prefix(f"the chunk at byte {node.args[0]:,}"):
        found = _parse(node, front, limits) or _parse(node, _fronts([node], _SECOND_TRY)[0], limits)
        if found is None:
            raise FormatError("it ends before its data: the file is damaged")
        return found


def _by_file(tensors: Mapping[str, Node]) -> dict[Source, dict[Deferred, str]]:
    """Each file's chunks, with the names of their tensors."""
    by_file: dict[Source, dict[Deferred, str]] = {}
    for name, tensor in tensors.items():
        for leaf in leaves(tensor):
            if isinstance(leaf, Deferred):
                by_file.setdefault(leaf.source, {})[leaf] = name
    return by_file


def read_pickles(tensors: Mapping[str, Node], metadata: Source) -> None:
    """Record what the chunks import. Locating a chunk reads its pickle."""

    def read(file: Source) -> None:
        located = getattr(file, "located", ())
        list(locate([chunk for chunk in by_file[file] if chunk not in located], file.limits))

    by_file = _by_file(tensors)
    parallel_map(read, by_file, HEADER_THREADS if metadata.remote else 1)


def read_values(ranges: Sequence[Range], metadata: Source) -> None:
    """The same for the values that are not tensors. Each is a file of `torch.save` too."""
    limits = metadata.limits

    def read(where: Range) -> None:
        file, offset, length, codec = where
        check_data_file(file, offset + length, "metadata")
        if not codec:
            return read_inner(file, offset, length, metadata)
        limits.check("max_pickle_bytes", length, "the size of the pickle")
        data = _decompressed(file.read(offset, length), min(length * _ZSTD_CEILING, limits.max_pickle_bytes))
        return read_inner(data, 0, len(data), metadata)

    parallel_map(read, ranges, HEADER_THREADS if metadata.remote and not ranges[0][3] else 1)


def checksums(tensors: Mapping[str, Node], limits: Limits) -> list[Checksum]:
    """The CRC of each chunk, from the descriptor that follows its data."""
    found = []
    for source, names in _by_file(tensors).items():
        for name, (_, storage) in zip(names.values(), locate(list(names), limits)):
            descriptor = _after(source, storage)
            if descriptor.startswith(records.DESCRIPTOR_MAGIC) and any(descriptor[4:]):
                crc32 = int.from_bytes(descriptor[4:], "little")
                found.append(Checksum(f"a chunk of {quote(name)} in {source.url}", storage, crc32))
    return found


def checksums_of(chunks: Sequence[Stored]) -> list[Checksum]:
    """The CRCs of located chunks that end their storage. Compressed ones would cost a pass, and get none."""
    plain = [each for each in chunks if isinstance(each.blob, Source) and each.strides is None]
    if not plain or not isinstance(source := plain[0].blob, Source):
        return []
    plain = [each for each in plain if each.offset + each.nbytes + _DESCRIPTOR.size <= source.size]
    descriptors = source.read_many([(each.offset + each.nbytes, _DESCRIPTOR.size) for each in plain])
    return [
        Checksum(f"the chunk at byte {each.offset:,}", byte_range(source, each.offset, size), crc32)
        for each, (magic, crc32, size) in zip(plain, map(_DESCRIPTOR.unpack, descriptors))
        if magic == records.DESCRIPTOR_MAGIC and crc32 and size == each.nbytes
    ]


def _after(source: Source, storage: Stored) -> bytes:
    """The eight bytes that follow a storage."""
    blob = storage.blob
    if not isinstance(blob, Encoded):
        return source.read(storage.offset + storage.nbytes, 8)
    last, stop = b"", blob.offset + blob.length
    encoded = (source.read(at, min(MIB, stop - at)) for at in range(blob.offset, stop, MIB))
    for piece in decode(Encoded(source, blob.offset, blob.length, blob.size + 8, blob.codec), encoded):
        last = (last + piece[-8:])[-8:]
    return last
