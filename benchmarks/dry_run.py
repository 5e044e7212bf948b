"""Planning, estimating and deciding the dequantising of a model as large as DeepSeek-V3, in sparse files."""

import json
import warnings
from math import prod
from pathlib import Path
from tempfile import TemporaryDirectory

import ckptio
from benchmarks.harness import Row, main, race

_WIDTH, _INNER, _BLOCK = 7168, 2048, 128
_SHAPES = {"down": (_WIDTH, _INNER), "gate": (_INNER, _WIDTH), "up": (_INNER, _WIDTH)}


def _layer(path: Path, layer: int, experts: int) -> list[str]:
    """Write one layer's header, and leave a hole for its data."""
    weights = {
        f"model.layers.{layer}.mlp.experts.{expert}.{name}_proj.weight": shape
        for expert in range(experts)
        for name, shape in _SHAPES.items()
    }
    scales = [
        (f"{name}_scale_inv", "F32", 4, [n // _BLOCK for n in shape]) for name, shape in weights.items()
    ]
    header, end = {}, 0
    for name, dtype, size, shape in [
        *scales,
        *((name, "F8_E4M3", 1, shape) for name, shape in weights.items()),
    ]:
        header[name] = {
            "dtype": dtype,
            "shape": shape,
            "data_offsets": [end, end := end + size * prod(shape)],
        }
    text = json.dumps(header).encode()
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
    return list(header)


def _repo(folder: Path, layers: int, experts: int) -> int:
    files = {layer: f"model-{layer + 1:05}-of-{layers:05}.safetensors" for layer in range(layers)}
    where = {name: file for layer, file in files.items() for name in _layer(folder / file, layer, experts)}
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": where}))
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [_BLOCK] * 2}
    (folder / "config.json").write_text(json.dumps({"dtype": "bfloat16", "quantization_config": settings}))
    return len(where)


def run(data: Path, tiny: bool) -> list[Row]:
    with TemporaryDirectory(dir=data) as source, warnings.catch_warnings(action="ignore"):
        count = _repo(Path(source), *((2, 4) if tiny else (60, 256)))

        def planned() -> ckptio.Plan:
            return ckptio.plan(source, data / "never-written", dequantize=True)

        def estimated() -> ckptio.Plan:
            if not (plan := planned()).estimate.reads:
                raise AssertionError("the estimate has no reads")
            return plan

        contenders = {
            "ckptio, planning": planned,
            "ckptio, with the estimate": estimated,
            "ckptio, the whole dry run": lambda: estimated().run(dry_run=True),
        }
        return race(
            f"Plan to dequantise {count:,} tensors", contenders, lambda *_: None, rounds=1 if tiny else 2
        )


if __name__ == "__main__":
    main(run)
