"""What `open` found around the tensors: their files, their folder and its config."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckptio._formats.base import Checksum
from ckptio._model.errors import AccessDeniedError, NotFoundError, error_prefix
from ckptio._model.json import parse_object
from ckptio._model.limits import Limits
from ckptio._repo.caching import cached_attribute
from ckptio._repo.filenames import WeightName
from ckptio._storage.store import File, Listing, Location

CONFIG = "config.json"


def read_json(file: File, limits: Limits, *, finite: bool = True) -> dict[str, Any]:
    with error_prefix(file.url):
        limits.check("max_json_bytes", file.size, "the size of the JSON")
        return parse_object(file.read(0, file.size), limits, finite=finite)


@dataclass
class Model:
    """One model's weights: a whole checkpoint, or one component of a pipeline."""

    folder: Location
    files: list[File]
    """The weights and their index."""
    name: WeightName | None
    format: str
    checksums: list[Callable[[], Sequence[Checksum]]] = field(default_factory=list)
    containers: frozenset[str] = frozenset()

    def __getstate__(self) -> dict[str, Any]:
        """Only `verify` uses the checksums, and it opens the files for itself."""
        return vars(self) | {"checksums": []}

    @cached_attribute
    def config(self) -> dict[str, Any] | None:
        file = (self.folder / CONFIG).file()
        try:
            file.head()
        except NotFoundError:
            return None
        except AccessDeniedError:
            # A link signed for one file says nothing of its neighbours.
            if self.folder.store.portable:
                raise
            return None
        return read_json(file, self.folder.store.limits, finite=False)


@dataclass
class Origin:
    location: Location
    folder: Location
    models: dict[str, Model]
    """By component; the one model of an ordinary checkpoint has the key ""."""
    is_repo: bool
    """Whether the user named the folder or its index, and so means its other files too."""
    notes: list[str] = field(default_factory=list)
    components: list[str] = field(default_factory=list)
    """All of a pipeline's folders, with weights or without."""
    listing: Listing | None = None
    """What `folder` holds, if opening had to list it."""

    def component(self, name: str) -> "Origin":
        model = self.models[name]
        return Origin(model.folder, model.folder, {"": model}, True, self.notes)
