"""The outcome of a bulk run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptio._core.notes import Note, noted
from ckptio._core.sizes import counted
from ckptio._records import rows
from ckptio._records.report import Report


@dataclass
class BulkReport:
    """The outcome of `ckptio.bulk`.

    Args:
        total: The number of jobs.
        jobs: The report of each job that has ended, failed ones too.
        passed_over: The folders that have a config and no weights to convert.
        orphans: The outputs whose source is gone.
        notes: What to know of the run as a whole.
        errors: Why the run has failed apart from its jobs: a doubt about a folder that was passed over.

    >>> result = ckptio.bulk("model", "out", workers=1)
    >>> result, result.failed, result.rows[0]["action"]
    (<BulkReport: 1 job, 1 converted>, [], 'write')
    """

    total: int
    jobs: list[Report] = field(default_factory=list)
    passed_over: list[str] = field(default_factory=list)
    orphans: list[str] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @property
    def failed(self) -> list[Report]:
        return [job for job in self.jobs if job.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failed and not self.errors

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The jobs as the rows of a report."""
        return list(map(rows.row, self.jobs))

    def __repr__(self) -> str:
        statuses = Counter(job.status for job in self.jobs)
        counts = "".join(f", {count:,} {status}" for status, count in statuses.items())
        return f"<BulkReport: {counted(self.total, 'job')}{counts}>"


def unmatched_everywhere(jobs: list[Report]) -> Iterator[Note]:
    """A note for each of the run's `keep` globs that matches in no repo, and so is likely mistyped."""
    sharing = [job for job in jobs if not job.error and "keep" not in job.options]
    counts = Counter(note for job in sharing for note in job.notes if note.code == "keep-unmatched")
    everywhere = (note for note, count in counts.items() if count == len(sharing))
    return (noted(note.code, f"{note} in any repo", note.subjects) for note in everywhere)
