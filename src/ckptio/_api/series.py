"""A training run: a lazy mapping of steps to checkpoints."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from numbers import Integral
from operator import attrgetter
from typing import TYPE_CHECKING, Any, overload

from ckptio._addresses.owners import assign
from ckptio._api.checkpoint import Checkpoint, Size, from_model, model_of
from ckptio._api.tensor import Tensor
from ckptio._core.errors import ArgumentError, Error, FormatError, NotFoundError, quote, quote_list, warn
from ckptio._core.limits import Limits
from ckptio._core.notes import warn_of
from ckptio._core.progress import Callback, Progress, metered
from ckptio._core.sizes import counted
from ckptio._formats import registry
from ckptio._repo.series import numbers_in, open_step, steps_in
from ckptio._repo.steps import steps_among
from ckptio._storage.store import Location
from ckptio._storage.urls import StorageOptions, Url, locate, or_filesystem

if TYPE_CHECKING:
    import pyarrow as pa

Step = Url | Checkpoint
_KEPT_OPEN, _MOST_SHOWN = 4, 12
_DAMAGE = FormatError, NotFoundError


class Series(Mapping[int, Checkpoint]):
    """The steps of a training run, in order. Get one from `ckptio.series`. A step is opened when it is used.

    A slice is by step: `run[100:300]` has the steps from 100 and below 300.

    `stats` and `diff` leave out a step that is unfinished or damaged, with a warning. `run[step]` raises.

    >>> run = ckptio.series({100: "model", 200: "tuned"})
    >>> run[200]["embed.weight"].shape, list(run[150:])
    ((4, 3), [200])
    """

    def __init__(self, _openers: Mapping[int, Callable[[], Checkpoint]], _title: str = "") -> None:
        self._openers, self._title = dict(sorted(_openers.items())), _title
        # An open step holds its headers and what it has read ahead, and a run may have thousands of steps.
        self._recent: dict[int, Checkpoint] = {}

    @overload
    def __getitem__(self, step: int) -> Checkpoint: ...
    @overload
    def __getitem__(self, step: slice) -> "Series": ...
    def __getitem__(self, step: int | slice) -> "Checkpoint | Series":
        if isinstance(step, slice):
            low, high = step.start, step.stop
            if any(bound is not None and bound < 0 for bound in (low, high, step.step)):
                raise ArgumentError("a run is sliced by the numbers of its steps, which are not negative")
            steps = [n for n in self if (low or 0) <= n and (high is None or n < high)][:: step.step]
            return Series({n: self._openers[n] for n in steps}, self._title)
        if step not in self:
            raise KeyError(f"there is no step {step!r}: the run has {self._steps()}")
        if (ckpt := self._recent.get(step)) is None or ckpt.closed:
            ckpt = self._openers[step]()
            self._recent = dict([*self._recent.items(), (step, ckpt)][-_KEPT_OPEN:])
        return ckpt

    def __iter__(self) -> Iterator[int]:
        return iter(self._openers)

    def __len__(self) -> int:
        return len(self._openers)

    def __contains__(self, step: object) -> bool:
        return step in self._openers

    def _steps(self) -> str:
        steps = list(map(str, self))
        shown = [*steps[:4], "…", *steps[-2:]] if len(steps) > _MOST_SHOWN else steps
        return counted(len(steps), "step") + (f" ({', '.join(shown)})" if steps else "")

    def __repr__(self) -> str:
        return f"<Series{self._title}: {self._steps()}>"

    def _derived(self, step: int, function: Callable[[Checkpoint], Checkpoint]) -> Checkpoint:
        if not isinstance(result := function(self[step]), Checkpoint):
            raise TypeError(
                f"the function of a series' map gives a Checkpoint, not a {type(result).__name__}"
            )
        return result

    def map(self, function: Callable[[Checkpoint], Checkpoint]) -> "Series":
        """The series of what `function` makes of each step, when that is used.

        >>> run = ckptio.series(["model", "tuned"])
        >>> run.map(lambda ckpt: ckpt - run[0]).stats("embed.*")["max"].to_pylist()
        [0.0, 1.0]
        """
        return Series(
            {step: partial(self._derived, step, function) for step in self}, f"{self._title}, edited"
        )

    @property
    def optimizer(self) -> "Series":
        """The series of each step's `optimizer`."""
        return Series(self.map(attrgetter("optimizer"))._openers, f"{self._title}, optimizer state")

    def _table(
        self, steps: list[int], measure: "Callable[[int, Callback], pa.Table]", label: str, progress: Progress
    ) -> "pa.Table":
        """One table of the steps that can be measured, under one bar."""
        from ckptio._explore.marking import by_step

        tables, failures = {}, dict[int, Error]()
        with metered(progress, label, 0) as meter:

            def advance(start: int, left: int, done: int, total: int) -> None:
                """Each of the steps that are `left` is taken to be as large as this one."""
                meter.add(start + done - meter.done, total=start + left * total - meter.total)

            for at, step in enumerate(steps):
                try:
                    tables[step] = measure(step, partial(advance, meter.done, len(steps) - at))
                except _DAMAGE as error:
                    failures[step] = error
            meter.add(total=meter.done - meter.total)
        if not tables:
            raise next(iter(failures.values()))
        for cause, lost in _by_cause(failures):
            warn(f"{label} leaves out step{'s' * (len(lost) > 1)} {', '.join(map(str, lost))}: {cause}")
        return by_step(tables)

    def stats(
        self,
        *globs: str,
        columns: Mapping[str, Callable[[Tensor], Any]] | None = None,
        sample: Size | None = None,
        memory: Size = "512MiB",
        progress: Progress = None,
    ) -> "pa.Table":
        """Each step's `Checkpoint.stats`, in one table with a `step` column.

        Args:
            globs: Measure only the tensors that match any of these.
            columns: More columns, each from a function that is given the whole lazy tensor.
            sample: Estimate a larger tensor from this many of its bytes.
            memory: The most tensor data to hold at a time.
            progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

        >>> ckptio.series(["model", "tuned"]).stats("embed.*").select(["step", "max"]).to_pydict()
        {'step': [0, 1], 'max': [11.0, 12.0]}
        """
        if not self:
            raise ArgumentError("the series has no steps")

        def measure(step: int, advance: Callback) -> "pa.Table":
            return self[step].stats(*globs, columns=columns, sample=sample, memory=memory, progress=advance)

        return self._table(list(self), measure, "stats", progress)

    def diff(
        self, *globs: str, atol: float = 0.0, memory: Size = "512MiB", progress: Progress = None
    ) -> "pa.Table":
        """`ckptio.diff` of each step but the first with the one before, in one table with a `step` column.

        The step after a damaged one is left out with it, since two intervals' change would pass for a jump.

        Args:
            globs: Compare only the tensors that match any of these.
            atol: A tensor is equal if no two values are further apart than this.
            memory: The most tensor data to hold at a time.
            progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

        >>> run = ckptio.series({100: "model", 200: "tuned"})
        >>> run.diff("embed.*").select(["step", "max_abs"]).to_pydict()
        {'step': [200], 'max_abs': [1.0]}
        """
        from ckptio._api.diff import diff

        if not (before := dict(zip(list(self)[1:], self))):
            raise ArgumentError(f"a diff needs two steps, and the series has {self._steps()}")

        def measure(step: int, advance: Callback) -> "pa.Table":
            return diff(self[before[step]], self[step], *globs, atol=atol, memory=memory, progress=advance)

        return self._table(list(before), measure, "diff", progress)


