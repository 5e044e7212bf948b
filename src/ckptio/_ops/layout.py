"""Slicing, transposing, reshaping and joining nodes. Each edit is pushed as far down as it can go."""

from collections.abc import Callable, Generator, Iterator, Sequence
from math import prod
from typing import Any, TypeGuard, TypeVar

from msgspec.structs import replace

from ckptio._core.blobs import Blob
from ckptio._core.dtypes import DType, Shape, unit_shape
from ckptio._core.errors import ArgumentError, UnsupportedError
from ckptio._core.nodes import Map, Node, Stored, Tile, Tiled, View, children, walk, with_children
from ckptio._ops.operation import Box
from ckptio._ops.table import operation

T = TypeVar("T")
Edit = Generator[tuple[Node, Any], Node, Node]
"""An edit of one node. It yields each input with the same edit's argument for it, and is sent the result."""


def _apply(edit: Callable[[Node, Any], Edit], node: Node, argument: Any) -> Node:
    """Run an edit down a graph, with no recursion and only once for a shared input."""
    results: dict[tuple[Node, Any], Node] = {}
    running, result = [((node, argument), edit(node, argument))], None
    while running:
        key, steps = running[-1]
        try:
            wanted = next(steps) if result is None else steps.send(result)
        except StopIteration as ended:
            result = results[key] = ended.value
            running.pop()
        else:
            if (result := results.get(wanted)) is None:
                running.append((wanted, edit(*wanted)))
    return results[node, argument]


def _edited_inputs(node: Map, shape: Shape, arguments: Sequence[Any]) -> Edit:
    inputs = []
    for each in zip(node.inputs, arguments):
        inputs.append((yield each))
    return replace(node, shape=shape, inputs=tuple(inputs))


def row_major(shape: Shape) -> Shape:
    strides, step = [], 1
    for extent in reversed(shape):
        strides.append(step)
        step *= extent
    return tuple(reversed(strides))


def span(shape: Shape, strides: Shape) -> int:
    """How many units lie between a view's first and last, both included."""
    return 0 if 0 in shape else 1 + sum((extent - 1) * abs(stride) for extent, stride in zip(shape, strides))


def _canonical(shape: Shape, strides: Shape) -> Shape | None:
    """Strides in the one spelling that makes equal views equal nodes."""
    expected = row_major(shape)
    if strides == expected or 0 in shape:
        return None
    strides = tuple(usual if extent == 1 else s for extent, s, usual in zip(shape, strides, expected))
    return None if strides == expected else strides


def strided(dtype: DType, shape: Shape, blob: Blob, offset: int, strides: Shape) -> Stored:
    """A `Stored` node from any strides. The caller has checked that its `span` fits the blob."""
    return Stored(dtype, shape, blob, offset, _canonical(unit_shape(dtype, shape), strides))


def strides_of(node: Stored | View) -> Shape:
    return node.strides or row_major(unit_shape(node.dtype, node.shape))


def restride(node: Node, shape: Shape, offset: int, strides: Shape | None) -> Node:
    """A view of `node`'s row-major units, from `offset` on and with these strides."""
    if strides is not None:
        strides = _canonical(unit_shape(node.dtype, shape), strides)
    if isinstance(node, Stored | View) and node.strides is None:
        return _moved(node, shape, offset, strides)
    if shape == node.shape and not offset and strides is None:
        return node
    return View(node.dtype, shape, node, offset, strides)


def _moved(node: Stored | View, shape: Shape, units: int, strides: Shape | None) -> Node:
    """The same storage in another shape and strides, starting `units` further on."""
    if strides is not None:
        strides = _canonical(unit_shape(node.dtype, shape), strides)
    if isinstance(node, Stored):
        return Stored(node.dtype, shape, node.blob, node.offset + units * node.dtype.unit_bytes, strides)
    return restride(node.node, shape, node.offset + units, strides)


def _as_strided(node: Node) -> Stored | View:
    return node if isinstance(node, Stored | View) else View(node.dtype, node.shape, node)


def _inside_block(dtype: DType) -> UnsupportedError:
    return UnsupportedError(
        f"{dtype} packs {dtype.block} values of the last axis in each block, and this would cut a block: "
        "call .dequantize() first, or take whole rows"
    )


