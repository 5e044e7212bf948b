"""A file that the caller has opened, as a filesystem with only that file."""

import io
import os
import threading
from typing import Any, NoReturn

from fsspec.implementations.local import LocalFileSystem
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from ckptio._addresses.redact import shown
from ckptio._core.errors import ArgumentError
from ckptio._storage.generic.versions import describe


class OneFile(AbstractFileSystem):  # type: ignore[misc]
    """It leaves the file open, and at the position that it had."""

    protocol, cachable = "open", False

    def __init__(self, file: Any, opener: Any = None) -> None:
        """`opener` is the `OpenFile` that gave the file, if we opened it ourselves."""
        super().__init__()
        self.opener = opener
        is_open = not getattr(file, "closed", False) and getattr(file, "readable", lambda: True)()
        if not is_open or isinstance(file, io.TextIOBase) or not hasattr(file, "seek"):
            raise ArgumentError("the file must be open for reading, in binary mode: open(path, 'rb')")
        if not getattr(file, "seekable", lambda: True)():
            raise ArgumentError("the file cannot seek, as a pipe cannot: read it into io.BytesIO, or save it")
        self._file, self._lock = file, threading.Lock()
        named = opener or file
        path = getattr(named, "path", None) or getattr(named, "name", None)
        path = os.fspath(path) if isinstance(path, str | os.PathLike) else ""
        self.name = "/" + (os.path.basename(shown(path)) or "file")
        self.origin = (getattr(named, "fs", None) or LocalFileSystem(), path) if path else None
        """The filesystem and the path that it was opened from, which a conversion must not write to."""
        self._size = getattr(file, "size", None)
        if type(self._size) is not int:
            position, _ = file.tell(), file.seek(0, os.SEEK_END)
            self._size, _ = file.tell(), file.seek(position)

    def __reduce__(self) -> NoReturn:
        raise TypeError("it reads a file that is open in this one")

    def ls(self, path: str, detail: bool = True) -> list[Any]:
        return []

    def info(self, path: str) -> dict[str, Any]:
        if path != self.name:
            raise FileNotFoundError("an open file has no other files beside it")
        details = {}
        try:
            details["mtime"] = os.fstat(self._file.fileno()).st_mtime_ns / 1e9
        except (OSError, AttributeError):
            if self.origin and not isinstance(self.origin[0], LocalFileSystem):
                details = describe(*self.origin, {})
        return details | {"name": path, "type": "file", "size": self._size}

    def cat_file(self, path: str, start: int, end: int) -> bytes:
        file, pieces = self._file, []
        with self._lock:
            if isinstance(file, AbstractBufferedFile) and not file.closed:
                return bytes(file._fetch_range(start, end))  # `read` would fetch up to 50 MB around it.
            position = file.tell()
            try:
                file.seek(start)
                while start < end and (piece := file.read(end - start)):
                    pieces.append(piece)
                    start += len(piece)
            finally:
                file.seek(position)
        return b"".join(pieces)
