"""The container before PyTorch 1.6: five pickles, then each storage behind its element count."""

from ckptio._core.blobs import Source
from ckptio._core.errors import UnsupportedError
from ckptio._core.limits import Limits
from ckptio._formats.base import cut_short
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.torch.storages import Place, Saved, malformed, sizes_by_key

_VERSION = 1001
_COUNT_BYTES = 8


def load(source: Source, limits: Limits) -> Saved:
    machine = Machine(limits, source)
    stream = PickleStream(source, machine)
    _magic, version, _system = (stream.pickle().value for _ in range(3))
    if version != _VERSION:
        raise UnsupportedError(f"this legacy PyTorch file is damaged, or is not of version {_VERSION}")
    root, keys = stream.pickle(), stream.pickle().value
    sizes = sizes_by_key([reference.id for reference in root.references])
    if type(keys) is not list:
        raise malformed("list of storages")
    places: dict[str, Place] = {}
    at = stream.position
    for key in keys:
        if type(key) is not str or key not in sizes or key in places:
            raise malformed("list of storages")
        places[key] = source, at + _COUNT_BYTES, sizes[key]
        at += _COUNT_BYTES + sizes[key]
    if at > source.size:
        raise cut_short(at, source.size)
    return Saved(root.value, machine, places)
