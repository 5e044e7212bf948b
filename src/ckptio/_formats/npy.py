"""numpy's .npy file: a dict literal that describes one array, then the array."""

import re
from functools import partial
from typing import NamedTuple

from ckptio._core.blobs import Blob, Encoded, Source
from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, UnsupportedError, quote
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents, Format, checked_size, cut_short
from ckptio._formats.numpy_types import BY_CODE, CODES, array_node

MAGIC = b"\x93NUMPY"
LONGEST_HEADER = 65_536 + 12

# Three patterns, not `ast.literal_eval`, which a short text can make exhaust memory or the stack.
_DESCR = re.compile(rb"""["']descr["']\s*+:\s*+(?:["']([<>|=]?)([^"']{1,64})["']|[\[(])""")
_ORDER = re.compile(rb"""["']fortran_order["']\s*+:\s*+(True|False)""")
_SHAPE = re.compile(rb"""["']shape["']\s*+:\s*+\(((?:\s*+\d{1,20}+L?\s*+(?:,|(?=\))))*+)\s*+\)""")
# The type of Python objects, also as a record's field. An escape could spell it too.
_OBJECTS = re.compile(rb"O(?<![A-Za-z_]O)\d*(?![A-Za-z_])|object_?['\",]|\\")


class NpyHeader(NamedTuple):
    length: int
    dtype: DType | None
    code: str
    shape: Shape
    fortran: bool
    big_endian: bool
    is_pickled: bool

    def list_in(
        self, contents: Contents, name: str, blob: Blob, start: int, size: int, limits: Limits
    ) -> None:
        """Add the array, whose whole file is the `size` bytes at `start` in `blob`."""
        if self.is_pickled:
            from ckptio._formats.pickle.imports import cost_of, defer
            from ckptio._formats.torch.inner import read_inner

            file = blob.source if isinstance(blob, Encoded) else blob
            assert isinstance(file, Source)
            read = partial(read_inner, blob, start + self.length, size - self.length, is_bare=True)
            defer(file, f"the array {quote(name)}", cost_of(size), read)
        if self.dtype is None:
            contents.skipped[name] = _reason(self.code)
            return
        needed = self.length + checked_size(name, self.dtype, self.shape, limits)
        if needed > size:
            raise cut_short(needed, size)
        contents.tensors[name] = array_node(
            self.dtype,
            self.shape,
            blob,
            start + self.length,
            fortran=self.fortran,
            big_endian=self.big_endian,
        )


def _reason(code: str) -> str:
    """Why an array with this type code is skipped."""
    if code.startswith("O"):
        return "an array of Python objects, whose data is a pickle"
    if code in ("V1", "V2", "f1"):
        return f"an array of type {quote(code)}: numpy does not record which bfloat16 or float8 type it saved"
    return f"an array of type {quote(code)}, which is not a tensor's" if code else "an array of records"


def header_length(start: bytes) -> int:
    """The offset of the data, from the first 12 bytes."""
    version = start[6:7]
    if version > b"\3":
        raise UnsupportedError(f"npy version {version[0]} is newer than ckptio reads")
    fixed = 10 if version == b"\1" else 12
    length = fixed + int.from_bytes(start[8:fixed], "little")
    if length > LONGEST_HEADER:
        raise FormatError(f"the npy header is damaged: it claims to have {length:,} bytes")
    return length


def parse_header(start: bytes) -> NpyHeader:
    """Parse a header from `start`, which is as much of it as the file has."""
    length = header_length(start)
    if len(start) < length:
        raise cut_short(length, len(start))
    descr, order, shape = (pattern.search(start, 10, length) for pattern in (_DESCR, _ORDER, _SHAPE))
    if descr is None or order is None or shape is None:
        raise FormatError("the npy header is damaged: it does not give descr, fortran_order and shape")
    code = (descr[2] or b"").decode("latin-1")
    extents = tuple(map(int, re.findall(rb"\d+", shape[1])))
    # numpy takes the last of two keys with one name, which need not be the one that was found.
    is_plain = code in BY_CODE and start.count(b":", 10, length) == 3
    is_pickled = not is_plain and _OBJECTS.search(start, 12, length) is not None
    return NpyHeader(
        length, BY_CODE.get(code), code, extents, order[1] == b"True", descr[1] == b">", is_pickled
    )


def encode_header(dtype: DType, shape: Shape) -> bytes:
    order = "<" if dtype.unit_bytes > 1 else "|"
    text = f"{{'descr': '{order}{CODES[dtype]}', 'fortran_order': False, 'shape': {shape}, }}"
    text += " " * (-(len(text) + 11) % 64) + "\n"
    return MAGIC + b"\1\0" + len(text).to_bytes(2, "little") + text.encode()


class NpyFormat(Format):
    name = "npy"
    extensions = (".npy",)
    magic = MAGIC
    precedence = 4
    data_extensions = extensions

    def read(self, source: Source, limits: Limits) -> Contents:
        contents = Contents({})
        parse_header(source.head()).list_in(contents, "tensor", source, 0, source.size, limits)
        return contents


FORMAT = NpyFormat()
