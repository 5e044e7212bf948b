"""What a destination's name asks for."""

import os
from typing import NamedTuple

from ckptio._convert.spec import writer_for
from ckptio._formats.registry import DEFAULT, DESTINATIONS
from ckptio._model.errors import PlanError, UnsupportedError
from ckptio._model.limits import Limits
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate


class Target(NamedTuple):
    location: Location
    is_file: bool
    format: str

    @property
    def folder(self) -> Location:
        return self.location.parent if self.is_file else self.location

    @property
    def misleads(self) -> bool:
        """Whether the file's extension is that of another format."""
        named = DESTINATIONS.get(os.path.splitext(self.location.name)[1].lower(), ())
        return self.is_file and len(named) == 1 and self.format not in named


def target(dest: Url, to: str | None, options: Options | None, limits: Limits | None) -> Target:
    if os.fspath(dest).startswith("hf://"):  # locating it would already ask the Hub for the repo
        raise UnsupportedError("cannot write to the Hub: write to a local folder, and upload that")
    location = locate(dest, options, limits)
    location.store.check_writable(location.path)
    extension = os.path.splitext(location.name)[1].lower()
    is_file = extension in DESTINATIONS and not os.fspath(dest).endswith(("/", os.sep))
    implied = DESTINATIONS[extension] if is_file else (DEFAULT,)
    format, *others = (to,) if to else implied
    if others:
        choices = " or ".join(f"--to {name}" for name in (format, *others))
        raise PlanError(f"{location.url} could be either of two formats: choose with {choices}")
    writer_for(format)
    if is_file and location.store.is_folder(location.path):
        raise PlanError(f"{location.url} is a folder, though its name asks for one file: end it with '/'")
    return Target(location, is_file, format)
