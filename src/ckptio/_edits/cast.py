"""Casting a whole model, and recognising that a recipe has done so tensor by tensor."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial

from ckptio._core.dtypes import DType
from ckptio._core.names import matching
from ckptio._core.nodes import Map, Node, leaves
from ckptio._ops import casting
from ckptio._ops.model_ops import QUANTIZING
from ckptio._repo.config import with_dtype
from ckptio._repo.float32 import float32_names
from ckptio._repo.model import Model


def _floats(nodes: Mapping[str, Node]) -> dict[str, Node]:
    return {
        name: node for name, node in nodes.items() if node.dtype.kind == "float" and node.dtype.block == 1
    }


def declaring(model: Model, dtype: DType) -> Model:
    """The same tensors, with configs that say that they are of this type."""
    return replace(model, dtype=dtype, untouched={}).with_configs_edited(
        partial(with_dtype, dtype=str(dtype))
    )


def cast(model: Model, dtype: DType, keep: str | Iterable[str] = (), *, may_read: bool = True) -> Model:
    """The floating-point tensors as `dtype`, except those that `keep` matches or that need float32."""
    kept = matching(keep, model.stored) | float32_names(model, dtype, may_read=may_read)
    # After an earlier cast, the rounding is the user's own.
    exact = {} if model.dtype else model.unrounded
    changed = {
        name: casting.by_parts(name, exact[node], dtype) if node in exact else casting.cast(name, node, dtype)
        for name, node in _floats(model.stored).items()
        if name not in kept
    }
    return declaring(model.with_tensors(model.stored | changed), dtype)


def implied_cast(before: Mapping[str, Node], after: Model) -> DType | None:
    """The type that a recipe gave the whole model, if it did what `cast` would have done."""
    floats, earlier = _floats(after.stored), {node.dtype for node in _floats(before).values()}
    if any(type(node) is Map and node.op in QUANTIZING for node in after.stored.values()):
        return None
    for dtype in {node.dtype for node in floats.values() if not earlier <= {node.dtype}}:
        spared = float32_names(after, dtype)
        nodes = [node for name, node in floats.items() if name not in spared]
        # Dropping the tensors of the other types is not a cast.
        is_computed = any(leaf.dtype != dtype for node in nodes for leaf in leaves(node))
        if is_computed and all(node.dtype == dtype for node in nodes):
            return dtype
    return None
