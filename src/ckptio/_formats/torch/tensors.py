"""The calls by which PyTorch rebuilds a tensor, read as layout nodes."""

import struct
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DTYPES, FLOAT32, UINT8, DType, Shape
from ckptio._core.errors import FormatError, quote
from ckptio._core.nodes import Deferred, Map, Node, Stored
from ckptio._formats.base import checked_size
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.values import Call, Global, Pairs, Persistent
from ckptio._formats.torch import embedded, storages
from ckptio._formats.torch.dtypes import BY_GLOBAL, PACKED_STORAGES, in_elements
from ckptio._formats.torch.embedded import Embedded, shape_of
from ckptio._formats.torch.sparse import sparse_node
from ckptio._formats.torch.storages import Finder, Unreadable, malformed
from ckptio._ops import layout

_UTILS = "torch._utils._rebuild_"
PLAIN = _UTILS + "tensor_v2"
_DENSE = (PLAIN, _UTILS + "tensor", _UTILS + "tensor_v3")
_PARAMETERS = (_UTILS + "parameter", _UTILS + "parameter_with_state")
_VARIABLES = ("torch.nn.parameter.Parameter", "torch.autograd.variable.Variable")
_TYPED = {f"torch.{module}._rebuild_from_type{v}" for module in ("_tensor", "tensor") for v in ("", "_v2")}
_LAZY = ("torch.nn.parameter.UninitializedParameter", "torch.nn.parameter.UninitializedBuffer")
_TENSOR_NAMES = {*_VARIABLES, *_LAZY, *_TYPED, *embedded.ARRAYS}
_FLOAT64 = DTYPES["float64"]


def is_tensor(call: Call) -> bool:
    return call.name.startswith(_UTILS) or call.name in _TENSOR_NAMES


def _unwrap_once(value: Any) -> tuple[Any, Any] | None:
    """The tensor inside a parameter or a subclass, and the attributes that the wrapper adds."""
    match value:
        case Persistent(id=Call() as inner):  # the tar container
            return inner, None
        case Call(args=(Global() as function, _, tuple(args), state)) if value.name in _TYPED:
            return Call(function, args), state
        case Call(args=(inner, _, _, state)) if value.name in _PARAMETERS:
            return inner, state
        case Call(args=(inner, *_)) if value.name in _PARAMETERS or value.name in _VARIABLES:
            return inner, None
        case Call(state=(inner, *_)) if value.name in _VARIABLES:
            return inner, None
    return None


def dtype_of(name: Any) -> DType:
    """The dtype that a pickle names, such as `torch.float32`; or `Unreadable`."""
    if type(name) is not Global:
        raise malformed("dtype")
    if name not in BY_GLOBAL:
        raise Unreadable(f"its dtype, {quote(name)}, is unknown to ckptio")
    return BY_GLOBAL[name]


