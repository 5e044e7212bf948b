"""Everyday jobs that compute: on each of many small tensors, on all of them together, and on large ones."""

import itertools
import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open, torch as safetensors_torch
from safetensors.numpy import load_file, save_file

import ckptio
from benchmarks.everyday import Draw, Job, close, identical

_NUMPY, _TORCH = "safetensors + numpy", "safetensors + torch"
Arrays = dict[str, np.ndarray]


def _spelled(shape: tuple[int, ...]) -> str:
    return " × ".join(f"{extent:,}" for extent in shape)


def _small(draw: Draw, count: int, shape: tuple[int, int]) -> Arrays:
    return {f"model.layers.{n}.mlp.up_proj.weight": each for n, each in enumerate(draw.values(count, *shape))}


def _for_each(function: Callable[..., Any], *paths: Path) -> list[Any]:
    opened = [ckptio.open(path) for path in paths]
    return [function(*(each[name] for each in opened)) for name in sorted(opened[0])]


def _for_each_array(function: Callable[..., Any], *paths: Path) -> list[Any]:
    opened = [safe_open(path, "numpy") for path in paths]
    return [function(*(each.get_tensor(name) for each in opened)) for name in sorted(opened[0].keys())]


def _stats_by_hand(array: np.ndarray) -> list[float]:
    finite = array[np.isfinite(array)]
    counts = (array == 0).sum(), np.isnan(array).sum()
    return [finite.min(), finite.max(), finite.mean(), finite.std(), np.linalg.norm(finite), *counts]


def _stats(tensor: ckptio.Tensor) -> list[float]:
    row = tensor.stats()
    return [row[key] for key in ("min", "max", "mean", "std", "l2", "zeros", "nans")]


def _loops(what: str, a: Path, b: Path) -> Iterator[Job]:
    for name, ours, theirs, paths in [
        ("`t.norm()`", lambda t: t.norm(), np.linalg.norm, [a]),
        ("`np.mean(t)`", np.mean, np.mean, [a]),
        ("`abs(t).max()`", lambda t: abs(t).max(), lambda t: abs(t).max(), [a]),
        ("`(a - b).norm()`", lambda a, b: (a - b).norm(), lambda a, b: np.linalg.norm(a - b), [a, b]),
        ("`t.stats()`", _stats, _stats_by_hand, [a]),
    ]:
        loops = partial(_for_each, ours, *paths), partial(_for_each_array, theirs, *paths)
        yield Job(f"{name} for each of {what}", 0.1, loops[0], _NUMPY, loops[1], close)


def _int8_by_hand(arrays: Arrays) -> Arrays:
    result = {}
    for name, weight in arrays.items():
        scale = abs(weight).max(1, keepdims=True) / np.float32(127.5)
        codes = (np.rint(weight / scale).clip(-128, 127) + 128).astype(np.uint8)
        result[f"{name}_packed"], result[f"{name}_scale"] = codes.view(np.int32), scale
        result[f"{name}_shape"] = np.array(weight.shape)
    return result


def _dense_by_hand(arrays: Arrays) -> Arrays:
    names = (name.removesuffix("_packed") for name in arrays if name.endswith("_packed"))
    return {
        name: (arrays[f"{name}_packed"].view(np.uint8).astype(np.float32) - 128) * arrays[f"{name}_scale"]
        for name in names
    }


def _factor_name(weight: str, side: str) -> str:
    return f"base_model.model.{weight.removesuffix('.weight')}.lora_{side}.weight"


def _adapter(draw: Draw, weights: Arrays, rank: int) -> Path:
    factors = {}
    for name, weight in weights.items():
        factors[_factor_name(name, "A")] = draw.values(rank, weight.shape[1])
        factors[_factor_name(name, "B")] = draw.values(len(weight), rank)
    path = draw.saved("adapter/adapter_model", factors)
    settings = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank}
    path.with_name("adapter_config.json").write_text(json.dumps(settings))
    return path


