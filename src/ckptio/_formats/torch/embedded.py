"""Data that is inside the pickle itself: bytes, numpy arrays and storages that were pickled alone."""

import struct
from typing import Any

from ckptio._core.blobs import Blob, Memory
from ckptio._core.dtypes import DTYPES, DType, Shape
from ckptio._core.errors import quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._formats.base import checked_size
from ckptio._formats.numpy_types import BY_CODE, array_node
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.values import Call, Global
from ckptio._formats.torch import storages
from ckptio._formats.torch.storages import Unreadable, is_count, malformed
from ckptio._ops.layout import transpose

_CORES = ("numpy.core", "numpy._core")
ARRAYS = {f"{core}.{name}" for core in _CORES for name in ("multiarray._reconstruct", "numeric._frombuffer")}
SCALARS = {f"{core}.multiarray.scalar" for core in _CORES}
PICKLED_STORAGE = "torch.storage._load_from_bytes"

_STRUCT_CODES = dict(zip("b1 i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split(), [*"?bhiqBHIQefd", "2f", "2d"]))  # noqa: SIM905


def shape_of(value: Any, limits: Limits) -> Shape:
    """A tuple, list or `torch.Size` of counts, as a tuple."""
    if type(value) is Call and value.name == "torch.Size" and len(value.args) == 1:
        value = value.args[0]
    if type(value) not in (tuple, list):
        raise malformed("shape")
    limits.check("max_rank", len(value), "the rank of a tensor")
    if not all(map(is_count, value)):
        raise malformed("shape")
    return tuple(value)


def _numpy_type(dtype: Any) -> tuple[str, bool]:
    """The code of a pickled `numpy.dtype`, such as "f4", and whether it is big-endian."""
    match dtype:
        case Call(args=(str(code), *_), state=(_, str(order), *_)):
            return code[:100], order == ">"
        case Call(args=(Global() as scalar, *_)):
            return scalar, False
    raise Unreadable("a numpy array whose dtype is unknown to ckptio")


def objects_in(array: Call) -> list[Any] | None:
    """The items of a numpy array of Python objects; None for any other array."""
    match array.state:
        case (*_, list(items)):
            return items
    return None


class Embedded:
    """Decodes data in a pickle. It caches by the input's id, since a pickle can mention one many times."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self.bytes_of = machine.bytes_of
        self._blobs: dict[int, Memory] = {}
        self._storages: dict[int, tuple[DType, Blob, int, int]] = {}

    def array(self, name: str, call: Call) -> Node:
        limits = self._machine.limits
        match call:
            case Call(state=(*_, shape, kind, fortran, content)):
                order = "F" if fortran else "C"
            case Call(args=(content, kind, shape, "C" | "F" as order)):
                pass
            case Call(args=(content, kind, shape, "K", axes)):
                return self._permuted(name, Call(call.name, (content, kind, shape, "C")), axes)
            case _:
                raise malformed("numpy array")
        code, big_endian = _numpy_type(kind)
        dtype = BY_CODE.get(code) or DTYPES.get(code.removeprefix("ml_dtypes."))
        if dtype is None or dtype.block > 1:
            raise Unreadable(f"a numpy array of type {quote(code)}, which is not a tensor's")
        shape, data = shape_of(shape, limits), self.bytes_of(content)
        if data is None or len(data) != checked_size(name, dtype, shape, limits):
            raise malformed("numpy array")
        blob = self._blobs.setdefault(id(data), Memory(data))
        return array_node(dtype, shape, blob, 0, fortran=order == "F", big_endian=big_endian)

    def _permuted(self, name: str, call: Call, axes: Any) -> Node:
        node, axes = self.array(name, call), shape_of(axes, self._machine.limits)
        if sorted(axes) != list(range(len(node.shape))):
            raise malformed("numpy array")
        return transpose(node, axes)

    def scalar(self, call: Call) -> bool | int | float | complex | str | None:
        """The value of a numpy number or string; None for the other kinds."""
        try:
            kind, content = call.args
            (code, big_endian), data = _numpy_type(kind), self.bytes_of(content) or b""
            if code.startswith("U"):
                return data.decode("utf-32-be" if big_endian else "utf-32-le")
            numbers = struct.unpack("<>"[big_endian] + _STRUCT_CODES[code], data)
        except (Unreadable, KeyError, ValueError, struct.error):
            return None
        return complex(*numbers) if len(numbers) == 2 else numbers[0]

    def storage(self, call: Call) -> tuple[DType, Blob, int, int]:
        """Locate a storage that plain `pickle` saved, as a whole legacy file that holds nothing else."""
        data, pickles = self._machine.nested(call)
        if id(data) not in self._storages:
            at = sum(each.length for each in pickles)
            identities = [reference.id for each in pickles for reference in each.references]
            if len(identities) != 1:
                raise malformed("storage")
            blob, start = Memory(data), at + 8
            place = blob, start, len(data) - start
            dtype, _, start, size = storages.resolve(identities[0], lambda _: place)
            self._storages[id(data)] = dtype, blob, start, size
        return self._storages[id(data)]
