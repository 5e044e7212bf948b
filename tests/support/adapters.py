"""Adapters that real PEFT makes, with random values in place of training."""

import peft
import torch


def trained(model, folder, *, saves_embeddings="auto", **settings):
    """PEFT's model, and the folder that it was saved to."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]} | settings)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += torch.randn_like(parameter) / 10
    model.save_pretrained(folder, save_embedding_layers=saves_embeddings)
    return model.eval(), folder
