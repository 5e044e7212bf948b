"""One of two processes that save distributed checkpoints: python dcp_rank.py RANK FOLDER"""

import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as distributed
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh


def whole_tensors() -> dict[str, torch.Tensor]:
    """Odd extents make uneven chunks, and an extent of one leaves a rank with nothing."""
    cube = torch.randn(5, 7, 3, generator=torch.Generator().manual_seed(0))
    return {
        "axis0": cube,
        "axis1": cube.bfloat16(),
        "axis2": (cube * 100).long(),
        "thin": cube[:1, 0].clone(),
        "replicated": cube[0].half(),
    }


def main(rank: int, folder: Path) -> None:
    rendezvous = (folder / "rendezvous").as_uri()
    distributed.init_process_group("gloo", rendezvous, timedelta(seconds=300), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    placements = [Shard(0), Shard(1), Shard(2), Shard(0), Replicate()]
    tensors = zip(whole_tensors().items(), placements)
    model = {name: distribute_tensor(tensor, mesh, [placement]) for (name, tensor), placement in tensors}
    moments = distribute_tensor(torch.arange(1_000_000.0), mesh, [Shard(0)])
    state = {"model": model, "optimizer": {"moments": moments, "count": torch.tensor(4), "lr": 0.1}}
    dcp.save(state, checkpoint_id=folder / "plain")
    dcp.save(state, checkpoint_id=folder / "independent", use_collectives=False)
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "scattered", single_file_per_rank=False))
    dcp.save(state, storage_writer=dcp.FileSystemWriter(folder / "zstd", _extensions=[ZStandard()]))
    writer = dcp.HuggingFaceStorageWriter(str(folder / "safetensors"), save_distributed=True)
    dcp.save({"model": model}, storage_writer=writer)
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]))
