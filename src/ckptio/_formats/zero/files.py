"""Which files make up a ZeRO checkpoint."""

import re

WHOLE_MODEL = "mp_rank_00_model_states.pt"
"""Stages 1 and 2 save this one model file, and stage 3 saves one for each rank."""
RANK_FILE = re.compile(r"(?:(?:bf16_)?zero_pp_rank_\d+_)?mp_rank_(\d+)_(?:model|optim)_states\.pt")


def model_file(rank: int) -> str:
    return f"zero_pp_rank_{rank}_{WHOLE_MODEL}"


def optimizer_file(prefix: str, rank: int) -> str:
    return f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
