"""What streams would fetch. A model repeats a few kinds of tensors, and each kind is walked only once."""

from collections.abc import Hashable, Iterator, Mapping
from math import inf
from operator import itemgetter

from ckptio._core.blobs import Encoded, Memory
from ckptio._core.nodes import Node, Stored
from ckptio._ops.table import by_product
from ckptio._stream import tuning
from ckptio._stream.budget import StreamingBudget
from ckptio._stream.pipeline import cost
from ckptio._stream.structures import structure_of

# A group of more tensors than this is quicker to walk than to recognise.
_MOST_RECOGNISED = 64

Group = dict[str, Node]


def _groups(tensors: Mapping[str, Node], window: int) -> Iterator[Group]:
    """Cut the tensors where a stream would start a window with a new tensor."""
    group: Group = {}
    held, previous = 0, None
    for name, node in tensors.items():
        nbytes = node.nbytes
        held += nbytes
        if previous is not None and held > window:
            held = nbytes
            if (scales := by_product(previous)) is None or scales != node:
                yield group
                group = {}
        group[name] = previous = node
    yield group


def _kind(group: Group) -> Hashable | None:
    """What is equal for groups that cost the same: their structures, and which of their inputs lie close.

    It is None where the cost may depend on other groups, through a decoder or a shared pass.
    """
    key: list[object] = []
    places: list[tuple[int, int, int, Stored]] = []
    for node in group.values():
        if not (found := structure_of(node)):
            return None
        key.append(found[0])
        for each in found[1]:
            if each.strides or type(each.blob) is Encoded:
                return None
            if type(each.blob) is Memory:
                key.append(len(places))
            else:
                places.append((id(each.blob), each.offset, len(places), each))
    places.sort(key=itemgetter(0, 1))
    blob, end = None, 0
    for _, offset, number, each in places:
        if each.blob is not blob:
            blob, end = each.blob, -inf  # type: ignore[assignment]
            key.append(tuning.for_blob(blob) is tuning.REMOTE)
        key.append((number, min(offset - end, tuning.REMOTE.large_gap + 1)))
        end = max(end, offset + each.nbytes)
    return tuple(key)


class Costs:
    """Estimates streams of windows of one `size`."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._known: dict[tuple[int, Hashable], tuple[int, int]] = {}

    def of(self, tensors: Mapping[str, Node], memory: int) -> tuple[int, int]:
        """The bytes that a stream of these tensors would fetch, and in how many reads."""
        found: list[tuple[int, int]] = []
        unique: Group = {}
        for group in _groups(tensors, StreamingBudget.of(memory, self._size, tuning.LOCAL).window):
            if (kind := _kind(group) if len(group) <= _MOST_RECOGNISED else None) is None:
                unique |= group
            elif known := self._known.get((memory, kind)):
                found.append(known)
            else:
                found.append(self._known.setdefault((memory, kind), cost(group, memory, self._size)))
        found.append(cost(unique, memory, self._size))
        return sum(each[0] for each in found), sum(each[1] for each in found)
