"""Distributed checkpoints of one rank. Both the metadata and the data files are mutated."""

import json
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard

OPEN_FOLDER = True


def save_rank(folder: Path, rank: int, chunks: dict[str, tuple[torch.Tensor, list[int]]]) -> Path:
    """One file of the safetensors variant, from each name's chunk and offsets."""
    folder.mkdir(exist_ok=True)
    path = folder / f"shard-{rank:05}-model-00001-of-00001.safetensors"
    offsets = json.dumps({name: {"saved_offsets": at} for name, (_, at) in chunks.items()})
    save_file({name: chunk for name, (chunk, _) in chunks.items()}, path, {"DCP_SHARDING_INFO": offsets})
    return path


def save_alone(folder: Path, state: dict, **options: object) -> Path:
    with warnings.catch_warnings(action="ignore"):
        dcp.save(state, storage_writer=dcp.FileSystemWriter(folder, **options), no_dist=True)
    return folder


def write(folder: Path) -> list[Path]:
    state = {"model": {"w": torch.arange(6.0).reshape(2, 3), "n": torch.tensor(1)}, "step": 3}
    plain = save_alone(folder / "plain", state)
    zstd = save_alone(folder / "zstd", state, _extensions=[ZStandard()])
    ranks = [save_rank(folder / "ranks", n + 1, {"w": (torch.ones(2, 1), [0, n])}) for n in range(2)]
    return [plain / ".metadata", plain / "__0_0.distcp", zstd / ".metadata", zstd / "__0_0.distcp", ranks[1]]
