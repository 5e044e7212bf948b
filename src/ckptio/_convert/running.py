"""Running a whole conversion in this process. A bulk run spreads the same three steps over its workers."""

from collections.abc import Callable

from msgspec.structs import replace

from ckptio._convert.execution import Execution
from ckptio._convert.read_back import read_back
from ckptio._convert.records import Receipt
from ckptio._convert.report import Report
from ckptio._convert.shard import Supplier, write_shard
from ckptio._convert.spec import Spec, Task
from ckptio._storage.store import Location
from ckptio._storage.workers import parallel_map
from ckptio._stream.budget import shards_at_once
from ckptio._stream.progress import Progress, metered


def run_here(
    spec: Spec,
    folder: Location,
    *,
    overwrite: bool,
    progress: Progress,
    update: bool = False,
    verify: bool = False,
    supplier_for: Callable[[Task], Supplier] | None = None,
) -> Report:
    """`supplier_for` gives a shard's data where that comes from the caller, and so one shard at a time."""
    execution = Execution(
        spec, folder, overwrite=overwrite, update=update, verify=verify, streamed=supplier_for is not None
    )
    tasks = execution.begin()
    most = 1 if supplier_for else len(tasks)
    threads, memory = shards_at_once(spec.settings.memory, most, remote=folder.store.remote)
    settings = replace(spec.settings, memory=memory)
    label = "writing" if supplier_for else "converting"
    with metered(progress if tasks else False, label, sum(task.nbytes for task in tasks)) as meter:

        def write(task: Task) -> Receipt:
            supplier = supplier_for(task) if supplier_for else None
            crcs = spec.crcs.get(task.file, ())
            receipt = write_shard(task, crcs, folder, settings, execution.lease, meter, supplier)
            if verify:
                read_back(folder / task.file, receipt, memory)
            return receipt

        receipts = parallel_map(write, tasks, threads)
    return execution.finish({task.file: receipt for task, receipt in zip(tasks, receipts)})
