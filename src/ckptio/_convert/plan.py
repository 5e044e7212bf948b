"""A conversion that is decided, and has moved no data yet."""

from functools import cached_property

from ckptio._convert import plan_json
from ckptio._convert.copies import Copy, size_of
from ckptio._convert.extras import indexes_of
from ckptio._convert.report import Report
from ckptio._convert.running import run_here
from ckptio._convert.shard import budget_of, segments_of
from ckptio._convert.spec import Estimate, Spec, Task, writer_for
from ckptio._formats.base import Entry, StreamWriter
from ckptio._model.doubts import warn_all
from ckptio._model.errors import error_prefix, printable
from ckptio._model.sizes import counted, format_size
from ckptio._storage.store import Location, check_relative
from ckptio._storage.urls import Options, locate
from ckptio._stream.budget import WINDOW_BYTES, shards_at_once
from ckptio._stream.pipeline import cost
from ckptio._stream.progress import Progress


class Plan:
    """A conversion that is decided, and has moved no data. Get one from `ckptio.plan` or `Plan.from_json`.

    >>> plan = ckptio.plan("model", "out", max_shard_size="64KiB")
    >>> [task.file for task in plan.tasks], plan.copied
    (['model-00001-of-00002.safetensors', 'model-00002-of-00002.safetensors'], ['config.json'])
    """

    def __init__(self, spec: Spec, folder: Location) -> None:
        self._spec, self._folder = spec, folder

    @property
    def source(self) -> str | None:
        return self._spec.source

    @property
    def dest(self) -> str:
        return self._spec.dest

    @property
    def tasks(self) -> tuple[Task, ...]:
        """One for each output shard, with its `file`, `format`, tensor `names` and `nbytes`."""
        return self._spec.tasks

    @property
    def warnings(self) -> list[str]:
        return list(self._spec.warnings)

    @property
    def doubts(self) -> list[str]:
        """Those of the `warnings` that put the result in question."""
        return list(self._spec.doubts)

    @property
    def copied(self) -> list[str]:
        return [extra.file for extra in self._spec.extras]

    @property
    def left_out(self) -> dict[str, str]:
        return dict(self._spec.left_out)

    @cached_property
    def estimate(self) -> Estimate:
        """`read_bytes`, `write_bytes`, `copy_bytes` and `reads`, from headers alone."""
        spec = self._spec
        read = sum(extra.content.nbytes for extra in spec.extras)
        written = read + sum(index.content.nbytes for index in indexes_of(spec))
        copied, reads = 0, len(spec.extras)
        _, memory = shards_at_once(spec.settings.memory, len(spec.tasks), remote=self._folder.store.remote)
        for task in spec.tasks:
            writer = writer_for(task.format)
            segments = segments_of(task, self._folder, spec.settings) or ()
            if isinstance(writer, StreamWriter):
                segments = writer.stored(task.shard)
            tensors = {each.name: each.node for each in segments if isinstance(each, Entry)}
            task_bytes, task_reads = cost(
                tensors, budget_of(task, self._folder, memory).reading, WINDOW_BYTES
            )
            read, reads, written = (
                read + task_bytes,
                reads + task_reads,
                written + sum(map(size_of, segments)),
            )
            copied += sum(each.length for each in segments if isinstance(each, Copy))
        return Estimate(read, written, copied, reads)

    def _summary(self) -> str:
        tensors, size = sum(len(task.entries) for task in self.tasks), sum(task.nbytes for task in self.tasks)
        files = counted(len(self.tasks), f"{self.tasks[0].format} file")
        return f"{counted(tensors, 'tensor')}, {format_size(size)} in {files}"

    def __repr__(self) -> str:
        return printable(f"<Plan {self.source or 'tensors'} -> {self.dest}: {self._summary()}>")

    def _repr_html_(self) -> str:
        from ckptio._explore.html import card

        facts = {"from": self.source or "tensors", "to": self.dest, "writes": self._summary()}
        facts |= {"carries over": counted(len(self.copied), "file")} if self.copied else {}
        rows = [[task.file, f"{len(task.entries):,}", format_size(task.nbytes)] for task in self.tasks]
        return card("Plan", facts, ["file", "tensors", "size"], rows, self.warnings, self.doubts)

    def run(self, *, overwrite: bool = False, update: bool = False, progress: Progress = None) -> Report:
        """Write what is not yet written.

        Args:
            overwrite: Replace whatever else is at the destination.
            update: Replace only what ckptio itself wrote there, from another source or with other options.
            progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

        >>> plan = ckptio.plan("model", "out")
        >>> plan.run().status, plan.run().status
        ('converted', 'skipped')
        """
        report = run_here(self._spec, self._folder, overwrite=overwrite, update=update, progress=progress)
        warn_all(report.warnings, report.doubts)
        return report

    def _check_portable(self) -> None:
        if not self._folder.store.portable:
            raise plan_json.not_portable("a destination in memory, or with a password in its URL")

    def to_json(self) -> str:
        """The plan as text, which is versioned and free of credentials.

        >>> "embed.weight" in ckptio.plan("model", "out").to_json()
        True
        """
        self._check_portable()
        return plan_json.dumps(self._spec)

    @classmethod
    def from_json(
        cls, text: str | bytes, *, source_options: Options | None = None, dest_options: Options | None = None
    ) -> "Plan":
        """The plan that `to_json` gave as `text`. `source_options` and `dest_options` bring the credentials.

        >>> ckptio.Plan.from_json(ckptio.plan("model", "out").to_json()).run().status
        'converted'
        """
        spec = plan_json.loads(text, Spec, source_options)
        with error_prefix("the plan"):
            for file in spec.files:
                check_relative(file)
        return cls(spec, locate(spec.folder, dest_options, spec.settings.limits))


def unpack(plan: Plan) -> tuple[Spec, Location]:
    """What a plan holds, for the packages that run its steps in other processes."""
    return plan._spec, plan._folder
