"""Python's numbers, which Orbax stores as arrays of no axes and gives back as numbers."""

from ckptio._core.blobs import Encoded, Memory, Source
from ckptio._core.dtypes import numpy_dtype
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node, Stored
from ckptio._formats.flax.tree import Skipped
from ckptio._formats.orbax.chunks import locate
from ckptio._stream.codecs.decoders import decode


def as_number(leaf: Node | Skipped, limits: Limits) -> object:
    """The value of an array of no axes. Anything else stays as it is."""
    import numpy as np

    if isinstance(leaf, Skipped) or leaf.shape or (dtype := numpy_dtype(leaf.dtype)) is None:
        return leaf
    data: bytes | memoryview
    match locate([leaf], limits)[0] if isinstance(leaf, Deferred) else leaf:
        case Stored(blob=Encoded() as blob):
            limits.check("max_header_bytes", blob.length, "the size of a stored number")
            data = b"".join(decode(blob, iter([blob.source.read(blob.offset, blob.length)])))
        case Stored(blob=Source() as source, offset=offset):
            data = source.read(offset, leaf.nbytes)
        case Stored(blob=Memory() as memory):
            data = memory.data
        case _:
            return leaf
    return np.frombuffer(data, dtype, count=1).item()
