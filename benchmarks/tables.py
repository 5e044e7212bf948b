"""The results of races, and the shapes in which they are printed, as Markdown."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby


@dataclass
class Row:
    """One contender at one job. A job's first row is the one that the others are compared with."""

    job: str
    contender: str
    seconds: float
    cpu: float | None = None
    peak: int | None = None
    """Resident bytes, for a whole process."""
    note: str = ""
    target: float | None = None
    """The least ratio that is wanted against this contender."""

    @property
    def is_ours(self) -> bool:
        return self.contender.startswith("ckptio")

    @property
    def is_peer(self) -> bool:
        return not self.is_ours and "(baseline)" not in self.contender


def by_job(rows: Sequence[Row]) -> Iterator[list[Row]]:
    return (list(group) for _, group in groupby(rows, lambda row: row.job))


def markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A table, without the columns that are empty."""
    columns = [column for column in zip(header, ["---"] * len(header), *rows) if any(column[2:])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in zip(*columns))


def _seconds(seconds: float) -> str:
    return f"{seconds:.3g}" if seconds < 100 else f"{seconds:.0f}"


def _of_one_job(rows: Sequence[Row]) -> str:
    lines = [
        [
            row.contender,
            _seconds(row.seconds),
            "" if row is rows[0] else f"{row.seconds / rows[0].seconds:.2f}",
            f"{row.target:g}" if row.target else "",
            f"{row.cpu:.2f}" if row.cpu else "",
            f"{row.peak / 1e6:.0f}" if row.peak else "",
            row.note,
        ]
        for row in rows
    ]
    header = ["Contender", "Seconds", "Ratio", "Target", "CPU s", "Peak MB", "Note"]
    return f"#### {rows[0].job}\n\n{markdown(header, lines)}"


def each_job(rows: Sequence[Row]) -> str:
    """A heading and a short table for each job."""
    return "\n\n".join(map(_of_one_job, by_job(rows)))


def growth(rows: Sequence[Row]) -> str:
    """A line for each job that was run at two sizes, of which the larger has the note."""
    pairs = list(by_job(rows))
    lines = [
        [
            small.job,
            _seconds(small.seconds),
            _seconds(large.seconds),
            f"{large.seconds / small.seconds:.1f}",
            large.note,
        ]
        for small, large in pairs
    ]
    return markdown(["Job", *(f"Seconds, {row.contender}" for row in pairs[0]), "Ratio", "Note"], lines)


def _span(values: Iterable[float], spell: Callable[[float], str]) -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(map(spell, ordered[:1] + ordered[-1:])))


def ranges(rows: Sequence[Row]) -> str:
    """A line for all the jobs that start with the same word and have the same peer."""
    alike: dict[tuple[str, str], list[list[Row]]] = {}
    for group in by_job(rows):
        alike.setdefault((group[0].job.split()[0], group[1].contender if group[1:] else ""), []).append(group)
    lines = [
        [
            f"{word}, {len(groups)} kinds" if groups[1:] else groups[0][0].job,
            _span((group[0].seconds for group in groups), _seconds),
            peer,
            _span((group[1].seconds / group[0].seconds for group in groups if peer), "{:.2f}".format),
        ]
        for (word, peer), groups in alike.items()
    ]
    return markdown(["Job", "ckptio's seconds", "Peer", "Ratio"], lines)


def _target(ours: Row, peer: Row) -> str:
    if not peer.target:
        return ""
    return f"{peer.target:g}" + (", missed" if peer.seconds / ours.seconds < peer.target else "")


def worst_first(rows: Sequence[Row]) -> str:
    """A line for each job with its one peer, in the order given."""
    lines = [
        [
            f"{peer.seconds / ours.seconds:.2f}",
            _target(ours, peer),
            ours.job,
            _seconds(ours.seconds),
            peer.contender,
        ]
        for ours, peer in by_job(rows)
    ]
    return markdown(["Ratio", "Target", "Job", "ckptio's seconds", "Peer"], lines)
