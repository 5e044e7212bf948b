"""What computed tensors have in common apart from where their inputs lie, so that it is planned only once."""

from collections.abc import Hashable
from typing import NamedTuple

from ckptio._core.nodes import Map, Node, Ref, Stored, View, children, walk
from ckptio._ops.layout import substitute
from ckptio._ops.table import operation
from ckptio._stream.program import Program, equivalent

# A gather reads only a part of its input. A remembered key would keep a user's function alive.
_ONE_OF_A_KIND = frozenset({"gather", "map_rows"})
_MOST_NODES = 256
_MOST_REMEMBERED = 512


def structure_of(root: Node) -> tuple[Hashable, list[Stored]] | None:
    """A key that is equal for tensors that are computed alike, and the tensor's distinct inputs.

    It is None for a large graph, and for one that has anything but views and ordinary operations.
    """
    nodes, numbers, inputs = [root], {root: 0}, []
    key: list[Hashable] = []
    for node in nodes:
        if type(node) is Stored:
            inputs.append(node)
            key += node.dtype, node.shape, node.strides
            continue
        if type(node) is Map and node.op not in _ONE_OF_A_KIND:
            key += node.op, node.dtype, node.shape, node.args
            following = node.inputs
        elif type(node) is View:
            key += node.offset, node.shape, node.strides
            following = (node.node,)
        else:
            return None
        for child in following:
            if (number := numbers.setdefault(child, len(nodes))) == len(nodes):
                nodes.append(child)
            key.append(number)
        if len(nodes) > _MOST_NODES:
            return None
        key.append(None)
    return tuple(key), inputs


class Template(NamedTuple):
    """The program of a structure, in which each input is a `Ref` to its place among the inputs."""

    program: Program
    result_bytes: int
    input_bytes: list[int]
    nbytes: int
    """Of the inputs and of every step."""
    batches: bool
    """Whether all of its kernels take many tensors at once."""
    is_chain: bool
    """Whether each step works on the values of the one before, place by place, as a cast does."""


_templates: dict[Hashable, Template | None] = {}


def _batches(node: Node) -> bool:
    return not isinstance(node, Map) or operation(node.op).elementwise or operation(node.op).batches


def _made(root: Node, inputs: list[Stored]) -> Template | None:
    graph = list(walk([root]))
    # Reading each input whole would be wasteful for these, or would take many ranges.
    if any(each.strides for each in inputs) or any(not n.count or equivalent(n) is not n for n in graph):
        return None
    places: dict[Node, Node] = {each: Ref(each.dtype, each.shape, n) for n, each in enumerate(inputs)}
    program = Program(substitute(root, places.get))
    sizes = [each.nbytes for each in inputs]
    is_chain = all(type(n) is Map and len(n.inputs) == 1 and operation(n.op).elementwise for n in graph[1:])
    nbytes = sum(n.nbytes for n in graph)
    return Template(program, root.nbytes, sizes, nbytes, all(map(_batches, graph)), is_chain)


def template_of(node: Node) -> tuple[Template, list[Stored]] | None:
    """The template that computes this node from whole, contiguous inputs, and those inputs."""
    if not children(node) or not (found := structure_of(node)):
        return None
    key, inputs = found
    try:
        template = _templates[key]
    except KeyError:
        if len(_templates) >= _MOST_REMEMBERED:
            _templates.clear()
        template = _templates[key] = _made(node, inputs)
    return template and (template, inputs)
