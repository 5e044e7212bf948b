"""Reading stored files back, to check them against their receipts."""

from collections.abc import Iterable, Iterator
from contextlib import closing

import xxhash

from ckptio._convert.records import Receipt
from ckptio._model.blobs import Blob
from ckptio._model.dtypes import UINT8
from ckptio._model.nodes import Node, Stored
from ckptio._model.sizes import MIB
from ckptio._storage.store import File
from ckptio._stream.buffers import scratch
from ckptio._stream.crcs import Crcs
from ckptio._stream.pipeline import stream

MEMORY = 256 * MIB


def byte_range(blob: Blob, offset: int, length: int) -> Stored:
    return Stored(UINT8, (length,), blob, offset)


def data_of(nodes: Iterable[Node], memory: int = MEMORY, crcs: Crcs | None = None) -> Iterator[memoryview]:
    """Their bytes, one after another."""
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
