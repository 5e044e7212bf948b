"""Whole processes: arithmetic on two 2 GB models, and pruning one with `map`."""

import compileall
import os
import shutil
import sys
from functools import partial
from pathlib import Path

import ckptio
from benchmarks import models, torch_convert, torch_edit
from benchmarks.harness import Row, main, process, race, touch_free_memory
from tests.support.values import load_shards

_PROGRAM = """
import sys, ckptio
base, tuned = map(ckptio.open, sys.argv[2:])
ckptio.convert({}, sys.argv[1], max_shard_size={!r}, fsync=False)
"""
_JOBS = {
    "Compute base + 0.5 * (tuned - base) on 2 GB": (
        '(base + 0.5 * (tuned - base)).cast("bfloat16")',
        "interpolate",
    ),
    "Prune the MLPs of 2 GB": ('base.map(lambda t: ckptio.where(abs(t) < 0.01, 0, t), "*.mlp.*")', "prune"),
}
_TARGET, _MOST_BYTES = 3, 300e6


def run(data: Path, tiny: bool) -> list[Row]:
    compileall.compile_dir(Path(ckptio.__file__).parent, quiet=1)
    model = ckptio.open(models.model(data, "bf16-2GB", ".safetensors", tiny)).replace(
        config={"dtype": "bfloat16"}
    )
    base, tuned, out = (data / "whole-models" / name for name in ("base", "tuned", "out"))
    for each, folder in (model, base), ((model * 1.5).cast("bfloat16"), tuned):
        ckptio.convert(each, folder, max_shard_size=torch_convert.SHARD_BYTES, overwrite=True)

    def clear() -> None:
        shutil.rmtree(out, ignore_errors=True)
        os.sync()
        touch_free_memory(1 if tiny else 3 << 30)

    rows = []
    for job, (expression, edit) in _JOBS.items():
        program = _PROGRAM.format(expression, torch_convert.SHARD_BYTES)
        script = torch_edit.__file__, edit, base, out, *([tuned] if edit == "interpolate" else [])
        contenders = {
            "ckptio": partial(process, sys.executable, "-c", program, out, base, tuned),
            "torch, a shard at a time": partial(process, sys.executable, "-P", *script),
        }
        ours, theirs = race(
            f"{job} (process)",
            contenders,
            lambda *_: models.digest(load_shards(out)),
            rounds=1 if tiny else 3,
            before=clear,
        )
        theirs.target = _TARGET
        ours.note = f"over {_MOST_BYTES / 1e6:.0f} MB" if (ours.peak or 0) > _MOST_BYTES else ""
        rows += [ours, theirs]
    shutil.rmtree(data / "whole-models")
    return rows


if __name__ == "__main__":
    main(run)