class TensorBuilder:
    """Builds the nodes of one pickle. Caches go by id, and so keep their inputs alive."""

    def __init__(self, machine: Machine, find: Finder, *, big_endian: bool = False) -> None:
        self.embedded = Embedded(machine)
        self._limits, self._find, self._big_endian = machine.limits, find, big_endian
        self._layouts: dict[tuple[int, int], tuple[Shape, Shape | None, int, object]] = {}
        self._numbers: dict[int | str, tuple[Stored, object]] = {}

    def unwrap(self, value: Any) -> tuple[Call, list[Any]]:
        """The call that has a tensor's data, and the attributes of the wrappers around it."""
        attributes: list[Any] = []
        while unwrapped := _unwrap_once(value):
            value = unwrapped[0]
            attributes.append(unwrapped[1])
            self._limits.check("max_depth", len(attributes), "the nesting of the pickle")
        if type(value) is not Call:
            raise malformed("tensor")
        return value, [each for each in attributes if each is not None]

    def node(self, name: str, call: Call) -> Node:
        """The node for an unwrapped call, or `Unreadable`."""
        if call.name in _DENSE or call.name in embedded.ARRAYS:
            return self._simple(name, call)
        kind = call.name.removeprefix(_UTILS)
        if kind in _BUILDERS:
            return _BUILDERS[kind](self, name, call.args)
        raise Unreadable(
            _WITHOUT_DATA.get(kind) or f"it is made by {quote(call.name)}, which is unknown to ckptio"
        )

    def _simple(self, name: str, value: Any) -> Node:
        """The node for a tensor that is made of no others, as the parts of a tensor must be."""
        call, _ = self.unwrap(value)
        if call.name in embedded.ARRAYS:
            return self.embedded.array(name, call)
        if call.name not in _DENSE:
            raise Unreadable(f"a part of it is made by {quote(call.name)}, and has no plain data")
        args, has_dtype = call.args, call.name.endswith("v3")
        if len(args) < (7 if has_dtype else 4):
            raise malformed("tensor")
        node = self.view(name, args, dtype_of(args[6]) if has_dtype else None)
        match args[6 + has_dtype : 7 + has_dtype]:
            case (Pairs() as flags,) if len(flags) <= 16:
                for flag, on in flags.by_name().items():
                    if on and (flag == "neg" or (flag == "conj" and node.dtype.kind == "complex")):
                        node = layout.mapped(node, flag)
            case () | (None,):
                pass
            case _:
                raise malformed("tensor")
        return node

    def view(self, name: str, args: tuple[Any, ...], dtype: DType | None = None) -> Node:
        """The view that (storage, offset, shape, strides) describes. Every tensor passes through here."""
        storage, offset = args[0], args[1]
        if type(storage) is Persistent:
            stored_type, holder, start, size = storages.resolve(storage.id, self._find)
        elif type(storage) is Call and storage.name == embedded.PICKLED_STORAGE:
            stored_type, holder, start, size = self.embedded.storage(storage)
        else:
            raise malformed("tensor")
        key = id(args[2]), id(args[3])
        shape, strides, span, _ = self._layouts.get(key) or self._layout(name, args[2], args[3])
        dtype = dtype or stored_type
        unit = dtype.unit_bytes
        if type(offset) is not int or offset < 0:
            raise malformed("tensor")
        if not span:
            offset = 0
        elif (offset + span) * unit > size:
            raise FormatError(
                f"tensor {quote(name)} reaches outside its storage of {size:,} bytes: the file is damaged"
            )
        if dtype.block > 1:
            shape = in_elements(dtype, shape, scalar=1)
        if strides is not None or not span:
            checked_size(name, dtype, shape, self._limits)
        node: Node
        if isinstance(holder, Deferred):
            whole = replace(holder, dtype=dtype, shape=(holder.shape[0] // unit * dtype.block,))
            node = layout.restride(whole, shape, start // unit + offset, strides)
        else:
            node = Stored(dtype, shape, holder, start + offset * unit, strides)
        return layout.mapped(node, "byteswap") if self._big_endian and unit > 1 else node

    def _layout(self, name: str, extents: Any, steps: Any) -> tuple[Shape, Shape | None, int, object]:
        """Check and cache a shape and its strides, with their span in units."""
        shape, strides = shape_of(extents, self._limits), shape_of(steps, self._limits)
        if len(shape) != len(strides):
            raise malformed("tensor")
        usual = strides == layout.row_major(shape)
        canonical = None if usual else layout.strided(UINT8, shape, Memory(b""), 0, strides).strides
        found = shape, canonical, layout.span(shape, strides), (extents, steps)
        self._layouts[id(extents), id(steps)] = found
        return found

    def _quantized(self, name: str, args: tuple[Any, ...]) -> Node:
        if len(args) < 5:
            raise malformed("quantised tensor")
        match args[0]:
            case Persistent(id=(_, Global() as kind, *_)) if kind.endswith(PACKED_STORAGES):
                raise Unreadable("a quantised tensor that packs several values in each byte")
        values = self.view(name, args)
        shape = values.shape
        checked_size(name, _FLOAT64, shape, self._limits)
        match args[4]:
            case (_, scale, zero):
                axis = None
            case (_, scale, zero, int(axis)) if 0 <= axis < len(shape):
                pass
            case _:
                raise malformed("quantised tensor")
        strides = tuple(int(each == axis) for each in range(len(shape)))
        inputs = [values]
        for parameter in (zero, scale):
            node = self._simple(name, parameter) if type(parameter) is Call else self._literal(parameter)
            is_number = node.dtype.kind in ("int", "float") and node.dtype.block == 1
            if not is_number or node.count != (1 if axis is None else shape[axis]):
                raise malformed("quantised tensor")
            inputs.append(layout.restride(node, shape, 0, strides))
        return Map(FLOAT32, shape, "affine", tuple(inputs))

    def _literal(self, value: Any) -> Stored:
        """The node for a number or a list of them. Equal numbers give equal nodes, so that ties survive."""
        try:
            key = id(value) if type(value) is list else struct.pack("<d", value).hex()
            if key not in self._numbers:
                numbers = value if type(value) is list else [value]
                blob = Memory(struct.pack(f"<{len(numbers)}d", *numbers))
                self._numbers[key] = Stored(_FLOAT64, (len(numbers),), blob, 0), value
        except (struct.error, OverflowError):
            raise malformed("quantised tensor") from None
        return self._numbers[key][0]

    def _sparse(self, name: str, args: tuple[Any, ...]) -> Node:
        match args:
            case (Call(args=("torch.sparse_coo" as kind,)), (indices, values, shape, *_)):
                parts = [indices, values]
            case (Call(args=(str(kind),)), (compressed, plain, values, shape)):
                parts = [compressed, plain, values]
            case _:
                raise malformed("sparse tensor")
        nodes = tuple(self._simple(name, part) for part in parts)
        node = sparse_node(kind, shape_of(shape, self._limits), nodes)
        checked_size(name, node.dtype, node.shape, self._limits)
        return node

    def _from_device(self, name: str, args: tuple[Any, ...]) -> Node:
        """The node for a tensor of a device such as XLA, which saves a copy and the dtype to restore."""
        if len(args) < 2:
            raise malformed("tensor")
        node, dtype = self._simple(name, args[0]), dtype_of(args[1])
        if dtype is node.dtype:
            return node
        if any(each.kind != "float" or each.block > 1 for each in (dtype, node.dtype)):
            raise Unreadable(f"it is saved as {node.dtype} but stands for {dtype}")
        checked_size(name, dtype, node.shape, self._limits)
        return layout.mapped(node, "cast", dtype)


_BUILDERS: dict[str, Callable[[TensorBuilder, str, tuple[Any, ...]], Node]] = {
    "qtensor": TensorBuilder._quantized,
    "sparse_tensor": TensorBuilder._sparse,
    "sparse_csr_tensor": TensorBuilder._sparse,
    "device_tensor_from_numpy": TensorBuilder._from_device,
    "device_tensor_from_cpu_tensor": TensorBuilder._from_device,
    "xla_tensor": TensorBuilder._from_device,
}
_WITHOUT_DATA = {
    "meta_tensor_no_storage": "a meta tensor, which has a shape but no data",
    "wrapper_subclass": "a tensor subclass with no data of its own; its parts are listed under its name",
    "nested_tensor": "a nested tensor, whose rows differ in length",
    **dict.fromkeys(_LAZY, "a lazy module's tensor, which has no shape or data until the module has run"),
}
