"""A conversion that is planned, and has moved no data yet."""

from functools import cached_property
from typing import Any

from ckptio._api.options import parsed, takes_options
from ckptio._convert.estimate import Estimate, estimate
from ckptio._convert.planner import Planned
from ckptio._convert.run import run_here
from ckptio._core.errors import error_prefix, printable
from ckptio._core.html import card
from ckptio._core.notes import Note, views_of, warn_of
from ckptio._core.options import MODES
from ckptio._core.progress import Progress
from ckptio._core.sizes import counted, format_size
from ckptio._records import plan_json
from ckptio._records.ledger import Ledger
from ckptio._records.report import Report
from ckptio._records.spec import Task
from ckptio._storage.store import check_relative
from ckptio._storage.urls import StorageOptions, locate

RUN_OPTIONS = (*MODES, "allow", "strict")


class Plan:
    """A conversion that is planned, and has moved no data. Get one from `ckptio.plan` or `Plan.from_json`.

    >>> plan = ckptio.plan("model", "out", max_shard_size="64KiB")
    >>> [task.file for task in plan.tasks], plan.copied
    (['model-00001-of-00002.safetensors', 'model-00002-of-00002.safetensors'], ['config.json'])
    """

    source: str | None
    dest: str
    tasks: tuple[Task, ...]
    """One for each output shard, with its `file`, `format`, tensor `names` and `nbytes`."""
    copied: list[str]
    notes: list[Note]
    """What to know of the result. The next four are views of them."""
    codes: list[str]
    warnings: list[str]
    doubts: list[str]
    left_out: dict[str, str]

    def __init__(self, planned: Planned) -> None:
        self._planned, spec = planned, planned.spec
        self.source, self.dest, self.tasks = spec.source, spec.dest, spec.tasks
        self.copied, self.notes = [extra.file for extra in spec.extras], list(spec.notes)
        vars(self).update(views_of(spec.notes))

    @cached_property
    def estimate(self) -> Estimate:
        """`read_bytes`, `write_bytes`, `copy_bytes` and `reads`, from headers alone."""
        return estimate(self._planned)

    def _summary(self) -> str:
        tensors, size = sum(len(task.entries) for task in self.tasks), sum(task.nbytes for task in self.tasks)
        files = counted(len(self.tasks), f"{self.tasks[0].format} file")
        return f"{counted(tensors, 'tensor')}, {format_size(size)} in {files}"

    def __repr__(self) -> str:
        return printable(f"<Plan {self.source or 'tensors'} -> {self.dest}: {self._summary()}>")

    def _repr_html_(self) -> str:
        facts = {"from": self.source or "tensors", "to": self.dest, "writes": self._summary()}
        facts |= {"carries over": counted(len(self.copied), "file")} if self.copied else {}
        rows = [[task.file, f"{len(task.entries):,}", format_size(task.nbytes)] for task in self.tasks]
        return card("Plan", facts, ["file", "tensors", "size"], rows, self.notes)

    @takes_options(RUN_OPTIONS)
    def run(self, *, progress: Progress = None, **options: Any) -> Report:
        """Write what is not yet written. `allow` and `strict` are the plan's, unless they are given here.

        Args:
            progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

        >>> plan = ckptio.plan("model", "out")
        >>> plan.run().status, plan.run().status
        ('converted', 'skipped')
        """
        settings = parsed(options, RUN_OPTIONS, self._planned.options)
        report = run_here(self._planned._replace(options=settings), progress)
        warn_of(report.notes)
        return report

    def to_json(self) -> str:
        """The plan as text, which is versioned and free of credentials.

        >>> "embed.weight" in ckptio.plan("model", "out").to_json()
        True
        """
        if not self._planned.ledger.folder.store.portable:
            raise plan_json.not_portable("a destination in memory, or with a password in its URL")
        return plan_json.dumps(self._planned.spec, self._planned.options)

    @classmethod
    def from_json(
        cls,
        text: str | bytes,
        *,
        source_options: StorageOptions | None = None,
        dest_options: StorageOptions | None = None,
    ) -> "Plan":
        """The plan that `to_json` gave as `text`. `source_options` and `dest_options` bring the credentials.

        >>> ckptio.Plan.from_json(ckptio.plan("model", "out").to_json()).run().status
        'converted'
        """
        spec, options = plan_json.loads(text, source_options)
        with error_prefix("the plan"):
            for file in spec.files:
                check_relative(file)
        return cls(Planned(spec, Ledger(locate(spec.folder, dest_options, options.limits)), options))
