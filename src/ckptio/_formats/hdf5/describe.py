"""What h5py says of one group or dataset, as plain values. This runs in the lister's process."""

import ctypes
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from io import IOBase
from math import prod
from typing import Any

import h5py
import numpy as np
from h5py import h5, h5a, h5d, h5g, h5l, h5o, h5p, h5s, h5t, h5z
from msgspec.structs import replace

from ckptio._core.dtypes import DTYPES, Shape
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.limits import Limits
from ckptio._formats.hdf5.messages import (
    Dataset,
    Hdf5Group,
    Object,
    Other,
    StoredChunk,
    UndecodedDataset,
    damaged,
    text_of,
)
from ckptio._formats.tally import Tally

_FILTERS = {h5z.FILTER_DEFLATE: "zlib", h5z.FILTER_SHUFFLE: "shuffle", h5z.FILTER_FLETCHER32: "fletcher32"}
# By size, the places and widths of the sign, exponent and mantissa, and the exponent's bias.
_FLOATS = {
    (2, 15, 10, 5, 0, 10, 15): "float16",
    (2, 15, 7, 8, 0, 7, 127): "bfloat16",
    (4, 31, 23, 8, 0, 23, 127): "float32",
    (8, 63, 52, 11, 0, 52, 1023): "float64",
}
_COMPLEX = {"float16": "complex32", "float32": "complex64", "float64": "complex128"}
# By size, the only types of Keras 3's variables that h5py saves as opaque. Keras labels only the second.
_KERAS_OPAQUE, _KERAS_VARIABLE = {1: "float8_e4m3fn", 2: "bfloat16"}, re.compile(rb"/vars/\d+$")
_NATIVE_COMPLEX = 11  # a class of types since HDF5 2.0
_DONT_FILTER_PARTIAL_CHUNKS = 2
_BETWEEN_CHECKS = 32


def _outside(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"it {what}, and ckptio reads no file that an HDF5 file names. If you trust it, copy the data into "
        "one file with h5py"
    )


def _number_type(kind: Any, label: object = None) -> tuple[str, bool] | None:
    """The dtype and whether it is big-endian. h5py's own answer hides odd layouts, which it would convert."""
    group, size = kind.get_class(), kind.get_size()
    if group == h5t.ENUM:
        return ("bool", False) if kind.dtype == bool and size == 1 else _number_type(kind.get_super())
    if group == h5t.OPAQUE:
        dtype = DTYPES.get(label) if isinstance(label, str) else None
        return (str(dtype), False) if dtype and (dtype.block, dtype.unit_bytes) == (1, size) else None
    if group == h5t.COMPOUND and kind.get_nmembers() == 2 and kind.dtype.kind == "c":
        half = kind.get_member_type(0)
        places = kind.get_member_offset(0), 2 * kind.get_member_offset(1), 2 * half.get_size()
        part = _number_type(half) if places == (0, size, size) and half == kind.get_member_type(1) else None
        return (_COMPLEX[part[0]], part[1]) if part and part[0] in _COMPLEX else None
    if group == _NATIVE_COMPLEX and size in (8, 16) and kind.dtype.itemsize == size:
        return kind.dtype.name, kind.dtype.str[0] == ">"
    name = None
    if group == h5t.FLOAT:
        name = _FLOATS.get((size, *kind.get_fields(), kind.get_ebias()))
    elif group == h5t.BITFIELD:
        name = f"uint{8 * size}"
    elif group == h5t.INTEGER and kind.get_precision() == 8 * size:
        name = f"{'int' if kind.get_sign() else 'uint'}{8 * size}"
    if name in DTYPES and kind.get_order() in (h5t.ORDER_LE, h5t.ORDER_BE):
        return str(name), kind.get_order() == h5t.ORDER_BE
    return None


def _leaves_edges_unfiltered(settings: Any) -> bool | None:
    """Whether chunks that cross the dataset's edge skip the filters, though their masks do not say so.

    h5py does not wrap the call, so it is made in the libhdf5 that h5py has loaded. None if that fails.
    """
    with suppress(OSError, AttributeError):
        library, options = ctypes.CDLL("hdf5" if sys.platform == "win32" else h5p.__file__), ctypes.c_uint()
        if library.H5Pget_chunk_opts(ctypes.c_int64(settings.id), ctypes.byref(options)) >= 0:
            return bool(options.value & _DONT_FILTER_PARTIAL_CHUNKS)
    return None