def narrow(node: Node, box: Sequence[range]) -> Node:
    """The elements that `box`, one in-bounds range for each axis, picks."""
    if type(node) is Stored and node.dtype.block == 1 and 0 not in (shape := tuple(map(len, box))):
        return _narrow_strided(node, box, shape)
    return _apply(_narrow, node, tuple(box))


def _narrow(node: Node, box: Box) -> Edit:
    shape = tuple(map(len, box))
    if shape == node.shape and all(picked.step == 1 or len(picked) < 2 for picked in box):
        return node
    if 0 in shape:
        return Tiled(node.dtype, shape, ())
    if isinstance(node, Tiled):
        return (yield from _narrow_tiled(node, box, shape))
    if is_gather(node):
        axis, picked = node.args[0], box[node.args[0]]
        positions = [node.args[at + 1] for at in picked]
        around = _around(positions)
        return _gathered((yield node.inputs[0], _with(box, axis, around)), axis, positions, around)
    if isinstance(node, Map) and (needs := operation(node.op).needs(node, box)):
        computed = yield from _edited_inputs(node, tuple(map(len, needs.output)), needs.inputs)
        if needs.output is box:
            return computed
        crop = [
            range(len(picked))
            if picked is made
            else range(picked.start - made.start, picked.stop - made.start, picked.step)
            for picked, made in zip(box, needs.output)
        ]
        return _narrow_strided(_as_strided(computed), crop, shape)
    block = node.dtype.block
    if block > 1:
        last = box[-1]
        if last.step != 1 or last.start % block or len(last) % block or node.shape[-1] % block:
            raise _inside_block(node.dtype)
        box = (*box[:-1], range(last.start // block, last.stop // block))
    return _narrow_strided(_as_strided(node), box, shape)


def _narrow_strided(node: Stored | View, box: Sequence[range], shape: Shape) -> Node:
    strides = strides_of(node)
    first = sum(picked.start * stride for picked, stride in zip(box, strides))
    return _moved(node, shape, first, tuple(picked.step * stride for picked, stride in zip(box, strides)))


def _overlap(picked: range, low: int, high: int) -> tuple[int, range]:
    """Where the members of `picked` in [low, high) start within it, and those members less `low`."""
    near, far = (low, high) if picked.step > 0 else (high - 1, low - 1)
    first = max(0, -((picked.start - near) // picked.step))
    inside = picked[first : max(0, -((picked.start - far) // picked.step))]
    return first, range(inside.start - low, inside.stop - low, inside.step)


def _narrow_tiled(node: Tiled, box: Box, shape: Shape) -> Edit:
    tiles = []
    for tile in node.near(box):
        cuts = [_overlap(p, low, low + n) for p, low, n in zip(box, tile.origin, tile.node.shape)]
        if all(inside for _, inside in cuts):
            origin, inner = zip(*cuts)
            tiles.append(Tile(origin, (yield tile.node, inner)))
    return tiles[0].node if len(tiles) == 1 else Tiled(node.dtype, shape, tuple(tiles))


def _with(values: Sequence[T], axis: int, value: T) -> tuple[T, ...]:
    return (*values[:axis], value, *values[axis + 1 :])


def along(node: Node, axis: int, picked: range) -> Node:
    """`node` narrowed on one axis."""
    return narrow(node, _with([*map(range, node.shape)], axis, picked))


def row_of(node: Node, position: int) -> Node:
    """The node at one position of its first axis, without that axis."""
    shape = node.shape[1:]
    if type(node) is Stored and node.strides is None and 0 not in shape:
        return _moved(node, shape, position * prod(shape), None)
    return reshape(along(node, 0, range(position, position + 1)), shape)


def is_gather(node: Node) -> TypeGuard[Any]:
    """Whether it picks listed positions of one input. Its arguments are the axis, and then the positions."""
    return type(node) is Map and node.op == "gather"


def _around(positions: Sequence[int]) -> range:
    """The positions as a range, if they are evenly spaced; otherwise from the least to the greatest."""
    if len(positions) > 1 and (step := positions[1] - positions[0]):
        even = range(positions[0], positions[-1] + step, step)
        if len(even) == len(positions) and list(even) == list(positions):
            return even
    return range(min(positions), max(positions) + 1) if positions else range(0)


def _gathered(around: Node, axis: int, positions: Sequence[int], held: range) -> Node:
    """These positions, from a node that has only those that are `held`."""
    if len(held) == len(positions) and list(held) == list(positions):
        return around
    shape, low = _with(around.shape, axis, len(positions)), held.start
    if 0 in shape:
        return Tiled(around.dtype, shape, ())
    return Map(
        around.dtype,
        shape,
        "gather",
        (around,),
        (axis, *([at - low for at in positions] if low else positions)),
    )


def gather(node: Node, axis: int, positions: Sequence[int]) -> Node:
    """The in-bounds `positions` of one axis, in any order. A chain of these has one node for each axis."""
    block = node.dtype.block
    if block > 1 and positions and (axis == len(node.shape) - 1 or node.shape[-1] % block):
        blocks = [range(first, first + block) for first in positions[::block]]
        if [at for each in blocks for at in each] != list(positions):
            raise _inside_block(node.dtype)
        return concat([along(node, axis, each) for each in blocks], axis)
    lists = {axis: positions}
    while is_gather(node):
        (axis, *inner), node = node.args, node.inputs[0]
        lists[axis] = [inner[at] for at in lists[axis]] if axis in lists else inner
    box = [_around(lists[each]) if each in lists else range(n) for each, n in enumerate(node.shape)]
    node = narrow(node, box)
    for each in sorted(lists):
        node = _gathered(node, each, lists[each], box[each])
    return node


def transpose(node: Node, axes: Shape) -> Node:
    """`node` with its axes in this order."""
    return _apply(_transpose, node, axes)


def _transpose(node: Node, axes: Shape) -> Edit:
    if axes == tuple(range(len(axes))):
        return node

    def permuted(values: Shape) -> Shape:
        return tuple(values[axis] for axis in axes)

    block = node.dtype.block
    if block > 1 and (axes[-1] != len(axes) - 1 or node.shape[-1] % block):
        raise _inside_block(node.dtype)
    if isinstance(node, Tiled):
        tiles = []
        for tile in node.tiles:
            tiles.append(Tile(permuted(tile.origin), (yield tile.node, axes)))
        return Tiled(node.dtype, permuted(node.shape), tuple(tiles))
    if isinstance(node, Map) and operation(node.op).elementwise:
        return (yield from _edited_inputs(node, permuted(node.shape), [axes] * len(node.inputs)))
    if is_gather(node):
        return _regathered(node, (yield node.inputs[0], axes), axes.index(node.args[0]))
    view = _as_strided(node)
    return _moved(view, permuted(node.shape), 0, permuted(strides_of(view)))


def _regathered(node: Map, source: Node, axis: int) -> Node:
    """A gather's positions, from a `source` that has them on this axis."""
    shape = _with(source.shape, axis, len(node.args) - 1)
    return replace(node, shape=shape, inputs=(source,), args=(axis, *node.args[1:]))


def reshape(node: Node, shape: Shape) -> Node:
    """`node` in another shape of the same size."""
    if type(node) is Stored and node.strides is None and node.dtype.block == 1:
        return Stored(node.dtype, shape, node.blob, node.offset)
    return _apply(_reshape, node, shape)


def _reshape(node: Node, shape: Shape) -> Edit:
    if shape == node.shape:
        return node
    if node.dtype.kind == "quantized" and (not shape or shape[-1] % node.dtype.block):
        raise _inside_block(node.dtype)
    # An input that is broadcast along only some axes has no place in the new shape.
    elementwise = isinstance(node, Map) and operation(node.op).elementwise
    if isinstance(node, Map) and elementwise and all(each.count in (1, node.count) for each in node.inputs):
        shapes = [shape if each.shape == node.shape else (1,) * len(shape) for each in node.inputs]
        return (yield from _edited_inputs(node, shape, shapes))
    if is_gather(node) and [n for n in node.shape if n != 1] == [n for n in shape if n != 1]:
        old, source = node.args[0], node.inputs[0]
        axis = [a for a, n in enumerate(shape) if n != 1][sum(n != 1 for n in node.shape[:old])]
        return _regathered(node, (yield source, _with(shape, axis, source.shape[old])), axis)
    if isinstance(node, Stored | View) and node.strides is not None and node.dtype.block == 1:
        kept = [(extent, stride) for extent, stride in zip(node.shape, node.strides) if extent != 1]
        if [extent for extent, _ in kept] == [extent for extent in shape if extent != 1]:
            strides = iter(kept)
            return _moved(node, shape, 0, tuple(0 if extent == 1 else next(strides)[1] for extent in shape))
    return restride(node, shape, 0, None)


def concat(nodes: Sequence[Node], axis: int) -> Node:
    """The nodes joined along `axis`."""
    first = nodes[0]
    if first.dtype.block > 1 and any(node.shape[-1] % first.dtype.block for node in nodes):
        raise _inside_block(first.dtype)
    before, after = first.shape[:axis], first.shape[axis + 1 :]
    tiles, length = [], 0
    for node in nodes:
        if node.dtype is not first.dtype:
            raise ArgumentError(f"cannot join {first.dtype} and {node.dtype}: cast one of them first")
        others = node.shape[:axis], node.shape[axis + 1 :]
        if len(node.shape) != len(first.shape) or others != (before, after):
            raise ArgumentError(f"cannot join shapes {first.shape} and {node.shape} on axis {axis}")
        if node.count:
            tiles.append(Tile((0,) * axis + (length,) + (0,) * len(after), node))
        length += node.shape[axis]
    return tiles[0].node if len(tiles) == 1 else Tiled(first.dtype, (*before, length, *after), tuple(tiles))


def mapped(node: Node, op: str, dtype: DType | None = None) -> Map:
    """`node` through a one-input kernel."""
    return Map(dtype or node.dtype, node.shape, op, (node,))


def flat_pieces(node: Node, start: int, stop: int) -> Iterator[Node]:
    """Nodes whose values, one after another, are the row-major units [start, stop) of `node`."""
    dtype = node.dtype
    if start == stop:
        return
    if (stop - start) * dtype.block == node.count:
        yield node
    elif isinstance(node, View) and node.strides is None:
        yield from flat_pieces(node.node, node.offset + start, node.offset + stop)
    elif isinstance(node, Stored) and node.strides is None:
        yield _moved(node, ((stop - start) * dtype.block,), start, None)
    elif isinstance(node, Map) and node.shape[-1] % node.inputs[0].dtype.block:
        # Rows that end inside a block can only be cut once they are flat.
        flat = replace(node, shape=(node.count,), inputs=(reshape(node.inputs[0], (node.count,)),))
        yield from flat_pieces(flat, start, stop)
    else:
        for *outer, last in boxes(unit_shape(dtype, node.shape), start, stop):
            yield narrow(node, [*outer, range(last.start * dtype.block, last.stop * dtype.block)])


def boxes(shape: Shape, start: int, stop: int) -> Iterator[list[range]]:
    """Cut a row-major range into boxes: a partial row, whole rows, a partial row."""
    row = prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if within or stop - start < row:
            taken = min(row - within, stop - start)
            yield from ([range(index, index + 1), *box] for box in boxes(shape[1:], within, within + taken))
        else:
            taken = (stop - start) // row * row
            yield [range(index, index + taken // row), *map(range, shape[1:])]
        start += taken


def in_boxes(values: Any, shape: Shape, start: int) -> Iterator[tuple[list[range], Any]]:
    """Cut flat `values`, which begin `start` into an array of `shape`, into `boxes`, each with its values."""
    for box in boxes(shape, start, start + len(values)):
        extents = tuple(map(len, box))
        yield box, values[: prod(extents)].reshape(extents)
        values = values[prod(extents) :]


def substitute(root: Node, replacement: Callable[[Node], Node | None]) -> Node:
    """`root` with each node that has a `replacement` replaced, and the views of it folded."""
    made: dict[Node, Node] = {}
    for old in walk([root]):
        inputs = [made[child] for child in children(old)]
        if isinstance(old, View):
            node = restride(inputs[0], old.shape, old.offset, old.strides)
        else:
            node = with_children(old, inputs)
        made[old] = replacement(node) or node
    return made[root]
