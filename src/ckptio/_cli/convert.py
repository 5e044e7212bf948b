"""ckptio convert"""

from dataclasses import asdict
from typing import Annotated, Any

import typer

import ckptio
from ckptio._cli import options, output
from ckptio._cli.conversion_options import DryRun, Overwrite, Update, with_plan_options
from ckptio._model.sizes import counted, format_size

# Scripts take the key error_type for the sign of a failure.
_OF_BULK_RUNS = ("error_type", "work_seconds", "requests", "retries", "would_write", "would_delete")


def _print_other_files(outcome: "ckptio.Plan | ckptio.Report") -> None:
    if outcome.copied:
        output.line(f"carried over: {', '.join(outcome.copied)}")
    for reason in dict.fromkeys(outcome.left_out.values()):
        output.line(
            f"left out ({reason}): {', '.join(n for n, why in outcome.left_out.items() if why == reason)}"
        )


def _print_plan(plan: "ckptio.Plan", as_json: bool) -> None:
    estimate = plan.estimate
    for warning in plan.warnings:
        if warning not in plan.doubts:
            output.message("warning", warning)
    if as_json:
        tasks = [
            {"file": t.file, "format": t.format, "nbytes": t.nbytes, "names": t.names} for t in plan.tasks
        ]
        names = "source", "dest", "copied", "left_out", "warnings", "doubts"
        about = {name: getattr(plan, name) for name in names}
        output.as_json(about | {"tasks": tasks, "estimate": estimate._asdict()})
        return
    output.line(f"{plan.source} -> {plan.dest}")
    rows = ([task.file, f"{len(task.names):,}", format_size(task.nbytes)] for task in plan.tasks)
    output.table(["file", "tensors", "size"], rows, right=["tensors", "size"])
    _print_other_files(plan)
    output.line(
        f"would read {format_size(estimate.read_bytes)} in {counted(estimate.reads, 'range')} "
        f"and write {format_size(estimate.write_bytes)}"
        + (f", of which the server copies {format_size(estimate.copy_bytes)}" if estimate.copy_bytes else "")
    )


def carry_out(plan: "ckptio.Plan", *, dry_run: bool, overwrite: bool, update: bool, as_json: bool) -> None:
    if dry_run:
        _print_plan(plan, as_json)
        output.doubts(plan.doubts)
        return
    report = plan.run(overwrite=overwrite, update=update)
    if as_json:
        output.as_json({name: value for name, value in asdict(report).items() if name not in _OF_BULK_RUNS})
    elif report.status == "skipped":
        output.line(f"nothing to do: {report.dest} is already converted")
    else:
        _print_other_files(report)
        shards = counted(len(plan.tasks), f"{plan.tasks[0].format} file")
        written = f"{format_size(report.bytes)} written in {report.seconds:.1f} s"
        where = report.dest if report.dest in report.files else f"{report.dest}/"
        output.line(f"converted to {where}: {shards}, {written}")
    output.doubts(report.doubts)


@with_plan_options
def convert(
    plan_options: dict[str, Any],
    source: Annotated[
        str, typer.Argument(metavar="SRC", help="A file, a folder, an index or hf://owner/repo.")
    ],
    dest: Annotated[
        str, typer.Argument(metavar="DEST", help="A folder, or one file with a known extension.")
    ],
    dry_run: DryRun = False,
    overwrite: Overwrite = False,
    update: Update = False,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
) -> None:
    """Convert a checkpoint, streaming. The same command resumes an interrupted run."""
    plan = ckptio.plan(source, dest, **plan_options)
    carry_out(plan, dry_run=dry_run, overwrite=overwrite, update=update, as_json=as_json)
