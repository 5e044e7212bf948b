"""The operations that models need: packed codes, scales, quantisers and low-rank updates."""

from collections.abc import Collection
from functools import partial
from math import lcm

from ckptio._core.dtypes import FLOAT32, UINT8, DType
from ckptio._core.nodes import Map, Node, View
from ckptio._ops.operation import Box, Needs, Operation, broadcast_boxes, hull

ROUNDED = ("float32", "bfloat16", "float16")
WORDS = ("uint8", "int8", "uint32", "int32")
QUANTIZING = ("quantize", "quantize_blocks")
_INDICES = (*WORDS, "int64")


def groups(extent: int, size: int) -> int:
    """How many groups cover an axis, where the last may be short and a `size` of 0 means all of it."""
    return -(-extent // size) if size else 1


def _unviewed(node: Node) -> Node:
    """What a node only puts in another order, as a rotary permutation does."""
    while type(node) is View and node.count == node.node.count:
        node = node.node
    return node


def quantized_share(nodes: Collection[Node]) -> float | None:
    """The part of the dense tensors' bytes that these nodes quantise, or None if they quantise nothing."""
    nodes = list(map(_unviewed, nodes))
    codes = [node for node in nodes if type(node) is Map and node.op in QUANTIZING]
    if not codes:
        return None
    dense = (node for node in nodes if type(node) is not Map or node.op not in (*QUANTIZING, "block_scale"))
    quantized = sum(node.inputs[0].nbytes for node in codes)
    return quantized / (quantized + sum(node.nbytes for node in dense))


def _is_number(node: Node) -> bool:
    return node.dtype.block == 1 and node.dtype.kind in ("float", "int", "uint")


def _are_counts(*values: object) -> bool:
    return all(type(value) is int and value >= 0 for value in values)


def _word_bits(dtype: DType) -> int:
    return 8 * dtype.unit_bytes


def _accepts_unpack(node: Map) -> bool:
    """The arguments are the bits in a value, and which value a word starts with.

    That is the one in its lowest bits ("low"), a byte's high half ("high"), or 0, 2, 4, 6, 1… ("awq").
    """
    match node.inputs, node.args:
        case (words,), (int(bits), str(order)) if words.dtype in WORDS and words.shape and 1 <= bits <= 8:
            fits = order == "low" or (bits == 4 and order == ("high", "awq")[words.dtype.unit_bytes == 4])
            count = words.shape[-1] * _word_bits(words.dtype) // bits
            return fits and node.dtype is UINT8 and node.shape == (*words.shape[:-1], count)
    return False


def _whole_words(node: Map, box: Box) -> Needs:
    (words,), bits = node.inputs, int(node.args[0])
    period = lcm(bits, _word_bits(words.dtype))
    picked, made = hull(box[-1], period // bits, node.shape[-1])
    step = period // _word_bits(words.dtype)
    needed = range(picked.start * step, min(words.shape[-1], picked.stop * step))
    return Needs([(*box[:-1], needed)], (*box[:-1], made))


def _accepts_take(node: Map) -> bool:
    match node.inputs, node.args:
        case (table, indices), () if table.shape and table.dtype is node.dtype is FLOAT32:
            return indices.dtype in _INDICES and node.shape == (*table.shape[:-1], *indices.shape)
    return False


def _rows_of_table(node: Map, box: Box) -> Needs:
    *outer, length = node.inputs[0].shape
    return Needs([(*box[: len(outer)], range(length)), box[len(outer) :]], box)


def _accepts_repeat(node: Map) -> bool:
    match node.inputs, node.args:
        case (given,), (int(axis), int(times)) if 0 <= axis < len(node.shape) and times > 0:
            shape = (*node.shape[:axis], groups(node.shape[axis], times), *node.shape[axis + 1 :])
            return given.dtype is node.dtype is FLOAT32 and given.shape == shape
    return False


def _repeated(node: Map, box: Box) -> Needs:
    axis, times = map(int, node.args)
    picked, made = hull(box[axis], times, node.shape[axis])
    return Needs([(*box[:axis], picked, *box[axis + 1 :])], (*box[:axis], made, *box[axis + 1 :]))


def _accepts_scale(node: Map) -> bool:
    match node.inputs, node.args:
        case (codes, *factors), (int(size),) if size >= 0 and node.shape and 1 <= len(factors) <= 2:
            return (
                _is_number(codes)
                and codes.shape == node.shape
                and node.dtype in ROUNDED
                and all(
                    each.dtype is FLOAT32
                    and each.shape[len(node.shape) - 1 :] == (groups(node.shape[-1], size),)
                    and all(extent in (1, whole) for extent, whole in zip(each.shape[:-1], node.shape))
                    for each in factors
                )
            )
    return False


def _whole_groups(node: Map, box: Box) -> Needs:
    size = int(node.args[0])
    picked, made = hull(box[-1], size, node.shape[-1])
    around = (*box[:-1], made) if size else box
    factors = [(*broadcast_boxes(box[:-1], each.shape, node.shape), picked) for each in node.inputs[1:]]
    return Needs([around, *factors], around)


def _is_matrix(node: Node) -> bool:
    return len(node.shape) == 2 and node.dtype in ROUNDED


def _accepts_block_scale(node: Map) -> bool:
    match node.inputs, node.args:
        case (weight,), (rows, columns, int(limit)) if _is_matrix(weight) and _are_counts(rows, columns):
            sizes = int(rows), int(columns)
            fits = all(not size or not extent % size for extent, size in zip(weight.shape, sizes))
            grid = tuple(map(groups, weight.shape, sizes))
            return fits and sizes[0] > 0 and limit > 0 and node.shape == grid and node.dtype in ROUNDED
    return False


def _rows_of_blocks(node: Map, box: Box) -> Needs:
    (weight,), rows = node.inputs, int(node.args[0])
    made = hull(box[0], 1, node.shape[0])[1]
    needed = range(made.start * rows, made.stop * rows), range(weight.shape[1])
    return Needs([needed], (made, range(node.shape[1])))


def _accepts_quantize(node: Map) -> bool:
    """The argument is the bits of an integer code, which is packed into int32 words, or 0 for float8."""
    match node.inputs, node.args:
        case (weight, scale), (int(bits),) if bits in (0, 4, 8) and _is_matrix(weight) and _is_matrix(scale):
            rows, columns = weight.shape
            tiles = all(count and not extent % count for extent, count in zip(weight.shape, scale.shape))
            wanted = ("int32", (rows, columns * bits // 32)) if bits else ("float8_e4m3fn", weight.shape)
            return tiles and not columns * bits % 32 and (node.dtype, node.shape) == wanted
    return False


def _block_rows(node: Map) -> int:
    return node.shape[0] // node.inputs[1].shape[0]


def _whole_block_rows(node: Map, box: Box) -> Needs:
    weight, scale = node.inputs
    picked, made = hull(box[0], _block_rows(node), node.shape[0])
    return Needs(
        [(made, range(weight.shape[1])), (picked, range(scale.shape[1]))], (made, range(node.shape[1]))
    )


def _accepts_quantize_blocks(node: Map) -> bool:
    match node.inputs, node.args:
        case (values,), () if values.dtype in ROUNDED and node.dtype == "Q8_0" and node.shape:
            return values.shape == node.shape and not node.shape[-1] % node.dtype.block
    return False


def _same_blocks(node: Map, box: Box) -> Needs | None:
    last, block = box[-1], node.dtype.block
    return None if last.step != 1 or last.start % block or len(last) % block else Needs([box], box)


def _accepts_low_rank(node: Map) -> bool:
    match node.inputs, node.args:
        case (weight, b, a), (str(scale), 0 | 1) if all(map(_is_matrix, node.inputs)):
            float(scale)
            fits = weight.shape == node.shape == (b.shape[0], a.shape[1]) and b.shape[1] == a.shape[0]
            return fits and a.dtype is b.dtype is FLOAT32 and node.dtype in ROUNDED
    return False


def _rows_and_factors(node: Map, box: Box) -> Needs:
    rank = range(node.inputs[1].shape[1])
    return Needs([box, (box[0], rank), (rank, box[1])], box)


def _accepts_row_norm(node: Map) -> bool:
    match node.inputs, node.args:
        case (matrix,), () if len(matrix.shape) == 2:
            return matrix.dtype is node.dtype is FLOAT32 and node.shape == (matrix.shape[0], 1)
    return False


def _whole_rows(node: Map, box: Box) -> Needs:
    return Needs([(box[0], range(node.inputs[0].shape[1]))], box)


_Batching = partial(Operation, batches=True)

OPERATIONS = {
    "unpack": _Batching(_accepts_unpack, _whole_words, "scaling.unpack"),
    "take": Operation(_accepts_take, _rows_of_table, "scaling.take"),
    "repeat": _Batching(_accepts_repeat, _repeated, "scaling.repeat"),
    "scale": _Batching(_accepts_scale, _whole_groups, "scaling.scale", rounds=True),
    "block_scale": _Batching(_accepts_block_scale, _rows_of_blocks, "quantizing.block_scale"),
    "quantize": _Batching(
        _accepts_quantize, _whole_block_rows, "quantizing.quantize", row_step=_block_rows, has_by_product=True
    ),
    "quantize_blocks": Operation(_accepts_quantize_blocks, _same_blocks, "quantizing.quantize_blocks"),
    "low_rank": _Batching(
        _accepts_low_rank, _rows_and_factors, "low_rank.update", rounds=True, revision=lambda node: 2
    ),
    "row_norm": Operation(_accepts_row_norm, _whole_rows, "low_rank.row_norm", revision=lambda node: 2),
}
