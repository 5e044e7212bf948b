"""Writes to GCS and Azure that are safe to send twice."""

import os
from collections.abc import Callable
from contextlib import suppress

from ckptio._core.errors import AccessDeniedError, NotFoundError
from ckptio._core.log import log
from ckptio._storage.cloud.store import CloudStore, Request, StoredObject
from ckptio._storage.store import Conflict, Expected
from ckptio._storage.upload import P, Upload
from ckptio._storage.web.reply import Reply


class CloudUpload(Upload[P]):
    _store: CloudStore

    def __init__(self, store: CloudStore, path: str, size: int, memory: int) -> None:
        super().__init__(store, path, size, memory)
        self._writer = os.urandom(12).hex()
        """It goes into the metadata of what we write, so that we can tell our object from any other."""

    def _start(self) -> None:
        pass

    def _stored(self, path: str) -> StoredObject | None:
        with suppress(NotFoundError):
            return self._store.describe(path)
        return None

    def _create(
        self, path: str, request: Request, expected: Expected | None, version_of: Callable[[Reply], str]
    ) -> str:
        """Make the object at `path`, which is the file or a piece of it, and return its version."""
        try:
            return self._store.call("write", self._path, request, version_of)
        except (Conflict, NotFoundError) as error:
            try:
                stored = self._stored(path)
            except AccessDeniedError:
                raise error from None
            # If a reply is lost, the next try fails on what the first has done.
            if stored and stored.writer == self._writer:
                log.info("a reply in the upload of %s was lost, but it arrived", self._store.url(self._path))
                return stored.info.version
            if expected and expected.info != (stored and stored.info):
                raise Conflict from None
            raise
