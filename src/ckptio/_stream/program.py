"""A computed tensor as a list of steps over stored inputs, and cutting one into parts of bounded size."""

from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, cached_property
from importlib import import_module
from math import prod
from typing import Any, NamedTuple, cast

import numpy as np

from ckptio._core.blobs import Blob, Memory
from ckptio._core.dtypes import Shape, unit_dtype, unit_shape
from ckptio._core.errors import LimitError
from ckptio._core.nodes import Map, Node, Sparse, Stored, Tiled, View, children, walk, with_children
from ckptio._core.sizes import format_size, round_up
from ckptio._ops import gather, layout, sparse
from ckptio._ops.effects import Effect
from ckptio._ops.layout import row_major, span, strides_of
from ckptio._ops.products import is_thin
from ckptio._ops.table import operation, row_step
from ckptio._ops.units import Array, backed_by, empty, values
from ckptio._ops.views import lowest, tightened
from ckptio._stream.budget import ComputingBudget
from ckptio._stream.spans import Spans
from ckptio._stream.strides import is_permuted, storage_order, strided_view
from ckptio._stream.windows import is_transposed

# What it takes to keep track of one range until it is read.
RANGE_BYTES = 1024
# A part of this size shows how much cutting along an axis would save.
_TRIAL_PARTS = 8
_LONG_RUN = 64 * 1024

Computed = tuple[Map, Effect, Array]
"""A step, what its kernel did to the values, and the units that it made."""


class Densified(Blob):
    """The dense values of a sparse tensor whose parts are in memory."""

    def __init__(self, node: Sparse) -> None:
        self.node = node

    def index(self) -> None:
        self.runs = sparse.find_runs(self.node, [Program(part).units() for part in self.node.parts])


def needs_reading(node: Node) -> bool:
    """Whether it is bytes of a file: a stored tensor, or listed positions of one."""
    node = gather.under(node)
    return isinstance(node, Stored) and not isinstance(node.blob, Memory | Densified) and node.count > 0


def tile_of(out: Array, origin: tuple[int, ...], tile: Node) -> Array:
    """The part of `out` that a tile at `origin` fills."""
    axes = zip(unit_shape(tile.dtype, origin), unit_shape(tile.dtype, tile.shape))
    box: Any = (*(slice(first, first + extent) for first, extent in axes), ...)
    return cast(Array, out[box])


@cache
def _kernel(name: str) -> Any:
    module, _, function = name.rpartition(".")
    return getattr(import_module(f"ckptio._ops.{module or 'kernels'}"), function)


def apply(node: Map, out: Array, *units: Array) -> Effect:
    """Run the node's kernel on its inputs' `units`."""
    # Only finite operands raise these two flags, so the NaNs and infinities that weights hold raise neither.
    flags: list[object] = []
    with np.errstate(all="ignore", over="call", divide="call", call=lambda *flag: flags.append(flag)):
        effect = _kernel(operation(node.op).kernel)(node, out, *units) or Effect.NONE
    return effect | Effect.NON_FINITE if flags and Effect.OVERFLOWED not in effect else effect


def equivalent(node: Node) -> Node:
    """The same values in a form that is cheaper to read, if there is one."""
    if isinstance(node, View):
        form = tightened(node) if node.count else Tiled(node.dtype, node.shape, ())
        return node if form == node else form  # as for a few rows of a block that is computed whole
    if layout.is_gather(node):
        return node if (form := gather.pushed_down(node)) == node else form
    if isinstance(node, Stored) and node.strides and node.dtype.block == 1 and needs_reading(node):
        shape, strides = node.shape, node.strides
        order = storage_order(shape, strides)
        last = max((axis for axis, extent in enumerate(shape) if extent > 1), default=0)
        run = prod(shape[axis] for axis in order[order.index(last) + 1 :])
        has_long_runs = run * node.dtype.unit_bytes > _LONG_RUN
        if has_long_runs and is_permuted(shape, strides) and span(shape, strides) > 2 * prod(shape):
            # A slab of a transpose. One read holds too few of its runs to turn them well, so collect them.
            gathered = layout.transpose(node, tuple(order))
            steps = row_major(gathered.shape)
            turned = tuple(steps[order.index(axis)] for axis in range(len(shape)))
            return View(node.dtype, shape, gathered, 0, turned)
    return node


def _turned_last(matrix: Node) -> View | None:
    """A transposed matrix as a view of the stored one, which a product can use as it is, with no copy."""
    if not is_transposed(matrix) or is_transposed(upright := layout.transpose(matrix, (1, 0))):
        return None
    view = View(matrix.dtype, matrix.shape, upright, 0, (1, matrix.shape[0]))
    return None if view == matrix else view


def _in_memory(node: Stored) -> Array:
    """The units of a node whose blob is in memory, or is a sparse tensor that is."""
    shape, strides, dtype = unit_shape(node.dtype, node.shape), strides_of(node), unit_dtype(node.dtype)
    low, count = lowest(shape, strides), span(shape, strides)
    if isinstance(node.blob, Densified):
        start = node.offset // dtype.itemsize + low
        units = sparse.densify(*node.blob.runs, start, start + count)
    else:
        assert isinstance(node.blob, Memory)
        units = np.frombuffer(node.blob.data, dtype, count, node.offset + low * dtype.itemsize)
    return strided_view(units, shape, strides, -low)


