"""Which fsspec instance a process may use, and when its threads must take turns at it."""

import os
import pickle
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from copy import deepcopy
from typing import Any
from weakref import WeakValueDictionary

import cloudpickle
from fsspec.archive import AbstractArchiveFileSystem
from fsspec.implementations.arrow import ArrowFSWrapper
from fsspec.implementations.cached import CachingFileSystem, WholeFileCacheFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem

from ckptio._addresses.redact import redact
from ckptio._core.errors import StorageError, UnsupportedError
from ckptio._core.process import PerProcess, process_lock

_ONE_CONNECTION = {"ftp", "sftp", "ssh", "smb"}

_turns: PerProcess[WeakValueDictionary[int, Any]] = PerProcess(WeakValueDictionary)
_turns_lock = process_lock()


def unwrapped(wrapper: Any, path: str) -> tuple[Any, str]:
    """The pyarrow filesystem behind fsspec's wrapper and any subtrees, and the path that it gets."""
    fs = wrapper.fs
    while fs.type_name == "subtree":
        fs, path = fs.base_fs, fs.base_path + path.lstrip("/")
    return fs, path


def protocols_of(fs: Any) -> set[str]:
    if isinstance(fs, ArrowFSWrapper):
        return {unwrapped(fs, "")[0].type_name}
    return {fs.protocol} if isinstance(fs.protocol, str) else set(fs.protocol)


def _layers(fs: Any) -> Iterator[Any]:
    yield fs
    if isinstance(fs, CachingFileSystem | DirFileSystem):
        yield from _layers(fs.fs)


def innermost(fs: Any, path: str) -> tuple[Any, str]:
    """The filesystem behind any caches and folder prefixes, and the path that it gets."""
    for layer in _layers(fs):
        if isinstance(layer, DirFileSystem) and layer.path:
            path = f"{layer.path.rstrip('/')}/{path.lstrip('/')}" if path else layer.path
    return layer, path


def is_in_memory(fs: Any) -> bool:
    inner = innermost(fs, "")[0]
    return isinstance(inner, MemoryFileSystem) or "mock" in protocols_of(inner)


def turn_at(fs: Any) -> AbstractContextManager[Any]:
    """A lock, if calls share a file or a connection. It is the instance's, as stores can share one."""
    for layer in reversed(list(_layers(fs))):
        if isinstance(layer, AbstractArchiveFileSystem | CachingFileSystem) or (
            protocols_of(layer) & _ONE_CONNECTION
        ):
            with _turns_lock():
                turn: AbstractContextManager[Any] = _turns().setdefault(id(layer), threading.RLock())
                return turn
    return nullcontext()


def _cannot_copy(fs: str, cause: object) -> UnsupportedError:
    return UnsupportedError(
        f"the filesystem {fs} cannot go to another process ({redact(cause)}): make it from a path or a URL "
        "and plain options, or open the checkpoint in the process that reads it"
    )


def _after_fork(fs: Any) -> Any:
    """A copy for a child, made from the constructor's arguments, with its own files and connections."""
    # These hold no connection, and a copy could lack what is in their memory.
    kept = {id(each): each for each in _layers(fs) if isinstance(each, MemoryFileSystem | LocalFileSystem)}
    if isinstance(fs, WholeFileCacheFileSystem) and fs.storage_options.get("cache_storage", "TMP") == "TMP":
        # The child reads what its parent has fetched, and what it adds is removed with the parent's folder.
        folders = [*fs.storage, tempfile.mkdtemp(dir=fs.storage[-1])]
        return type(fs)(
            *deepcopy(fs.storage_args, kept),
            **deepcopy(fs.storage_options, kept) | {"cache_storage": folders},
        )
    return deepcopy(fs, kept)


class Instances:
    """Call it for this process's instance of a filesystem. Other processes make theirs on first use."""

    def __init__(self, fs: Any) -> None:
        self._kind, self.original, self._home = type(fs).__name__, fs, os.getpid()
        self._pickled = b""
        self._own, self._lock = PerProcess(self._create), process_lock()

    def __call__(self) -> Any:
        with self._lock():  # without it, every thread would open a connection
            return self._own()

    @property
    def at_home(self) -> bool:
        return os.getpid() == self._home

    def check_travels(self) -> None:
        """Raise unless a copy in another process would see the same files."""
        if is_in_memory(self()):
            raise _cannot_copy(self._kind, "its files are in this one's memory, which workers cannot reach")
        self.__getstate__()

    def _create(self) -> Any:
        try:
            if self._pickled:
                return pickle.loads(self._pickled)
            return self.original if self.at_home else _after_fork(self.original)
        except (TypeError, pickle.PicklingError) as error:
            raise _cannot_copy(self._kind, error) from None
        except Exception as error:
            raise StorageError(f"cannot connect this process's {self._kind}: {redact(error)}") from None

    def __getstate__(self) -> dict[str, Any]:
        """The filesystem stays a pickle until it is used, since an error in unpickling can hang a pool."""
        try:
            return vars(self) | {
                "original": None,
                "_pickled": self._pickled or cloudpickle.dumps(self.original),
            }
        except Exception as error:
            raise _cannot_copy(self._kind, error) from None
