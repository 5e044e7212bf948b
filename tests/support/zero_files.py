"""Saving tensors in the layout of DeepSpeed's ZeRO, without DeepSpeed."""

from collections import OrderedDict
from collections.abc import Collection, Mapping
from pathlib import Path

import torch

Tensors = Mapping[str, torch.Tensor]


def _share(tensor: torch.Tensor, rank: int, world: int) -> torch.Tensor:
    """Stage 3 pads each parameter to a multiple of the ranks. NaN shows any padding that gets through."""
    size = -(-tensor.numel() // world)
    own = tensor.flatten()[rank * size : (rank + 1) * size]
    return torch.cat([own, torch.full((size - len(own),), torch.nan, dtype=own.dtype)])


def _partition(group: Tensors, gap: int, rank: int, world: int) -> torch.Tensor:
    """Stages 1 and 2 pad a group to twice the ranks, and save it without that padding."""
    flat = torch.cat([part for each in group.values() for part in (each.flatten(), torch.ones(gap))])
    size = -(-len(flat) // (2 * world)) * 2
    return flat[rank * size : (rank + 1) * size].clone()


def save_zero(
    run: Path,
    state: Tensors,
    stage: int,
    world: int,
    *,
    frozen: Collection[str] = (),
    buffers: Collection[str] = (),
    gap: int = 0,
    step: int = 1,
    tag: str | None = None,
    prefix: str = "bf16_",
    extra: Mapping[str, object] = {},
    lr: float = 0.01,
) -> Path:
    """Returns the step's folder. `state` is in float32, and its entries that share memory are tied."""
    folder = run / (tag or f"global_step{step}")
    folder.mkdir(parents=True)
    (run / "latest").write_text(folder.name)
    firsts: dict[int, str] = {}
    sources = {n: firsts.setdefault(t.data_ptr(), n) if t.numel() else n for n, t in state.items()}
    trained = {n: t for n, t in state.items() if sources[n] == n and n not in (*frozen, *buffers)}
    groups = [{n: t for n, t in trained.items() if (t.ndim > 1) == decays} for decays in (True, False)]
    groups = [group for group in groups if group]
    config = {"ds_config": {"zero_optimization": {"stage": stage}}, "ds_version": "0.20.3"}

    def in_module(name: str) -> torch.Tensor:
        tensor = torch.empty(0) if stage == 3 and name not in buffers else state[name]
        return tensor.bfloat16() if tensor.is_floating_point() else tensor

    module = {name: in_module(name) for name in set(sources.values())}
    for rank in range(world):
        if stage == 3:
            vectors = [torch.cat([_share(t, rank, world) for t in group.values()]) for group in groups]
            fragments = {name: _share(state[name].bfloat16(), rank, world) for name in frozen}
        else:
            vectors = [_partition(group, gap, rank, world) for group in groups]
            fragments = {name: module[name] for name in frozen}
        moments = {
            number: {"step": torch.tensor(float(step)), "exp_avg": each / 2, "exp_avg_sq": each**2}
            for number, each in enumerate(vectors)
        }
        adam = {"state": moments, "param_groups": [{"lr": lr}]}
        if stage == 3:
            optimizer = {"optimizer_state_dict": adam, "fp32_flat_groups": vectors, "partition_count": world}
        else:
            optimizer = {
                "base_optimizer_state": adam,
                "single_partition_of_fp32_groups": vectors,
                "partition_count": [world] * len(groups),
                **({"param_alignment_paddings": [[gap] * len(group) for group in groups]} if gap else {}),
            }
        torch.save(
            {"optimizer_state_dict": optimizer | {"zero_stage": stage}, **config},
            folder / f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt",
        )
        model = {
            "module": OrderedDict((name, module[source]) for name, source in sources.items()),
            "buffer_names": list(buffers),
            "param_shapes": [OrderedDict((n, t.shape) for n, t in group.items()) for group in groups],
            "frozen_param_shapes": {name: state[name].shape for name in frozen} if stage > 1 else None,
            "frozen_param_fragments": fragments if stage > 1 else None,
            "shared_params": {
                name: source for name, source in sources.items() if name != source and not rank
            },
            "global_steps": step,
            "dp_world_size": world,
            "mp_world_size": 1,
        }
        if stage == 3 or not rank:
            name = f"zero_pp_rank_{rank}_" * (stage == 3) + "mp_rank_00_model_states.pt"
            torch.save({**model, **config, **extra}, folder / name)
    return folder
