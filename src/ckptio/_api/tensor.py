"""A lazy tensor."""

import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

from ckptio._api import labels
from ckptio._core.blobs import Arguments, Memory
from ckptio._core.dtypes import DTYPES, DType, Shape, as_dtype
from ckptio._core.errors import ArgumentError, UnsupportedError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import format_size, parse_size
from ckptio._ops import arithmetic, casting, indexing, layout
from ckptio._ops.table import Number, as_arguments
from ckptio._quant.weights import MovedScales, Scales, UnappliedScales, weight_of
from ckptio._repo.model import Model
from ckptio._repo.prepare import prepare, stores_of
from ckptio._stream import pieces as cache

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from ckptio._ops.units import Array

Axis = int | Sequence[int] | None
# A node that may be a quantised weight's codes, after whatever would know its scales.
_Codes = tuple[tuple[Scales, ...], Node]


def _integers(values: Sequence[Any]) -> Shape:
    """From `f(2, 3)` or `f((2, 3))`."""
    is_nested = len(values) == 1 and isinstance(values[0], Iterable)
    return tuple(map(operator.index, values[0] if is_nested else values))


def _operator(op: str, *, reflected: bool = False) -> "Callable[[Tensor, Tensor | Number], Tensor]":
    return lambda tensor, other: tensor._arithmetic(op, other, reflected=reflected)


