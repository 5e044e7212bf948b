"""Finding the steps of a training run, and the model in each."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from ckptio._core.errors import ArgumentError, FormatError, NotFoundError, UnsupportedError, quote, quote_list
from ckptio._repo import filenames
from ckptio._repo.folder import StoredFolder
from ckptio._repo.folder_map import FolderMap, weights_in
from ckptio._repo.model import Model
from ckptio._repo.opening import open_model
from ckptio._repo.steps import Step, one_number_each, steps_among, steps_of_a_run
from ckptio._repo.training import is_training_state
from ckptio._storage.store import Location

ITEMS = ("params", "model", "default", "state", "items", "actor", "pytorch_model_fsdp_0")
"""The folders in a step's own in which Orbax, verl and others put the model, the likeliest first."""
_HOLDER = "checkpoints"
_UNFINISHED = re.compile(r"(?<![a-z])(te?mp|partial|incomplete|unfinished)(?![a-z])", re.I)
_MARK_OF_UNFINISHED = "-unfinished"
_FIRST_WORD = re.compile(r"[a-zA-Z]*")
_COUNTS = re.compile(r"(epoch|step|iter(ation)?)s?", re.I)
_SLASH = re.compile(r"[/\\]")
_AMOUNT = re.compile(r"(?<!\d)(?:(\d+(?:\.\d+)?)([kmb])|(\d+(?:,\d{3})*))(?![a-z\d])", re.I)
_UNITS = {"k": 1e3, "m": 1e6, "b": 1e9}
_LARGEST_STEP = (1 << 63) - 1
_OWN_LIST = "give series a list of the ones that you mean, or a dict of them by step"


class Steps(NamedTuple):
    places: dict[int, Location]
    unfinished: list[str]
    """The names of the steps that are being written, or that a trainer died over."""


def _is_of_weights(name: str) -> bool:
    word = _FIRST_WORD.match(name)[0]  # type: ignore[index]
    is_state = is_training_state(word) and not _COUNTS.fullmatch(word) and word not in ("ema", "swa", "train")
    return not (name.startswith(".") or is_state or filenames.other_ranks(name))


def _numbered(steps: dict[str, Step]) -> dict[str, int] | None:
    numbers = one_number_each(steps) if len({step.series for step in steps.values()}) == 1 else None
    return numbers if numbers and max(numbers.values()) <= _LARGEST_STEP else None


def _entries(found: FolderMap, format: str | None) -> dict[str, str]:
    """What may be a step, by its name without an extension. Of a step's formats, the usual one is taken."""
    files = [*weights_in(found.listing.files, format), *found.checkpoints]
    # A step's arrays may be in a format that also holds data.
    stems = {name: name.rpartition(".")[0] for name in files if not found.checkpoints} | found.checkpoints
    named = {stems[name]: name for name in reversed(files) if name in stems}
    return {name: name for name in found.listing.folders} | named


def steps_in(location: Location, format: str | None) -> Steps:
    """The steps in a run's folder, from one listing, in order."""
    folder = StoredFolder(location)
    if not folder.is_listed():
        if folder.listing is None and not folder.denial:
            raise UnsupportedError(f"{location.url} cannot be listed: give series a list of its steps' URLs")
        raise folder.denial or NotFoundError(f"there is no folder at {location.url}")
    entries = _entries(folder.classify(format), format)
    # NeMo and torch's savers put a marker beside a step while they write it.
    markers = [name for name in folder.listing.files if name.endswith(_MARK_OF_UNFINISHED)]  # type: ignore[union-attr]
    marked = {name.removesuffix(_MARK_OF_UNFINISHED) for name in markers}
    unfinished = [name for name in entries if name in marked or _UNFINISHED.search(name)]
    steps = steps_of_a_run(name for name in entries if name not in unfinished and _is_of_weights(name))
    if not steps and _HOLDER in entries:
        return steps_in(location / _HOLDER, format)
    if not steps:
        seen = f"; it holds {quote_list(sorted(entries))}" if entries else ""
        raise FormatError(f"{location.url} has no finished steps, such as checkpoint-500{seen}")
    if (numbers := _numbered(steps)) is None:
        kinds = sorted({step.series: entries[name] for name, step in steps.items()}.values())
        why = f"of several kinds, such as {quote_list(kinds)}" if kinds[1:] else "that no one number orders"
        raise ArgumentError(f"{location.url} has steps {why}: {_OWN_LIST}")
    places = {number: location / entries[name] for name, number in numbers.items()}
    return Steps(places, [entries[name] for name in unfinished if re.search(r"\d", name)])


def _check_order(urls: Sequence[str]) -> None:
    """Refuse a list in which a number goes down after the same start, as it does in the alphabet's order."""
    highest: dict[str, tuple[float, str]] = {}
    for url in urls:
        path = url.partition("?")[0]
        for match in _AMOUNT.finditer(path):
            amount = float(match[1] or match[3].replace(",", "")) * _UNITS.get((match[2] or "").lower(), 1)
            most, earlier = highest.get(start := path[: match.start()], (0, ""))
            if amount < most:
                name, before = (quote(_SLASH.split(start)[-1] + each) for each in (match[0], earlier))
                raise ArgumentError(
                    f"the names in the list do not give each a step, and {before} comes before {name}: leave "
                    "out those with no step, or give a dict by step. dict(enumerate(urls)) keeps this order"
                )
            highest[start] = amount, match[0]


def numbers_in(urls: Sequence[str]) -> list[int]:
    """Each URL's step, from the last part of their paths that tells them apart. Or else 0, 1, 2 and on."""
    paths = [_SLASH.split(url.partition("?")[0].rstrip("/\\"))[::-1] for url in urls]
    for parts in zip(*paths):
        names = [part.rpartition(".")[0] if filenames.parse(part) else part for part in parts]
        steps = steps_of_a_run(names) if urls[1:] else steps_among(names)
        if len(steps) == len(urls) and (numbers := _numbered(steps)):
            return [numbers[name] for name in names]
    _check_order(urls)
    return list(range(len(urls)))


def open_step(location: Location, format: str | None) -> Model:
    """The step's model, which may lie in a folder of its own."""
    try:
        return open_model(location, format)
    except FormatError:
        listing = location.list()
        items = [name for name in ITEMS if listing and name in listing.folders]
        if not listing or not items or filenames.weights_among(listing.files):
            raise
    return open_model(location / items[0], format)
