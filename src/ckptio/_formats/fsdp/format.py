"""Which files make up an FSDP checkpoint. The reader is imported when a folder needs it."""

import re

from ckptio._formats.base import Contents, RankFormat
from ckptio._model.blobs import Folder
from ckptio._model.limits import Limits

RANK_FILE = re.compile(r"model_world_size_([1-9]\d{0,8})_rank_\d+\.pt")
SETTINGS = "fsdp_config.json"


def rank_file(world: int, rank: int) -> str:
    return f"model_world_size_{world}_rank_{rank}.pt"


class Fsdp(RankFormat):
    name = "fsdp"
    rank_pattern = RANK_FILE.pattern
    whole_name = rank_file(1, 0)
    companions = "huggingface"
    signs = (SETTINGS, "huggingface/config.json")

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        if folder.names is not None and not any(map(RANK_FILE.fullmatch, folder.names)):
            return None
        from ckptio._formats.fsdp.reader import read

        return read(folder, limits)


FORMAT = Fsdp()
