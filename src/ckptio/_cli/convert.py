"""ckptio convert and ckptio average"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import ckptio
from ckptio._cli import output
from ckptio._cli.flags import Flags
from ckptio._core.errors import ArgumentError, quote_list
from ckptio._core.sizes import counted, format_size


def _print_other_files(outcome: "ckptio.Plan | ckptio.Report") -> None:
    if outcome.copied:
        output.line(f"carried over: {', '.join(outcome.copied)}")
    left_out = outcome.left_out
    for reason in dict.fromkeys(left_out.values()):
        names = (name for name, why in left_out.items() if why == reason)
        output.line(f"left out ({reason}): {', '.join(names)}")


def _print_plan(plan: "ckptio.Plan") -> None:
    estimate = plan.estimate
    output.line(f"{plan.source} -> {plan.dest}")
    rows = ([task.file, f"{len(task.names):,}", format_size(task.nbytes)] for task in plan.tasks)
    output.table(["file", "tensors", "size"], rows, right=["tensors", "size"])
    _print_other_files(plan)
    output.line(
        f"would read {format_size(estimate.read_bytes)} in {counted(estimate.reads, 'range')} "
        f"and write {format_size(estimate.write_bytes)}"
        + (f", of which the server copies {format_size(estimate.copy_bytes)}" if estimate.copy_bytes else "")
    )


def _print_report(report: "ckptio.Report", plan: "ckptio.Plan") -> None:
    if report.action == "keep" and report.status != "converted":
        output.line(f"nothing to do: {report.dest} is already converted")
    elif report.status == "planned":
        deleted = f", and {quote_list(report.would_delete)} to delete" if report.would_delete else ""
        left = format_size(report.would_write or 0)
        output.line(f"would {report.action} it: {left} are left to write{deleted}")
    else:
        _print_other_files(report)
        shards = counted(len(plan.tasks), f"{plan.tasks[0].format} file")
        written = f"{format_size(report.bytes)} written in {report.seconds:.1f} s"
        where = report.dest if report.dest in report.files else f"{report.dest}/"
        output.line(f"converted to {where}: {shards}, {written}")
    if report.quantized_share is not None:
        output.line(f"quantised: {report.quantized_share:.1%} of the dense model's bytes")


def _carry_out(source: str | list[str], dest: str, keywords: dict[str, Any], as_json: bool) -> None:
    plans: list[ckptio.Plan] = []

    def on_plan(plan: "ckptio.Plan") -> None:
        plans.append(plan)
        if keywords["dry_run"] and not as_json:  # It is shown even if the run would then be refused.
            _print_plan(plan)

    report = ckptio.convert(source, dest, on_plan=on_plan, **keywords)
    (plan,) = plans
    if not as_json:
        _print_report(report, plan)
    elif keywords["dry_run"]:
        tasks = [
            {"file": t.file, "format": t.format, "nbytes": t.nbytes, "names": t.names} for t in plan.tasks
        ]
        output.as_json(asdict(report) | {"tasks": tasks, "estimate": plan.estimate._asdict()})
    else:
        output.as_json(asdict(report))


def convert(
    flags: Flags,
    keywords: dict[str, Any],
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A file, a folder, an index or hf://owner/repo.")
    ],
    dest: Annotated[
        str, typer.Argument(metavar="DEST", help="A folder, or one file with a known extension.")
    ],
) -> None:
    """Convert a checkpoint, streaming. The same command resumes an interrupted run."""
    _carry_out(source, dest, keywords, flags.as_json)


def average(
    flags: Flags,
    keywords: dict[str, Any],
    places: Annotated[
        list[str],
        typer.Argument(metavar="SRC SRC... DEST", help="Two or more checkpoints, and where to write."),
    ],
    weights: Annotated[
        str | None, typer.Option(metavar="1,2,1", help="One for each source. They are normalised.")
    ] = None,
) -> None:
    """Average checkpoints, streaming. The first one's config and other files are carried over."""
    *sources, dest = places
    if len(sources) < 2:
        raise ArgumentError("give two or more sources, and then the destination")
    keywords["weights"] = None if weights is None else weights.split(",")
    _carry_out(sources, dest, keywords, flags.as_json)
