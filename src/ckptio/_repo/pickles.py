"""What the pickles in a model's files would import, and which of that `weights_only=True` would refuse."""

from collections.abc import Iterable
from contextlib import suppress
from math import inf

from ckptio import _tables
from ckptio._core.blobs import Source
from ckptio._core.errors import Error
from ckptio._core.nodes import sources
from ckptio._core.sizes import MIB
from ckptio._formats.pickle.imports import not_read, pickles_of
from ckptio._repo.model import Model

_LISTING_BYTES = MIB


def _files(model: Model) -> list[Source]:
    """All that it was opened from, whatever has been left out since, and the files of tensors added to it."""
    files: list[Source] = [file for each in model.inputs for file in each.files]
    if model.is_edited or not model.source:
        files += sources(list(model.stored.values()))
    return [file for file in dict.fromkeys(files) if file.pickles]


def _imports(files: list[Source], budget: float) -> list[str]:
    """Read pending pickles, the cheapest first, while the `budget` lasts."""
    files = list({id(file.pickles): file for file in files}.values())  # Files may share a record.
    pending = [(p.cost, what, file) for file in files for what, p in list(pickles_of(file).pending.items())]
    for cost, what, file in sorted(pending, key=lambda each: each[0]):
        if budget == inf:
            pickles_of(file).read(file, what)
        elif (budget := budget - cost) >= 0:
            with suppress(Error):  # A closed checkpoint still has a view.
                pickles_of(file).read(file, what)
    names = {name for file in files for name in pickles_of(file).names()}
    return sorted(name.encode(errors="backslashreplace").decode() for name in names)


def imports(model: Model) -> list[str]:
    """Every global that the pickles name. Those that listing passed over are read now."""
    return _imports(_files(model), inf)


def refused(model: Model, *, whole: bool = False) -> list[str]:
    """The imports that torch does not allow. Unless `whole`, it reads no more than a listing may."""
    names = _imports(_files(model), inf if whole else _LISTING_BYTES)
    allowed = set(_tables.load("weights_only")["allowed"]) if names else ()
    # A display may cut the list short, and the many classes of torch's own are the least alarming.
    return sorted((name for name in names if name not in allowed), key=lambda name: name.startswith("torch."))


def refused_in_repo(model: Model | None, pickles: Iterable[str]) -> list[str]:
    """`refused`, for a scan. `pickles` has the paths of all the repo's, which need not be the model's."""
    read = [file.url for file in _files(model)] if model else []
    others = (path for path in pickles if not any(f"/{url}".endswith(f"/{path}") for url in read))
    return [*(refused(model) if model else ()), *map(not_read, others)]
