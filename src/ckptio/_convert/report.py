"""The outcome of a conversion."""

from dataclasses import dataclass, field
from typing import Literal

from ckptio._model.errors import printable
from ckptio._model.sizes import counted, format_size


@dataclass(frozen=True, kw_only=True)
class Report:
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

    def __repr__(self) -> str:
        outcome = {
            "converted": f"{counted(len(self.files), 'file')}, {format_size(self.bytes)} in {self.seconds:.1f} s",
            "skipped": "already done",
            "failed": self.error,
            "planned": f"{counted(len(self.files), 'file')}, {format_size(self.bytes)}",
        }[self.status]
        return printable(f"<Report {self.status} {self.source or 'tensors'} -> {self.dest}: {outcome}>")
