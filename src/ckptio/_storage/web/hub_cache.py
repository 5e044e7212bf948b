"""What the Hugging Face libraries have already downloaded. ckptio reads it, and never writes there."""

import os
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants

from ckptio._storage.store import is_relative


class HubCache:
    """One repo's folder, in the layout that huggingface_hub documents."""

    def __init__(self, kind: str, repo: str) -> None:
        self._name = "--".join([kind, *repo.split("/")])

    def _path(self, *parts: str) -> Path:
        return Path(constants.HF_HUB_CACHE, self._name, *parts)

    def commit_of(self, revision: str) -> str:
        """What the revision was when it was last downloaded; empty if it never was."""
        with suppress(OSError, ValueError):
            return self._path("refs", revision).read_text().strip() if is_relative(revision) else ""
        return ""

    def find(self, commit: str, name: str) -> str | None:
        path = self._path("snapshots", commit, name)
        return os.path.realpath(path) if is_relative(name) and os.path.isfile(path) else None

    def lacks(self, commit: str, name: str) -> bool:
        """Whether the Hub is known to have no such file at that commit."""
        return is_relative(name) and os.path.isfile(self._path(".no_exist", commit, name))

    def sizes(self, commit: str) -> dict[str, int | None]:
        root = self._path("snapshots", commit)
        with suppress(OSError):
            files = filter(Path.is_file, root.rglob("*"))
            return {path.relative_to(root).as_posix(): path.stat().st_size for path in files}
        return {}
