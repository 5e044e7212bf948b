"""How both of TensorFlow's formats describe a tensor: its type, its shape and its slices."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ckptio._core.dtypes import DTYPES, DType, Shape
from ckptio._core.errors import FormatError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Tile
from ckptio._formats.base import UNREAD, Contents, Metadata, checked_size
from ckptio._formats.protobuf import parse
from ckptio._formats.tensorflow.table import damaged
from ckptio._ops.tiling import assemble

# By their codes in types.proto. A quantised integer is stored as a plain one, with no scale.
_CODES = {
    "float32": [1],
    "float64": [2],
    "int32": [3, 13],
    "uint8": [4, 12],
    "int16": [5, 15],
    "int8": [6, 11],
    "complex64": [8],
    "int64": [9],
    "bool": [10],
    "bfloat16": [14],
    "uint16": [16, 17],
    "complex128": [18],
    "float16": [19],
    "uint32": [22],
    "uint64": [23],
    "float8_e5m2": [24],
    "float8_e4m3fn": [25],
    "float8_e4m3fnuz": [26],
    "float8_e5m2fnuz": [28],
}
_DTYPES = {code: DTYPES[name] for name, codes in _CODES.items() for code in codes}
_NO_TENSORS = (7, 20, 21)  # text, resources and variants
_UNREAD_TYPES = {27: "float8_e4m3b11fnuz", 29: "int4", 30: "uint4", 31: "int2", 32: "uint2", 33: "float4"}
# Every checkpoint of TensorFlow 2 has it, and it only repeats what the names say.
_OBJECT_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_DIM, _DIM_SIZE, _EXTENT, _EXTENT_START, _EXTENT_LENGTH = 2, 1, 1, 1, 2
_MOST_SCOPES = 64


class Described(NamedTuple):
    name: str
    dtype: DType
    shape: Shape
    nbytes: int


class SavedSlice(NamedTuple):
    key: bytes
    """Of the table's entry for its values."""
    origin: Shape
    shape: Shape


Sliced = Mapping[str, tuple[Described, Sequence[Tile]]]
"""By name, the tensors that were saved in slices, with those."""


def _weight_above(slot: Described, sliced: Sliced) -> str | None:
    """The partitioned variable that this tensor is named below, and has the shape of, as its slots do."""
    scopes = slot.name.split("/", _MOST_SCOPES)
    for name in ("/".join(scopes[:count]) for count in range(1, len(scopes))):
        weight, tiles = sliced.get(name, (slot, ()))
        if len(tiles) > 1 and weight.shape[: len(slot.shape)] == slot.shape:
            return name
    return None


class Catalog:
    """Checks what the entries describe, and accounts in its `contents` for those that give no tensor."""

    def __init__(self, limits: Limits) -> None:
        self.contents, self._limits = Contents({}, Metadata({}, "tensorflow")), limits
        self._shapes: dict[bytes, Shape] = {}

    def describe(self, key: bytes, code: int, shapes: Sequence[bytes]) -> Described | None:
        name, message = key.decode(errors="backslashreplace"), b"".join(shapes)
        if (dtype := _DTYPES.get(code)) is None:
            if code not in _NO_TENSORS:
                kind = _UNREAD_TYPES.get(code, code)
                self.contents.skipped[name] = f"its TensorFlow type, {kind}, is not one of ckptio's dtypes"
            elif name != _OBJECT_GRAPH:
                self.contents.metadata.values[name] = UNREAD
            return None
        if (shape := self._shapes.get(message)) is None:
            dims = parse(message)[1].get(_DIM, ())
            self._limits.check("max_rank", len(dims), f"the rank of {quote(name)}")
            shape = self._shapes[message] = tuple(parse(dim)[0].get(_DIM_SIZE, 0) for dim in dims)
        return Described(name, dtype, shape, checked_size(name, dtype, shape, self._limits))

    def joined(self, sliced: Sliced) -> dict[str, Node]:
        """The tensors that slices make up. A gap is damage, except in a slot of a partitioned variable.

        Inside a variable scope, TensorFlow 1 gives each part of such a slot a name of its own, such as
        `emb/art_0/Adam`, and yet the shape of the whole.
        """
        nodes = {}
        for name, (tensor, tiles) in sliced.items():
            try:
                nodes[name] = assemble(name, tensor.dtype, tensor.shape, tiles)
            except FormatError:
                if not (weight := _weight_above(tensor, sliced)):
                    raise
                self.contents.skipped[name] = f"TensorFlow saved only a part of this slot of {quote(weight)}"
        return nodes


def _ordered(number: int) -> bytes:
    """A signed number in OrderedCode: as many ones as it has bytes, added to its two's complement."""
    size = max(number, ~number).bit_length() // 7 + 1
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size)


def slice_of(key: bytes, whole: Described, message: bytes) -> SavedSlice:
    """The part of a tensor that a TensorSliceProto describes."""
    extents = parse(message)[1].get(_EXTENT, ())
    if (rank := len(extents)) != len(whole.shape):
        raise damaged(f"a slice of tensor {quote(whole.name)} has another rank")
    escaped = b"\0\xff".join(part.replace(b"\xff", b"\xff\0") for part in key.split(b"\0"))
    width = (rank.bit_length() + 7) // 8
    code, origin, shape = b"\0%b\0\1%c%b" % (escaped, width, rank.to_bytes(width)), [], []
    for (numbers, _), extent in zip(map(parse, extents), whole.shape):
        start, length = numbers.get(_EXTENT_START, 0), numbers.get(_EXTENT_LENGTH, -1)
        code += _ordered(start) + _ordered(length)
        origin.append(start)
        shape.append(extent if length < 0 else length)
    return SavedSlice(code, tuple(origin), tuple(shape))
