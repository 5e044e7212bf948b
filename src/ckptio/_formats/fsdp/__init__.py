"""Folders in which each rank of an FSDP run saved its own state dict with `torch.save`, as verl does."""

from ckptio._formats.base import RankFormat
from ckptio._formats.fsdp.files import RANK_FILE, SETTINGS


class Fsdp(RankFormat):
    name = "fsdp"
    rank_pattern = RANK_FILE.pattern
    companions = "huggingface"
    adapter = "lora_adapter"
    signs = (SETTINGS, "huggingface/config.json")


FORMAT = Fsdp()