def _merged_by_hand(arrays: Arrays, factors: Arrays) -> Arrays:
    return {
        name: weight + factors[_factor_name(name, "B")] @ factors[_factor_name(name, "A")] * 2
        for name, weight in arrays.items()
    }


def _mean_by_hand(a: Arrays, b: Arrays) -> Arrays:
    return {name: (each + b[name]) / 2 for name, each in a.items()}


def _diff_by_hand(a: Arrays, b: Arrays) -> Arrays:
    rows = []
    for name in sorted(a):
        x, y = a[name].ravel(), b[name].ravel()
        if np.array_equal(x, y):
            rows.append((0, 0, 1, 0))
            continue
        gaps, norm = abs(x - y), np.linalg.norm(x)
        cosine = x @ y / norm / np.linalg.norm(y)
        rows.append((gaps.max(), np.linalg.norm(gaps) / norm, cosine, np.count_nonzero(gaps)))
    return dict(zip(("max_abs", "rel_l2", "cosine", "differing"), np.array(rows).T))


def _same_diff(table: Any, columns: Arrays) -> bool:
    return close({name: table.sort_by("name")[name].to_numpy() for name in columns}, columns)


def _same_files(ours: Path, theirs: Path) -> bool:
    return identical(load_file(ours), load_file(theirs))


def _whole_models(draw: Draw, what: str, weights: Arrays, a: Path, b: Path) -> Iterator[Job]:
    unused = (draw.folder / f"output-{number}.safetensors" for number in itertools.count())
    int8, adapter, copy = draw.folder / "int8", _adapter(draw, weights, 4), draw.saved("copy", weights)
    ckptio.convert(ckptio.open(a).replace(config={"dtype": "float32"}), int8, quantize="int8")

    def converted(source: ckptio.Checkpoint) -> Path:
        ckptio.convert(source, path := next(unused), fsync=False)
        return path

    def saved(arrays: Arrays) -> Path:
        save_file(arrays, path := next(unused))
        return path

    yield Job(
        f"Save {what} from numpy",
        0.22,
        lambda: converted(ckptio.Checkpoint(weights)),
        "safetensors",
        lambda: saved(weights),
        _same_files,
    )
    yield Job(
        f"Average two models of {what}, to a file",
        0.18,
        lambda: converted(ckptio.average([a, b])),
        _NUMPY,
        lambda: saved(_mean_by_hand(load_file(a), load_file(b))),
        _same_files,
    )
    yield Job(
        f"Cast {what} to float16",
        0.18,
        lambda: ckptio.open(a).cast("float16").to_numpy(),
        _NUMPY,
        lambda: {name: each.astype(np.float16) for name, each in load_file(a).items()},
    )
    yield Job(
        f"Quantise {what} to int8",
        0.18,
        lambda: ckptio.open(a).quantize("int8").stored.to_numpy(),
        _NUMPY,
        lambda: _int8_by_hand(load_file(a)),
    )
    yield Job(
        f"Dequantise {what} from int8",
        0.18,
        lambda: ckptio.open(int8).dequantize().to_numpy(),
        _NUMPY,
        lambda: _dense_by_hand(load_file(int8 / "model.safetensors")),
    )
    yield Job(
        f"Merge a rank-4 adapter into {what}",
        0.18,
        lambda: ckptio.open(a).merge_adapter(adapter.parent).to_numpy(),
        _NUMPY,
        lambda: _merged_by_hand(load_file(a), load_file(adapter)),
        close,
    )
    for how, other in {"equal": copy, "changed": b}.items():
        yield Job(
            f"`diff` of {what}, {how}",
            0.8,
            partial(ckptio.diff, a, other),
            _NUMPY,
            lambda other=other: _diff_by_hand(load_file(a), load_file(other)),
            _same_diff,
        )


def _on_tensor(function: Callable[[Any], Any], path: Path) -> Any:
    return np.asarray(function(ckptio.open(path)["w"]))


