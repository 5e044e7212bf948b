"""The container of PyTorch 0.1: a tar of a table of storages, a table of tensors and the pickle."""

from itertools import islice
from typing import Any

from ckptio._archives import tar_reader
from ckptio._core.blobs import Source
from ckptio._core.errors import UnsupportedError
from ckptio._core.limits import Limits
from ckptio._core.prefetch import Prefetched
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.pickle.values import Call, Global, Persistent
from ckptio._formats.torch.storages import Place, Saved, element_type, is_count, malformed

_MEMBERS = {"storages", "tensors", "pickle"}
_MOST_MEMBERS = 16

Identity = tuple[Any, ...]


def load(source: Source, limits: Limits) -> Saved:
    machine = Machine(limits, source)
    streams = {
        name: PickleStream(source, machine, *bounds) for name, bounds in _members(source, limits).items()
    }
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


def _members(source: Source, limits: Limits) -> dict[str, tuple[int, int]]:
    """Of two members with one name, PyTorch takes the last."""
    members = list(islice(tar_reader.members(Prefetched(source).read_on, limits), _MOST_MEMBERS + 1))
    found = {m.name: (m.offset_data, m.offset_data + m.size) for m in members if m.name in _MEMBERS}
    if len(found) == len(_MEMBERS) and len(members) <= _MOST_MEMBERS:
        return found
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
