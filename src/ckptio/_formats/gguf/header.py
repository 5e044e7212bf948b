"""The typed values of a GGUF header."""

import struct
from math import isfinite
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, UnsupportedError
from ckptio._core.limits import Limits
from ckptio._formats.cursor import HeaderCursor
from ckptio._formats.gguf.floats import SAME_WIDTH, spell_floats
from ckptio._formats.gguf.spec import MAGIC, STRUCT_CODES, VALUE_TYPES
from ckptio._formats.gguf.strings import to_text
from ckptio._formats.tally import Tally

# A generous guess at what a token takes, with its length, so that a vocabulary arrives in one request.
_TOKEN_BYTES = 32
# A key or an array takes about as much time and memory as this many numbers.
_ITEMS_IN_A_CONTAINER = 16


class GgufHeader(HeaderCursor):
    """A cursor that reads GGUF's values. It checks the magic and the version, and starts after them."""

    _setting = "max_gguf_header_bytes"
    # A vocabulary's size is guessed from its count, and little of the header comes after it.
    _growth = 2

    def __init__(self, source: Source, limits: Limits) -> None:
        super().__init__(source, limits)
        # Each item becomes a Python object, so the limit holds for the header as a whole.
        self._items = Tally(limits, "max_array_items", "the number of metadata items")
        if not self._data.startswith(MAGIC):
            raise FormatError("this is not a GGUF file. Download or copy it again")
        self.position = len(MAGIC)
        self.require(4)
        # There is no flag for the byte order, but a version is a small number.
        self.big_endian = self._data[4:6] == b"\0\0"
        self._byte_order = ">" if self.big_endian else "<"
        (version,) = self.unpack("I")
        if version not in (2, 3):
            remedy = "Convert the model again with a current llama.cpp" if version == 1 else "Upgrade ckptio"
            raise UnsupportedError(f"this is GGUF version {version}, and ckptio reads 2 and 3. {remedy}")

    def count_containers(self, count: int) -> None:
        self._items.add(count * _ITEMS_IN_A_CONTAINER)

    def name(self, what: str) -> str:
        (length,) = self.unpack("Q")
        self.require(length)
        self._limits.check("max_name_bytes", length, f"the length of {what}")
        start = self.position
        try:
            return self.take(length).decode()
        except UnicodeDecodeError:
            raise FormatError(f"{what}, at byte {start:,}, is not UTF-8: the header is damaged") from None

    def value(self) -> tuple[Any, list[str]]:
        """A typed value as strict JSON, and its type tags."""
        tags: list[str] = []
        return self._values(self._tag(tags), 1, tags, 0)[0], tags

    def _tag(self, tags: list[str]) -> str:
        (number,) = self.unpack("I")
        if number >= len(VALUE_TYPES):
            raise FormatError(f"there is no value type {number} (at byte {self.position - 4:,})")
        tags.append(VALUE_TYPES[number])
        return tags[-1]

    def _values(self, kind: str, count: int, tags: list[str], depth: int) -> list[Any]:
        (self.count_containers if kind == "array" else self._items.add)(count)
        if kind == "string":
            return self._strings(count)
        if kind != "array":
            return self._numbers(kind, count)
        self._limits.check("max_depth", depth + 1, "the nesting of the metadata")
        self.require(12 * count)
        return [self._values(self._tag(tags), self.unpack("Q")[0], tags, depth + 1) for _ in range(count)]

    def _numbers(self, kind: str, count: int) -> list[Any]:
        start = self.position
        numbers = list(self.unpack(f"{count}{STRUCT_CODES[kind]}"))
        if kind not in SAME_WIDTH or all(map(isfinite, numbers)):
            return numbers
        self.position = start
        return spell_floats(kind, numbers, self._numbers(SAME_WIDTH[kind], count))

    def _strings(self, count: int) -> list[str]:
        """Read `count` strings. As the hot loop, it indexes the bytes at hand, which start at offset 0."""
        self.require(8 * count, _TOKEN_BYTES * count)
        length_at = struct.Struct(self._byte_order + "Q").unpack_from
        strings: list[str] = []
        data, position, held = self._data, self.position, len(self._data)
        while len(strings) < count:
            start = position + 8
            stop = start + length_at(data, position)[0] if start <= held else start
            if stop <= held:
                strings.append(to_text(data[start:stop]))
                position = stop
            else:
                self.position = position
                self.require(stop - position, _TOKEN_BYTES * (count - len(strings)))
                data, held = self._data, len(self._data)
        self.position = position
        return strings
