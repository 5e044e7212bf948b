"""`ckptio.plan`, `ckptio.convert` and `ckptio.write`."""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any

from ckptio._addresses.owners import assigned
from ckptio._api.checkpoint import Checkpoint, model_of
from ckptio._api.options import parsed, takes_options
from ckptio._api.plan import Plan
from ckptio._convert import planner
from ckptio._convert.switch import finishing_switches
from ckptio._core.errors import blaming
from ckptio._core.json import strict
from ckptio._core.notes import warn_of
from ckptio._core.options import MODES, OPTIONS
from ckptio._core.progress import Progress
from ckptio._edits.average import checked_weights
from ckptio._formats.base import Metadata
from ckptio._records.report import Report
from ckptio._storage.urls import Url

Sources = Url | Checkpoint | Sequence[Url | Checkpoint]
_PLAN_OPTIONS = tuple(name for name in OPTIONS if name not in MODES)
_WRITE_OPTIONS = (
    *("to", "max_shard_size", "allow", "strict", "overwrite", "verify", "dry_run"),
    *("memory", "fsync", "limits", "dest_options"),
)


@takes_options(_PLAN_OPTIONS)
def plan(source: Sources, dest: Url, *, weights: Iterable[float | str] | None = None, **options: Any) -> Plan:
    """Plan a conversion from headers alone. The plan shows any doubts, which stop only its run.

    Args:
        source: A URL or a checkpoint. A list of them is averaged, each after the edits before `cast`.
        dest: One file if it ends in the extension of a format, such as .safetensors, and otherwise a folder.
        weights: For an average, one number for each source.

    >>> plan = ckptio.plan("model", "out", cast="bfloat16")
    >>> [(task.file, task.nbytes) for task in plan.tasks]
    [('model.safetensors', 32792)]
    """
    given = source if isinstance(source, list | tuple) else [source]
    with blaming("weights"):
        numbers = checked_weights(weights, len(given))
    sources: list[Any] = [model_of(each) if isinstance(each, Checkpoint) else each for each in given]
    urls = [each.url if isinstance(each, Checkpoint) else each for each in given]
    settings = assigned(parsed(options, _PLAN_OPTIONS), urls[:1], [dest], urls[1:])
    return Plan(planner.plan(sources, dest, settings, weights=numbers))


@takes_options()
def convert(
    source: Sources,
    dest: Url,
    *,
    weights: Iterable[float] | None = None,
    progress: Progress = None,
    on_plan: Callable[[Plan], object] | None = None,
    **options: Any,
) -> Report:
    """Convert a checkpoint or a repo, or resume doing so. It is `plan`, and then `Plan.run`.

    Args:
        source, dest, weights: As for `plan`.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.
        on_plan: Called with the plan, before it runs.

    >>> ckptio.convert("model", "out", cast="bfloat16").status
    'converted'
    >>> ckptio.open("out")["embed.weight"].dtype
    bfloat16
    """
    modes = {name: options.pop(name) for name in MODES if name in options}
    with finishing_switches(dest, parsed(options | modes)):
        planned = plan(source, dest, weights=weights, **options)
    if on_plan:
        on_plan(planned)
    return planned.run(progress=progress, **modes)


@contextmanager
def _running(batches: Any) -> Iterator[Any]:
    """The batches of an engine's lazy query, in order; anything else as it is."""
    # Whoever holds one of these has imported its library.
    if isinstance(batches, getattr(sys.modules.get("ray.data"), "Dataset", ())):
        from ckptio._integrations.ray_datasets import batches_in_order

        with closing(batches_in_order(batches)) as blocks:
            yield blocks
    elif isinstance(batches, getattr(sys.modules.get("polars"), "LazyFrame", ())):
        from ckptio._integrations.polars_frames import frames_in_order

        yield frames_in_order(batches)
    else:
        yield batches


@takes_options(_WRITE_OPTIONS)
def write(
    batches: Any,
    dest: Url,
    *,
    catalog: Any,
    metadata: Mapping[str, Any] | None = None,
    progress: Progress = None,
    **options: Any,
) -> Report:
    """Write a stream of chunks as a checkpoint.

    Args:
        batches: An Arrow stream, record batches, `Chunk` objects, a Ray dataset or a Polars frame, in the
            order of the catalog. Numbers in a column `values`, in place of `data`, are rounded to its dtypes.
        dest: A file or a folder, as for `convert`.
        catalog: A `Checkpoint`, whose config and other files are written too, or a table with the columns
            name, dtype and shape.
        metadata: What to store beside the tensors. By default, that of a `Checkpoint` given as the catalog.
        progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

    >>> ckpt = ckptio.open("model")
    >>> ckptio.write(ckpt.batches(), "out.npz", catalog=ckpt).status
    'converted'
    """
    from ckptio._convert import feed

    source = model_of(catalog) if isinstance(catalog, Checkpoint) else catalog
    given = None if metadata is None else Metadata(strict(metadata))
    with _running(batches) as stream:
        report = feed.write(stream, dest, source, given, parsed(options, _WRITE_OPTIONS), progress)
    warn_of(report.notes)
    return report
