"""How the `memory` that a user gives is divided. No other module takes a fraction of it.

The budget covers tensor data, and not the interpreter, the libraries or the catalog.
"""

from typing import NamedTuple

from ckptio._core.sizes import GIB, KIB, MIB
from ckptio._core.workers import CORES
from ckptio._stream.tuning import Tuning

WINDOW_BYTES = 8 * MIB
MOST_ENCODED_AHEAD = 128 * MIB
_LEAST_SHARD_MEMORY = 128 * MIB
# The most that the temporaries of one measured element take, which is for a complex number.
_MEASURING_BYTES = 64


class ComputingBudget(NamedTuple):
    """The memory for computed tensors, whose inputs need room of their own."""

    slab: int
    """The inputs that one task reads, unless they cannot be cut that small."""
    strip: int
    """The intermediate results that it holds at a time."""
    pending: int
    """The inputs of all tasks that are planned and not finished."""
    shared: int
    """The small inputs of a tensor that all its slabs need, such as an adapter's matrices."""
    most: int
    """Work that cannot be cut to this size is refused."""

    @classmethod
    def of(cls, memory: int) -> "ComputingBudget":
        # A tiny budget sets the size of the windows, but is no reason to refuse what any machine can do.
        return cls(
            min(8 * MIB, max(64 * KIB, memory // 4)),
            min(4 * MIB, max(64 * KIB, memory // 8)),
            memory // 2,
            memory // 4,
            max(memory, 64 * MIB),
        )


LOADING = ComputingBudget.of(512 * MIB)._replace(most=GIB << 20)
"""For reading whole tensors, where the caller has set no bound."""


class StreamingBudget(NamedTuple):
    """The memory for a stream, whose consumer holds one window while others are read."""

    window: int
    """The most that is handed out at a time."""
    read: int
    """Smaller windows are read together, up to this size."""
    wide_window: int
    """The same for a transpose and its like, of which each read costs a pass over the source."""
    ahead: int
    threads: int

    @classmethod
    def of(cls, memory: int, wanted_window: int, tuned: Tuning) -> "StreamingBudget":
        window = max(1, min(wanted_window, memory // 4))
        read = max(window, min(tuned.part, memory // 8))
        ahead = min(memory - read, max(tuned.ahead, 2 * read))
        # Each thread may hold scratch memory of its own.
        threads = max(2, min(tuned.threads, memory // min(read, tuned.scratch) // 2))
        return cls(window, read, memory // 3, ahead, threads)


class DecodingBudget(NamedTuple):
    """The memory for the compressed chunks that a stream is in the middle of."""

    decoders: int
    """Chunks whose decoders do not fit go to a temporary file."""
    ahead: int
    """The undecoded bytes of remote files."""

    @classmethod
    def of(cls, memory: int) -> "DecodingBudget":
        rest = memory - 4 * WINDOW_BYTES  # The windows and the decoders at work need that much.
        return cls(max(8 * MIB, rest // 3), min(MOST_ENCODED_AHEAD, max(4 * MIB, rest // 6)))


class Writing(NamedTuple):
    """The memory for writing one output file."""

    reading: int
    upload: int
    """The parts in flight. The allocator may hold back as much again."""
    reordering: int
    """The chunks that `ckptio.write` gets before their turn. More go to a temporary file."""

    @classmethod
    def of(cls, memory: int, *, remote: bool, writer: int = 0) -> "Writing":
        """Divide `memory`, of which the format's encoder needs `writer` bytes for itself."""
        return cls(memory // 3 if remote else max(memory // 3, memory - writer), memory // 3, memory // 4)


def shards_at_once(memory: int, shards: int, *, remote: bool) -> tuple[int, int]:
    """How many shards to write together, so that their waits overlap, and each one's memory."""
    most = 4 if remote else max(2, CORES // 2)
    count = max(1, min(shards, most, memory // _LEAST_SHARD_MEMORY))
    return count, memory // count


class MeasuringBudget(NamedTuple):
    """The memory for statistics, in eighths: three to read, two being measured, two of scratch, one spare."""

    reading: int
    window: int
    strip: int
    """In elements: few enough to stay in a core's cache, and enough to hide Python's overhead."""
    threads: int

    @classmethod
    def of(cls, memory: int, streams: int) -> "MeasuringBudget":
        each = memory // streams
        window = max(1, min(WINDOW_BYTES, each // 16))
        strip = max(256, min(1 << 17, each // 4 // _MEASURING_BYTES))
        threads = each // 4 // max(window, strip * _MEASURING_BYTES)
        return cls(max(1, each * 3 // 8), window, strip, max(1, min(CORES, threads)))


def pinned_ring(memory: int, nbytes: int, tuned: Tuning) -> tuple[int, int]:
    """The size and the number of the buffers on the way to a GPU."""
    size = max(1024, min(16 * MIB, memory // 4, nbytes))
    return size, max(3, min(memory * 3 // 4, tuned.ahead + 2 * size) // size)


def bulk_step_memory(nbytes: int) -> int:
    """The memory that a step asks of its worker. With less, a small shard would take many small requests."""
    return min(_LEAST_SHARD_MEMORY, max(WINDOW_BYTES, 3 * nbytes))


def shares(memory: int, wanted: list[int]) -> list[int]:
    """Divide all of a worker's memory among the steps that it runs together, by what each wants."""
    return [memory * each // sum(wanted) for each in wanted]
