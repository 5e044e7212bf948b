"""GGUF strings as valid Unicode, byte for byte: a vocabulary's tokens need not be UTF-8.

A stray byte B is shown as the private-use character U+10FF00 + B. A real character in that range is shown
as its four bytes in the same way, so that each text stands for exactly one string.
"""

import re
import struct

_BASE = 0x10FF00
_NEEDS_STAND_INS = re.compile("[\udc80-\udcff\U0010ff80-\U0010ffff]")
_STAND_IN = re.compile("[\U0010ff80-\U0010ffff]")


def _stand_ins(match: re.Match[str]) -> str:
    return "".join(chr(_BASE + byte) for byte in match[0].encode("utf-8", "surrogateescape"))


def _surrogate(match: re.Match[str]) -> str:
    return chr(0xDC00 + ord(match[0]) - _BASE)


def to_text(data: bytes) -> str:
    text = data.decode("utf-8", "surrogateescape")
    return text if text.isprintable() else _NEEDS_STAND_INS.sub(_stand_ins, text)


def pack_texts(texts: list[str]) -> bytes:
    """Each as its length and its bytes. Hardly any vocabulary has a stand-in, and one search shows that."""
    if _STAND_IN.search("".join(texts)):
        texts = [_STAND_IN.sub(_surrogate, text) for text in texts]
    packed, length = bytearray(), struct.Struct("<Q").pack
    for text in texts:
        data = text.encode("utf-8", "surrogateescape")
        packed += length(len(data))
        packed += data
    return bytes(packed)
