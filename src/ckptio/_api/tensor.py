"""A lazy tensor."""

import functools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from importlib import import_module
from math import prod
from typing import TYPE_CHECKING, Any

from ckptio._api import arrays, labels, torch_words
from ckptio._api.reducing import Reducible
from ckptio._api.torch_words import refusing_keywords
from ckptio._core.blobs import Memory
from ckptio._core.dtypes import DType, Shape, as_dtype, as_numpy_spells, widened
from ckptio._core.errors import ArgumentError, Error, error_prefix, quote
from ckptio._core.limits import DEFAULT_LIMITS, Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import format_size, parse_size
from ckptio._ops import arithmetic, casting, indexing, layout
from ckptio._ops.arithmetic import Operand
from ckptio._ops.table import COMPARISONS, Number
from ckptio._ops.user_function import UserFunction
from ckptio._repo.model import Model
from ckptio._repo.prepare import prepare, stores_of
from ckptio._stream import pieces as cache

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from ckptio._ops.units import Array

_LONGEST_LAZY_DOT = 1 << 20


@functools.cache
def _stream(module: str) -> Any:
    """A module of `_stream`, which imports numpy. An import statement would take a tenth of a small read."""
    return import_module(f"ckptio._stream.{module}")


def _integers(values: Sequence[Any]) -> Shape:
    """From `f(2, 3)` or `f((2, 3))`."""
    is_nested = len(values) == 1 and isinstance(values[0], Iterable)
    return tuple(map(operator.index, values[0] if is_nested else values))


def _operator(op: str, *, reflected: bool = False) -> "Callable[[Tensor, Any], Tensor]":
    return lambda tensor, other: tensor._operate(op, other, reflected=reflected)


