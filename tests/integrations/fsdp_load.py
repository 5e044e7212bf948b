"""One rank of two, which loads FSDP2 models and a tensor-parallel one. test_ranks.py runs it."""

import json
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers.distributed import DistributedConfig

import ckptio
from tests.support.models import logits


def sharded(config, mesh):
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # buffers that no file holds
    return model.eval()


def main(rank, folder, urls):
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=2)
    mesh, found = init_device_mesh("cpu", (2,)), {}
    local = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
    for url in urls:
        model, ckpt = sharded(local.config, mesh), ckptio.open(url)
        reader, before = ckptio.StorageReader(ckpt), ckpt.traffic.bytes
        dcp.load(model.state_dict(), storage_reader=reader)
        share = (ckpt.traffic.bytes - before) / sum(each.nbytes for each in local.parameters())
        found[url] = torch.equal(logits(model), logits(local)), share
    split = {"distributed_config": DistributedConfig(tp_size=2)}
    ours, theirs = (
        ckptio.from_pretrained(urls[0], **split),
        type(local).from_pretrained(folder / "model", **split),
    )
    assert torch.equal(logits(ours), logits(theirs))
    (folder / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
