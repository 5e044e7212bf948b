"""Each scheme's rate on one matrix in memory, beside its own library where the tests install that."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import ckptio
from benchmarks.harness import Row, main, race

Tensors = dict[str, torch.Tensor]
_MODULE = "layers.0.mlp.up_proj."
_WRITTEN = {
    "fp8": ("FP8_DYNAMIC", "float-quantized"),
    "fp8-block": ("FP8_BLOCK", "float-quantized"),
    "int8": ("W8A16", "pack-quantized"),
    "int4": ("W4A16", "pack-quantized"),
}


def _compress(weight: torch.Tensor, scheme: Any, compressor: Any) -> Tensors:
    rows, columns = scheme.weights.block_structure or (1, scheme.weights.group_size or weight.shape[1])
    blocks = weight.view(len(weight) // rows, rows, -1, columns)
    scale, _ = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), scheme.weights)
    return dict(compressor.compress({"weight": weight, "weight_scale": scale}, scheme))


def _dense(tensors: Tensors, settings: dict[str, Any]) -> Callable[[], torch.Tensor]:
    model = ckptio.Checkpoint(
        {_MODULE + k: v for k, v in tensors.items()}, config={"quantization_config": settings}
    )
    return lambda: next(iter(model.dequantize("bfloat16").to_torch().values()))


def _others(size: int) -> dict[str, tuple[Tensors, dict[str, Any]]]:
    """Random codes, in the layouts that ckptio reads but does not write."""

    def codes(dtype: torch.dtype, *shape: int) -> torch.Tensor:
        return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)

    groups, words = size // 128, size // 8
    scales = {"scales": torch.rand(groups, size).half(), "qzeros": codes(torch.int32, groups, words)}
    state = f'{{"shape": [{size}, {size}], "blocksize": 64}}'.encode()
    pairs, per_16 = codes(torch.uint8, size, size // 2), torch.rand(size, size // 16).to(torch.float8_e4m3fn)
    return {
        "GPTQ, act order": (
            scales
            | {"qweight": codes(torch.int32, words, size), "g_idx": (torch.randperm(size) // 128).int()},
            {"quant_method": "gptq", "bits": 4, "group_size": 128},
        ),
        "AWQ": (
            scales | {"qweight": codes(torch.int32, size, words)},
            {"quant_method": "awq", "bits": 4, "group_size": 128},
        ),
        "bitsandbytes NF4": (
            {
                "weight": pairs.view(-1, 1),
                "weight.absmax": torch.rand(size * size // 64),
                "weight.quant_map": torch.linspace(-1, 1, 16),
                "weight.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
            },
            {"quant_method": "bitsandbytes"},
        ),
        "bitsandbytes int8": (
            {"weight": codes(torch.int8, size, size), "SCB": torch.rand(size)},
            {"quant_method": "bitsandbytes"},
        ),
        "NVFP4": (
            {"weight": pairs, "weight_scale": per_16, "weight_scale_2": torch.tensor(0.5)},
            {"quant_method": "modelopt", "quant_algo": "NVFP4"},
        ),
        "MLX, 4 bits": (
            {"weight": codes(torch.uint32, size, words)}
            | {k: torch.rand(size, size // 64).bfloat16() for k in ("scales", "biases")},
            {"bits": 4, "group_size": 64},
        ),
        "gpt-oss MXFP4": (
            {
                "e_blocks": pairs.view(1, size, -1, 16),
                "e_scales": torch.randint(120, 130, (1, size, size // 32), dtype=torch.uint8),
            },
            {"quant_method": "mxfp4"},
        ),
    }


def run(data: Path, tiny: bool) -> list[Row]:
    torch.manual_seed(0)
    size, rows = 256 if tiny else 4096, []
    weight = (torch.randn(size, size) / 50).bfloat16()
    model = ckptio.Checkpoint({f"{_MODULE}weight": weight})

    def timed(job: str, contenders: dict[str, Callable[[], Any]], *, alike: bool = True) -> None:
        def digest(_: str, result: Any) -> object:
            return hash(result.contiguous().view(torch.uint8).numpy().tobytes()) if alike else None

        for row in race(f"{job}, {size} × {size}", contenders, digest, rounds=1 if tiny else 5):
            row.note = f"{size * size / row.seconds / 1e9:.2f} G elements a second"
            rows.append(row)

    for name, (preset, format) in _WRITTEN.items():
        scheme, compressor = (
            preset_name_to_scheme(preset, ["Linear"]),
            BaseCompressor.get_value_from_registry(format),
        )
        theirs = partial(_compress, weight, scheme, compressor)
        # The two round differently, so their codes are compared in the tests, by their error.
        timed(
            f"Quantise to {name}",
            {"ckptio": model.quantize(name).to_torch, "compressed-tensors": theirs},
            alike=False,
        )
        stored = theirs()
        settings = {
            "quant_method": "compressed-tensors",
            "format": format,
            "config_groups": {"all": scheme.model_dump(mode="json")},
        }
        decompress = partial(compressor.decompress, stored, scheme)
        timed(
            f"Dequantise {name}",
            {"ckptio": _dense(stored, settings), "compressed-tensors": lambda d=decompress: d()["weight"]},
        )
    for name, (tensors, settings) in _others(size).items():
        peer = (
            {"transformers": partial(convert_moe_packed_tensors, *tensors.values())} if "oss" in name else {}
        )
        timed(f"Dequantise {name}", {"ckptio": _dense(tensors, settings), **peer})
    return rows


if __name__ == "__main__":
    main(run)