def _products(draw: Draw) -> Iterator[Job]:
    shape = draw.size(20_000, 32_000), draw.size(768, 1280, 64, tiny=1)
    path = draw.saved("embedding", {"w": draw.values(*shape)})
    for name, product in {
        "e @ e[5:6].T": lambda e: e @ e[5:6].T,
        "e[:8] @ e.T": lambda e: e[:8] @ e.T,
        "e[:, :1].T @ e": lambda e: e[:, :1].T @ e,
    }.items():
        ours = partial(_on_tensor, product, path)
        theirs = partial(lambda product: product(load_file(path)["w"]), product)
        yield Job(f"`{name}` of {_spelled(shape)}", 0.4, ours, _NUMPY, theirs, close)


def _reductions(draw: Draw) -> Iterator[Job]:
    channels, short = draw.size(1500, 2000), draw.size(3, 8)
    cases = {
        (draw.size(3000, 5000), draw.size(6000, 8000)): [("sum", 0), ("norm", 1), ("max", 1)],
        (draw.size(24_000_000, 32_000_000, tiny=99) // short, short): [("sum", 0), ("max", 1), ("std", 1)],
        (channels, channels, 3, 3): [("norm", (1, 2, 3)), ("max", (2, 3)), ("mean", (0, 1))],
        (draw.size(8, 16), draw.size(1_500_000, 2_000_000)): [("sum", 0)],
    }
    in_torch = {
        "max": torch.amax,
        "norm": partial(torch.linalg.vector_norm, ord=2),
        "std": partial(torch.std, correction=0),
    }

    def mapped(reduction: str, axis: Any, path: Path) -> np.ndarray:
        function = in_torch.get(reduction) or getattr(torch, reduction)
        return function(safetensors_torch.load_file(path)["w"], dim=axis).numpy()

    for shape, reductions in cases.items():
        path = draw.saved("large", {"w": draw.values(*shape)})
        for name, axis in reductions:
            ours = partial(_on_tensor, lambda t, name=name, axis=axis: getattr(t, name)(axis), path)
            theirs = partial(mapped, name, axis, path)
            yield Job(f"`t.{name}({axis})` of {_spelled(shape)}", 0.1, ours, _TORCH, theirs, close)


def _operations(draw: Draw) -> Iterator[Job]:
    shape = draw.size(20_000, 32_000), draw.size(768, 1280, 64, tiny=1)
    path = draw.saved("operand", {"w": draw.values(*shape)})
    cases: dict[str, tuple[Callable[[Any], Any], Callable[[Any], Any] | None]] = {
        "where(abs(t) < 0.01, 0, t)": (
            lambda t: ckptio.where(abs(t) < 0.01, 0, t),
            lambda t: np.where(abs(t) < 0.01, 0, t),
        ),
        "t.map_rows(np.sort)": (lambda t: t.map_rows(np.sort), np.sort),
        "t.topk(10)": (
            lambda t: t.topk(10).values,
            lambda t: np.sort(np.partition(t, -10, None)[-10:])[::-1],
        ),
        "t - t.mean(1, keepdims=True)": (lambda t: t - t.mean(1, keepdims=True), None),
        "t.clip(0, 0.03) ** 2": (lambda t: t.clip(-1, 1) ** 2, None),
        "t.argmax(1)": (lambda t: t.argmax(1), None),
        "t @ t[5]": (lambda t: t @ t[5], None),
    }
    for name, (lazy, plain) in cases.items():
        theirs = partial(lambda function: function(load_file(path)["w"]), plain or lazy)
        yield Job(
            f"`{name}` of {_spelled(shape)}", 0.4, partial(_on_tensor, lazy, path), _NUMPY, theirs, close
        )


def jobs(draw: Draw) -> Iterator[Job]:
    count, shape = draw.size(1500, 3000), (draw.size(16, 48, 8), draw.size(16, 48, 8))
    what, weights = f"{count:,} tensors of {_spelled(shape)}", _small(draw, count, shape)
    a, b = draw.saved("a", weights), draw.saved("b", _small(draw, count, shape))
    yield from _loops(what, a, b)
    yield from _whole_models(draw, what, weights, a, b)
    yield from _products(draw)
    yield from _reductions(draw)
    yield from _operations(draw)