def _maybe_unfiltered(dataset: Dataset, width: int) -> list[StoredChunk]:
    """The chunks that cross the edge, and are just as long as their values."""
    shape, step, size = dataset.shape, dataset.chunk_shape, prod(dataset.chunk_shape) * width
    return [
        chunk
        for chunk in (dataset.chunks if dataset.filters else ())
        if chunk.length == size
        and any(at + part > whole for at, part, whole in zip(chunk.origin, step, shape))
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, str):
        value = value.encode(errors="surrogateescape")
    if isinstance(value, bytes):
        return text_of(value)
    return value if isinstance(value, int | float) else str(value)


class Describer:
    def __init__(self, file: IOBase, limits: Limits, progress: Callable[[], None]) -> None:
        """`file` is the one that h5py reads. `progress` is called as long as there is any."""
        self._file, self._limits, self._progress = file, limits, progress
        self._parts = Tally(limits, "max_file_tensors", "the number of links and chunks in the file")
        self._text = Tally(limits, "max_header_bytes", "the size of the file's attributes")

    def describe(self, file: Any, path: bytes) -> Object:
        self._progress()
        found = h5o.open(file, path)
        if isinstance(found, h5g.GroupID):
            return Hdf5Group(self._attributes(found), self._links(found))
        return self._dataset(found, path) if isinstance(found, h5d.DatasetID) else Other({}, None)

    def counted(self, found: Object) -> Object:
        """Hold a finished description to the limits."""
        if isinstance(found, Hdf5Group | Dataset):
            self._parts.add(
                len(found.links) if isinstance(found, Hdf5Group) else max(0, len(found.chunks) - 1)
            )
        if not isinstance(found, UndecodedDataset) and found.attributes:
            self._text.add(len(str(found.attributes)))
        return found

    def _add(self, parts: dict[Any, Any], key: object, part: object) -> None:
        """Called back by libhdf5, which would go round a damaged tree for ever."""
        if key in parts:
            raise damaged("it lists a link or a chunk twice")
        parts[key] = part
        if not len(parts) % _BETWEEN_CHECKS:  # `counted` has the last word.
            self._limits.check("max_file_tensors", len(parts), "the number of its links or chunks")
            self._progress()

    def _attributes(self, owner: Any) -> dict[str, Any]:
        names: dict[bytes, None] = {}
        if h5a.get_num_attrs(owner):
            h5a.iterate(owner, lambda name: self._add(names, name, None))
        values: dict[str, Any] = {}
        for name in names:
            self._progress()
            attribute = h5a.open(owner, name)
            kind = attribute.get_type()
            number = None if kind.get_class() == h5t.STRING else _number_type(kind)
            if attribute.shape is None:
                values[text_of(name)] = None
            elif kind.get_class() == h5t.STRING or number:
                self._limits.check(
                    "max_array_items", prod(filter(None, attribute.shape)), "an attribute's length"
                )
                values[text_of(name)] = _plain(h5py.AttributeManager(h5py.HLObject(owner))[name])
        return values

    def _links(self, group: Any) -> dict[bytes, int | bytes]:
        found: dict[bytes, tuple[int, int]] = {}
        group.links.iterate(
            lambda name, link: self._add(found, name, (link.type, link.u)), info=True, order=h5.ITER_NATIVE
        )
        links: dict[bytes, int | bytes] = {}
        for name, (kind, address) in sorted(found.items()):
            self._progress()
            if name in (b"", b".") or b"/" in name:
                raise damaged(f"it has a link named {quote(text_of(name))}")
            if kind not in (h5l.TYPE_HARD, h5l.TYPE_SOFT):
                raise _outside(f"has the external link {quote(text_of(name))}")
            links[name] = address if kind == h5l.TYPE_HARD else group.links.get_val(name)
        return links

    def _dataset(self, dataset: Any, path: bytes) -> Object:
        settings = dataset.get_create_plist()
        layout = settings.get_layout()
        if layout == h5d.VIRTUAL:
            raise _outside("is a virtual dataset, whose values are those of others")
        if settings.get_external_count():
            raise _outside("keeps its values in external storage")
        attributes, kind, shape = self._attributes(dataset), dataset.get_type(), dataset.shape
        if shape is None:
            return Other(attributes, None)
        if kind.get_class() == h5t.STRING:
            return Other(attributes, f"<text of shape {shape}>")
        implied = _KERAS_OPAQUE.get(kind.get_size()) if _KERAS_VARIABLE.search(path) else None
        if not (number := _number_type(kind, attributes.get("dtype", implied))):
            return UndecodedDataset(_why_no_number(kind))
        found = Dataset(attributes, *number, shape, shape)
        if 0 in shape:
            return found
        if layout == h5d.COMPACT:
            self._limits.check("max_header_bytes", size := prod(shape) * kind.get_size(), "its compact size")
            if size != dataset.get_storage_size():
                raise damaged("it does not have the size that its shape calls for")
            dataset.read(h5s.ALL, h5s.ALL, values := np.empty(size, "u1"), kind)
            found.inline = values.tobytes()
            return found
        if layout == h5d.CHUNKED:
            for code, _, arguments, name in map(settings.get_filter, range(settings.get_nfilters())):
                if code not in _FILTERS:
                    return UndecodedDataset(
                        f"it went through the HDF5 filter {quote(text_of(name) or str(code))}, which ckptio "
                        "does not undo. Save it with gzip, or with no compression"
                    )
                found.filters.append((_FILTERS[code], arguments[0] if code == h5z.FILTER_SHUFFLE else 0))
            if len(dict(found.filters)) < len(found.filters):  # Layers of gzip would expand without bound.
                return UndecodedDataset("it went through one HDF5 filter twice")
            found.chunk_shape = settings.get_chunk()
            found.chunks = self._chunks(dataset, found.chunk_shape)
            if edges := _maybe_unfiltered(found, kind.get_size()):
                if (are_plain := _leaves_edges_unfiltered(settings)) is None:
                    return UndecodedDataset("this build of h5py cannot say whether its edges were filtered")
                for chunk in edges if are_plain else ():
                    chunk.filter_mask = (1 << len(found.filters)) - 1
        elif length := dataset.get_storage_size():
            found.chunks = [StoredChunk((0,) * len(shape), 0, dataset.get_offset(), length)]
        has_fill = settings.fill_value_defined() == h5d.FILL_VALUE_USER_DEFINED
        if has_fill and settings.get_fill_time() != h5d.FILL_TIME_NEVER:
            settings.get_fill_value(fill := np.zeros(1, kind.dtype))
            if fill.nbytes != kind.get_size():
                return UndecodedDataset(f"it has a fill value, which h5py does not give as {found.dtype}")
            found.fill = fill.tobytes()
        return found

    def _chunks(self, dataset: Any, step: Shape) -> list[StoredChunk]:
        chunks: dict[tuple[int, ...], StoredChunk] = {}
        dataset.chunk_iter(lambda chunk: self._add(chunks, chunk[0], StoredChunk(*chunk)))
        most = dataset.get_space().get_simple_extent_dims(maxdims=True)
        if most.count(h5s.UNLIMITED) != 1 or not (axis := most.index(h5s.UNLIMITED)):
            return list(chunks.values())
        # In the newer layout, libhdf5 (2.0, at least) reports wrong origins for these, though it reads them
        # rightly. Where it looks for one chunk shows whether it has done so.
        mended = {origin: _unfolded(origin, step, most[:axis]) for origin in chunks}
        if moved := next((origin for origin in chunks if mended[origin] != origin), None):
            self._file.seek(0)
            with suppress(Exception):
                dataset.read_direct_chunk(mended[moved])
            if self._file.tell() == chunks[moved].offset:
                return [replace(chunk, origin=mended[origin]) for origin, chunk in chunks.items()]
        return list(chunks.values())


def _unfolded(origin: Shape, step: Shape, leading: Shape) -> Shape:
    """Undo the folding of the `leading` axes, which have these greatest extents, into the unlimited one."""
    axis, found = len(leading), list(origin)
    rest = origin[axis] // step[axis]
    for each in reversed(range(axis)):
        rest, cell = divmod(rest, -(-leading[each] // step[each]))
        found[each] += cell * step[each]
    found[axis] = rest * step[axis]
    return tuple(found)


def _why_no_number(kind: Any) -> str:
    if kind.get_class() == h5t.OPAQUE:
        return f"its values are {kind.get_size():,} opaque bytes each, whose type no attribute 'dtype' names"
    return "its HDF5 type is not that of a tensor's values"
