"""A checkpoint as it was opened: its files, its folder, and what their headers said before any edit."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import FormatError, LimitError
from ckptio._core.notes import Note
from ckptio._formats import registry
from ckptio._formats.base import Contents
from ckptio._formats.foreign import ForeignFormat
from ckptio._quant.neighbours import is_file_of_scales
from ckptio._quant.scheme import FILES, Scheme, scheme_in
from ckptio._quant.weights import CODE_DTYPES
from ckptio._repo.config import ConfigFile, json_if_present
from ckptio._repo.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
    CONFIG,
    NATIVE_CONFIG,
    SCALES_SUFFIX,
    Role,
    WeightName,
)
from ckptio._repo.folder import StoredFolder
from ckptio._storage.store import File, Listing, Location


@dataclass
class WeightFiles:
    """One model's stored weights: a whole checkpoint, or one component of a pipeline."""

    folder: Location
    """Where its config and its other files are."""
    files: list[File]
    """The weights, after their index if they have one."""
    name: WeightName | None
    format: str
    contents: Contents
    listing: Listing | None = None
    """What its folder holds, if it was found there and not named."""
    roles: Mapping[str, Role] | None = None
    """Those of the other weights in that listing, once `roles_beside` has worked them out."""

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the checksums, which only `verify` uses, on files that it opens for itself."""
        return vars(self) | {"contents": replace(self.contents, checksums=tuple)}

    @property
    def is_adapter(self) -> bool:
        return self.name is not None and self.name.stem == ADAPTER_STEM

    @property
    def foreign_format(self) -> ForeignFormat | None:
        """Its format, if that is another framework's."""
        format = registry.named(self.format)
        return format if isinstance(format, ForeignFormat) else None

    @property
    def config_name(self) -> str:
        return ADAPTER_CONFIG if self.is_adapter else CONFIG

    def _may_have(self, name: str) -> bool:
        return self.listing is None or name in self.listing.files

    @cached_attribute
    def config_file(self) -> ConfigFile | None:
        return ConfigFile(self.folder / self.config_name) if self._may_have(self.config_name) else None

    @cached_attribute
    def scheme_beside(self) -> Scheme | None:
        """The scheme that a file other than the config declares. It is looked for only if there are codes."""
        has_codes = any(n.dtype in CODE_DTYPES and len(n.shape) > 1 for n in self.contents.tensors.values())
        for file in filter(self._may_have, (*FILES, NATIVE_CONFIG)) if has_codes else ():
            with suppress(FormatError, LimitError):
                if scheme := scheme_in(json_if_present(self.folder / file), file):
                    return scheme
        return None

    @cached_attribute
    def file_of_scales(self) -> str | None:
        """A file beside the weights that is named as their scales would be, as HunyuanVideo has one."""
        if not self.files:
            return None
        own, folder = self.files[0].location.name, StoredFolder(self.files[0].location.parent)
        listing = self.listing or (folder.listing if folder.is_listed() else None)
        listing = listing or folder.probe([own.rpartition(".")[0] + SCALES_SUFFIX])
        return next((name for name in sorted(listing.files) if is_file_of_scales(name, own)), None)


@dataclass
class Input:
    """What was found at a URL that the user gave."""

    location: Location
    folder: Location
    weights: dict[str, WeightFiles]
    """By the folder of a pipeline's component. An ordinary checkpoint has only the key ""."""
    is_repo: bool
    """Whether the user named the folder or its index, and so means its other files too."""
    notes: list[Note] = field(default_factory=list)
    """What `open` warns of."""
    listing: Listing | None = None
    """What `folder` holds, if opening had to list it."""
    archives: list[File] = field(default_factory=list)
    """The archive that `folder` is in, after any that hold that one."""

    @property
    def files(self) -> list[File]:
        return [*(file for each in self.weights.values() for file in each.files), *self.archives]

    def component(self, name: str) -> "Input":
        """One component of a pipeline, as if its own folder had been opened."""
        weights = self.weights[name]
        return Input(weights.folder, weights.folder, {"": weights}, True, self.notes, None, self.archives)
