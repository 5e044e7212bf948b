"""No container: tensors or numpy arrays that `pickle.dump` saved, with their data inside the pickle."""

from ckptio._core.blobs import Source
from ckptio._core.errors import UnsupportedError
from ckptio._core.limits import Limits
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.torch.storages import Saved


def load(source: Source, limits: Limits) -> Saved:
    limits.check("max_pickle_bytes", source.size, "the size of the pickle")
    machine = Machine(limits, source)
    stream = PickleStream(source, machine)
    root = stream.pickle().value
    if rest := source.size - stream.position:
        raise UnsupportedError(
            f"this file goes on for {rest:,} bytes after its first pickle, in a way that "
            "ckptio does not read. Save it with torch.save"
        )
    return Saved(root, machine, {})
