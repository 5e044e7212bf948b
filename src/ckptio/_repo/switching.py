"""Refusing a folder whose update stopped in the middle of its switch."""

from contextlib import suppress

from ckptio._core.errors import AccessDeniedError, FormatError
from ckptio._repo.config import json_if_present
from ckptio._repo.filenames import CONFIG, PIPELINE_INDEX, STATE_FOLDER, SWITCH_SUFFIX
from ckptio._storage.store import Listing, Location


def refuse_half_switched(folder: Location, listing: Listing | None) -> None:
    """A switch takes the config away first and brings it back last, so a folder with one costs no request."""
    if not listing or STATE_FOLDER not in listing.folders or listing.files.keys() & {CONFIG, PIPELINE_INDEX}:
        return
    records = folder / STATE_FOLDER
    with suppress(AccessDeniedError):
        for name in (records.list() or Listing()).files:
            if name.endswith(SWITCH_SUFFIX) and (json_if_present(records / name) or {}).get("withdrawn"):
                raise FormatError(
                    f"{folder.url} has parts of two models, as its update did not finish: run that again"
                )
