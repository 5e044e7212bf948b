"""Reading whole tensors, with no bound on memory."""

from collections.abc import Generator, Mapping

from ckptio._model.batching import batched
from ckptio._model.nodes import Node
from ckptio._model.sizes import MIB
from ckptio._storage.workers import Workers, check_cancelled, gather, parallel_map
from ckptio._stream import tuning
from ckptio._stream.pipeline import Filled, placed, tasks_to_fill
from ckptio._stream.windows import pack
from ckptio._stream.work import Session, Work, unit_count

# Small tensors share a buffer of this size, so that they cost one allocation and one read.
_ARENA_BYTES = 4 * MIB


def load(tensors: Mapping[str, Node]) -> Generator[Filled, None, None]:
    """The tensors in order, each whole and aligned."""
    threads, long_read = tuning.for_loading(list(tensors.values()))
    session = Session(long_read)
    with Workers(threads) as workers:
        reading = []
        # One read can fill a group of neighbours, though each keeps its own buffer.
        for group in batched(pack(tensors.items(), _ARENA_BYTES, align=64, whole=True), long_read):
            windows = [(window, placed(window)) for window in group]
            reading.append((windows, [workers.submit(task.run) for task in tasks_to_fill(windows, session)]))
        while reading:
            windows, futures = reading.pop(0)
            gather(futures)
            for window, buffer in windows:
                check_cancelled()
                yield window.parts, buffer


def read_into(name: str, node: Node, buffer: memoryview) -> None:
    threads, long_read = tuning.for_loading([node])
    work = Work(Session(long_read))
    work.add(name, node, 0, unit_count(node), buffer)
    parallel_map(lambda task: task.run(), work.tasks(), threads)
