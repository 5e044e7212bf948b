"""Reading stored files back, to check them against their receipts."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import xxhash

from ckptio._core.errors import NotFoundError, StorageError
from ckptio._core.nodes import Node, byte_range
from ckptio._core.sizes import MIB
from ckptio._records.records import Copied, Receipt
from ckptio._storage.store import File, FileVersion
from ckptio._stream.buffers import scratch
from ckptio._stream.crcs import Crcs
from ckptio._stream.pipeline import stream

MEMORY = 256 * MIB


class Mismatch(NamedTuple):
    text: str
    is_certain: bool = True
    """False if there was nothing to compare the bytes with."""


def data_of(nodes: Iterable[Node], memory: int = MEMORY, crcs: Crcs | None = None) -> Iterator[memoryview]:
    """The bytes of the nodes, one after another."""
    tensors = {str(number): node for number, node in enumerate(nodes)}
    with closing(stream(tensors, memory, 8 * MIB, allocator=scratch, crcs=crcs)) as filled:
        for parts, buffer in filled:
            yield buffer[parts[0].at : parts[-1].end]


def digest(nodes: Iterable[Node], memory: int = MEMORY) -> str:
    running = xxhash.xxh3_128()
    for data in data_of(nodes, memory):
        running.update(data)
    return running.hexdigest()


def matches(file: File, receipt: Receipt, memory: int = MEMORY) -> bool:
    """Whether the bytes that passed through us are still the same."""
    starts = [0, *(copy.at + copy.length for copy in receipt.copied)]
    stops = [*(copy.at for copy in receipt.copied), receipt.size]
    ranges = [byte_range(file, start, stop - start) for start, stop in zip(starts, stops)]
    return file.size == receipt.size and digest(ranges, memory) == receipt.xxh3


def _compare_copy(file: File, copy: Copied, memory: int) -> Iterator[Mismatch]:
    where = f"bytes {copy.at:,} to {copy.at + copy.length:,} of {file.url}"
    try:
        # A receipt is a stranger's text: it may not send us to another kind of store.
        if not (copy.source.startswith("s3://") and file.url.startswith("s3://")):
            raise StorageError("the file is no longer in the store that holds its source")
        version = FileVersion(copy.source_size, copy.source_version)
        source = file.store.new_file(copy.source.removeprefix("s3://"), version)
        expected = digest([byte_range(source, copy.source_offset, copy.length)], memory)
    except StorageError as error:
        yield Mismatch(f"{where} were copied by the store from {copy.source}: {error}", is_certain=False)
        return
    if digest([byte_range(file, copy.at, copy.length)], memory) != expected:
        yield Mismatch(f"{where} differ from {copy.source}, from which they were copied")


def mismatches(
    file: File, receipt: Receipt, *, deep: bool = True, memory: int = MEMORY
) -> Iterator[Mismatch]:
    """How the file differs from its receipt. Without `deep`, only its size is compared."""
    try:
        size = file.size
    except NotFoundError:
        yield Mismatch(f"{file.url} was written with the weights, and is missing")
        return
    if size != receipt.size:
        yield Mismatch(f"{file.url} has {size:,} bytes, and its receipt says {receipt.size:,}")
    elif deep and not matches(file, receipt, memory):
        yield Mismatch(f"{file.url} does not match the checksum in its receipt: delete it, and convert again")
    elif deep:
        for copy in receipt.copied:
            yield from _compare_copy(file, copy, memory)


def holds(file: File, receipt: Receipt) -> bool:
    """Whether the file is surely the one in the receipt. It is read only if its version is another."""
    return receipt.has_version_of(file.pin) or not any(mismatches(file, receipt))