class Tensor:
    """Where a tensor's bytes are. Get one from a `Checkpoint`, by its name.

    Indexing, casts and arithmetic are lazy. Only `to_*`, `read_into`, the reductions and a notebook's display
    read data. In the examples of its methods, `w` is this tensor:

    >>> w = ckptio.open("model")["embed.weight"]
    >>> (w[:2] * 10).to_numpy()
    array([[ 0., 10., 20.],
           [30., 40., 50.]], dtype=float32)
    """

    __slots__ = ("_cache", "_label", "_limits", "_name", "_node", "_scales", "_unapplied")

    def __init__(
        self,
        node: Node,
        name: str,
        limits: Limits,
        pieces: cache.Cache | None = None,
        scales: tuple[Scales, ...] = (),
    ) -> None:
        self._node, self._name, self._limits, self._cache = node, name, limits, pieces
        self._scales, self._label = scales, name
        self._unapplied: _Codes | None = None

    def _codes(self) -> _Codes | None:
        """The codes that it may be, or may have been computed from."""
        return (self._scales, self._node) if self._scales else self._unapplied

    def _with(self, node: Node, label: str, codes: _Codes | None) -> "Tensor":
        """`codes` lets a reduction or a display say that the result is not of a weight's true values."""
        derived = Tensor(node, self._name, self._limits, self._cache)
        derived._label, derived._unapplied = labels.bounded(label), codes
        return derived

    def _moved(self, move: Callable[[Node], Node], spelled: str) -> "Tensor":
        """A slice, a transpose or a reshape. If the tensor is codes, their values move with them."""
        moved = self._with(move(self._node), self._label + spelled, self._unapplied)
        moved._scales = (MovedScales(self._scales, self._node, moved._node, move),) if self._scales else ()
        return moved

    @property
    def dtype(self) -> DType:
        return self._node.dtype

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return len(self._node.shape)

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    def __repr__(self) -> str:
        return f"<Tensor {quote(self._name)} {self.dtype} {list(self.shape)} {format_size(self.nbytes)}>"

    def _repr_html_(self) -> str:
        from ckptio._explore.tensor_view import tensor_html

        return tensor_html(self._label, self._alone(), self._cache)

    def __getitem__(self, key: Any) -> "Tensor":
        with error_prefix(f"tensor {quote(self._name)}"):
            return self._moved(partial(indexing.index, key=key), labels.subscript(key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no rows")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        raise TypeError("a lazy tensor has no truth value: call .to_numpy() first, or compare it with None")

    @property
    def T(self) -> "Tensor":
        return self.transpose()

    def transpose(self, *axes: int | Sequence[int]) -> "Tensor":
        """Put the `axes` in this order, as numpy does; with none given, reverse them.

        >>> w.transpose(1, 0).shape
        (3, 4)
        """
        given = _integers(axes) if axes else tuple(reversed(range(self.ndim)))
        order = tuple(axis + self.ndim if axis < 0 else axis for axis in given)
        with error_prefix(f"tensor {quote(self._name)}"):
            if sorted(order) != list(range(self.ndim)):
                raise ArgumentError(f"{given} is not a permutation of the {self.ndim} axes")
            return self._moved(partial(layout.transpose, axes=order), f".transpose{order}" if axes else ".T")

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The same values in another `shape`, of which one extent may be -1.

        >>> w.reshape(2, -1).shape
        (2, 6)
        """
        given = _integers(shape)
        known, count = prod(extent for extent in given if extent != -1), self._node.count
        full = tuple(count // known if extent == -1 and known else extent for extent in given)
        with error_prefix(f"tensor {quote(self._name)}"):
            if given.count(-1) > 1 or min(full, default=0) < 0 or prod(full) != count:
                raise ArgumentError(f"cannot reshape {self.shape} to {given}")
            return self._moved(partial(layout.reshape, shape=full), f".reshape{full}")

    def cast(self, dtype: Any) -> "Tensor":
        """The tensor as `dtype`, which is a name, a numpy dtype or a torch dtype. Floats round as in torch.

        >>> w.cast("bfloat16")
        <Tensor 'embed.weight' bfloat16 [4, 3] 24 B>
        """
        target = as_dtype(dtype)
        node = casting.cast(self._name, self._node, target)
        return self._with(node, f"{self._label}.cast('{target}')", self._codes())

    def dequantize(self, dtype: Any = "float32") -> "Tensor":
        """The values as `dtype`, whether or not the tensor is quantised.

        >>> ckpt.quantize("fp8")["layers.0.q_proj.weight"].dequantize().dtype
        float32
        """
        target = as_dtype(dtype)
        with error_prefix(f"tensor {quote(self._name)}"):
            weight = weight_of(self._node, self._scales)
            node = weight.in_place() if weight else casting.dequantized(self._name, self._node, target)
        node = casting.cast(self._name, node, target)
        return self._with(node, f"{self._label}.dequantize()", self._unapplied)

    def _arithmetic(self, op: str, other: object, *, reflected: bool = False) -> "Tensor":
        """numpy's arrays and scalars are left to numpy, which reads the tensor and gives an array."""
        if isinstance(other, Tensor):
            with error_prefix(f"tensors {quote(self._name)} and {quote(other._name)}"):
                node = arithmetic.binary(op, self._node, other._node)
            left_codes, right_codes = self._codes(), other._codes()
            # A product of codes and another tensor may be the user's own way to apply the scales.
            may_be_scaled = op in ("multiply", "divide") and not (left_codes and right_codes)
            codes = None if may_be_scaled else left_codes or right_codes
            return self._with(node, f"({self._label} {labels.SYMBOLS[op]} {other._label})", codes)
        if not isinstance(other, int | float | complex) or hasattr(other, "dtype"):
            return NotImplemented  # type: ignore[no-any-return]
        left, right = (other, self._label) if reflected else (self._label, other)
        label = f"({left} {labels.SYMBOLS[op]} {right})"
        return self._unary(op, label, as_arguments(other, 0 if reflected else 1))

    def _unary(self, op: str, label: str, args: Arguments = ()) -> "Tensor":
        with error_prefix(f"tensor {quote(self._name)}"):
            return self._with(arithmetic.elementwise(op, [self._node], args), label, self._codes())

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")

    def __matmul__(self, other: "Tensor") -> "Tensor":
        return self._arithmetic("matmul", other) if isinstance(other, Tensor) else NotImplemented

    def __neg__(self) -> "Tensor":
        return self._unary("negative", f"(-{self._label})")

    def __abs__(self) -> "Tensor":
        return self._unary("absolute", f"abs({self._label})")

    # Between two tensors these stay identity, so that tensors can be keys and be looked up in lists.
    def __eq__(self, other: object) -> Any:
        return NotImplemented if isinstance(other, Tensor) else self._arithmetic("equal", other)

    def __ne__(self, other: object) -> Any:
        return NotImplemented if isinstance(other, Tensor) else self._arithmetic("not_equal", other)

    __hash__ = object.__hash__

    def _source(self) -> Node:
        """What to read: the node once it is located, or for a small remote piece its cached bytes."""
        from ckptio._stream.loading import read_into

        node = prepare({self._name: self._node}, self._limits)[self._name]
        if self._cache is None or not cache.suits(node):
            return node
        if (data := self._cache.get(node)) is None:
            read_into(self._name, node, buffer := memoryview(bytearray(node.nbytes)))
            self._cache.put(node, data := bytes(buffer))
        return Stored(node.dtype, node.shape, Memory(memoryview(data), portable=False), 0)

    def _alone(self, *, cached: bool = False) -> Model:
        """A checkpoint of this one tensor. Scales know their codes by the node, so those keep theirs."""
        scales = (UnappliedScales(*self._unapplied, self._node),) if self._unapplied else self._scales
        node = self._source() if cached and not scales else self._node
        return Model({self._name: node}, self._limits, stores_of([self._node]), scales=scales)

    def _reduce(self, reduction: str, axis: Axis, keywords: dict[str, Any]) -> Any:
        from ckptio._explore.reductions import reduce

        return reduce(self._alone(cached=True), reduction, axis, keywords)

    def sum(self, axis: Axis = None, **keywords: Any) -> Any:
        """The sum of all values, or along `axis`. Floats give float64, and integers and booleans are exact.

        The other `keywords` are `keepdims`, and those that `numpy.sum` passes on.

        >>> (w > 8).sum()
        np.int64(3)
        """
        return self._reduce("sum", axis, keywords)

    def mean(self, axis: Axis = None, **keywords: Any) -> Any:
        """The mean of all values, or along `axis`, in float64 or complex128. `keywords` are as for `sum`.

        >>> w.mean(0)
        array([4.5, 5.5, 6.5])
        """
        return self._reduce("mean", axis, keywords)

    def std(self, axis: Axis = None, **keywords: Any) -> Any:
        """The standard deviation of all values, or along `axis`, in float64.

        The other `keywords` are `ddof`, `keepdims`, and those that `numpy.std` passes on.

        >>> w.std(1, ddof=1)
        array([1., 1., 1., 1.])
        """
        return self._reduce("std", axis, keywords)

    def var(self, axis: Axis = None, **keywords: Any) -> Any:
        """The variance, with the `axis` and `keywords` of `std`. With it, `numpy.var` is right on bfloat16.

        >>> w.var(1, ddof=1)
        array([1., 1., 1., 1.])
        """
        return self._reduce("var", axis, keywords)

    def min(self, axis: Axis = None, **keywords: Any) -> Any:
        """The least of all values, or along `axis`, or NaN if any is. `keywords` are as for `sum`.

        >>> w.min(1)
        array([0., 3., 6., 9.])
        """
        return self._reduce("min", axis, keywords)

    def max(self, axis: Axis = None, **keywords: Any) -> Any:
        """The greatest of all values, or along `axis`, or NaN if any is. `keywords` are as for `sum`.

        >>> abs(w - 9).max(0)
        array([9., 8., 7.])
        """
        return self._reduce("max", axis, keywords)

    def norm(self, axis: Axis = None, **keywords: Any) -> Any:
        """The Euclidean norm of all values, or along `axis`, in float64. Of `keywords` it takes `keepdims`.

        >>> (w[1] - w[0])[:1].norm()
        np.float64(3.0)
        """
        return self._reduce("norm", axis, keywords)

    def stats(self) -> dict[str, Any]:
        """This tensor's row of `Checkpoint.stats`.

        >>> row = w.stats()
        >>> row["mean"], row["zeros"], row["first_nan"]
        (5.5, 1, None)
        """
        from ckptio._explore.stats import stats

        return dict(stats(self._alone(cached=True), None, "512MiB", False).to_pylist()[0])

    def read_into(self, buffer: Any) -> None:
        """Fill a writable, contiguous `buffer` of exactly `nbytes` with the row-major bytes.

        >>> row = np.empty(3, "float32")
        >>> w[1].read_into(row)
        >>> row
        array([3., 4., 5.], dtype=float32)
        """
        from ckptio._stream.buffers import writable_bytes
        from ckptio._stream.loading import read_into

        view = writable_bytes(buffer)
        if view.nbytes != self.nbytes:
            raise ArgumentError(
                f"tensor {quote(self._name)} has {self.nbytes:,} bytes, and the buffer {view.nbytes:,}"
            )
        read_into(self._name, self._source(), view)

    def _read(self) -> memoryview:
        from ckptio._stream.buffers import allocate
        from ckptio._stream.loading import read_into

        read_into(self._name, self._source(), buffer := allocate(self.nbytes))
        return buffer

    def to_numpy(self, *, raw: bool = False) -> "Array":
        """A new, writable array. With `raw`, the bits as unsigned integers.

        >>> w[1].to_numpy()
        array([3., 4., 5.], dtype=float32)
        """
        from ckptio._stream import arrays

        if not raw:
            arrays.check_numpy(self._name, self.dtype)
        return (arrays.as_bits if raw else arrays.as_values)(self._read(), self.dtype, self.shape)

    def to_arrow(self, *, raw: bool = False) -> "pa.Tensor":
        """A `pyarrow.Tensor`. With `raw`, the bits as unsigned integers, which suits types that Arrow lacks.

        >>> w.cast("bfloat16").to_arrow(raw=True).type
        DataType(uint16)
        """
        from ckptio._stream import arrays

        if not raw:
            arrays.check_arrow(self._name, self.dtype)
        return arrays.as_arrow(self.to_numpy(raw=raw))

    def to_torch(self, device: Any = "cpu", *, memory: int | str = "512MiB") -> "torch.Tensor":
        """A new torch tensor on `device`. `memory` bounds the host memory on the way to a CUDA device.

        >>> w[1].to_torch()
        tensor([3., 4., 5.])
        """
        from ckptio._stream.torch import to_torch

        return to_torch({self._name: self._source()}, device, parse_size(memory))[self._name]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "Array":
        if copy is False:
            raise ValueError("a lazy tensor has no memory to share: it must be read")
        array = self.to_numpy()
        return array if dtype is None else array.astype(dtype, copy=False)

    def __jax_array__(self) -> Any:
        """Only JAX calls this, so it has been imported."""
        return sys.modules["jax"].numpy.asarray(self.to_numpy())

    def __dlpack__(self, **options: Any) -> Any:
        from ckptio._stream.arrays import as_capsule

        return as_capsule(self._read(), self.dtype, self.shape, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU


def label_of(tensor: Tensor) -> str:
    return tensor._label


def _from_torch(value: "torch.Tensor", name: str) -> Tensor:
    import torch

    if value.device.type != "cpu":
        raise UnsupportedError(f"tensor {quote(name)} is on the device {value.device}: call .cpu() first")
    if value.layout != torch.strided or value.is_nested or value.is_quantized:
        raise UnsupportedError(f"tensor {quote(name)} is sparse, nested or quantised: make it dense first")
    dtype = DTYPES.get(str(value.dtype).removeprefix("torch."))
    if dtype is None or dtype.block > 1:
        raise UnsupportedError(f"tensor {quote(name)} has the dtype {value.dtype}, which ckptio cannot hold")
    dense = value.detach().resolve_conj().resolve_neg().contiguous()
    # numpy lacks bfloat16 and float8, so the data crosses as bytes. That takes a stride of 1, which torch
    # does not promise for a contiguous tensor of one element or none.
    flat = dense.as_strided((dense.numel(),), (1,))
    try:
        data = flat.view(torch.uint8).numpy().data
    except RuntimeError as error:
        raise UnsupportedError(f"tensor {quote(name)} has no plain data to read: {error}") from None
    return Tensor(Stored(dtype, tuple(value.shape), Memory(data, portable=False), 0), name, Limits())


def as_tensor(value: "Tensor | Array | torch.Tensor", name: str) -> Tensor:
    """An array is not copied unless it is strided or big-endian."""
    if isinstance(value, Tensor):
        return value
    # Whoever holds a torch tensor has imported torch, and nobody else should wait for that.
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _from_torch(value, name)
    import numpy as np

    if not isinstance(value, np.ndarray | np.generic):
        kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
        raise TypeError(f"{quote(name)} is a {kind}, not a ckptio.Tensor, a numpy array or a torch tensor")
    dtype = DTYPES.get(value.dtype.name)
    if dtype is None or dtype.block > 1:
        raise UnsupportedError(f"array {quote(name)} has the dtype {value.dtype}, which ckptio cannot hold")
    array = np.asarray(value, value.dtype if value.dtype.isnative else value.dtype.newbyteorder(), order="C")
    data = Memory(array.reshape(-1).view(np.uint8).data, portable=False)
    return Tensor(Stored(dtype, array.shape, data, 0), name, Limits())


def concat(tensors: "Iterable[Tensor | Array]", axis: int = 0) -> Tensor:
    """Join `tensors` of one dtype along an existing `axis`, lazily.

    >>> w = ckptio.open("model")["embed.weight"]
    >>> ckptio.concat([w, w[:1]]).shape
    (5, 3)
    """
    parts = [as_tensor(tensor, "array") for tensor in tensors]
    if not parts:
        raise ArgumentError("concat needs at least one tensor")
    first = parts[0]
    if not -first.ndim <= axis < first.ndim:
        raise ArgumentError(f"there is no axis {axis} in the shape {first.shape}")
    node = layout.concat([part._node for part in parts], axis % first.ndim)
    codes = next(filter(None, (part._codes() for part in parts)), None)
    return first._with(node, f"concat({first._label}, …)", codes)


def stack(tensors: "Iterable[Tensor | Array]", axis: int = 0) -> Tensor:
    """Join `tensors` of one shape and dtype along a new `axis`, lazily.

    >>> w = ckptio.open("model")["embed.weight"]
    >>> ckptio.stack([w, -w]).shape
    (2, 4, 3)
    """
    parts = [as_tensor(tensor, "array") for tensor in tensors]
    if not parts:
        raise ArgumentError("stack needs at least one tensor")
    first = parts[0]
    if not -first.ndim - 1 <= axis <= first.ndim:
        raise ArgumentError(f"there is no axis {axis} in a stack of the shape {first.shape}")
    for part in parts:
        if part.shape != first.shape or part.dtype is not first.dtype:
            raise ArgumentError(f"cannot stack {first!r} and {part!r}: they need one shape and one dtype")
    axis %= first.ndim + 1
    joined = concat([part.reshape(*first.shape[:axis], 1, *first.shape[axis:]) for part in parts], axis)
    return first._with(joined._node, f"stack({first._label}, …)", joined._unapplied)
