"""What a plan will read and write, from headers alone."""

from typing import NamedTuple

from ckptio._convert.copies import Copy, size_of
from ckptio._convert.planner import Planned
from ckptio._convert.shard import budget_of, segments_of
from ckptio._formats.base import Entry
from ckptio._stream.budget import WINDOW_BYTES, shards_at_once
from ckptio._stream.costs import Costs


class Estimate(NamedTuple):
    read_bytes: int
    """Fetched by this client, re-reading included."""
    write_bytes: int
    """The size of the output."""
    copy_bytes: int
    """The part of the output that the store copies by itself."""
    reads: int


def file_sizes(planned: Planned) -> dict[str, int]:
    """The size of each file of the output. Where a format's size depends on the data, that of the tensors."""
    spec, ledger, options = planned
    shards = {task.file: sum(map(size_of, segments_of(task, ledger.folder, options))) for task in spec.tasks}
    return shards | {extra.file: extra.content.nbytes for extra in spec.small_files}


def estimate(planned: Planned) -> Estimate:
    spec, ledger, options = planned
    read, copied, reads = sum(extra.content.nbytes for extra in spec.extras), 0, len(spec.extras)
    written, costs = sum(extra.content.nbytes for extra in spec.small_files), Costs(WINDOW_BYTES)
    _, memory = shards_at_once(options.memory, len(spec.tasks), remote=ledger.folder.store.remote)
    for task in spec.tasks:
        segments = segments_of(task, ledger.folder, options)
        tensors = {each.name: each.node for each in segments if isinstance(each, Entry)}
        task_bytes, task_reads = costs.of(tensors, budget_of(task, ledger.folder, memory).reading)
        read, reads, written = read + task_bytes, reads + task_reads, written + sum(map(size_of, segments))
        copied += sum(each.length for each in segments if isinstance(each, Copy))
    return Estimate(read, written, copied, reads)
