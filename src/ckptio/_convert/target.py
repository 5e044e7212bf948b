"""What a destination's name asks for: one file or a folder, and in which format."""

import os
import re
from difflib import SequenceMatcher
from typing import NamedTuple

from ckptio._core.errors import PlanError, UnsupportedError
from ckptio._core.options import Options
from ckptio._edits.apply import MILA
from ckptio._formats import registry
from ckptio._formats.diagnose import UNREAD_EXTENSIONS
from ckptio._repo import filenames
from ckptio._storage.store import Location
from ckptio._storage.urls import Url, locate

# A shorter extension is one letter from many ordinary words.
_LONG_EXTENSION = 7
_AS_FOLDER = "For a folder of that name, end it with '/'"


class Target(NamedTuple):
    location: Location
    format: str
    named: tuple[str, ...] = ()
    """The formats that its extension stands for. It has none if it is a folder."""

    @property
    def is_file(self) -> bool:
        return bool(self.named)

    @property
    def folder(self) -> Location:
        return self.location.parent if self.is_file else self.location


def _is_one_letter_from(typed: str, known: str) -> bool:
    shared = sum(block.size for block in SequenceMatcher(None, typed, known).get_matching_blocks())
    return max(len(typed), len(known)) - shared <= 1


def _formats_named_by(location: Location) -> tuple[str, ...]:
    """The formats that the extension stands for. A name that only looks like a model's file is refused."""
    name, default = location.name, registry.named(registry.DEFAULT)
    extension = os.path.splitext(name)[1].lower()
    if extension in default.extensions:
        return (default.name,)
    if not re.fullmatch(r"\.[a-z]\w*", extension):
        return ()
    parsed, formats = filenames.parse(name), list(registry.every())
    # A plain `.tar` is an archive, though PyTorch's files may end in `.pth.tar`.
    is_archive = parsed and parsed.format.checkpoint_pattern and not filenames.output_name(name, parsed)
    if writers := [
        each.name for each in formats if extension in each.extensions and each.writer and not is_archive
    ]:
        return tuple(sorted(writers, reverse=True))
    if parsed or filenames.is_export(name) or filenames.is_foreign_weights(name):
        raise PlanError(
            f"{location.url} is named as a {extension} file, which ckptio does not write. {_AS_FOLDER}"
        )
    for known in (*(ending for each in formats for ending in each.extensions), *UNREAD_EXTENSIONS):
        if len(known) >= _LONG_EXTENSION and _is_one_letter_from(extension, known):
            raise PlanError(f"{location.url} ends in {extension}: did you mean {known}? {_AS_FOLDER}")
    return ()


def target_of(dest: Url, options: Options) -> Target:
    if os.fspath(dest).startswith("hf://"):  # locating it would already ask the Hub for the repo
        raise UnsupportedError("cannot write to the Hub: write to a local folder, and upload that")
    location = locate(dest, options.dest_options, options.limits)
    location.store.check_writable(location.path)
    named = () if os.fspath(dest).endswith(("/", os.sep)) else _formats_named_by(location)
    is_for_mila = options.recipe == MILA and (not named or MILA in named)
    format, *others = [options.to] if options.to else [MILA] if is_for_mila else named or [registry.DEFAULT]
    if others:
        choices = " or ".join(f"--to {name}" for name in named)
        raise PlanError(f"{location.url} could be either of two formats: choose with {choices}")
    if named and location.store.is_folder(location.path):
        raise PlanError(f"{location.url} is a folder, though its name asks for one file: end it with '/'")
    return Target(location, format, named)
