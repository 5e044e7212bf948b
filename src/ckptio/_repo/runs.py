"""How a training run's folders hang together: the run's own, its steps', and the one with the config."""

from collections.abc import Iterator
from contextlib import suppress

from ckptio._core.errors import AccessDeniedError, FormatError, LimitError, quote_list
from ckptio._core.notes import Note, noted
from ckptio._formats.base import RankFormat
from ckptio._repo import filenames
from ckptio._repo.config import json_if_present
from ckptio._repo.filenames import CONFIG, format_of_rank
from ckptio._repo.inputs import WeightFiles
from ckptio._storage.store import File, Listing, Location, is_relative

_LONGEST_POINTER = 1024


def step_named_by(pointer: File | None) -> str | None:
    if pointer is None or pointer.size > _LONGEST_POINTER:
        return None
    name = pointer.read(0, pointer.size).decode(errors="replace").strip()
    return name if name.isprintable() and is_relative(name) else None


def _has(folder: Location, name: str) -> bool:
    with suppress(AccessDeniedError):  # One may have the right to a step and not to its run.
        return (folder / name).stat() is not None
    return False


def home_of(step: Location, run: Location | None, format: RankFormat) -> Location:
    """The folder whose config and small files go with the ranks in `step`. `run` is known if it was named."""
    if run is not None:
        return step if not _has(run, CONFIG) and _has(step, CONFIG) else run
    if _has(step, CONFIG):
        return step
    if format.companions and _has(step / format.companions, CONFIG):
        return step / format.companions
    is_in_run = format.pointer and (filenames.is_step_folder(step.name) or _has(step.parent, format.pointer))
    return step.parent if is_in_run and _has(step.parent, CONFIG) else step


def format_of_share(weights: WeightFiles) -> RankFormat | None:
    """The format in which this one file is only a rank's share, if the settings beside it show that."""
    # Ruling out the usual files spares the import of every format.
    may_be_rank = weights.name and not weights.name.is_conventional and weights.name.format.is_pickled
    format = format_of_rank(weights.files[0].location.name) if may_be_rank else None
    if format and format.settings:
        with suppress(AccessDeniedError, FormatError, LimitError):
            settings = json_if_present(weights.folder / format.settings) or {}
            return format if format.is_share(weights.contents.tensors, settings) else None
    return None


def _has_weights(listing: Listing | None) -> bool:
    return bool(listing and filenames.weights_among(listing.files))


def left_behind(weights: WeightFiles, step: Location, listing: Listing, format: RankFormat) -> Iterator[Note]:
    """A doubt about other weights beside the ranks, for a model whose small files come from elsewhere."""
    known = {format.companions, *(file.location.name for file in weights.files)}
    if any(".lora_A." in name for name in weights.contents.tensors):
        known.add(format.adapter)
    others = [
        file
        for file, name in filenames.weights_among(listing.files).items()
        if not (file in known or name.may_be_data or name.is_known_variant or format_of_rank(file))
    ]
    for name in listing.folders:
        if not (name in known or name.startswith(".") or filenames.is_leftover_folder(name)):
            with suppress(AccessDeniedError):
                others += [f"{name}/"] if _has_weights((step / name).list()) else []
    if others:
        text = (
            f"the weights in {quote_list(sorted(others))} lie beside the ranks and are not joined with them"
        )
        yield noted("weights-left-out", text, others)
