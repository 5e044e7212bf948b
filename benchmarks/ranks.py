"""Whole processes: joining ZeRO-3 ranks, beside DeepSpeed's own script if `pip install deepspeed` was run.

DeepSpeed is in no extra, because accelerate imports it wherever it is installed, and so would the tests.
"""

import compileall
import os
import resource
import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

from safetensors.torch import load_file

import ckptio
from benchmarks import models, torch_convert
from benchmarks.harness import Row, Usage, main, process, race, touch_free_memory
from tests.support.values import load_shards
from tests.support.zero_files import save_zero

_WORLD = 4
_BLOCK = 512


def _saved_run(data: Path, tiny: bool) -> Path:
    run, unfinished = data / "zero3", data / "zero3.partial"
    if not run.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        save_zero(unfinished, load_file(models.model(data, "f32-2GB", ".safetensors", tiny)), 3, _WORLD)
        unfinished.rename(run)
    return run


def _contenders(run: Path, out: Path) -> dict[str, Callable[[], Usage]]:
    """Neither flushes what it writes."""
    size = torch_convert.SHARD_BYTES
    ours = (sys.executable, "-m", "ckptio", "convert", run, out, "--max-shard-size", size, "--no-fsync")
    contenders = {"ckptio": partial(process, *ours)}
    if (deepspeed := find_spec("deepspeed")) and deepspeed.origin:
        script = Path(deepspeed.origin).parent / "utils/zero_to_fp32.py"
        flags = ("--safe_serialization", "--max_shard_size", f"{size // 10**6}MB")
        command = (sys.executable, "-P", script, run, out, *flags)
        contenders["zero_to_fp32"] = partial(process, *command, env={"DS_ACCELERATOR": "cpu"})
    else:
        print("ranks: deepspeed is not installed, so ckptio runs alone", file=sys.stderr)
    return contenders


def _from_disk(files: list[Path], contender: Callable[[], Usage]) -> int:
    """The bytes that the disk gives. A process that maps its files makes no reads that could be counted."""
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock
    contender()
    return (resource.getrusage(resource.RUSAGE_CHILDREN).ru_inblock - before) * _BLOCK


def run(data: Path, tiny: bool) -> list[Row]:
    compileall.compile_dir(Path(ckptio.__file__).parent, quiet=1)
    saved, out = _saved_run(data, tiny), data / "joined"
    files, contenders = sorted(saved.glob("*/*.pt")), _contenders(saved, out)

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        touch_free_memory(1 if tiny else 3 << 30)

    rows = race(
        f"2 GB of ZeRO-3 weights from {_WORLD} ranks to shards (process)",
        contenders,
        lambda *_: models.digest(load_shards(out)),
        rounds=1 if tiny else 3,
        before=clear,
    )
    total = sum(path.stat().st_size for path in files)
    for row in rows:
        clear()
        read = _from_disk(files, contenders[row.contender])
        row.note = f"reads {read / 1e9:.2f} GB of {total / 1e9:.2f} GB, with a cold cache"
    clear()
    return rows


if __name__ == "__main__":
    main(run)
