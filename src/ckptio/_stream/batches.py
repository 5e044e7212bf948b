"""Computing small tensors whole. Those of one structure go through each kernel together."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from ckptio._core.blobs import Blob, Memory
from ckptio._core.dtypes import Shape, unit_dtype, unit_shape
from ckptio._core.errors import Error, error_prefix, quote
from ckptio._core.nodes import Node, Stored, source_of
from ckptio._core.sizes import KIB
from ckptio._core.workers import check_cancelled
from ckptio._ops.effects import Effect, all_zero
from ckptio._ops.units import Array
from ckptio._stream.arena import Arena
from ckptio._stream.budget import LOADING, ComputingBudget
from ckptio._stream.buffers import scratch
from ckptio._stream.program import RANGE_BYTES, Computed, Program
from ckptio._stream.reads import Read
from ckptio._stream.spoiled import Effects
from ckptio._stream.structures import Template, template_of

# Larger tensors would lose more time in being copied together than they would save in calls.
_MOST_JOINED = 256 * KIB

Member = tuple[str, list[memoryview], memoryview]
"""A tensor's name, the bytes of each of its inputs, and the buffer to fill."""


def _small_template(node: Node, budget: ComputingBudget) -> tuple[Template, list[Stored]] | None:
    """The node's template and inputs, if it is so small that planning it would take longer than the work."""
    most = budget.strip
    found = template_of(node) if node.nbytes <= most else None
    return found if found and found[0].nbytes <= most else None


def _units(node: Node, data: bytes | memoryview, batch: Shape = ()) -> Array:
    return np.ndarray(batch + unit_shape(node.dtype, node.shape), unit_dtype(node.dtype), data)


def _compute_alone(program: Program, member: Member) -> list[Computed]:
    name, inputs, out = member
    try:
        return list(program.run(_units(program.node, out), lambda ref: _units(ref, inputs[ref.index])))
    except Error:
        with error_prefix(f"tensor {quote(name)}"):
            raise


def compute_at_once(
    name: str, node: Node, buffer: memoryview, read: Callable[[str, Node, memoryview], None]
) -> bool:
    """Fill `buffer` on this thread, if the tensor is small and its inputs may as well be `read` in turn."""
    if not (found := _small_template(node, LOADING)):
        return False
    template, inputs = found
    if inputs[1:] and any(getattr(source_of(each), "remote", False) for each in inputs):
        return False
    buffers = [scratch(nbytes) for nbytes in template.input_bytes]
    for each, data in zip(inputs, buffers):
        read(name, each, data)
    _compute_alone(template.program, (name, buffers, buffer))
    return True


def _compute_together(program: Program, members: list[Member]) -> Sequence[Member]:
    """Fill the members' buffers. Return those that may be spoiled or refused, to be computed alone."""
    _, inputs, outs = zip(*members)
    columns, batch, size = list(zip(*inputs)), (len(members),), len(outs[0])
    result, zeroed = scratch(size * len(members)), set()
    try:
        for step, effect, units in program.run(
            _units(program.node, result, batch), lambda ref: _units(ref, b"".join(columns[ref.index]), batch)
        ):
            if effect is Effect.SURVIVED:
                zeroed.update(all_zero(units, step.dtype))
            elif effect is not Effect.NONE:
                return members
    except Error:
        return members
    for out, at in zip(outs, range(0, len(result), size)):
        out[:] = result[at : at + size]
    return [members[number] for number in zeroed]


def _compute(template: Template, members: list[Member], effects: Effects) -> None:
    check_cancelled()
    is_batch = template.batches and len(members) > 1 and template.nbytes <= _MOST_JOINED
    for member in _compute_together(template.program, members) if is_batch else members:
        for step, effect, _ in _compute_alone(template.program, member):
            effects.add(member[0], step, effect)


class Batches:
    """Collects small computed tensors by their structure, and adds the ranges of their inputs to `reads`."""

    def __init__(self, reads: defaultdict[Blob, list[Read]], arena: Arena, budget: ComputingBudget) -> None:
        self._reads, self._arena, self._budget = reads, arena, budget
        self._inputs: dict[Stored, memoryview] = {}
        self._members: dict[Program, tuple[Template, list[Member]]] = {}
        self.held = 0

    @property
    def is_full(self) -> bool:
        return self.held >= self._budget.slab

    def add(self, name: str, node: Node, buffer: memoryview) -> bool:
        """Plan to fill `buffer`, if it is for the whole of a small tensor."""
        found = _small_template(node, self._budget)
        if not found or found[0].result_bytes != len(buffer):
            return False
        if found[0].is_chain and found[0].nbytes > _MOST_JOINED:  # The planner runs these as it reads.
            return False
        (template, inputs), known, buffers = found, self._inputs, []
        for each, nbytes in zip(inputs, template.input_bytes):
            if type(blob := each.blob) is Memory:
                data = blob.data[each.offset : each.offset + nbytes]
            elif (data := known.get(each)) is None:  # type: ignore[assignment]
                data = known[each] = self._arena.take(nbytes)
                self._reads[blob].append((each.offset, nbytes, data))
                self.held += nbytes + RANGE_BYTES
            buffers.append(data)
        self._members.setdefault(template.program, (template, []))[1].append((name, buffers, buffer))
        return True

    def calls(self, effects: Effects) -> Iterator[Callable[[], None]]:
        """The calls that compute the tensors once their inputs are read, each a strip's worth of them."""
        for template, members in self._members.values():
            step = self._budget.strip // template.nbytes
            for first in range(0, len(members), step):
                yield partial(_compute, template, members[first : first + step], effects)
