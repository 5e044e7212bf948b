"""The table of element types."""

from contextlib import suppress
from functools import cache
from math import prod
from typing import TYPE_CHECKING, Any, Literal

from ckptio._core.errors import ArgumentError

if TYPE_CHECKING:
    import numpy as np

DTypeKind = Literal["bool", "int", "uint", "float", "complex", "quantized", "bits"]
Shape = tuple[int, ...]


class DType(str):
    """An element type. It is its own name: `dtype == "float32"`.

    Data moves in units: one element, or for quantised and sub-byte types one block of them.
    """

    kind: DTypeKind
    block: int
    unit_bytes: int

    def nbytes(self, shape: Shape) -> int:
        return prod(shape) // self.block * self.unit_bytes

    def __eq__(self, other: object) -> bool:
        return str.__eq__(self, other if isinstance(other, str) else _foreign_name(other)) is True

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __repr__(self) -> str:
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (str(self),)


DTYPES: dict[str, DType] = {}


def _add(kind: DTypeKind, block: int, **unit_bytes: int) -> None:
    for name, size in unit_bytes.items():
        dtype = DTYPES[name] = DType(name)
        dtype.kind, dtype.block, dtype.unit_bytes = kind, block, size


_add("bool", 1, bool=1)
_add("int", 1, int8=1, int16=2, int32=4, int64=8)
_add("uint", 1, uint8=1, uint16=2, uint32=4, uint64=8)
_add("float", 1, float16=2, bfloat16=2, float32=4, float64=8)
_add("float", 1, float8_e4m3fn=1, float8_e5m2=1, float8_e4m3fnuz=1, float8_e5m2fnuz=1, float8_e8m0fnu=1)
_add("float", 2, float4_e2m1fn=1)
_add("float", 4, float6_e2m3fn=3, float6_e3m2fn=3)
_add("complex", 1, complex32=4, complex64=8, complex128=16)
_add("bits", 1, bits8=1, bits16=2, bits1x8=1, bits2x4=1, bits4x2=1)
_add("quantized", 32, Q4_0=18, Q4_1=20, Q5_0=22, Q5_1=24, Q8_0=34, Q8_1=36, IQ4_NL=18, MXFP4=17)
_add("quantized", 64, NVFP4=36, Q2_0=18)
_add("quantized", 128, Q1_0=18)
_add("quantized", 256, Q2_K=84, Q3_K=110, Q4_K=144, Q5_K=176, Q6_K=210, Q8_K=292, TQ1_0=54, TQ2_0=66)
_add("quantized", 256, IQ2_XXS=66, IQ2_XS=74, IQ3_XXS=98, IQ1_S=50, IQ3_S=110, IQ2_S=82, IQ4_XS=136, IQ1_M=56)

BOOL, UINT8, FLOAT32, FLOAT64 = (DTYPES[name] for name in ("bool", "uint8", "float32", "float64"))

_SHORT_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32", "fp64": "float64"}
_ML_DTYPES = ("bfloat16", "float8", "float6_", "float4", "complex32")


def _foreign_name(dtype: object) -> str:
    """The name of a numpy dtype, a numpy scalar type or a torch dtype."""
    name = getattr(dtype, "name", None) or getattr(dtype, "__name__", None) or dtype
    return str(name).removeprefix("torch.")


def as_dtype(dtype: object) -> DType:
    """The table's row for `dtype`, which is a name, a numpy dtype or a torch dtype.

    >>> from ckptio import plugin
    >>> plugin.as_dtype("bf16"), plugin.as_dtype("Q8_0").block
    (bfloat16, 32)
    """
    name = dtype if isinstance(dtype, str) else _foreign_name(dtype)
    found = DTYPES.get(_SHORT_NAMES.get(name, name))
    if found is None:
        raise ArgumentError(f"{name!r} is not a dtype: use a numpy name such as float32, float16 or bfloat16")
    return found


def as_numpy_spells(dtype: Any) -> DType:
    """`as_dtype`, which also takes numpy's other spellings, such as `float` and "f4"."""
    try:
        return as_dtype(dtype)
    except ArgumentError:
        import numpy as np

        with suppress(TypeError):
            return as_dtype(np.dtype(dtype))
        raise


def widened(dtype: DType) -> DType:
    """The type to compute in, which holds every value of `dtype`. Only narrow floats have another."""
    if dtype.kind == "float":
        return dtype if dtype is FLOAT64 else FLOAT32
    return DTYPES["complex64"] if dtype is DTYPES["complex32"] else dtype


def in_numpy(dtype: DType) -> bool:
    """Whether numpy has this type without ml_dtypes, which takes over a second to import."""
    return dtype.kind not in ("quantized", "bits") and not dtype.startswith(_ML_DTYPES)


@cache
def numpy_dtype(dtype: DType) -> "np.dtype[Any] | None":
    """The numpy type of one element, if there is one."""
    import numpy as np

    if in_numpy(dtype):
        return np.dtype(str(dtype))
    if not dtype.startswith(_ML_DTYPES):
        return None
    import ml_dtypes

    scalar = getattr(ml_dtypes, dtype, None)
    return None if scalar is None else np.dtype(scalar)


@cache
def unit_dtype(dtype: DType) -> "np.dtype[Any]":
    """A numpy type that moves one unit without reading it as a number."""
    import numpy as np

    return np.dtype(f"{'u' if dtype.unit_bytes in (1, 2, 4, 8) else 'V'}{dtype.unit_bytes}")


def unit_shape(dtype: DType, shape: Shape) -> Shape:
    """`shape` counted in units; flat where rows end inside a block, as sub-byte types allow."""
    if dtype.block == 1:
        return shape
    if shape and shape[-1] % dtype.block == 0:
        return (*shape[:-1], shape[-1] // dtype.block)
    return (prod(shape) // dtype.block,)
