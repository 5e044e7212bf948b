"""Other frameworks' formats, and what the names of their files mean."""

import re
from typing import NamedTuple

from ckptio._core.blobs import Source
from ckptio._core.errors import UnsupportedError
from ckptio._formats.base import Format


class IsArchive(UnsupportedError):
    """What `read` raises for a file that holds other files. Only a layer with storage can open those."""

    source: Source
    format: str
    kind: str
    """Either tar or zip."""
    members: tuple[str, ...]
    """The names under which frameworks keep the weights, beside whatever else the model needs."""


class ForeignName(NamedTuple):
    """The checkpoint that a file's name shows to be there."""

    format: "ForeignFormat"
    entry: str
    """The file to open."""
    output: str
    """The folder that a bulk run makes of it."""


class ForeignFormat(Format):
    """Another framework's format. Beside a model in any other format, its files are only a copy of that.

    Its `extensions`, `checkpoint_pattern` and `folder_pattern` count only where a folder has no such model.
    `checkpoint_pattern` matches names that have none of the `extensions`. A file with one of the
    `data_extensions` is a bulk job only beside a config.
    """

    is_archive = False
    """Whether a file is a whole repo, which takes nothing from the folder that it lies in."""
    step_mark: str | None = None
    """The file that a trainer puts in a step's folder, above the checkpoints of that step."""
    entry_suffix = ""
    """If set, `checkpoint_pattern` matches data files, and group 1 with this ending is the file to open."""
    part_pattern: str | None = None
    """Matches the other names that belong to a checkpoint in this format, and so are not carried over.

    A folder's name ends in "/".
    """

    def checkpoint_of(self, name: str) -> ForeignName | None:
        if match := re.fullmatch(self.checkpoint_pattern, name) if self.checkpoint_pattern else None:
            return ForeignName(self, match[1] + self.entry_suffix if self.entry_suffix else name, match[1])
        return None

    def has_part(self, name: str) -> bool:
        return bool(self.part_pattern and re.fullmatch(self.part_pattern, name))