def _by_cause(failures: Mapping[int, Error]) -> Iterable[tuple[Error, list[int]]]:
    """The steps that failed alike but for their numbers, with the first one's error."""
    causes: dict[str, tuple[Error, list[int]]] = {}
    for step, error in failures.items():
        causes.setdefault("".join(c for c in str(error) if not c.isdigit()), (error, []))[1].append(step)
    return causes.values()


def steps_beside(ckpt: Checkpoint) -> int:
    """How many steps lie in the folder that it was opened from, as they do when a run has finished."""
    repo = model_of(ckpt).source
    return len(steps_among(repo.listing.folders)) if repo and repo.is_repo and repo.listing else 0


def _opened(
    step: Step,
    path: str | None,
    place: Callable[[Url], Location],
    format: str | None,
    cache: bool | Url | None,
) -> Checkpoint:
    """Each step gets a store of its own, so that closing one leaves the others open."""
    if isinstance(step, Checkpoint):
        return step
    location = place(step)
    location.store.use_cache(cache)
    model = open_step(Location(location.store, path or location.path), format)
    warn_of(model.source.notes if model.source else ())
    return from_model(model)


def series(
    run: Url | Iterable[Step] | Mapping[int, Step],
    *,
    format: str | None = None,
    storage_options: StorageOptions | None = None,
    filesystem: Any = None,
    limits: Limits | None = None,
    cache: bool | Url | None = None,
) -> Series:
    """The steps of a training run, as a mapping of step to checkpoint. It only lists the folder.

    Args:
        run: A folder of steps, such as `checkpoint-500` or `epoch=3-step=400.ckpt`; a list of URLs or
            checkpoints, whose steps are the numbers in their names, or else 0, 1, 2 unless such numbers go
            down; or a dict by step.
        format: Read the files as this format. By default, their content decides.
        storage_options: The credentials and settings of the store, as fsspec spells them.
        filesystem: A ready fsspec or pyarrow filesystem, in place of `storage_options`.
        limits: Caps on what a file or a server may ask of ckptio.
        cache: True or a folder, to keep what is fetched on disk. By default, CKPTIO_CACHE decides.

    >>> ckptio.series(["model", "tuned"])
    <Series: 2 steps (0, 1)>
    """
    if format is not None:
        registry.named(format)
    if isinstance(run, Checkpoint):
        raise ArgumentError("series takes a run's folder, or a list of URLs or checkpoints")
    is_folder = isinstance(run, str | os.PathLike)
    given: list[Any] = [run] if is_folder else list(run.values() if isinstance(run, Mapping) else run)  # type: ignore[arg-type]
    if not given or not all(isinstance(each, str | os.PathLike | Checkpoint) for each in given):
        raise ArgumentError("series takes a run's folder, or a list of URLs or checkpoints")
    options = assign(or_filesystem(storage_options, filesystem), given)
    place = partial(locate, options=options, limits=limits)
    opener = partial(_opened, place=place, format=format, cache=cache)
    if is_folder:
        found = steps_in(folder := place(given[0]), format)
        if found.unfinished:
            warn(f"{folder.url} has unfinished steps, which are left out: {quote_list(found.unfinished)}")
        openers = {step: partial(opener, given[0], at.path) for step, at in found.places.items()}
        return Series(openers, f" {quote(folder.url)}")
    if not isinstance(run, Mapping):
        steps = numbers_in(
            [each.url or "" if isinstance(each, Checkpoint) else os.fspath(each) for each in given]
        )
    elif not all(isinstance(step, Integral) and 0 <= int(step) < 1 << 63 for step in run):
        raise ArgumentError("the keys of a dict of steps must be whole numbers, from 0 up")
    else:
        steps = list(map(int, run))
    return Series({step: partial(opener, each, None) for step, each in zip(steps, given)})
