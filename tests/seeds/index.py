"""The JSON that leads to weights: a set's index, and a pipeline's list of components."""

import json
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

OPEN_FOLDER = True


def save_set(folder: Path, arrays: dict) -> Path:
    """One shard for each array. Returns the index."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {name: f"model-{n:05}-of-{len(arrays):05}.safetensors" for n, name in enumerate(arrays, 1)}
    for name, file in files.items():
        save_file({name: arrays[name]}, folder / file, {"format": "pt"})
    metadata = {"total_size": sum(array.nbytes for array in arrays.values())}
    index = folder / "model.safetensors.index.json"
    index.write_text(json.dumps({"metadata": metadata, "weight_map": files}, indent=2))
    return index


def write(folder: Path) -> list[Path]:
    index = save_set(folder / "unet", {"a": np.ones(2, "f4"), "b": np.zeros((1, 2), "i2")})
    components = {"unet": ["diffusers", "UNet"], "scheduler": ["diffusers", "DDIM"], "checker": [None, None]}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "Pipeline", **components}))
    return [index, folder / "model_index.json"]
