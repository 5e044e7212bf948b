"""`--cast`, and the casts that a recipe makes tensor by tensor."""

from collections.abc import Iterable, Mapping

from ckptio._checkpoint.casting import known_to_need_float32
from ckptio._checkpoint.checkpoint import Checkpoint, state_of
from ckptio._model.dtypes import DType
from ckptio._model.errors import quote_list
from ckptio._model.nodes import Node, leaves


def cast_with_notes(
    checkpoint: Checkpoint, dtype: DType, keep: str | Iterable[str], notes: list[str]
) -> Checkpoint:
    result = checkpoint.cast(dtype, keep=keep)
    if packed := [name for name, node in state_of(result).nodes.items() if node.dtype.block > 1]:
        notes.append(
            f"the cast leaves the quantised tensors {quote_list(packed)} as they are: --dequantize includes "
            "them"
        )
    return result


def _floats(nodes: Mapping[str, Node]) -> dict[str, Node]:
    return {
        name: node for name, node in nodes.items() if node.dtype.kind == "float" and node.dtype.block == 1
    }


def implied_cast(before: Mapping[str, Node], after: Mapping[str, Node]) -> DType | None:
    """The type that a recipe gave the whole model, if it did what `Checkpoint.cast` would have done."""
    floats, earlier = _floats(after), {node.dtype for node in _floats(before).values()}
    for dtype in {node.dtype for node in floats.values()}:
        spared = known_to_need_float32(floats, dtype)
        nodes = [node for name, node in floats.items() if name not in spared]
        if earlier <= {dtype} or any(node.dtype != dtype for node in nodes):
            continue
        # Dropping the tensors of the other types is not a cast.
        if any(leaf.dtype != dtype for node in nodes for leaf in leaves(node)):
            return dtype
    return None
