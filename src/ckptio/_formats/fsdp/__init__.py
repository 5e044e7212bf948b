"""Folders in which each rank of an FSDP run saved its own state dict with `torch.save`, as verl does."""

from ckptio._core.blobs import Folder
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents, RankFormat
from ckptio._formats.fsdp.files import RANK_FILE, SETTINGS


class Fsdp(RankFormat):
    name = "fsdp"
    rank_pattern = RANK_FILE.pattern
    companions = "huggingface"
    signs = (SETTINGS, "huggingface/config.json")

    def read_folder(self, folder: Folder, limits: Limits) -> Contents | None:
        if folder.names is not None and not any(map(RANK_FILE.fullmatch, folder.names)):
            return None
        from ckptio._formats.fsdp.reader import read

        return read(folder, limits)


FORMAT = Fsdp()
