"""`ckptio.StorageReader`: what `torch.distributed.checkpoint.load` asks of a reader."""

from collections.abc import Callable
from typing import Any, NamedTuple

from ckptio._core.batching import batched
from ckptio._core.dtypes import FLOAT32, as_dtype
from ckptio._core.nodes import Node, first_names
from ckptio._core.notes import warn_of
from ckptio._core.options import Options
from ckptio._core.progress import metered
from ckptio._core.sizes import MIB
from ckptio._integrations.libraries import library
from ckptio._integrations.torch_modules import doubts_about
from ckptio._ops import casting, layout
from ckptio._repo.architectures import architecture_of
from ckptio._repo.model import Model

# A planner may give a buffer of its own for each slice, which it holds until that is committed.
_GROUP_BYTES = 512 * MIB


class _RankSlice(NamedTuple):
    """A slice, with each request for it. Tied weights make several."""

    node: Node
    items: list[Any]

    @property
    def nbytes(self) -> int:
        return self.node.nbytes


def _with_ties(model: Model) -> dict[str, Node]:
    """The tensors, also under the tied names that a module's `state_dict` has and its files leave out."""
    nodes, config = dict(model.stored), model.config.readable or {}
    architecture = architecture_of(config, needs_head=True, takes_any_class=False)
    for names in architecture.ties if architecture else ():
        if stored := next((name for name in names if name in nodes), None):
            nodes |= {name: nodes[stored] for name in names if name not in nodes}
    return nodes


class RankReader:
    """It is registered as a `StorageReader` and does not inherit from one, which would import torch early."""

    def __init__(self, source: Any, open_source: Callable[[Any], Model], options: Options) -> None:
        self._open, self._options = open_source, options
        library("torch.distributed.checkpoint", "StorageReader", "torch").StorageReader.register(RankReader)
        self.reset(source)

    def reset(self, checkpoint_id: Any = None) -> None:
        if checkpoint_id is not None:
            self._options.refuse_doubts(doubts := doubts_about(model := self._open(checkpoint_id)))
            warn_of(doubts)
            self._model = model.decoded()
            self._nodes = _with_ties(self._model)

    def read_metadata(self) -> Any:
        """Each tensor is declared as one chunk, so that torch asks for exactly the box that this rank has."""
        import torch
        from torch.distributed.checkpoint import metadata

        def described(node: Node) -> Any:
            size, dtype = torch.Size(node.shape), node.dtype if node.dtype.block == 1 else FLOAT32
            whole = metadata.ChunkStorageMetadata(torch.Size([0] * len(size)), size)
            return metadata.TensorStorageMetadata(
                metadata.TensorProperties(getattr(torch, dtype)), size, [whole]
            )

        return metadata.Metadata({name: described(node) for name, node in self._nodes.items()})

    def _wanted(self, items: list[Any]) -> list[_RankSlice]:
        """In the order of the files."""
        order = {name: number for number, name in enumerate(self._nodes)}
        found: dict[Node, list[Any]] = {}
        for item in sorted(items, key=lambda item: order[item.storage_index.fqn]):
            name = item.storage_index.fqn
            box = [range(at, at + length) for at, length in zip(item.storage_offsets, item.lengths)]
            values = casting.dequantized(name, self._nodes[name], FLOAT32)
            found.setdefault(layout.narrow(values, box), []).append(item)
        return [_RankSlice(*each) for each in found.items()]

    def _fill(self, group: list[_RankSlice], planner: Any) -> None:
        from ckptio._stream.placing import place

        nodes, targets, resolved = dict[str, Node](), {}, []
        for node, items in group:
            for item in items:
                target, name = planner.resolve_tensor(item), item.storage_index.fqn
                label = f"{name}, slice {len(nodes)}" if name in nodes else name
                nodes[label], targets[label] = casting.cast(name, node, as_dtype(target.dtype)), target
                resolved.append((item, target))
        first = first_names(nodes)
        distinct = self._model.with_tensors({name: node for name, node in nodes.items() if name not in first})
        with metered(False, "loading", 0) as meter:
            notes = list(place(distinct.prepared(), targets, meter).notes())
        self._options.refuse_doubts(notes)
        warn_of(notes)
        for name, origin in first.items():
            targets[name].detach().copy_(targets[origin].detach())
        for item, target in resolved:
            planner.commit_tensor(item, target)

    def read_data(self, plan: Any, planner: Any) -> Any:
        import torch

        for group in batched(self._wanted(plan.items), _GROUP_BYTES):
            self._fill(group, planner)
        (done := torch.futures.Future()).set_result(None)
        return done

    def set_up_storage_reader(self, metadata: Any, is_coordinator: bool, *args: Any, **keywords: Any) -> None:
        """Each rank has opened the source for itself."""

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return True
