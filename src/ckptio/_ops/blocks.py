"""Block-packed types: their float32 values, and their bytes in the other byte order.

Each kernel multiplies in the order that ggml does, since another order rounds differently.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptio._core.dtypes import DType

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]

# Values at a time: few enough to stay in the cache, and enough that threads seldom queue for the GIL.
_STRIP = 1 << 19

_IQ4_LEVELS = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_E2M1_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_E2M1 = np.concatenate([_E2M1_MAGNITUDES, -_E2M1_MAGNITUDES])
_E2M1_PAIRS = np.stack([np.tile(_E2M1, 16), np.repeat(_E2M1, 16)], axis=1)
# ggml doubles MXFP4's levels to make them integers, and halves its scales to match.
_MXFP4_LEVELS = (2 * _E2M1).astype(np.int8)
_MXFP4_SCALES = np.ldexp(1.0, np.arange(256) - 128).astype(np.float32)


def _field(blocks: Bytes, start: int, length: int) -> Bytes:
    """A contiguous copy of some bytes of each block, moved as one item a block."""
    return blocks[:, start : start + length].view(f"V{length}").copy().view(np.uint8)


def _half(blocks: Bytes, start: int) -> Floats:
    return blocks[:, start : start + 2].view("<f2").astype(np.float32)


def _unpack(packed: Bytes, bits: int, run: int) -> Bytes:
    """A byte for each field of `bits` bits: the lowest fields of `run` bytes, then the next, and so on."""
    item = f"V{run}"
    fields = np.empty((packed.size // run, 8 // bits), item)
    for index in range(8 // bits):
        fields[:, index] = ((packed >> index * bits) & ((1 << bits) - 1)).reshape(-1).view(item)
    return fields.view(np.uint8).reshape(len(packed), -1)


def _look_up(levels: NDArray[np.int8], codes: Bytes) -> NDArray[np.int8]:
    """`levels[codes]`, without first widening each code to eight bytes as `take` does."""
    return np.frombuffer(codes.tobytes().translate(levels.tobytes().ljust(256)), np.int8).reshape(codes.shape)


def _centred(codes: Bytes, middle: int) -> NDArray[np.int8]:
    return codes.view(np.int8) - np.int8(middle)


def _scale(out: Floats, levels: NDArray[Any], scales: Floats, offsets: Floats | None = None) -> None:
    """levels * scales + offsets, where each column of `scales` serves an equal share of the block."""
    out[...] = levels
    # Repeating is quicker than broadcasting over rows this short.
    share = out.size // scales.size
    out *= scales.repeat(share, axis=1)
    if offsets is not None:
        out += offsets.repeat(share, axis=1)


def _nibbles(blocks: Bytes, start: int) -> Bytes:
    return _unpack(_field(blocks, start, 16), 4, 16)


def _five_bits(blocks: Bytes, start: int) -> Bytes:
    fifth = np.unpackbits(_field(blocks, start, 4), bitorder="little").reshape(-1, 32)
    return _nibbles(blocks, start + 4) | fifth * np.uint8(16)


def _q4_0(blocks: Bytes, out: Floats) -> None:
    _scale(out, _centred(_nibbles(blocks, 2), 8), _half(blocks, 0))


def _q4_1(blocks: Bytes, out: Floats) -> None:
    _scale(out, _nibbles(blocks, 4), _half(blocks, 0), _half(blocks, 2))


def _q5_0(blocks: Bytes, out: Floats) -> None:
    _scale(out, _centred(_five_bits(blocks, 2), 16), _half(blocks, 0))


def _q5_1(blocks: Bytes, out: Floats) -> None:
    _scale(out, _five_bits(blocks, 4), _half(blocks, 0), _half(blocks, 2))


def _q8_0(blocks: Bytes, out: Floats) -> None:
    _scale(out, _field(blocks, 2, 32).view(np.int8), _half(blocks, 0))


def _q2_k(blocks: Bytes, out: Floats) -> None:
    pairs = _field(blocks, 0, 16)
    codes = _unpack(_field(blocks, 16, 64), 2, 32)
    _scale(out, codes, _half(blocks, 80) * (pairs & 15), -_half(blocks, 82) * (pairs >> 4))


def _q3_k(blocks: Bytes, out: Floats) -> None:
    codes = _unpack(_field(blocks, 32, 64), 2, 32) | _unpack(_field(blocks, 0, 32), 1, 32) * np.uint8(4)
    scales = _unpack(_field(blocks, 96, 8), 4, 8) | _unpack(_field(blocks, 104, 4), 2, 4) * np.uint8(16)
    _scale(out, _centred(codes, 4), _half(blocks, 108) * _centred(scales, 32))


def _scale_by_six_bits(blocks: Bytes, out: Floats, codes: Bytes) -> None:
    """Apply the eight scales and eight minima that Q4_K and Q5_K pack into twelve bytes."""
    # The last four of each are stored in two parts.
    first, second, shared = (_field(blocks, start, 4) for start in (4, 8, 12))
    scales = np.hstack([first & 63, (shared & 15) | (first >> 6 << 4)])
    minima = np.hstack([second & 63, (shared >> 4) | (second >> 6 << 4)])
    _scale(out, codes, _half(blocks, 0) * scales, -_half(blocks, 2) * minima)


def _q4_k(blocks: Bytes, out: Floats) -> None:
    _scale_by_six_bits(blocks, out, _unpack(_field(blocks, 16, 128), 4, 32))


def _q5_k(blocks: Bytes, out: Floats) -> None:
    codes = _unpack(_field(blocks, 48, 128), 4, 32) | _unpack(_field(blocks, 16, 32), 1, 32) * np.uint8(16)
    _scale_by_six_bits(blocks, out, codes)


def _q6_k(blocks: Bytes, out: Floats) -> None:
    codes = _unpack(_field(blocks, 0, 128), 4, 64) | _unpack(_field(blocks, 128, 64), 2, 32) * np.uint8(16)
    _scale(out, _centred(codes, 32), _half(blocks, 208) * _field(blocks, 192, 16).view(np.int8))


def _iq4_nl(blocks: Bytes, out: Floats) -> None:
    _scale(out, _look_up(_IQ4_LEVELS, _nibbles(blocks, 2)), _half(blocks, 0))


def _iq4_xs(blocks: Bytes, out: Floats) -> None:
    scales = _unpack(_field(blocks, 4, 4), 4, 1) | _unpack(_field(blocks, 2, 2), 2, 1) * np.uint8(16)
    levels = _look_up(_IQ4_LEVELS, _unpack(_field(blocks, 8, 128), 4, 16))
    _scale(out, levels, _half(blocks, 0) * _centred(scales, 32))


def _mxfp4(blocks: Bytes, out: Floats) -> None:
    _scale(out, _look_up(_MXFP4_LEVELS, _nibbles(blocks, 1)), _MXFP4_SCALES[blocks[:, :1]])


def _float4(blocks: Bytes, out: Floats) -> None:
    np.take(_E2M1_PAIRS, blocks[:, 0], axis=0, out=out, mode="clip")


_KERNELS: dict[str, Callable[[Bytes, Floats], None]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "IQ4_NL": _iq4_nl,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "float4_e2m1fn": _float4,
}
DEQUANTIZABLE = frozenset(_KERNELS)


def dequantize(dtype: DType, blocks: Bytes, out: Floats) -> None:
    """Fill the contiguous `out`, (n, block), from `blocks`, (n, unit_bytes), of a `DEQUANTIZABLE` type."""
    kernel, step = _KERNELS[dtype], _STRIP // dtype.block
    for start in range(0, len(blocks), step):
        kernel(blocks[start : start + step], out[start : start + step])


# The numbers wider than a byte in each block, as (first byte, width, count). Types that declare a field as
# bytes but use it as a word (Q5_0, Q5_1, IQ2_XXS, IQ3_XXS, IQ1_M) have no agreed big-endian form.
_WIDE_FIELDS: dict[str, list[tuple[int, int, int]]] = {
    "Q4_0": [(0, 2, 1)],
    "Q4_1": [(0, 2, 2)],
    "Q8_0": [(0, 2, 1)],
    "Q8_1": [(0, 2, 2)],
    "Q2_K": [(80, 2, 2)],
    "Q3_K": [(108, 2, 1)],
    "Q4_K": [(0, 2, 2)],
    "Q5_K": [(0, 2, 2)],
    "Q6_K": [(208, 2, 1)],
    "Q8_K": [(0, 4, 1), (260, 2, 16)],
    "IQ4_NL": [(0, 2, 1)],
    "IQ4_XS": [(0, 2, 2)],
    "TQ1_0": [(52, 2, 1)],
    "TQ2_0": [(64, 2, 1)],
    "MXFP4": [],
    "NVFP4": [],
}
SWAPPABLE = frozenset(_WIDE_FIELDS)


def swap_blocks(dtype: DType, blocks: Bytes) -> Bytes:
    """A contiguous copy of `blocks`, (n, unit_bytes), of a `SWAPPABLE` type, in the other byte order."""
    swapped = blocks.copy()
    for start, width, count in _WIDE_FIELDS[dtype]:
        swapped[:, start : start + width * count].view(f"u{width}").byteswap(inplace=True)
    return swapped
