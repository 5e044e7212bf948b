"""The outcome of a conversion."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from ckptio._core.errors import printable
from ckptio._core.html import card
from ckptio._core.notes import Note, views_of
from ckptio._core.sizes import counted, format_size

JobAction = Literal["write", "update", "keep", "refuse"]
# A missing file and a denial have names of their own, though they are a `StorageError` too.
_MAY_PASS = ("StorageError", "SourceChangedError", "WorkerDied", "Interrupted")


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of a conversion, or of a dry run.

    Args:
        source, dest: Their URLs, without credentials.
        status, action: What happened, and what was or would be done at the destination.
        error, error_type: For a bulk job that failed, the cause and the name of its class.
        retryable: For such a job, whether the fault is the store's or the run's, so that it may pass.
        files, copied: The URL of each file of the output, and the paths of those that were carried over.
        bytes, seconds: What this run wrote, and how long it took. In a dry run, the size of the whole output.
        quantized_share: The part of the dense model's bytes that was quantised, from 0 to 1, if any was.
        notes: What to know of the result. `codes`, `warnings`, `doubts` and `left_out` are views of them.
        would_write, would_delete: In a dry run, the bytes that are left to write and the files that would go.
        work_seconds, requests, retries, options: In a bulk run, the job's effort and its own options.

    >>> report = ckptio.convert("model", "out")
    >>> report.status, report.copied
    ('converted', ['config.json'])
    """

    source: str | None
    dest: str
    status: Literal["converted", "skipped", "failed", "planned"]
    action: JobAction | None = None
    error: str | None = None
    error_type: str | None = None
    files: list[str] = field(default_factory=list)
    copied: list[str] = field(default_factory=list)
    bytes: int = 0
    seconds: float = 0.0
    quantized_share: float | None = None
    notes: Sequence[Note] = field(default_factory=list)
    would_write: int | None = None
    would_delete: list[str] | None = None
    work_seconds: float | None = None
    requests: int | None = None
    retries: int | None = None
    options: dict[str, Any] = field(default_factory=dict)
    retryable: bool | None = field(init=False)
    codes: list[str] = field(init=False)
    warnings: list[str] = field(init=False)
    doubts: list[str] = field(init=False)
    left_out: dict[str, str] = field(init=False)

    def __post_init__(self) -> None:
        retryable = self.error_type in _MAY_PASS if self.error_type else None
        vars(self).update(views_of(self.notes), retryable=retryable)

    def _outcome(self) -> str:
        output = f"{counted(len(self.files), 'file')}, {format_size(self.bytes)}"
        return {
            "converted": f"{output} in {self.seconds:.1f} s",
            "skipped": "already done",
            "failed": self.error or "",
            "planned": output,
        }[self.status]

    def __repr__(self) -> str:
        job = f"{self.source or 'tensors'} -> {self.dest}"
        return printable(f"<Report {self.status} {job}: {self._outcome()}>")

    def _repr_html_(self) -> str:
        facts = {"from": self.source or "tensors", "to": self.dest, self.status: self._outcome()}
        rows = [[file.removeprefix(f"{self.dest}/")] for file in self.files]
        return card("Report", facts, ["file"], rows, self.notes)
