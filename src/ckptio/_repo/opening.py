"""`ckptio.open`."""

import os
import re
from collections.abc import Set
from typing import Any

from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._formats import registry
from ckptio._model.errors import NotFoundError, warn
from ckptio._model.limits import Limits
from ckptio._repo import filenames
from ckptio._repo.reading import state_at
from ckptio._storage.store import Location
from ckptio._storage.urls import Options, Url, locate


def open_at(location: Location, format: str | None = None, hidden: Set[str] = frozenset()) -> Checkpoint:
    return from_state(state_at(location, format, hidden))


def _looks_like_a_repo(url: Url) -> bool:
    match = re.fullmatch(r"(\w[\w.-]*)/([\w.-]+)", url) if isinstance(url, str) else None
    return bool(match and not os.path.lexists(match[1]) and not filenames.parse(match[2]))


def open(
    url: Url,
    *,
    format: str | None = None,
    storage_options: Options | None = None,
    filesystem: Any = None,
    limits: Limits | None = None,
    cache: bool | Url | None = None,
) -> Checkpoint:
    """List a file, a folder, an index or a Hub repo from its headers. No tensor data is read.

    Args:
        url: A path, or a URL such as `s3://bucket/model`, `https://…` or `hf://owner/repo`.
        format: Read the files as this format. By default, their content decides.
        storage_options: The credentials and settings of the store, as fsspec spells them.
        filesystem: A ready fsspec filesystem, in place of `storage_options`.
        limits: Caps on what a file or a server may ask of ckptio.
        cache: True or a folder, to keep what is fetched on disk. By default, CKPTIO_CACHE decides.

    >>> ckpt = ckptio.open("model")
    >>> list(ckpt)
    ['embed.weight', 'layers.0.q_proj.weight']
    """
    if format is not None:
        registry.named(format)
    location = locate(url, storage_options, limits, filesystem)
    location.store.use_cache(cache)
    try:
        checkpoint = open_at(location, format)
    except NotFoundError as error:
        if filesystem is None and _looks_like_a_repo(url):
            raise NotFoundError(f"{error}. For a repo on the Hugging Face Hub, write hf://{url}") from None
        raise
    origin = state_of(checkpoint).origin
    for note in origin.notes if origin else ():
        warn(note)
    return checkpoint
