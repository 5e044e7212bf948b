"""Folders that DeepSpeed's ZeRO wrote, in which each rank saved a slice of the flattened float32 weights."""

from ckptio._formats.base import RankFormat
from ckptio._formats.zero.files import RANK_FILE, WHOLE_MODEL, model_file, optimizer_file


class Zero(RankFormat):
    name = "zero"
    rank_pattern = RANK_FILE.pattern
    whole_name = WHOLE_MODEL
    pointer = "latest"
    signs = ("latest", WHOLE_MODEL, model_file(0), optimizer_file("", 0), optimizer_file("bf16_", 0))


FORMAT = Zero()
