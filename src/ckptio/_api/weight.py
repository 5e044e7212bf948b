"""The tensor that a checkpoint gives for a quantised weight."""

from math import prod
from typing import Any

from ckptio._api.tensor import Tensor
from ckptio._core.dtypes import FLOAT32, DType, Shape
from ckptio._core.limits import Limits
from ckptio._quant.values import Values, why_unreadable
from ckptio._stream.pieces import Cache


class Weight(Tensor):
    """Its nodes are made on first use. Most loops over a model look only at names and shapes."""

    __slots__ = ("_described", "_values")

    def __init__(self, values: Values, name: str, limits: Limits, pieces: Cache) -> None:
        self._values, self._limits, self._cache, self._codes = values, limits, pieces, values.codes(name)
        self._name, self._label, self._order = name, name, None
        self._is_edited = False
        # This may read the config, which cannot wait: the checkpoint may be closed by then.
        self._described = values.described(name, may_guess=False)

    def __getattr__(self, name: str) -> Any:
        """Python calls this for a slot that is still empty."""
        if name == "_node":
            self._node = self._values[self._name]
        elif name == "_exact":
            is_rounded = self._node.dtype is not FLOAT32 and not why_unreadable(self._node)
            self._exact = self._values.exact(self._name) if is_rounded else None
        else:
            return super().__getattr__(name)  # type: ignore[misc]
        return getattr(self, name)

    @property
    def dtype(self) -> DType:
        return self._described[0]

    @property
    def shape(self) -> Shape:
        return self._described[1]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        dtype, shape = self._described
        return dtype.nbytes(shape)
