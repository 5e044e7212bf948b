"""Four processes that save FSDP checkpoints in verl's layout: python fsdp_ranks.py FOLDER"""

import json
import multiprocessing
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as distributed
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType, fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, init_device_mesh
from transformers import LlamaConfig, LlamaForCausalLM

WORLD = 4


def odd_llama(**settings: object) -> LlamaForCausalLM:
    """Odd extents make uneven shards, and the last of four ranks gets none of a norm's six values."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 31, "hidden_size": 6, "intermediate_size": 21, "head_dim": 8}
    config = LlamaConfig(
        **sizes, num_hidden_layers=2, num_attention_heads=3, num_key_value_heads=1, **settings
    )
    model = LlamaForCausalLM(config).eval()
    for parameter in model.parameters():
        parameter.data.normal_()
    model.register_buffer("counter", torch.arange(3.0))
    return model


def cube() -> torch.Tensor:
    return torch.arange(5.0 * 7 * 3).reshape(5, 7, 3)


def main(rank: int, folder: Path) -> None:
    rendezvous = (folder / "rendezvous").as_uri()
    distributed.init_process_group("gloo", rendezvous, timedelta(seconds=300), world_size=WORLD, rank=rank)

    def save(kind: str, state: dict, config: LlamaConfig | None = None) -> None:
        (folder / kind).mkdir(exist_ok=True)
        torch.save(state, folder / kind / f"model_world_size_{WORLD}_rank_{rank}.pt")
        for other in ("optim", "extra_state"):
            torch.save({"state": torch.ones(3)}, folder / kind / f"{other}_world_size_{WORLD}_rank_{rank}.pt")
        if config and not rank:
            config.save_pretrained(folder / kind / "huggingface")
            (folder / kind / "huggingface/tokenizer.json").write_text("{}")
            (folder / kind / "fsdp_config.json").write_text(json.dumps({"world_size": WORLD}))

    flat = init_device_mesh("cpu", (WORLD,), mesh_dim_names=("fsdp",))
    hybrid = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ddp", "fsdp"))
    for kind, mesh in {"dtensor": flat, "hybrid": hybrid}.items():
        model = odd_llama(tie_word_embeddings=kind == "hybrid")
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)
        save(kind, model.state_dict(), model.config)
    wrapped = FullyShardedDataParallel(model := odd_llama(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(wrapped, StateDictType.SHARDED_STATE_DICT):
        save("sharded", wrapped.state_dict(), model.config)

    def placed(mesh: object, *placements: object) -> DTensor:
        return distribute_tensor(cube(), mesh, placements)

    axes = {
        "columns": placed(flat, Shard(1)),
        "last": placed(flat, Shard(2)),
        "outer": placed(hybrid, Shard(0), Replicate()),
        "replicated": placed(hybrid, Replicate(), Replicate()),
    }
    save("axes", axes)
    with_tp = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
    with_ep = init_device_mesh("cpu", (2, 2), mesh_dim_names=("ep", "fsdp"))
    save("tensor", {"w": placed(with_tp, Replicate(), Shard(1))})
    save("twice", {"w": placed(hybrid, Shard(0), Shard(1))})
    save("expert", {"w": placed(with_ep, Shard(0), Shard(1))})
    save("submesh", {"w": placed(with_ep["fsdp"], Shard(0))})
    save("pipeline", {f"layers.{rank // 2}.w": placed(hybrid["fsdp"], Shard(0))})
    save("partial", {"w": DTensor.from_local(cube(), flat, [Partial()])})
    distributed.destroy_process_group()


if __name__ == "__main__":
    # Forked ranks share the imports, which take far longer than the work.
    context = multiprocessing.get_context("fork")
    ranks = [context.Process(target=main, args=(n, Path(sys.argv[1])), daemon=True) for n in range(WORLD)]
    for each in ranks:
        each.start()
    for each in ranks:
        each.join(300)
    sys.exit(any(each.exitcode != 0 for each in ranks))
