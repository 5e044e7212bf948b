"""`--cast` and `--dequantize`, and the casts that a recipe makes tensor by tensor."""

from collections import Counter
from collections.abc import Iterable, Mapping

from ckptio._checkpoint import dense
from ckptio._checkpoint.checkpoint import Checkpoint, from_state, state_of
from ckptio._checkpoint.names import matching
from ckptio._checkpoint.state import State
from ckptio._model.dtypes import FLOAT32, DType, as_dtype
from ckptio._model.errors import quote_list
from ckptio._model.nodes import Map, Node, leaves
from ckptio._quant.scheme import dtype_in


def cast_with_notes(
    checkpoint: Checkpoint, dtype: DType, keep: str | Iterable[str], notes: list[str]
) -> Checkpoint:
    precise = state_of(checkpoint).needing_float32(dtype)
    result = checkpoint.cast(dtype, keep=[*matching(keep, checkpoint), *precise])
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


def implied_cast(before: Mapping[str, Node], after: State) -> DType | None:
    """The type that a recipe gave the whole model, if it did what `Checkpoint.cast` would have done."""
    floats, earlier = _floats(after.nodes), {node.dtype for node in _floats(before).values()}
    is_quantizing = any(type(node) is Map and node.op == "quantize" for node in after.nodes.values())
    for dtype in {node.dtype for node in floats.values()}:
        if earlier <= {dtype}:
            continue
        spared = after.needing_float32(dtype)
        nodes = [node for name, node in floats.items() if name not in spared]
        if any(node.dtype != dtype for node in nodes):
            continue
        # Dropping the tensors of the other types is not a cast.
        if any(leaf.dtype != dtype for node in nodes for leaf in leaves(node)) and not is_quantizing:
            return dtype
    return None


def dequantized_for_writing(checkpoint: Checkpoint, cast: DType | None) -> Checkpoint:
    """`--dequantize`: in the model's own type, or in float32 for a cast to round once."""
    state = state_of(checkpoint)
    types: dict[str, DType] = {}
    for model, nodes in state.components() if cast is None and dense.weights_in(state) else ():
        others = Counter(node.dtype for node in nodes.values() if node.dtype in ("bfloat16", "float16"))
        name = dtype_in(state.readable_config_of(model)) or max(
            others, key=others.__getitem__, default=FLOAT32
        )
        types |= dict.fromkeys(nodes, as_dtype(name))
    return from_state(dense.dequantized(state, lambda name: types.get(name, FLOAT32), FLOAT32))


def as_converted(checkpoint: Checkpoint, dequantize: bool, cast: str | None) -> Checkpoint:
    """The values that a conversion with these two options writes."""
    dtype = None if cast is None else as_dtype(cast)
    checkpoint = dequantized_for_writing(checkpoint, dtype) if dequantize else checkpoint
    if dtype is not None:
        checkpoint = cast_with_notes(checkpoint, dtype, (), [])
        dense.check_cast(state_of(checkpoint), "add --dequantize")
    return checkpoint