def _is_elementwise(node: Node) -> bool:
    is_pointwise = isinstance(node, Stored) or (isinstance(node, Map) and operation(node.op).elementwise)
    return is_pointwise and node.dtype.block == 1 and not isinstance(getattr(node, "blob", None), Densified)


def _batch_axes(node: Node, units: Array) -> Shape:
    """The axes that `units` has ahead of the node's own: one if it holds many tensors, and otherwise none."""
    return units.shape[: units.ndim - len(unit_shape(node.dtype, node.shape))]


def _shape(step: Map, inputs: list[Array]) -> Shape:
    """The shape of a step's units, for these inputs."""
    if not operation(step.op).elementwise:
        return _batch_axes(step.inputs[0], inputs[0]) + unit_shape(step.dtype, step.shape)
    shapes = {each.shape for each in inputs}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)


def _viewed(view: View, units: Array) -> Array:
    batch, step = _batch_axes(view.node, units), view.node.count // view.dtype.block
    shape, strides = batch + unit_shape(view.dtype, view.shape), (step,) * len(batch) + strides_of(view)
    return strided_view(np.ascontiguousarray(units).reshape(-1), shape, strides, view.offset)


class Footprint(NamedTuple):
    """What reading or computing a node takes."""

    memory: int
    cost: int
    """The work, in bytes read or computed."""


