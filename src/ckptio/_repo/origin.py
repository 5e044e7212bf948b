"""What `open` found around the tensors: their files, their folder and its config."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from ckptio._formats.base import Contents, Metadata
from ckptio._model.caching import cached_attribute
from ckptio._model.errors import AccessDeniedError, FormatError, LimitError, NotFoundError, error_prefix
from ckptio._model.json import parse_object
from ckptio._model.limits import Limits
from ckptio._model.nodes import Checksum, Node
from ckptio._quant.scheme import FILES, Scheme, scheme_in
from ckptio._quant.weights import CODE_DTYPES
from ckptio._repo.filenames import ADAPTER_STEM, WeightName
from ckptio._storage.store import File, Listing, Location

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"


def read_json(file: File, limits: Limits, *, finite: bool = True) -> dict[str, Any]:
    with error_prefix(file.url):
        limits.check("max_json_bytes", file.size, "the size of the JSON")
        return parse_object(file.read(0, file.size), limits, finite=finite)


def json_if_present(location: Location) -> dict[str, Any] | None:
    file = location.file()
    try:
        file.head()
    except NotFoundError:
        return None
    except AccessDeniedError:
        # A link signed for one file says nothing of its neighbours.
        if location.store.portable:
            raise
        return None
    return read_json(file, location.store.limits, finite=False)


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
    tensors: Mapping[str, Node] = field(default_factory=dict)
    """As they were stored, before any edit. So is the `metadata`."""
    metadata: Metadata = field(default_factory=Metadata)
    doubts: list[str] = field(default_factory=list)
    """What the headers say against taking the tensors for a whole model."""
    listing: Listing | None = None
    """What its folder holds, if it was found there and not named."""

    @classmethod
    def of(
        cls, folder: Location, files: list[File], name: WeightName | None, format: str, contents: Contents
    ) -> "Model":
        return cls(
            folder,
            files,
            name,
            format,
            [contents.checksums],
            contents.containers,
            contents.tensors,
            contents.metadata,
            list(contents.doubts),
        )

    def __getstate__(self) -> dict[str, Any]:
        """Only `verify` uses the checksums, and it opens the files for itself."""
        return vars(self) | {"checksums": []}

    @property
    def is_adapter(self) -> bool:
        return self.name is not None and self.name.stem == ADAPTER_STEM

    @property
    def config_name(self) -> str:
        return ADAPTER_CONFIG if self.is_adapter else CONFIG

    @property
    def has_read_config(self) -> bool:
        return "config" in vars(self)

    @cached_attribute
    def config(self) -> dict[str, Any] | None:
        if self.listing is not None and self.config_name not in self.listing.files:
            return None
        return json_if_present(self.folder / self.config_name)

    @cached_attribute
    def _scheme(self) -> Scheme | None:
        """Each other file costs a request where there is no listing, so it takes codes to look for those."""
        with suppress(FormatError, LimitError):
            if scheme := scheme_in(self.config):
                return scheme
        has_codes = any(node.dtype in CODE_DTYPES and len(node.shape) > 1 for node in self.tensors.values())
        for file in (*FILES, "params.json") if has_codes else ():
            with suppress(FormatError, LimitError):
                is_there = self.listing is None or file in self.listing.files
                if is_there and (scheme := scheme_in(json_if_present(self.folder / file), file)):
                    return scheme
        return None

    def scheme(self) -> Scheme | None:
        """How the repo says that it is quantised."""
        return self._scheme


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
