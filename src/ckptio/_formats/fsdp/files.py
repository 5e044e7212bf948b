"""Which files make up an FSDP checkpoint."""

import re

RANK_FILE = re.compile(r"model_world_size_([1-9]\d{0,8})_rank_\d+\.pt")
SETTINGS = "fsdp_config.json"


def rank_file(world: int, rank: int) -> str:
    return f"model_world_size_{world}_rank_{rank}.pt"
