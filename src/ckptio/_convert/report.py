"""The outcome of a conversion."""

from dataclasses import dataclass, field
from typing import Literal

from ckptio._model.errors import printable
from ckptio._model.sizes import counted, format_size

JobAction = Literal["write", "update", "keep", "refuse"]


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of a conversion.

    Args:
        source, dest: Their URLs, without credentials.
        status, error: What happened, and for a job of `convert_many` that failed, why.
        files: The URL of each file of the output.
        bytes, seconds: What this run wrote, and how long it took.
        warnings, doubts: What to know of the result, and those of them that put it in question.
        copied, left_out: The repo's other files that were carried over, and why the rest were not.

    >>> report = ckptio.convert("model", "out")
    >>> report.status, report.copied
    ('converted', ['config.json'])
    """

    source: str | None
    dest: str
    status: Literal["converted", "skipped", "failed", "planned"]
    files: list[str] = field(default_factory=list)
    """The URL of each file of the output."""
    bytes: int = 0
    """Written by this run."""
    seconds: float = 0.0
    warnings: list[str] = field(default_factory=list)
    error: str | None = None
    copied: list[str] = field(default_factory=list)
    """The repo's other files that were carried over."""
    left_out: dict[str, str] = field(default_factory=dict)
    """Those that were not, each with the reason."""
    doubts: list[str] = field(default_factory=list)
    """Those of the `warnings` that put the result in question."""
    action: JobAction | None = None
    """What was done at the destination, or would be. None if the job ended before that was known."""
    error_type: str | None = None
    """The name of the error's class."""
    work_seconds: float | None = None
    """In a bulk run, the time that the job's steps took, without their waits for a worker."""
    requests: int | None = None
    """In a bulk run, those that the job made, of which `retries` repeated one that had failed."""
    retries: int | None = None
    would_write: int | None = None
    """In a bulk dry run, the bytes that are left to write."""
    would_delete: list[str] | None = None
    """In a bulk dry run, the files that would go, by their paths in the destination."""

    def _outcome(self) -> str:
        output = f"{counted(len(self.files), 'file')}, {format_size(self.bytes)}"
        return {
            "converted": f"{output} in {self.seconds:.1f} s",
            "skipped": "already done",
            "failed": self.error or "",
            "planned": output,
        }[self.status]

    def __repr__(self) -> str:
        return printable(
            f"<Report {self.status} {self.source or 'tensors'} -> {self.dest}: {self._outcome()}>"
        )

    def _repr_html_(self) -> str:
        from ckptio._explore.html import card

        facts = {"from": self.source or "tensors", "to": self.dest, self.status: self._outcome()}
        rows = [[file.removeprefix(f"{self.dest}/")] for file in self.files]
        return card("Report", facts, ["file"], rows, self.warnings, self.doubts)
