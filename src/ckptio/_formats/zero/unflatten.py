"""Parameters from the flat vectors that ZeRO deals out to its ranks."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from math import prod

from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, quote
from ckptio._core.nodes import Node, Tiled
from ckptio._formats.zero.states import OptimizerState, Share
from ckptio._ops import layout

Groups = Sequence[dict[str, Shape]]


class _Vector:
    """Flat tensors, end to end, from which runs of elements are taken in turn."""

    def __init__(self, parts: Iterable[Node]) -> None:
        self._parts, self._at = deque(part for part in parts if part.count), 0

    def take(self, count: int) -> list[Node]:
        """The next `count` elements as flat nodes, or fewer where the vector ends."""
        pieces = []
        while count and self._parts:
            part = self._parts[0]
            taken = min(count, part.count - self._at)
            pieces.append(layout.narrow(part, [range(self._at, self._at + taken)]))
            count, self._at = count - taken, self._at + taken
            if self._at == part.count:
                self._parts.popleft()
                self._at = 0
        return pieces


def _shaped(dtype: DType, shape: Shape, pieces: Iterable[Node]) -> Node:
    """The tensor whose elements start these pieces. What follows them is padding."""
    kept, row = _Vector(pieces).take(prod(shape)), prod(shape[1:])
    if not kept:
        return Tiled(dtype, shape, ())
    if any(piece.dtype is not dtype for piece in kept):
        raise FormatError(f"the ranks hold a parameter partly as {dtype}, and partly as another dtype")
    if shape and not any(piece.count % row for piece in kept):
        # Slices and transposes go down into boxes, and would have to stop at a view of a flat join.
        return layout.concat([layout.reshape(each, (each.count // row, *shape[1:])) for each in kept], 0)
    return layout.reshape(layout.concat(kept, 0), shape)


def _each_share(count: int, world: int) -> int:
    return -(-count // world)


def _wrong_size(holder: str, held: int, needed: int) -> FormatError:
    return FormatError(
        f"{holder} {held:,} values, where the shapes in the model file need {needed:,}: the files are from "
        "different runs or models"
    )


def of_stages_1_and_2(groups: Groups, ranks: Sequence[OptimizerState]) -> Iterator[tuple[str, Node]]:
    """Unflatten stages 1 and 2, which cut a group's vector into equal parts regardless of parameters."""
    first = ranks[0]
    paddings = first.paddings or [[0] * len(shapes) for shapes in groups]
    if len(first.vectors) != len(groups) or list(map(len, paddings)) != list(map(len, groups)):
        raise FormatError(
            f"{quote(first.file)} and the model file have different groups of parameters: they are from "
            "different runs or models"
        )
    for number, (shapes, gaps) in enumerate(zip(groups, paddings)):
        parts = [rank.vectors[number] for rank in ranks]
        held, needed = sum(part.count for part in parts), sum(map(prod, shapes.values())) + sum(gaps)
        # The vector is padded to twice the number of ranks, and the padding may or may not be saved.
        alignment = 2 * len(ranks)
        if not needed <= held <= _each_share(needed, alignment) * alignment:
            raise _wrong_size(f"for group {number}, the ranks hold", held, needed)
        for before, part, rank in zip(parts, parts[1:], ranks[1:]):
            if part.count > before.count or (part.count and before.count < parts[0].count):
                raise FormatError(
                    f"{quote(rank.file)} holds {part.count:,} values of group {number}, after a rank with "
                    f"only {before.count:,}: the files are from different runs, or were renamed"
                )
        vector = _Vector(parts)
        for (name, shape), gap in zip(shapes.items(), gaps):
            yield name, _shaped(parts[0].dtype, shape, vector.take(prod(shape) + gap))


def of_stage_3(groups: Groups, ranks: Sequence[OptimizerState]) -> Iterator[tuple[str, Node]]:
    """Unflatten stage 3, where a rank's vector has an equal part of one parameter after another."""
    shapes = {name: shape for group in groups for name, shape in group.items()}
    needed = sum(_each_share(prod(shape), len(ranks)) for shape in shapes.values())
    for rank in ranks:
        if (held := sum(part.count for part in rank.vectors)) != needed or not rank.vectors:
            raise _wrong_size(f"{quote(rank.file)} holds", held, needed)
    vectors = [_Vector(rank.vectors) for rank in ranks]
    for name, shape in shapes.items():
        share = _each_share(prod(shape), len(ranks))
        pieces = [piece for vector in vectors for piece in vector.take(share)]
        yield name, _shaped((pieces or ranks[0].vectors)[0].dtype, shape, pieces)


def frozen(shapes: dict[str, Shape], shares: Sequence[Share]) -> Iterator[tuple[str, Node]]:
    """Join the frozen parameters, which stage 3 cuts like the others, and stage 2's one file has whole."""
    for name, shape in shapes.items():
        needed, pieces = _each_share(prod(shape), len(shares)), []
        for share in shares:
            if (piece := share.fragments[name]).count != needed:
                raise _wrong_size(f"for {quote(name)}, {quote(share.file)} holds", piece.count, needed)
            pieces.append(layout.reshape(piece, (needed,)))
        yield name, _shaped(pieces[0].dtype, shape, pieces)
