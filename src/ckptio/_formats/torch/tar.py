"""The container of PyTorch 0.1: a tar of a table of storages, a table of tensors and the pickle."""

import tarfile
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, UnsupportedError
from ckptio._core.limits import Limits
from ckptio._core.sizes import round_up
from ckptio._formats.base import cut_short
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.pickle.values import Call, Global, Persistent
from ckptio._formats.torch.storages import Place, Saved, element_type, is_count, malformed

_MEMBERS = {"storages", "tensors", "pickle"}
_MOST_HEADERS = 16  # four members, each perhaps behind an extended header

Identity = tuple[Any, ...]


def load(source: Source, limits: Limits) -> Saved:
    machine = Machine(limits)
    streams = {name: PickleStream(source, machine, *bounds) for name, bounds in _members(source).items()}
    places: dict[str, Place] = {}
    storages = _storages(streams["storages"], source, places, limits)
    tensors = _tensors(streams["tensors"], storages, limits)
    root = streams["pickle"].pickle()
    # Here a persistent id is only a key: replace it with what later containers would have pickled.
    for reference in root.references:
        if type(reference.id) is not tuple:
            key = _key(reference.id)
            reference.id = tensors.get(key) or storages.get(key)
    return Saved(root.value, machine, places)


def _members(source: Source) -> dict[str, tuple[int, int]]:
    found, at = {}, 0
    for _ in range(_MOST_HEADERS):
        if at + tarfile.BLOCKSIZE > source.size:
            raise cut_short(at + tarfile.BLOCKSIZE, source.size)
        block = source.read(at, tarfile.BLOCKSIZE)
        if not any(block):
            break
        try:
            header = tarfile.TarInfo.frombuf(block, "utf-8", "replace")
        except tarfile.HeaderError as error:
            raise FormatError(f"the tar is damaged at byte {at:,} ({error}). Copy it again") from None
        start = at + tarfile.BLOCKSIZE
        stop = start + max(0, header.size)
        if stop > source.size:
            raise cut_short(stop, source.size)
        if header.name in _MEMBERS:
            found[header.name] = start, stop
        if len(found) == len(_MEMBERS):
            return found
        at = round_up(stop, tarfile.BLOCKSIZE)
    raise UnsupportedError("this tar is not a PyTorch checkpoint. If it holds one, extract it first")


def _key(value: Any) -> str:
    if is_count(value):
        return str(value)
    if type(value) is not str:
        raise malformed("key")
    return value


def _rows(stream: PickleStream, limits: Limits) -> range:
    count = stream.pickle().value
    if not is_count(count):
        raise malformed("table")
    limits.check("max_file_tensors", count, "the number of tensors in the file")
    return range(count)


def _storages(
    stream: PickleStream, source: Source, places: dict[str, Place], limits: Limits
) -> dict[str, Identity]:
    """The persistent id of each storage. Those with data of their own are added to `places`."""
    found: dict[str, Identity] = {}
    for _ in _rows(stream, limits):
        match stream.pickle().value:
            case (key, location, Global() as kind):
                (count,) = stream.unpack("Q")
                size = count * element_type(kind).unit_bytes
                places[_key(key)] = source, stream.position, size
                found[_key(key)] = ("storage", kind, _key(key), location, count)
                stream.position += size
            case _:
                raise malformed("table of storages")
    views = stream.pickle().value
    if type(views) is not list:
        raise malformed("table of storages")
    for view in views:
        match view:
            case (key, root, first, count) if len(found.get(_key(root), ())) == 5:
                found[_key(key)] = (*found[_key(root)], (key, first, count))
            case _:
                raise malformed("view of a storage")
    return found


def _tensors(stream: PickleStream, storages: dict[str, Identity], limits: Limits) -> dict[str, Call]:
    found = {}
    for _ in _rows(stream, limits):
        match stream.pickle().value:
            case (key, storage, _) if _key(storage) in storages:
                (rank,) = stream.unpack("I4x")
                limits.check("max_rank", rank, "the rank of a tensor")
                *axes, offset = stream.unpack(f"{2 * rank + 1}q")
                args = (Persistent(storages[_key(storage)]), offset, axes[:rank], axes[rank:])
                found[_key(key)] = Call("torch._utils._rebuild_tensor", args)
            case _:
                raise malformed("table of tensors")
    return found
