"""Tiny random models, and repos of them as transformers saves them. Only `lay_out` suits light tests."""

import json

import torch
from safetensors.torch import save_file

TOKENS = torch.tensor([[5, 17, 42, 8, 23, 1]])


def tiny(model_type="llama", *, width=32, dtype=torch.float32, seed=0, **settings):
    import transformers

    torch.manual_seed(seed)
    sizes = {"vocab_size": 64, "hidden_size": width, "intermediate_size": 2 * width, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(model_type, **sizes | heads | settings)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def saved(model, folder, **options):
    model.save_pretrained(folder, **options)
    return folder


def loaded(folder, kind=None, **options):
    """It must find every tensor that it wants, and no other."""
    from transformers import AutoModelForCausalLM

    model, info = (kind or AutoModelForCausalLM).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(info.values())
    return model.eval()


def logits(model):
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(TOKENS, **extra).logits


def outputs(model):
    """The logits in float32, or a base model's hidden states."""
    extra = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        return model(input_ids=TOKENS, use_cache=False, **extra)[0].float()


def lay_out(folder, files):
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str):
            path.write_text(content)
        elif name.endswith(".json"):
            path.write_text(json.dumps(content))
        else:
            (save_file if name.endswith(".safetensors") else torch.save)(content, path)
    return folder
