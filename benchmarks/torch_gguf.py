"""A Llama repo to GGUF with torch and the gguf package: `torch_gguf.py SOURCE DEST bf16|q8_0`.

It is the plain way, which holds the whole output in memory. It imports no transformers, and writes only
the tensors and the vocabulary.
"""

import json
import sys
from pathlib import Path

import gguf
import torch
from safetensors import safe_open

if __name__ == "__main__":
    source, kind = Path(sys.argv[1]), gguf.GGMLQuantizationType[sys.argv[3].upper()]
    config, writer = json.loads((source / "config.json").read_text()), gguf.GGUFWriter(sys.argv[2], "llama")
    vocabulary = json.loads((source / "tokenizer.json").read_bytes())["model"]
    writer.add_token_list(sorted(vocabulary["vocab"], key=vocabulary["vocab"].get))
    writer.add_token_merges([" ".join(pair) for pair in vocabulary["merges"]])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    with safe_open(source / "model.safetensors", "pt") as file:
        for name in file.offset_keys():
            weight, name = file.get_tensor(name), names.get_name(name, (".weight",))
            if name.endswith(("attn_q.weight", "attn_k.weight")):
                weight = weight.unflatten(0, (-1, 2, half)).transpose(1, 2).flatten(0, 2)
            if weight.ndim == 1:
                writer.add_tensor(name, weight.float().numpy())
            elif kind.name == "BF16":
                writer.add_tensor(name, weight.view(torch.uint8).numpy(), raw_dtype=kind)
            else:
                writer.add_tensor(name, gguf.quantize(weight.float().numpy(), kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
