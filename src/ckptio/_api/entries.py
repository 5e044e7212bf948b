"""What a `Checkpoint` gives as a mapping: the tensor under a name, and views of all of them."""

from collections.abc import ItemsView, Mapping, ValuesView
from typing import Any

from ckptio._api.tensor import Tensor
from ckptio._api.weight import Weight
from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import quote
from ckptio._quant.values import unreadable
from ckptio._quant.weights import CODE_DTYPES
from ckptio._repo.model import Model
from ckptio._stream.pieces import Cache


def tensor_of(model: Model, name: str, cache: Cache) -> Tensor:
    if model.values.is_decoded(name):
        return Weight(model.values, name, model.limits, cache)
    node = model.values.codes(name)
    if model.as_stored and node.dtype in CODE_DTYPES and any(node in each.paired for each in model.scales):
        why = f"tensor {quote(name)} is codes: take the weight from the checkpoint, and not its `stored`"
        return Tensor(node, name, model.limits, cache, exact=unreadable(node, FLOAT32, node.shape, why))
    return Tensor(node, name, model.limits, cache)


class Tensors(ValuesView[Tensor]):
    def __contains__(self, tensor: object) -> bool:
        """`==` would compare elements."""
        return isinstance(tensor, Tensor) and any(each._node == tensor._node for each in self)


class NamedTensors(ItemsView[str, Tensor]):
    _mapping: Mapping[str, Tensor]

    def __contains__(self, item: Any) -> bool:
        name, tensor = item
        return (
            isinstance(tensor, Tensor) and name in self._mapping and self._mapping[name]._node == tensor._node
        )
