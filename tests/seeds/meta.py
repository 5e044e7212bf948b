"""Two ranks of a Llama, as Meta's code saves them."""

import json
from pathlib import Path

import torch

OPEN_FOLDER = True
# The feed-forward layers are 32 wide: 8 * 8 // 3, times 1.3, rounded up to a multiple of 8.
LLAMA_3 = {"dim": 8, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 12, "multiple_of": 8}
LLAMA_3 |= {"ffn_dim_multiplier": 1.3, "norm_eps": 1e-5, "rope_theta": 500.0}


def whole_model(dim=8, heads=4, kv_heads=2, head_dim=2, inner=32, dtype=torch.float32, seed=0):
    layer = {
        "attention.wq": (heads * head_dim, dim),
        "attention.wk": (kv_heads * head_dim, dim),
        "attention.wv": (kv_heads * head_dim, dim),
        "attention.wo": (dim, heads * head_dim),
        "feed_forward.w1": (inner, dim),
        "feed_forward.w2": (dim, inner),
        "feed_forward.w3": (inner, dim),
        "attention_norm": (dim,),
        "ffn_norm": (dim,),
    }
    shapes = {f"layers.{number}.{name}": shape for number in range(2) for name, shape in layer.items()}
    shapes = {"tok_embeddings": (12, dim), **shapes, "norm": (dim,), "output": (12, dim)}
    random = torch.Generator().manual_seed(seed)
    return {f"{n}.weight": (torch.randn(each, generator=random) / 2).to(dtype) for n, each in shapes.items()}


def shares(whole, count, embedding_axis=0):
    def share(name, tensor, rank):
        axis = embedding_axis if name.startswith("tok_") else int(name.endswith(("wo.weight", "w2.weight")))
        return (tensor.chunk(count, axis)[rank] if tensor.dim() == 2 else tensor).contiguous().clone()

    return [{name: share(name, tensor, rank) for name, tensor in whole.items()} for rank in range(count)]


def save_ranks(folder: Path, states: list[dict], params: dict, **options: object) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"consolidated.{rank:02d}.pth" for rank in range(len(states))]
    for state, path in zip(states, paths):
        torch.save(state, path, **options)
    (folder / "params.json").write_text(json.dumps(params))
    return [*paths, folder / "params.json"]


def write(folder: Path) -> list[Path]:
    few = {name: each for name, each in whole_model().items() if "layers.1" not in name and "_fo" not in name}
    return save_ranks(folder / "ranks", shares(few, 2), LLAMA_3)
