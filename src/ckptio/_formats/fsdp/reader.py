"""The ranks' state dicts as one, with each tensor's pieces in their places."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from math import prod

from ckptio._core.blobs import Folder, Source
from ckptio._core.dtypes import Shape
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote, quote_list
from ckptio._core.json import read_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node, Tile
from ckptio._core.notes import noted
from ckptio._formats.base import Contents, Metadata
from ckptio._formats.fsdp.files import RANK_FILE, SETTINGS, rank_file
from ckptio._formats.fsdp.pieces import Rank, RankPiece, Sharding, parallelism_of, rank_in
from ckptio._formats.tally import Tally
from ckptio._formats.torch.ranks import Ranks, not_joined, of_different_runs
from ckptio._formats.torch.storages import is_count
from ckptio._ops.tiling import assemble

_USUAL_WORLDS = (*range(1, 9), 12, *range(16, 65, 8), 96, 128, 256, 512, 1024)
_PARAMETER = re.compile(r"(^|[._])(weight|bias)$")


def read(folder: Folder, limits: Limits) -> Contents | None:
    if (world := _world(folder, limits)) is None:
        return None
    files, ranks = Ranks(folder, limits), list[Rank]()
    pieces = Tally(limits, "max_tensors", "the number of tensors in all the ranks")
    for rank in files.read(partial(rank_file, world), range(world), rank_in):
        ranks.append(rank)
        _check_same_tensors(ranks[0], rank)
        pieces.add(sum(len(each.pieces) or 1 for each in rank.tensors.values()))
    files.refuse_others(filter(RANK_FILE.fullmatch, folder.names or ()))
    first, doubtful = ranks[0], dict[str, None]()
    tensors = {name: _whole(name, ranks, doubtful) for name in first.tensors}
    contents = Contents(tensors, Metadata(first.rest.metadata.values, "fsdp"), first.rest.skipped)
    contents.checksums = files.checksums
    if doubtful:
        text = (
            f"the ranks may hold different values for {quote_list([*doubtful])}, with no record of a split. "
            "Those of rank 0 were taken"
        )
        contents.notes = [noted("ranks-differ", text, doubtful)]
    return contents


def _world(folder: Folder, limits: Limits) -> int | None:
    """The number of ranks."""
    settings = folder.find(SETTINGS)
    if folder.names is not None:
        named = {int(match[1]): name for name in folder.names if (match := RANK_FILE.fullmatch(name))}
    elif settings is None:
        found = folder.map(lambda world: folder.find(rank_file(world, 0)), _USUAL_WORLDS)
        named = {world: rank_file(world, 0) for world, source in zip(_USUAL_WORLDS, found) if source}
    else:
        return _world_in(settings, limits)
    if len(named) > 1:
        first, other, *_ = named.values()
        raise of_different_runs(first, other, "the number of ranks")
    return next(iter(named), None)


def _world_in(settings: Source, limits: Limits) -> int:
    world = read_object(settings, limits).get("world_size")
    with error_prefix(settings.url):
        if not is_count(world) or not world:
            raise FormatError("it gives no world_size")
    return int(world)


def _check_same_tensors(first: Rank, other: Rank) -> None:
    if odd := sorted(first.tensors.keys() ^ other.tensors.keys()):
        raise FormatError(
            f"only one of {quote(first.file)} and {quote(other.file)} has {quote_list(odd)}: they are from "
            "different runs, or from one with pipeline or expert parallelism, which ckptio does not join"
        )
    for name, local in first.tensors.items():
        if other.tensors[name].layout != local.layout:
            raise of_different_runs(first.file, other.file, f"the shape, dtype or placement of {quote(name)}")


def _cut(name: str, layout: Sharding, sizes: Shape) -> int | None:
    """The one dimension of the mesh along which a DTensor is split, if any."""
    split = []
    for number, (axis, size) in enumerate(zip(layout.mesh, sizes)):
        if size == 1 or axis.placement == "Replicate":
            continue
        sign = f"{quote(name)} is placed as {quote(axis.placement)} on {quote(axis.name or str(number))}"
        if "Partial" in axis.placement:
            raise UnsupportedError(
                f"{sign}: each rank has only a term of its values. Redistribute it before saving"
            )
        if kind := parallelism_of(axis):
            raise not_joined(kind, sign)
        split.append((number, sign))
    if len(split) > 1:
        raise not_joined("tensor", f"{quote(name)} is split along {len(split)} dimensions of its mesh")
    if split and layout.mesh[split[0][0]].cuts is None:
        raise not_joined("tensor or expert", split[0][1])
    return split[0][0] if split else None


def _placed(name: str, layout: Sharding, ranks: Sequence[Rank]) -> Iterator[tuple[str, RankPiece]]:
    """Give a DTensor's pieces their origins. `torch.chunk` cut them: equal ones, a short one, empty ones."""
    holders: dict[str, str] = {}
    coordinates = [rank.tensors[name].coordinate for rank in ranks]
    for rank, coordinate in zip(ranks, coordinates):
        if (holder := holders.setdefault(str(coordinate), rank.file)) != rank.file:
            raise UnsupportedError(
                f"{quote(holder)} and {quote(rank.file)} have the same place in the mesh of {quote(name)}: "
                "one is a copy of the other, or the run used tensor, pipeline or expert parallelism, which "
                "ckptio does not join"
            )
    sizes = tuple(max(each) + 1 for each in zip(*coordinates))
    if prod(sizes) != len(ranks):
        raise FormatError(f"the {len(ranks)} ranks do not fill the mesh of {quote(name)}, of shape {sizes}")
    cut = _cut(name, layout, sizes)
    for rank, coordinate in zip(ranks, coordinates):
        (piece,) = rank.tensors[name].pieces
        origin, shape = [0] * len(layout.shape), list(layout.shape)
        if cut is not None and (axis := layout.mesh[cut].cuts) is not None:
            rows = -(-shape[axis] // sizes[cut])
            origin[axis] = min(shape[axis], rows * coordinate[cut])
            shape[axis] = min(rows, shape[axis] - origin[axis])
        if piece.node.shape != tuple(shape) and (piece.node.count or 0 not in shape):
            raise FormatError(
                f"{quote(rank.file)} has a piece of {quote(name)} with shape {piece.node.shape}, where its "
                f"place in the mesh needs {tuple(shape)}: the ranks are from different runs"
            )
        yield rank.file, piece._replace(origin=tuple(origin))


def _whole(name: str, ranks: Sequence[Rank], doubtful: dict[str, None]) -> Node:
    """Assemble a tensor from the lowest rank's copy of each piece. Copies that may differ are `doubtful`."""
    layout = ranks[0].tensors[name].layout
    pieces = ((rank.file, piece) for rank in ranks for piece in rank.tensors[name].pieces)
    firsts: dict[str, tuple[str, RankPiece]] = {}
    for file, piece in _placed(name, layout, ranks) if layout.kind == "DTensor" else pieces:
        if not piece.node.count:
            continue
        holder, first = firsts.setdefault(f"{piece.origin}{piece.node.shape}", (file, piece))
        if piece is first or first.crc == piece.crc != 0:
            continue
        differs, is_parameter = bool(first.crc and piece.crc), bool(_PARAMETER.search(name))
        if differs and (is_parameter or piece.node.shape != layout.shape):
            raise FormatError(
                f"{quote(holder)} and {quote(file)} hold different values for the same part of "
                f"{quote(name)}: they are from different runs, or from one with tensor or expert "
                "parallelism, which ckptio does not join"
            )
        # Vectors such as running statistics differ from rank to rank, and rank 0's are the usual choice.
        if len(layout.shape) > 1 and (differs or (is_parameter and layout.kind == "tensor")):
            doubtful[name] = None
    tiles = [Tile(piece.origin or (), piece.node) for _, piece in firsts.values()]
    return assemble(name, layout.dtype, layout.shape, tiles)
