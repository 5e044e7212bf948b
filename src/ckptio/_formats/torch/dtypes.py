"""PyTorch's names for element types."""

from ckptio._core.dtypes import DTYPES, UINT8, DType, Shape

_CLASSES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}

STORAGE_CLASSES: dict[DType, str] = {DTYPES[dtype]: f"{name}Storage" for name, dtype in _CLASSES.items()}
"""The dtypes that have a storage class. The rest are saved as untyped bytes and a dtype."""

PACKED_STORAGES = ("QUInt4x2Storage", "QUInt2x4Storage")

BY_STORAGE_CLASS: dict[str, DType] = {
    **{name: dtype for dtype, name in STORAGE_CLASSES.items()},
    **dict.fromkeys(["UntypedStorage", "_UntypedStorage", "QUInt8Storage", *PACKED_STORAGES], UINT8),
    "QInt8Storage": DTYPES["int8"],
    "QInt32Storage": DTYPES["int32"],
}

NAMES: dict[DType, str] = {
    dtype: "float4_e2m1fn_x2" if dtype == "float4_e2m1fn" else str(dtype)
    for dtype in DTYPES.values()
    if dtype.kind != "quantized" and not dtype.startswith("float6_")
}
BY_GLOBAL = {f"torch.{name}": dtype for dtype, name in NAMES.items()}


def in_elements(dtype: DType, extents: Shape, *, scalar: int) -> Shape:
    """Count a shape or an origin in elements. PyTorch counts the last axis of a sub-byte type in bytes."""
    return (*extents[:-1], (extents[-1] if extents else scalar) * dtype.block) if dtype.block > 1 else extents
