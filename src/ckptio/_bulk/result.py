"""The outcome of a bulk run."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from ckptio._core.notes import Note, noted
from ckptio._core.sizes import counted
from ckptio._records import rows
from ckptio._records.report import Report

_WEIGHTLESS = noted("passed-over", "it has no weights to convert")
_YOUNG = noted("passed-over", "it has a file that is younger than --min-age")


@dataclass
class BulkReport:
    """The outcome of `ckptio.bulk`.

    Args:
        total: The number of jobs.
        jobs: The report of each job that has ended, failed ones too.
        passed_over: The folders that have a config and no weights to convert, and the `too_young`.
        orphans: The outputs whose source is gone.
        notes: What to know of the run as a whole.
        errors: Why the run has failed apart from its jobs, such as a glob that matches nothing.
        too_young: The sources that have a file younger than `min_age`.
        left_behind: The files under the prefix that are in no job.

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
    too_young: list[str] = field(default_factory=list)
    left_behind: list[str] = field(default_factory=list)

    @property
    def failed(self) -> list[Report]:
        return [job for job in self.jobs if job.status == "failed"]

    @property
    def ok(self) -> bool:
        return not self.failed and not self.errors

    @property
    def rows(self) -> list[dict[str, Any]]:
        """The rows of a report: the jobs, and then what was passed over and the orphans."""
        reasons = dict.fromkeys(self.passed_over, _WEIGHTLESS) | dict.fromkeys(self.too_young, _YOUNG)
        reasons |= {note.subjects[0]: note for note in self.notes if note.code == "no-weights"}
        return [
            *map(rows.row, self.jobs),
            *(rows.folder_row(rows.PASSED_OVER, url, None, [reasons[url]]) for url in self.passed_over),
            *(rows.folder_row(rows.ORPHAN, None, url) for url in self.orphans),
        ]

    def __repr__(self) -> str:
        statuses = Counter(job.status for job in self.jobs)
        counts = "".join(f", {count:,} {status}" for status, count in statuses.items())
        return f"<BulkReport: {counted(self.total, 'job')}{counts}>"


def unmatched_everywhere(jobs: list[Report]) -> Iterator[Note]:
    """A note for each of the run's `keep` globs that matches in no repo, and so is likely mistyped."""
    sharing = [job for job in jobs if not job.error and "keep" not in job.options]
    counts = Counter(note for job in sharing for note in job.notes if note.code == "keep-unmatched")
    everywhere = (note for note, count in counts.items() if count == len(sharing))
    return (noted("glob-unmatched", f"{note} in any repo", note.subjects) for note in everywhere)
