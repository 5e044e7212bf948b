"""Parsing a msgpack file into a tree whose arrays are nodes, without fetching their values.

The msgpack libraries decode whole values, and do not say where one lies.
"""

import struct
from math import prod
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, LimitError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Stored
from ckptio._core.sizes import KIB
from ckptio._core.skimming import Skimmer
from ckptio._formats.base import checked_size, cut_short
from ckptio._formats.flax.sniffing import SAVED_APART
from ckptio._formats.flax.tree import Skipped, array_dtype, unknown_dtype
from ckptio._formats.tally import Tally
from ckptio._formats.torch.text import key_text
from ckptio._ops import layout

_VALUE, _MAP, _LIST, _TEXT, _BYTES, _EXTENSION = range(6)
_ARRAY, _COMPLEX, _SCALAR, _TUPLE = 1, 2, 3, 4
_CHUNKED = "__msgpack_chunked_array__"
_LONGEST_BYTES = 4 * KIB

# For each first byte, the kind of item, and its value or length. A `Struct` reads that from the next bytes.
_TAGS: dict[int, tuple[int, Any]] = {0xC0: (_VALUE, None), 0xC2: (_VALUE, False), 0xC3: (_VALUE, True)}
for _kind, _first, _numbers in (
    (_VALUE, 0x00, range(128)),
    (_MAP, 0x80, range(16)),
    (_LIST, 0x90, range(16)),
    (_TEXT, 0xA0, range(32)),
    (_BYTES, 0xC4, "BHI"),
    (_EXTENSION, 0xC7, "BHI"),
    (_VALUE, 0xCA, "fdBHIQbhiq"),
    (_EXTENSION, 0xD4, (1, 2, 4, 8, 16)),
    (_TEXT, 0xD9, "BHI"),
    (_LIST, 0xDC, "HI"),
    (_MAP, 0xDE, "HI"),
    (_VALUE, 0xE0, range(-32, 0)),
):
    for _tag, _each in enumerate(_numbers, _first):
        _TAGS[_tag] = _kind, struct.Struct(f">{_each}") if isinstance(_each, str) else _each


def parse(source: Source, limits: Limits) -> Any:
    """The file's dicts, lists and plain values, with a node or a `Skipped` for each array."""
    parser = _MsgpackParser(source, limits)
    try:
        tree = parser.value(0)
    except RecursionError:
        raise LimitError("the msgpack is nested more deeply than Python's recursion limit") from None
    if parser.position != source.size:
        raise parser.damaged()
    return tree


class _MsgpackParser:
    def __init__(self, source: Source, limits: Limits) -> None:
        self.position, self._key = 0, ""
        self._source, self._size, self._limits = source, source.size, limits
        self._read = Skimmer(source).read_on
        self._items = Tally(limits, "max_array_items", "the number of values in the msgpack")
        self._text = Tally(limits, "max_header_bytes", "the size of the keys and text in the msgpack")
        self._arrays = Tally(limits, "max_file_tensors", "the number of tensors in the file")

    def damaged(self) -> FormatError:
        return FormatError(
            f"the msgpack is damaged near byte {self.position:,}. Download or copy the file again"
        )

    def _skip(self, length: int) -> int:
        """Pass over these bytes, and return where they start."""
        start = self.position
        self.position += length
        if self.position > self._size:
            raise cut_short(self.position, self._size)
        return start

    def _take(self, length: int) -> bytes:
        return self._read(self._skip(length), length)

    def _item(self) -> tuple[int, Any]:
        """The kind of the next item, and its value or its length."""
        try:
            kind, number = _TAGS[self._take(1)[0]]
        except KeyError:
            raise self.damaged() from None
        return kind, number.unpack(self._take(number.size))[0] if type(number) is struct.Struct else number

    def value(self, depth: int) -> Any:
        kind, number = self._item()
        if kind == _VALUE:
            return number
        if kind == _BYTES and number > _LONGEST_BYTES:
            self._skip(number)
            return f"<{number:,} bytes>"
        if kind in (_TEXT, _BYTES):
            self._text.add(number)
            text = self._take(number).decode(errors="backslashreplace")
            return Skipped("it is in a folder beside this file") if text.startswith(SAVED_APART) else text
        self._limits.check("max_depth", depth + 1, "the nesting of the msgpack")
        if kind == _EXTENSION:
            return self._extension(number, depth + 1)
        self._items.add(number)
        if kind == _LIST:
            return [self.value(depth + 1) for _ in range(number)]
        return self._map(number, depth + 1)

    def _map(self, count: int, depth: int) -> Any:
        found, outer = {}, self._key
        for _ in range(count):
            key = self.value(depth)
            self._key = key = key if type(key) is str else key_text(key)
            if key in found:
                raise FormatError(f"the msgpack has the key {quote(key)} twice in one map")
            found[key] = self.value(depth)
        self._key = outer
        return self._joined(found) if _CHUNKED in found else found

    def _extension(self, length: int, depth: int) -> Any:
        code = self._take(1)[0]
        stop = self.position + length
        found: Any
        if code in (_ARRAY, _SCALAR):
            found = self._array(depth)
        elif code == _TUPLE:  # only Orbax writes these
            found = self.value(depth)
        elif code == _COMPLEX:
            match self.value(depth):
                case [float(real), float(imaginary)]:
                    found = complex(real, imaginary)
                case _:
                    raise self.damaged()
        else:
            self._skip(length)
            found = Skipped(f"a msgpack extension of type {code}, which Flax does not write")
        if self.position != stop:
            raise self.damaged()
        return found

    def _shape(self, extents: Any) -> tuple[int, ...]:
        if type(extents) is not list or not all(type(extent) is int for extent in extents):
            raise self.damaged()
        return tuple(extents)

    def _array(self, depth: int) -> Node | Skipped:
        self._arrays.add()
        if self._item() != (_LIST, 3):
            raise self.damaged()
        shape, name = self._shape(self.value(depth)), self.value(depth)
        kind, length = self._item()
        if type(name) is not str or kind != _BYTES:
            raise self.damaged()
        start = self._skip(length)
        if (dtype := array_dtype(name)) is None:
            return unknown_dtype(name)
        if checked_size(self._key, dtype, shape, self._limits) != length:
            raise FormatError(
                f"the array {quote(self._key)} near byte {start:,} has {length:,} bytes, "
                f"which does not fit {dtype} of shape {shape}"
            )
        return Stored(dtype, shape, self._source, start)

    def _numbered(self, items: Any) -> list[Any]:
        """The list that Flax wrote as a map from "0", "1" and so on."""
        if type(items) is not dict or items.keys() != set(map(str, range(len(items)))):
            raise self.damaged()
        return [items[str(index)] for index in range(len(items))]

    def _joined(self, chunked: dict[str, Any]) -> Node | Skipped:
        """An array of over 1 GiB, from its flat chunks."""
        shape = self._shape(self._numbered(chunked.get("shape")))
        chunks = self._numbered(chunked.get("chunks"))
        if chunks and type(chunks[0]) is Skipped:
            return chunks[0]
        if not chunks or not all(
            type(chunk) is Stored and chunk.dtype is chunks[0].dtype and len(chunk.shape) == 1
            for chunk in chunks
        ):
            raise self.damaged()
        checked_size(self._key, chunks[0].dtype, shape, self._limits)
        if sum(chunk.count for chunk in chunks) != prod(shape):
            raise FormatError(f"the chunks of the array {quote(self._key)} do not fill its shape, {shape}")
        return layout.reshape(layout.concat(chunks, 0), shape)
