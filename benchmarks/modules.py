"""Loading a local file into a torch module."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ckptio
from benchmarks import models
from benchmarks.harness import Row, main, process, race, touch_free_memory

_LOADERS: dict[str, Callable[[Path, torch.nn.Module], object]] = {
    "ckptio": lambda path, module: ckptio.open(path).load_into(module),
    "load_state_dict(load_file(…))": lambda path, module: module.load_state_dict(load_file(path)),
    "load_state_dict(load_file(…)), pread": lambda path, module: module.load_state_dict(
        load_file(path, backend="pread")
    ),
}


def _module_for(path: Path, dtype: torch.dtype, device: str = "cpu") -> torch.nn.Module:
    root = torch.nn.Module()
    with safe_open(path, "pt") as file:
        for name in file.offset_keys():
            *parents, last = name.split(".")
            module = root
            for parent in parents:
                if not hasattr(module, parent):
                    module.add_module(parent, torch.nn.Module())
                module = getattr(module, parent)
            values = torch.zeros(file.get_slice(name).get_shape(), dtype=dtype, device=device)
            module.register_parameter(last, torch.nn.Parameter(values))
    return root


def load_once(contender: str, path: str) -> None:
    """For a process of its own, whose peak memory is measured."""
    _LOADERS[contender](Path(path), _module_for(Path(path), torch.bfloat16))


def _into_existing(job: str, path: Path, dtype: torch.dtype, rounds: int) -> list[Row]:
    module = _module_for(path, dtype)

    def clear() -> None:
        for values in module.state_dict().values():
            values.zero_()
        touch_free_memory(path.stat().st_size * 3 // 2)

    contenders = {name: partial(load, path, module) for name, load in _LOADERS.items()}
    return race(job, contenders, lambda *_: models.digest(module.state_dict()), rounds=rounds, before=clear)


def _into_meta(job: str, path: Path, rounds: int) -> list[Row]:
    """Each ends with memory of its own, as `assign=True` over a mapped file would not."""

    def filled(name: str) -> torch.nn.Module:
        module = _module_for(path, torch.bfloat16, "meta")
        _LOADERS[name](path, module if name == "ckptio" else module.to_empty(device="cpu"))
        return module

    return race(
        job,
        {name: partial(filled, name) for name in _LOADERS},
        lambda _, module: models.digest(module.state_dict()),
        rounds=rounds,
        before=partial(touch_free_memory, path.stat().st_size * 5 // 2),
    )


def run(data: Path, tiny: bool) -> list[Row]:
    path, rounds = models.model(data, "bf16-2GB", ".safetensors", tiny), 1 if tiny else 3
    rows = _into_existing("Load 2 GB into a module, warm", path, torch.bfloat16, rounds)
    program = "import sys, benchmarks.modules as m; m.load_once(*sys.argv[1:])"
    for row in rows:
        row.peak = process(sys.executable, "-c", program, row.contender, path).peak
    return [
        *rows,
        *_into_existing("Load 2 GB of bfloat16 into a float32 module, warm", path, torch.float32, rounds),
        *_into_meta("Load 2 GB into a module on the meta device, warm", path, rounds),
    ]


if __name__ == "__main__":
    main(run)
