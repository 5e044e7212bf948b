"""Renewing one part's tables in docs/performance.md, with the chart and the list of jobs that peers lead."""

import re
from collections.abc import Iterator
from pathlib import Path

from benchmarks import chart
from benchmarks.tables import Row, by_job, markdown

_AHEAD = "## Where peers are ahead"
_MACHINE = re.compile(r"^\d+ \w+ cores, .*$", re.MULTILINE)


def _with_tables(text: str, heading: str, tables: str) -> str:
    """The page with other tables under a heading. The prose before and after them stays."""
    start = text.find(f"\n{heading}\n")
    if start < 0:
        return f"{text}\n{heading}\n\n{tables}\n"
    start += len(heading) + 1
    following = re.compile(r"\n#{2,3} ").search(text, start)
    end = following.start() if following else len(text)
    lines = list(re.finditer(r"^(\||#### ).*$", text[start:end], re.MULTILINE))
    if not lines:
        return f"{text[:end]}\n{tables}\n{text[end:]}"
    return text[: start + lines[0].start()] + tables + text[start + lines[-1].end() :]


def _rows_on(text: str) -> Iterator[Row]:
    """The rows of each job that has a table of its own."""
    for job, table in re.findall(r"^#### (.*)\n\n((?:\|.*\n)+)", text, re.MULTILINE):
        for line in table.splitlines()[2:]:
            contender, seconds, *_ = line.strip("| ").split(" | ")
            yield Row(job, contender, float(seconds))


def _ahead(rows: list[Row]) -> str:
    """The jobs in which the quickest peer beats ckptio, by most first."""
    leads = [
        (best.seconds / ours.seconds, ours.job, best.contender)
        for ours, *others in by_job(rows)
        if ours.is_ours
        and (best := min((row for row in others if row.is_peer), key=lambda row: row.seconds, default=None))
        and best.seconds < ours.seconds
    ]
    lines = [[job, peer, f"{ratio:.2f}"] for ratio, job, peer in sorted(leads)]
    return markdown(["Job", "Quickest peer", "Ratio"], lines)


def renew(page: Path, title: str, tables: str, machine: str | None) -> None:
    """Put a part's `tables` on the page. `machine` replaces the line that describes it."""
    text = _with_tables(page.read_text(), f"### {title}", tables)
    text = _MACHINE.sub(machine, text, 1) if machine else text
    rows = list(_rows_on(text))
    page.write_text(_with_tables(text, _AHEAD, _ahead(rows)))
    chart.draw(rows, page.parent / "images/performance.png")
