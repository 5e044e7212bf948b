"""The results as one picture: a small bar chart for each job that has a peer."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.tables import Row, by_job

_OURS, _PEER, _BASELINE = "#2563eb", "#9ca3af", "#d6e4d6"


def _colour(row: Row) -> str:
    return _OURS if row.is_ours else _PEER if row.is_peer else _BASELINE


def draw(rows: Sequence[Row], path: Path) -> None:
    jobs = [job for job in by_job(rows) if {_OURS, _PEER} <= set(map(_colour, job))]
    if not jobs:
        return
    half = -(-len(jobs) // 2)
    columns = [column for column in (jobs[:half], jobs[half:]) if column]
    tallest = max(sum(len(job) + 2 for job in column) for column in columns)
    figure = Figure(figsize=(13, 0.2 * tallest + 0.6), layout="constrained")
    figure.suptitle("Seconds: shorter is better", fontsize=11)
    for side, column in zip(figure.subfigures(1, 2), columns):
        heights = [len(job) for job in column]
        for axes, job in zip(side.subplots(len(column), height_ratios=heights, squeeze=False).flat, column):
            bars = axes.barh(range(len(job)), [row.seconds for row in job], color=list(map(_colour, job)))
            axes.bar_label(bars, fmt="%.3g", padding=3, fontsize=8)
            axes.set_yticks(range(len(job)), [row.contender for row in job], fontsize=8)
            axes.set_title(job[0].job, loc="left", fontsize=9, fontweight="bold", pad=2)
            axes.set(xticks=[], xlim=(0, 1.12 * max(row.seconds for row in job)), ylim=(len(job) - 0.5, -0.5))
            axes.tick_params(length=0)
            axes.spines[:].set_visible(False)
    figure.savefig(path, dpi=110)
