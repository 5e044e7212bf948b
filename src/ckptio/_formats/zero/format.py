"""Which files make up a ZeRO checkpoint. The reader is imported when a folder needs it."""

import re

from ckptio._formats.base import Contents, RankFormat
from ckptio._model.blobs import Folder
from ckptio._model.limits import Limits

WHOLE_MODEL = "mp_rank_00_model_states.pt"
"""Stages 1 and 2 save this one model file, and stage 3 saves one for each rank."""
RANK_FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_\d+_)?mp_rank_(\d+)_(?:model|optim)_states\.pt")


def model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{WHOLE_MODEL}"


def optimizer_file(prefix: str, rank: int) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


class Zero(RankFormat):
    name = "zero"
    rank_pattern = r"zero_pp_rank_\d+_mp_rank_\d+_model_states\.pt"
    whole_name = WHOLE_MODEL
    pointer = "latest"
    signs = ("latest", WHOLE_MODEL, model_file(0))

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        if folder.names is not None and not any(map(RANK_FILE.fullmatch, folder.names)):
            return None
        from ckptio._formats.zero.reader import read

        return read(folder, limits)


FORMAT = Zero()
