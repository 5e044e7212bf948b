"""Folders in which Meta's Llama code saved each rank's slice of every matrix, beside params.json."""

from typing import Any

from ckptio._core.nodes import Node
from ckptio._formats.base import RankFormat


def rank_file(rank: int) -> str:
    return f"consolidated.{rank:02d}.pth"


class Meta(RankFormat):
    name = "meta"
    rank_pattern = r"consolidated\.\d{2,}\.pth"
    whole_name = rank_file(0)
    signs = (rank_file(0), rank_file(1))
    settings = "params.json"

    def is_share(self, tensors: dict[str, Node], settings: dict[str, Any]) -> bool:
        from ckptio._formats.meta.params import ranks_in

        return ranks_in(tensors, settings) > 1


FORMAT = Meta()
