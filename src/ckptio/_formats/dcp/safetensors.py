"""The safetensors variant: no `.metadata`, and each file says where its chunks belong."""

import re
from collections.abc import Sequence

from ckptio._core.blobs import Folder, Source
from ckptio._core.errors import FormatError, error_prefix, quote
from ckptio._core.json import parse_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Tile
from ckptio._formats import safetensors
from ckptio._formats.base import Contents, Metadata, checked_size
from ckptio._formats.diagnose import explain
from ckptio._formats.torch.dtypes import in_elements
from ckptio._formats.torch.storages import is_count
from ckptio._ops.tiling import assemble

_OFFSETS_KEY = "DCP_SHARDING_INFO"
_RANK = re.compile(r"shard-(\d{1,9})-model-")


def read_ranks(folder: Folder, sources: Sequence[Source], limits: Limits) -> Contents:
    ranks = {int(rank) for source in sources for rank in _RANK.findall(source.url)[-1:]}
    missing = next(rank for rank in range(1, len(ranks) + 2) if rank not in ranks)
    if missing <= len(ranks):
        raise FormatError(
            f"the folder has no shard-{missing:05}-* files, though it has later ranks'. Copy them"
        )
    chunks: dict[str, list[Tile]] = {}
    values = {}
    for tiles, metadata in folder.map(lambda source: _read_rank(source, limits), sources):
        values.update({key: value for key, value in metadata.values.items() if not key.startswith("DCP_")})
        for name, tile in tiles.items():
            chunks.setdefault(name, []).append(tile)
        limits.check("max_tensors", len(chunks), "the number of tensors")
    tensors = {name: _whole(name, tiles, limits) for name, tiles in chunks.items()}
    return Contents(tensors, Metadata(values, "dcp"))


def _read_rank(source: Source, limits: Limits) -> tuple[dict[str, Tile], Metadata]:
    with error_prefix(source.url):
        if not safetensors.FORMAT.sniff(source):
            raise explain(source, safetensors.FORMAT.name)
        contents = safetensors.FORMAT.read(source, limits)
        text = contents.metadata.values.get(_OFFSETS_KEY)
        if not isinstance(text, str):
            raise FormatError(
                f"it is named as a rank's file but has no {_OFFSETS_KEY}. Open it by its own name"
            )
        offsets, tiles = parse_object(text, limits), {}
        for name, node in contents.tensors.items():
            match offsets.get(name):
                case {"saved_offsets": list(at)} if len(at) == len(node.shape) and all(map(is_count, at)):
                    tiles[name] = Tile(in_elements(node.dtype, tuple(at), scalar=0), node)
                case _:
                    raise FormatError(f"its {_OFFSETS_KEY} does not say where tensor {quote(name)} belongs")
    return tiles, contents.metadata


def _whole(name: str, tiles: list[Tile], limits: Limits) -> Node:
    """Assemble a tensor. Its shape is not recorded, so it is the furthest that any chunk reaches."""
    ends = ([start + extent for start, extent in zip(tile.origin, tile.node.shape)] for tile in tiles)
    dtype, shape = tiles[0].node.dtype, tuple(map(max, zip(*ends)))
    checked_size(name, dtype, shape, limits)
    return assemble(name, dtype, shape, tiles)