class Tensor(Reducible):
    """Where a tensor's bytes are. Get one from a `Checkpoint`, by its name.

    Indexing, casts and arithmetic are lazy. Only `to_*`, `read_into`, the reductions and a notebook's display
    read data. In the examples of its methods, `w` is this tensor:

    >>> w = ckptio.open("model")["embed.weight"]
    >>> (w[:2] * 10).to_numpy()
    array([[ 0., 10., 20.],
           [30., 40., 50.]], dtype=float32)
    """

    __slots__ = ("_cache", "_codes", "_exact", "_is_edited", "_label", "_order")

    def __init__(
        self,
        node: Node,
        name: str,
        limits: Limits,
        pieces: cache.Cache | None = None,
        *,
        exact: Node | None = None,
        codes: Node | None = None,
    ) -> None:
        """A quantised weight also has its `exact` values, before any rounding, and its `codes`."""
        self._node, self._name, self._limits, self._cache = node, name, limits, pieces
        self._label, self._exact, self._codes = name, exact, codes
        self._order: Any = None  # The `LayerOrder` of the checkpoint that gave it.
        self._is_edited = False  # Whether that checkpoint computes it, which its label does not show.

    def __reduce__(self) -> tuple[Any, ...]:
        """A slice of an array leaves the rest of it behind, and a quantised weight the rest of its model."""

        def own_bytes(node: Node) -> Node | None:
            if type(node) is not Stored or type(node.blob) is not Memory or 2 * node.nbytes > node.blob.size:
                return None
            data = _stream("arrays").read_bytes(self._name, node)
            return Stored(node.dtype, node.shape, Memory(data, portable=node.blob.portable), 0)

        node, exact, codes = (
            each and layout.substitute(each, own_bytes) for each in (self._node, self._exact, self._codes)
        )
        state = {"_label": self._label, "_exact": exact, "_codes": codes, "_is_edited": self._is_edited}
        return Tensor, (node, self._name, self._limits, self._cache), (None, state)

    def _with(self, node: Node, label: str) -> "Tensor":
        derived = Tensor(node, self._name, self._limits, self._cache)
        derived._label, derived._order = labels.bounded(label), self._order
        derived._is_edited = self._is_edited
        return derived

    def _built(self, build: Callable[..., Node], *args: Any, other: object = None) -> Node:
        """Build a node. An error names this tensor, and the `other` operand if that is one."""
        try:
            return build(*args)
        except Error:
            also = f" and {quote(other._name)}" if isinstance(other, Tensor) else ""
            with error_prefix(f"tensor{'s' if also else ''} {quote(self._name)}{also}"):
                raise

    def _moved(self, move: Callable[[Node, Any], Node], how: Any, spelled: str) -> "Tensor":
        """A slice, a transpose or a reshape."""
        moved = self._with(self._built(move, self._node, how), self._label + spelled)
        if self._exact is not None:
            moved._exact = move(self._exact, how)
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
    def size(self) -> int:
        """The number of values."""
        return self._node.count

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    def __repr__(self) -> str:
        return f"<Tensor {quote(self._name)} {self.dtype} {list(self.shape)} {format_size(self.nbytes)}>"

    def _repr_html_(self) -> str:
        from ckptio._explore.tensor_view import tensor_html

        return tensor_html(title_of(self), self._alone(), self._cache)

    def __getitem__(self, key: Any) -> "Tensor":
        return self._moved(indexing.index, key, labels.subscript(key))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d tensor has no rows")
        return self.shape[0]

    def __iter__(self) -> Iterator["Tensor"]:
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return isinstance(equal := self == value, Tensor) and bool(equal.any())

    def __bool__(self) -> bool:
        raise TypeError(
            "a lazy tensor has no truth value: call .any(), .all() or .item(), or compare tensors with `is`"
        )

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
        if sorted(order) != list(range(self.ndim)):
            raise self._refusal(f"{given} is not a permutation of the {self.ndim} axes")
        return self._moved(layout.transpose, order, f".transpose{order}" if axes else ".T")

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """The same values in another `shape`, of which one extent may be -1.

        >>> w.reshape(2, -1).shape
        (2, 6)
        """
        given = _integers(shape)
        known, count = prod(extent for extent in given if extent != -1), self._node.count
        full = tuple(count // known if extent == -1 and known else extent for extent in given)
        if given.count(-1) > 1 or min(full, default=0) < 0 or prod(full) != count:
            raise self._refusal(f"cannot reshape {self.shape} to {given}")
        return self._moved(layout.reshape, full, f".reshape{full}")

    def flatten(self) -> "Tensor":
        """The values as a vector, in row-major order.

        >>> w.flatten().shape
        (12,)
        """
        return self._moved(layout.reshape, (self.size,), ".flatten()")

    def cast(self, dtype: Any) -> "Tensor":
        """The tensor as `dtype`, which is a name, a numpy dtype or a torch dtype. Floats round as in torch.

        >>> w.cast("bfloat16")
        <Tensor 'embed.weight' bfloat16 [4, 3] 24 B>
        """
        target = as_dtype(dtype)
        return self._with(casting.cast(self._name, self._node, target), f"{self._label}.cast('{target}')")

    def astype(self, dtype: Any, *, copy: bool = True) -> "Tensor":
        """`cast`, with numpy's spellings of a `dtype`. A tensor never changes, so `copy` has no effect.

        >>> w.astype(int).dtype
        int64
        """
        return self.cast(as_numpy_spells(dtype))

    def dequantize(self, dtype: Any = "float32") -> "Tensor":
        """The values as `dtype`, whether or not the tensor is quantised.

        >>> ckpt.quantize("fp8")["layers.0.q_proj.weight"].dequantize().dtype
        float32
        """
        target = as_dtype(dtype)
        node = casting.dequantized(self._name, self._exact or self._node, target)
        return self._with(casting.cast(self._name, node, target), f"{self._label}.dequantize()")

    def _operate(self, op: str, other: object, *, reflected: bool = False) -> "Tensor":
        if (found := _operand(other, None if op in COMPARISONS else self._node)) is None:
            return NotImplemented  # type: ignore[no-any-return]
        own = self._node, self._label
        (left, left_label), (right, right_label) = (found, own) if reflected else (own, found)
        node = self._built(arithmetic.binary, op, left, right, other=other)
        if op == "matmul" and not node.shape and self.size > _LONGEST_LAZY_DOT:
            # To compute a node's one value would hold both vectors, and a reduction streams them.
            wide = self.cast("float64") if node.dtype.kind == "float" else self
            node = arrays.node_of((wide * other).sum().astype(str(node.dtype)), self._name)
        return self._with(node, f"({left_label} {labels.SYMBOLS[op]} {right_label})")

    def _unary(self, op: str, label: str) -> "Tensor":
        return self._with(self._built(arithmetic.elementwise, op, [self._node]), label)

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", reflected=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", reflected=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", reflected=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", reflected=True)
    __matmul__, __rmatmul__ = _operator("matmul"), _operator("matmul", reflected=True)
    __and__, __rand__ = _operator("bitwise_and"), _operator("bitwise_and", reflected=True)
    __or__, __ror__ = _operator("bitwise_or"), _operator("bitwise_or", reflected=True)
    __xor__, __rxor__ = _operator("bitwise_xor"), _operator("bitwise_xor", reflected=True)
    __lt__, __le__ = _operator("less"), _operator("less_equal")
    __gt__, __ge__ = _operator("greater"), _operator("greater_equal")
    __eq__, __ne__ = _operator("equal"), _operator("not_equal")  # type: ignore[assignment]
    __hash__ = object.__hash__

    def __neg__(self) -> "Tensor":
        return self._unary("negative", f"(-{self._label})")

    def __invert__(self) -> "Tensor":
        return self._unary("invert", f"(~{self._label})")

    def __abs__(self) -> "Tensor":
        return self._unary("absolute", f"abs({self._label})")

    def sqrt(self) -> "Tensor":
        """The square root of each value.

        >>> w.sqrt()[3, 0].item()
        3.0
        """
        return self._unary("sqrt", f"{self._label}.sqrt()")

    def sign(self) -> "Tensor":
        """-1, 0 or 1 for each value, and NaN for NaN.

        >>> (w - 1).sign()[0].to_numpy()
        array([-1.,  0.,  1.], dtype=float32)
        """
        return self._unary("sign", f"{self._label}.sign()")

    def isnan(self) -> "Tensor":
        """Whether each value is NaN.

        >>> w.isnan().any()
        np.False_
        """
        return self._unary("isnan", f"{self._label}.isnan()")

    @refusing_keywords
    def clip(self, low: Any = None, high: Any = None) -> "Tensor":
        """The values, held between `low` and `high`. Each is a number, an array, a tensor or None.

        >>> w.clip(1, 1.5)[0].to_numpy()
        array([1. , 1. , 1.5], dtype=float32)
        """
        (lower, low_label), (upper, high_label) = (
            (None, "None") if each is None else required_operand("clip", each, self._node)
            for each in (low, high)
        )
        node = self._built(arithmetic.clip, self._node, lower, upper)
        return self._with(node, f"{self._label}.clip({low_label}, {high_label})")

    def map_rows(
        self, function: "Callable[[Array], Any]", dtype: Any = None, *, revision: int | str | None = None
    ) -> "Tensor":
        """Apply a numpy function lazily, to strips of whole rows, on several threads.

        Args:
            function: Gets a copy of some rows, with narrow floats as float32, and gives an array of the same
                shape. It must treat each row by itself. A vector is one row.
            dtype: That of the result. By default, that of the rows which the function gets.
            revision: Your name for this version of the function. With it, a conversion trusts its earlier
                output. Without it, that is computed again and compared.

        >>> w.map_rows(lambda rows: rows.cumsum(1))[1].to_numpy()
        array([ 3.,  7., 12.], dtype=float32)
        """
        if not callable(function):
            raise TypeError(f"map_rows takes a function, not a {type(function).__name__}")
        if not isinstance(revision, int | str | None):
            raise TypeError(f"a revision is an integer or a string, not a {type(revision).__name__}")
        user = UserFunction(function, revision)
        target = widened(self.dtype) if dtype is None else as_numpy_spells(dtype)
        node = casting.cast(self._name, self._built(arithmetic.map_rows, self._node, user, target), target)
        return self._with(node, f"{self._label}.map_rows({user.name})")

    def _source(self) -> Node:
        """What to read: the node once it is located, or for a small remote piece its cached bytes."""
        node = self._node
        if type(node) is not Stored or node.nbytes > self._limits.max_expanded_tensor_bytes:
            node = prepare({self._name: node}, self._limits)[self._name]
        if self._cache is None or not cache.suits(node):
            return node
        if (data := self._cache.get(node)) is None:
            self._cache.put(node, data := bytes(_stream("arrays").read_bytes(self._name, node)))
        return Stored(node.dtype, node.shape, Memory(memoryview(data), portable=False), 0)

    def _alone(self, *, cached: bool = False) -> Model:
        """A checkpoint of this one tensor."""
        node = self._source() if cached else self._node
        return Model({self._name: node}, self._limits, stores_of([self._node]))

    def stats(self) -> dict[str, Any]:
        """This tensor's row of `Checkpoint.stats`.

        >>> row = w.stats()
        >>> row["mean"], row["zeros"], row["first_nan"]
        (5.5, 1, None)
        """
        from ckptio._explore.stats import stats_of_one

        model = self._alone(cached=True)
        row = stats_of_one(model, parse_size("512MiB"))
        if self._codes is not None:
            row["hash"] = model.with_tensors({self._name: self._codes}).digests()[self._name]
        return row

    def read_into(self, buffer: Any) -> None:
        """Fill a writable, contiguous `buffer` of exactly `nbytes` with the row-major bytes.

        >>> row = np.empty(3, "float32")
        >>> w[1].read_into(row)
        >>> row
        array([3., 4., 5.], dtype=float32)
        """
        view = _stream("buffers").writable_bytes(buffer)
        if view.nbytes != self.nbytes:
            raise ArgumentError(
                f"tensor {quote(self._name)} has {self.nbytes:,} bytes, and the buffer {view.nbytes:,}"
            )
        _stream("loading").read_into(self._name, self._source(), view)

    def _as(self, dtype: DType) -> Node:
        """What to read for the values as `dtype`."""
        return casting.cast(self._name, self._source(), dtype)

    def to_numpy(self, dtype: Any = None, *, raw: bool = False) -> "Array":
        """A new, writable array. bfloat16 and float8 are widened, exactly, to float32.

        Args:
            dtype: Another type for the array, which may be the tensor's own.
            raw: Give the bits as unsigned integers.

        >>> w.cast("bfloat16")[1].to_numpy()
        array([3., 4., 5.], dtype=float32)
        """
        own, reading = self._node.dtype, _stream("arrays")
        target = as_numpy_spells(dtype) if dtype is not None else own if raw else arrays.safe_dtype(own)
        if not raw:
            reading.check_numpy(self._name, target)
        return reading.read_array(self._name, self._as(target), raw=raw)  # type: ignore[no-any-return]

    def item(self) -> Any:
        """The one value of a tensor that has no other, as a Python number.

        >>> w[1, 2].item()
        5.0
        """
        if self.size != 1:
            raise self._refusal(f"only one value can be a Python number, and it has the shape {self.shape}")
        return self.to_numpy().item()

    def _number(self) -> Any:
        if self.size != 1:
            raise TypeError(f"only one value can be a Python number, and {self!r} has {self.size:,}")
        return self.item()

    def __float__(self) -> float:
        return float(self._number())

    def __int__(self) -> int:
        return int(self._number())

    def __complex__(self) -> complex:
        return complex(self._number())

    def to_arrow(self, *, raw: bool = False) -> "pa.Tensor":
        """A `pyarrow.Tensor`. With `raw`, the bits as unsigned integers, which suits types that Arrow lacks.

        >>> w.cast("bfloat16").to_arrow(raw=True).type
        DataType(uint16)
        """
        from ckptio._stream.arrays import as_arrow, check_arrow

        if not raw:
            check_arrow(self._name, self.dtype)
        return as_arrow(self.to_numpy(raw=raw))

    def to_torch(
        self, device: Any = "cpu", dtype: Any = None, *, memory: int | str = "512MiB"
    ) -> "torch.Tensor":
        """A new torch tensor.

        Args:
            device: Where to put it.
            dtype: Another type than the tensor's own.
            memory: The most host memory to use on the way to a CUDA device.

        >>> w[1].to_torch(dtype="bfloat16")
        tensor([3., 4., 5.], dtype=torch.bfloat16)
        """
        node = self._as(self.dtype if dtype is None else as_numpy_spells(dtype))
        return _stream("torch").read_tensor(self._name, node, device, parse_size(memory))

    def to_dask(self, *, chunk_size: int | str = "16MiB") -> Any:
        """A lazy Dask array, in chunks of about `chunk_size` that follow the file. Narrow floats are float32.

        >>> w.cast("bfloat16").to_dask().sum().compute()
        np.float32(66.0)
        """
        from ckptio._integrations.dask_arrays import dask_array

        return dask_array(self._name, self._node, self._limits, parse_size(chunk_size))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> "Array":
        if copy is False:
            raise ValueError("a lazy tensor has no memory to share: it must be read")
        array = self.to_numpy(self.dtype if self.dtype == dtype else None)
        return array if dtype is None else array.astype(dtype, copy=False)

    def __array_function__(self, function: Any, types: Any, args: Any, keywords: Any) -> Any:
        from ckptio._api.numpy_functions import call_function

        return call_function(Tensor, function, args, keywords)

    def __array_ufunc__(self, ufunc: Any, method: str, *args: Any, **keywords: Any) -> Any:
        from ckptio._api.numpy_functions import call_ufunc

        return call_ufunc(Tensor, ufunc, method, args, keywords)

    def __jax_array__(self) -> Any:
        """Only JAX calls this, so it has been imported."""
        return sys.modules["jax"].numpy.asarray(self.to_numpy(self.dtype))

    def __dlpack__(self, **options: Any) -> Any:
        from ckptio._stream.arrays import as_capsule
        from ckptio._stream.buffers import allocate

        self.read_into(buffer := allocate(self.nbytes))
        return as_capsule(buffer, self.dtype, self.shape, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0  # the CPU

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise torch_words.no_attribute(name)


def label_of(tensor: Tensor) -> str:
    return tensor._label


def title_of(tensor: Tensor) -> str:
    """What its display and its plots call it."""
    return tensor._label + " (edited)" * tensor._is_edited


def as_tensor(value: "Tensor | Array | torch.Tensor", name: str) -> Tensor:
    """An array is not copied unless it is strided or big-endian."""
    return value if isinstance(value, Tensor) else Tensor(arrays.node_of(value, name), name, DEFAULT_LIMITS)


def _operand(value: object, beside: Node | None) -> tuple[Operand, str] | None:
    """A tensor, an array or a number as an operand, with its label; None for anything else."""
    if isinstance(value, Tensor):
        return value._node, value._label
    if (found := arrays.operand(value, beside)) is None:
        return None
    return found, str(value) if isinstance(found, Number) or not found.shape else "array"


def required_operand(function: str, value: object, beside: Node | None) -> tuple[Operand, str]:
    if (found := _operand(value, beside)) is None:
        raise TypeError(f"{function} takes tensors, arrays and numbers, not a {type(value).__name__}")
    return found
