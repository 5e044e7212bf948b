"""ONNX: one protobuf, with weights in initializers and in Constant nodes. Field numbers are onnx.proto's."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod

from ckptio._core.blobs import Source
from ckptio._core.dtypes import DTYPES, DType
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node, Stored
from ckptio._formats.base import Contents, Format, Metadata, check_data_file, checked_size
from ckptio._formats.protobuf import BYTES, Field, Walker, wrong_size

# There is no magic number. A model opens with a small IR version, and then another of its fields.
_START = re.compile(rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a\x42]")

_MODEL_GRAPH, _MODEL_METADATA, _MODEL_FUNCTION, _FUNCTION_NODE = 7, 14, 25, 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_NODE_OUTPUT, _NODE_TYPE, _NODE_ATTRIBUTE, _SPARSE_VALUES = 2, 4, 5, 1
_ATTRIBUTE_FLOAT, _ATTRIBUTE_TENSOR, _ATTRIBUTE_FLOATS, _ATTRIBUTE_SPARSE = 2, 5, 7, 22
_ATTRIBUTE_GRAPHS = (6, 11)
_DIMS, _DATA_TYPE, _SEGMENT, _NAME, _RAW_DATA, _EXTERNAL_DATA, _DATA_LOCATION = 1, 2, 3, 8, 9, 13, 14
_FLOAT_DATA, _INT32_DATA, _INT64_DATA, _DOUBLE_DATA, _UINT64_DATA = 4, 5, 7, 10, 11
_VARINT_DATA = (_INT32_DATA, _INT64_DATA, _UINT64_DATA)

# Each type's code, and the field that has its values when they are not raw bytes.
_TYPES = {
    1: ("float32", _FLOAT_DATA),
    2: ("uint8", _INT32_DATA),
    3: ("int8", _INT32_DATA),
    4: ("uint16", _INT32_DATA),
    5: ("int16", _INT32_DATA),
    6: ("int32", _INT32_DATA),
    7: ("int64", _INT64_DATA),
    9: ("bool", _INT32_DATA),
    10: ("float16", _INT32_DATA),
    11: ("float64", _DOUBLE_DATA),
    12: ("uint32", _UINT64_DATA),
    13: ("uint64", _UINT64_DATA),
    14: ("complex64", _FLOAT_DATA),
    15: ("complex128", _DOUBLE_DATA),
    16: ("bfloat16", _INT32_DATA),
    17: ("float8_e4m3fn", _INT32_DATA),
    18: ("float8_e4m3fnuz", _INT32_DATA),
    19: ("float8_e5m2", _INT32_DATA),
    20: ("float8_e5m2fnuz", _INT32_DATA),
    23: ("float4_e2m1fn", _INT32_DATA),
    24: ("float8_e8m0fnu", _INT32_DATA),
}
_FLOAT32 = 1
_LITERAL_TYPES = (6, 7, 8, 9)  # int32, int64, text and bool
_EXPORTERS_NAME = re.compile(r"Constant|onnx::|(^|^val_|/)[0-9]+$")
_UNREAD_TYPES = {8: "string", 21: "uint4", 22: "int4", 25: "uint2", 26: "int2"}


@dataclass(slots=True)
class _Initializer:
    """A tensor of a graph, or the value of one of its Constant nodes."""

    depth: int
    """How many graphs enclose its own."""
    is_constant: bool = False
    name: str = ""
    code: int = 0
    dims: list[int] = field(default_factory=list)
    data: dict[int, list[Field]] = field(default_factory=dict)
    """By field number, each run of values."""
    is_external: bool = False
    external: dict[str, str] = field(default_factory=dict)
    unread: str | None = None
    """Why it cannot be read, if its layout is the reason."""


def _is_literal(constant: _Initializer) -> bool:
    """Whether it is a part of the program: a shape, an axis, or a number that only the exporter has named."""
    if constant.code in _LITERAL_TYPES:
        return len(constant.dims) < 2
    return not constant.dims and _EXPORTERS_NAME.search(constant.name) is not None


class _Parser:
    """Finds the tensors in one forward pass, which hops over their data since nothing indexes it."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self.walker, self._limits = Walker(source, limits), limits
        self.initializers: list[_Initializer] = []
        self.metadata: dict[str, str] = {}

    def model(self) -> None:
        has_graph = False
        for each in self.walker.fields():
            if each.number == _MODEL_GRAPH:
                has_graph = True
                self._graph(each, 0)
            elif each.number == _MODEL_METADATA:
                self.metadata |= self._pair(each)
            elif each.number == _MODEL_FUNCTION:
                for node in self.walker.within(each, _FUNCTION_NODE):
                    self._node(node, 1)
        if not has_graph:
            raise UnsupportedError("this ONNX file has no graph, and so no weights. It may be cut short")

    def _pair(self, message: Field) -> dict[str, str]:
        texts = {each.number: self.walker.text(each) for each in self.walker.within(message, 1, 2)}
        return {texts.get(1, ""): texts.get(2, "")}

    def _graph(self, graph: Field, depth: int) -> None:
        self._limits.check("max_depth", depth, "the nesting of the graphs")
        for each in self.walker.fields(graph):
            if each.number == _GRAPH_INITIALIZER:
                self._add(self._tensor(each, depth))
            elif each.number == _GRAPH_SPARSE_INITIALIZER:
                self._add(*self._sparse(each, depth))
            elif each.number == _GRAPH_NODE:
                self._node(each, depth)

    def _add(self, *tensors: _Initializer) -> None:
        self.initializers += tensors
        self._limits.check("max_file_tensors", len(self.initializers), "the number of tensors")

    def _node(self, node: Field, depth: int) -> None:
        texts, values = {}, list[_Initializer]()
        for each in self.walker.within(node, _NODE_OUTPUT, _NODE_TYPE, _NODE_ATTRIBUTE):
            if each.number == _NODE_ATTRIBUTE:
                values += self._attribute(each, depth)
            else:
                texts[each.number] = self.walker.text(each)
        for value in values if texts.get(_NODE_TYPE) == "Constant" else ():
            constant = replace(value, name=texts.get(_NODE_OUTPUT, ""), is_constant=True)
            if not _is_literal(constant):
                self._add(constant)

    def _attribute(self, attribute: Field, depth: int) -> Iterator[_Initializer]:
        """Its value, if that is a tensor or floats."""
        floats = []
        for each in self.walker.fields(attribute):
            if each.number in _ATTRIBUTE_GRAPHS:
                # The branches of If and the bodies of Loop and Scan may have weights of their own.
                self._graph(each, depth + 1)
            elif each.number == _ATTRIBUTE_TENSOR:
                yield self._tensor(each, depth)
            elif each.number == _ATTRIBUTE_SPARSE:
                yield from self._sparse(each, depth)
            elif each.number in (_ATTRIBUTE_FLOAT, _ATTRIBUTE_FLOATS):
                floats.append(each)
        if floats:
            dims = [sum(run.length for run in floats) // 4] if floats[0].number == _ATTRIBUTE_FLOATS else []
            yield _Initializer(depth, code=_FLOAT32, dims=dims, data={_FLOAT_DATA: floats})

    def _sparse(self, message: Field, depth: int) -> Iterator[_Initializer]:
        for values in self.walker.within(message, _SPARSE_VALUES):
            yield replace(self._tensor(values, depth), unread="a sparse initializer")

    def _tensor(self, message: Field, depth: int) -> _Initializer:
        tensor = _Initializer(depth)
        for each in self.walker.fields(message):
            if each.number == _DIMS:
                tensor.dims += self.walker.integers(each)
            elif each.number == _DATA_TYPE:
                tensor.code = self.walker.integer(each)
            elif each.number == _NAME:
                tensor.name = self.walker.text(each)
            elif each.number == _SEGMENT:
                tensor.unread = "only a segment of a tensor"
            elif each.number == _EXTERNAL_DATA:
                tensor.external |= self._pair(each)
            elif each.number == _DATA_LOCATION:
                tensor.is_external = self.walker.integer(each) == 1
            elif each.number == _RAW_DATA and each.wire_type == BYTES:
                tensor.data[_RAW_DATA] = [each]
            elif each.number in (_FLOAT_DATA, _DOUBLE_DATA, *_VARINT_DATA):
                tensor.data.setdefault(each.number, []).append(each)
        return tensor


def _named(initializers: list[_Initializer]) -> dict[str, _Initializer]:
    """The tensors by name. Sibling subgraphs may repeat one, and later ones then get "#2" and so on."""
    named: dict[str, _Initializer] = {}
    uses: Counter[str] = Counter()
    for tensor in sorted(initializers, key=lambda each: (each.is_constant, each.depth)):
        name = tensor.name
        uses[name] += 1
        if uses[name] > 1 and (tensor.depth or tensor.is_constant):
            name += f"#{uses[name]}"
        if name in named:
            raise FormatError(f"the model has two initializers named {quote(name)}")
        named[name] = tensor
    return named


def _reason_to_skip(tensor: _Initializer) -> str | None:
    if tensor.code not in _TYPES:
        return f"its ONNX type, {_UNREAD_TYPES.get(tensor.code, tensor.code)}, is not one of ckptio's dtypes"
    if prod(tensor.dims) % DTYPES[_TYPES[tensor.code][0]].block:
        return "an odd number of 4-bit values"
    return tensor.unread


def _inline(tensor: _Initializer, dtype: DType, walker: Walker) -> Stored:
    """The node for a tensor whose values are in the model's own file."""
    number = _RAW_DATA if _RAW_DATA in tensor.data else _TYPES[tensor.code][1]
    runs = tensor.data.get(number, [])
    return walker.array(runs, dtype, tuple(tensor.dims), is_varint=number in _VARINT_DATA)


def _external(tensor: _Initializer, dtype: DType, size: int, source: Source) -> Deferred:
    """The node for a tensor whose values are in another file, which is not yet checked."""
    location = tensor.external.get("location", "")
    numbers = tensor.external.get("offset", "0"), tensor.external.get("length", str(size))
    if not location or not all(re.fullmatch(r"[0-9]{1,18}", text) for text in numbers):
        raise FormatError("its external data lacks a location, or has a damaged offset or length")
    offset, length = map(int, numbers)
    if length != size:
        raise wrong_size(size, length)
    return Deferred(dtype, tuple(tensor.dims), "onnx", source.sibling(location.removeprefix("./")), (offset,))


def _located(node: Deferred) -> Stored:
    offset = int(node.args[0])
    with error_prefix(node.source.url):
        check_data_file(node.source, offset + node.nbytes, "model")
    return Stored(node.dtype, node.shape, node.source, offset)


def _check_apart(external: list[Deferred]) -> None:
    """Refuse external tensors that overlap, unless they share all their bytes as tied weights do."""
    ranges = sorted({(node.source.url, int(node.args[0]), node.nbytes) for node in external if node.nbytes})
    for (url, offset, length), (next_url, next_offset, _) in pairwise(ranges):
        if url == next_url and offset + length > next_offset:
            raise FormatError(f"the data of two tensors overlaps at byte {next_offset:,} of {url}")


class Onnx(Format):
    name = "onnx"
    extensions = (".onnx",)
    is_export = True
    keeps_module_names = False

    def sniff(self, source: Source) -> bool:
        return _START.match(source.head()) is not None

    def read(self, source: Source, limits: Limits) -> Contents:
        parser = _Parser(source, limits)
        try:
            parser.model()
        except RecursionError:
            raise FormatError("the graphs are nested too deeply") from None
        contents, external = Contents({}, Metadata(parser.metadata, self.name)), {}
        for name, tensor in _named(parser.initializers).items():
            limits.check("max_rank", len(tensor.dims), f"the rank of {quote(name)}")
            if reason := _reason_to_skip(tensor):
                contents.skipped[name] = reason
                continue
            dtype = DTYPES[_TYPES[tensor.code][0]]
            size = checked_size(name, dtype, tuple(tensor.dims), limits)
            with error_prefix(f"tensor {quote(name)}"):
                if tensor.is_external:
                    contents.tensors[name] = external[name] = _external(tensor, dtype, size, source)
                else:
                    contents.tensors[name] = _inline(tensor, dtype, parser.walker)
        _check_apart(list(external.values()))
        contents.data_files = list(dict.fromkeys(node.source for node in external.values()))
        # A model may have a file for each tensor. Remote ones are checked on first use, in parallel.
        if not source.remote or len(contents.data_files) == 1:
            contents.tensors |= {name: _located(node) for name, node in external.items()}
        return contents

    def locate(self, nodes: Sequence[Deferred], limits: Limits) -> list[Node]:
        return list(map(_located, nodes))


FORMAT = Onnx()
