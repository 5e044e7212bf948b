"""Two ranks of an FSDP run, pickled as torch pickles its distributed tensors but with no process group."""

from pathlib import Path
from types import SimpleNamespace as Record

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor, Replicate, Shard

OPEN_FOLDER = True


class Distributed:
    def __init__(self, kind: type, whole: torch.Tensor, state: object) -> None:
        self._args = torch._utils._rebuild_wrapper_subclass, kind, (kind, whole.dtype, whole.shape), state

    def __reduce__(self) -> tuple:
        return torch._tensor._rebuild_from_type_v2, self._args


def dtensor(whole: torch.Tensor, place: int, copy: int = 0) -> Distributed:
    """The mesh has the fields that older releases of torch gave it."""
    mesh = Record(mesh_dim_names=("ddp", "fsdp"), _coordinate_on_dim=[copy, place])
    spec = Record(mesh=mesh, placements=(Replicate(), Shard(0)))
    return Distributed(
        DTensor, whole, (None, {"_local_tensor": whole.chunk(2)[place].clone(), "_spec": spec})
    )


def sharded(whole: torch.Tensor, place: int) -> Distributed:
    first, own = whole.chunk(2)[0], whole.chunk(2)[place].clone()
    record = Record(shard_offsets=[place * len(first), 0], shard_sizes=list(own.shape))
    return Distributed(ShardedTensor, whole, ([Record(tensor=own, metadata=record)],))


def save_ranks(folder: Path, states: list[dict], **options: object) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"model_world_size_{len(states)}_rank_{rank}.pt" for rank in range(len(states))]
    for state, path in zip(states, paths):
        torch.save(state, path, **options)
    return paths


def write(folder: Path) -> list[Path]:
    whole = torch.arange(15.0).reshape(3, 5)
    states = [{"a": dtensor(whole, n), "b": sharded(whole, n), "count": torch.ones(2)} for n in range(2)]
    return save_ranks(folder / "ranks", states)
