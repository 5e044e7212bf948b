"""CRC-32C (Castagnoli), with the signatures of zlib's functions for CRC-32."""

from functools import lru_cache

import google_crc32c

# Polynomials are reflected, as the CRC is: the highest bit is x**0.
_POLYNOMIAL, _ONE = 0x82F63B78, 1 << 31


def crc32c(data: bytes | bytearray | memoryview, value: int = 0) -> int:
    """The CRC of `data`, going on from the `value` for what came before it."""
    return int(google_crc32c.extend(value, data))


def _product(a: int, b: int) -> int:
    product = 0
    while a:
        if a & _ONE:
            product ^= b
        a, b = a << 1 & 0xFFFFFFFF, b >> 1 ^ _POLYNOMIAL * (b & 1)
    return product


@lru_cache(4096)
def _shift(length: int) -> int:
    """What a CRC is multiplied by as `length` more bytes go by: x**(8 * length)."""
    if length < 2:
        return _ONE >> 8 * length
    half = _shift(length // 2)
    return _product(_shift(length % 2), _product(half, half))


def crc32c_combine(first: int, second: int, length: int) -> int:
    """The CRC of two runs together, from that of each and the second's `length`. The library lacks this."""
    return _product(_shift(length), first) ^ second