class Program:
    """The distinct nodes that a node's values come from, each after its inputs."""

    def __init__(self, node: Node) -> None:
        self.node = node
        self._forms: dict[Node, Node] = {}
        self._steps = list(walk([node], self._inputs))

    def _inputs(self, node: Node) -> tuple[Node, ...]:
        if node not in self._forms:
            self._forms[node] = equivalent(node)
        if (form := self._forms[node]) is not node:
            return (form,)
        if type(node) is Map and node.op == "matmul":
            for factor in node.inputs:
                if factor not in self._forms and (view := _turned_last(factor)):
                    self._forms |= {factor: view, view: view}
        return () if needs_reading(node) else children(node)

    @cached_property
    def stored(self) -> list[Node]:
        """The inputs that have to be read."""
        return [each for each in self._steps if needs_reading(each) and self._forms[each] is each]

    def over(self, buffers: dict[Node, Array]) -> Node:
        """The node, with these inputs in memory."""
        made: dict[Node, Node] = {}
        for step in self._steps:
            inputs = [made[each] for each in self._inputs(step)]
            if step in buffers:
                made[step] = backed_by(step, buffers[step])
            else:
                made[step] = with_children(step, inputs) if self._forms[step] is step else inputs[0]
        return made[self.node]

    def reading(self) -> Footprint:
        """The footprint of reading the inputs."""
        spans = [Spans(each) for each in self.stored]
        held = sum(each.nbytes for each in self.stored) + RANGE_BYTES * sum(each.count for each in spans)
        # A large result from small inputs is cut too, so that several threads share the work.
        least = self.node.nbytes // 4
        return Footprint(max(held, least), sum(each.cost for each in spans) + least)

    def _freed_after(self) -> dict[Node, list[Node]]:
        """For each step, the arrays that no later step needs."""
        last_user = {each: step for step in self._steps for each in self._inputs(step)}
        freed: dict[Node, list[Node]] = {step: [] for step in self._steps}
        for each, step in last_user.items():
            freed[step].append(each)
        return freed

    def _temporary_bytes(self, step: Node) -> int:
        if isinstance(step, Stored):
            dense = isinstance(step.blob, Densified)
            return span(step.shape, strides_of(step)) * step.dtype.unit_bytes if dense else 0
        return step.nbytes if step is not self.node else 0

    def computing(self) -> Footprint:
        """The footprint of the intermediate results."""
        held = most = cost = 0
        for step, freed in self._freed_after().items():
            # A product also holds its operands and its result in float64, unless it takes them in strips.
            is_product = isinstance(step, Map) and step.op == "matmul" and not is_thin(step)
            extra = 2 * sum(each.nbytes for each in (step, *children(step))) if is_product else 0
            held += self._temporary_bytes(step)
            most, cost = max(most, held + extra), cost + self._temporary_bytes(step) + extra
            held -= sum(map(self._temporary_bytes, freed))
        return Footprint(most, cost)

    @cached_property
    def _schedule(self) -> list[tuple[Node, bool, list[int], list[int]]]:
        """Each step, whether another form stands for it, and the numbers of the steps it uses and frees."""
        numbers = {step: number for number, step in enumerate(self._steps)}.__getitem__
        return [
            (step, self._forms[step] is not step, [*map(numbers, self._inputs(step))], [*map(numbers, freed)])
            for step, freed in self._freed_after().items()
        ]

    @cached_property
    def _chooses(self) -> bool:
        """Whether a float result may leave out a step's values, as `where(t > 0, t.sqrt(), 0)` does NaNs."""
        is_float = self.node.dtype.kind in ("float", "complex") and self.node.dtype.block == 1
        return is_float and any(type(step) is Map and step.op == "where" for step in self._steps)

    def run(self, out: Array, given: Callable[[Any], Array] = _in_memory) -> Iterator[Computed]:
        """Fill `out`, and yield what each kernel did. `given` has the units of each input.

        Shapes come from the arrays, which may thus hold a few rows of an element-wise program's inputs, or
        those of many tensors along a new first axis.
        """
        arrays: list[Any] = []
        doubted = []
        for step, is_replaced, needed, freed in self._schedule:
            inputs = [arrays[each] for each in needed]
            if is_replaced:
                result = inputs[0]
            elif type(step) is Map:
                result = out if step is self.node else np.empty(_shape(step, inputs), unit_dtype(step.dtype))
                effect = apply(step, result, *inputs) if result.size else Effect.NONE
                if self._chooses and Effect.NON_FINITE in effect:
                    doubted.append(step)
                    effect &= ~Effect.NON_FINITE
                yield step, effect, result
            elif isinstance(step, View):
                result = _viewed(step, inputs[0])
            elif isinstance(step, Tiled):
                result = out if step is self.node else empty(step)
                for tile, units in zip(step.tiles, inputs):
                    if tile.node.count:
                        tile_of(result, tile.origin, tile.node)[...] = units
            else:
                result = given(step) if step.count else empty(step)
            arrays.append(result)
            for each in freed:
                arrays[each] = None
        if result is not out:
            np.copyto(out, result)
        if doubted and not np.isfinite(values(out, self.node.dtype)).all():
            yield doubted[0], Effect.NON_FINITE, out

    def units(self) -> Array:
        """The result, where every input is in memory."""
        deque(self.run(out := empty(self.node)), maxlen=0)
        return out

    def run_in_strips(self, out: Array, budget: ComputingBudget) -> Iterator[Computed]:
        """`run` with every input in memory, a strip at a time, so that each result stays in the cache."""
        count = -(-self.computing().memory // budget.strip)
        if count <= 1:
            yield from self.run(out)
        elif all(map(_is_elementwise, self._steps)) and count <= max(out.shape, default=0):
            # Slicing the arrays takes far less time than slicing the nodes would.
            whole = {step: _in_memory(step) for step in self._steps if isinstance(step, Stored)}
            axis = next(axis for axis, extent in enumerate(out.shape) if extent >= count)
            step = -(-out.shape[axis] // count)
            for first in range(0, out.shape[axis], step):
                part = (*[slice(None)] * axis, slice(first, first + step))
                given = {
                    each: units[part] if units.shape[axis] > 1 else units for each, units in whole.items()
                }
                yield from self.run(out[part], given.__getitem__)
        else:
            for program, strip in cut(self.node, out, Program.computing, budget.strip, budget.most):
                yield from program.run(strip)


def _split(node: Node, out: Array, axis: int, count: int) -> Iterator[tuple[Node, Array]]:
    """Cut a node and its output into about `count` parts along an axis."""
    block = node.dtype.block if axis == out.ndim - 1 else 1
    step = round_up(-(-out.shape[axis] // count), 1 if axis else row_step(node))
    for first in range(0, out.shape[axis], step):
        box = list(map(range, node.shape))
        box[axis] = box[axis][first * block : (first + step) * block]
        yield layout.narrow(node, box), out[(slice(None),) * axis + (slice(first, first + step),)]


def cut(
    node: Node, out: Array, measure: Callable[[Program], Footprint], wanted: int, most: int
) -> Iterator[tuple[Program, Array]]:
    """Cut a node into parts that need about `wanted` bytes each; or up to `most`, if cutting repeats work."""
    if node.shape and node.shape[-1] % node.dtype.block:
        node = layout.reshape(node, (node.count,))  # its units are flat, since its rows end inside a block
    pending = [iter([(node, out)])]
    while pending:
        if (part := next(pending[-1], None)) is None:
            pending.pop()
            continue
        node, out = part
        whole = measure(program := Program(node))
        trials = []
        for axis in range(out.ndim) if whole.memory > wanted * 5 // 4 else ():
            if out.shape[axis] > 1:
                first, first_out = next(_split(node, out, axis, _TRIAL_PARTS))
                load = measure(Program(first))
                if load.memory < 0.9 * whole.memory:
                    trials.append((load.cost * out.size // first_out.size, axis))
                    if trials[-1][0] <= 1.02 * whole.cost:  # No other axis could do better.
                        break
        cost, axis = min(trials, default=(0, -1))
        if trials and cost <= 1.5 * whole.cost:
            pending.append(_split(node, out, axis, -(-whole.memory // (wanted * 9 // 8))))
        elif whole.memory <= most:
            yield program, out
        elif trials:
            pending.append(_split(node, out, axis, 2))
        else:
            raise LimitError(
                f"even a part of it takes {format_size(whole.memory)} at once: raise --memory (memory=)"
            )
