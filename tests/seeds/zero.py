"""Steps of ZeRO stages 2 and 3. Model files and optimizer files are mutated."""

from pathlib import Path

import torch

from support.zero_files import save_zero

OPEN_FOLDER = True


def write(folder: Path) -> list[Path]:
    tied = torch.arange(15.0).reshape(3, 5)
    state = {"w": tied, "head": tied, "b": torch.ones(3), "fixed": torch.ones(1, 3), "n": torch.zeros(2)}
    steps = [
        save_zero(folder / f"stage{stage}", state, stage, 2, frozen=["fixed"], buffers=["n"], gap=stage % 3)
        for stage in (2, 3)
    ]
    return [path for step in steps for path in sorted(step.iterdir())]
