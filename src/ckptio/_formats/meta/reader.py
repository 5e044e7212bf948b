"""The ranks as one model. No file records how a tensor was cut, so its whole shape has to tell."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from ckptio._core.blobs import Folder
from ckptio._core.dtypes import Shape
from ckptio._core.errors import FormatError, UnsupportedError, quote, quote_list
from ckptio._core.json import read_object
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._formats.base import Contents, Metadata
from ckptio._formats.meta import FORMAT, rank_file
from ckptio._formats.meta.params import EMBEDDING, params_in, ranks_in
from ckptio._formats.torch.ranks import RankFile, Ranks, of_different_runs
from ckptio._ops import layout

_BY_HAND = "join the ranks with ckptio.Checkpoint, or name one file to open it alone"


class _MetaRank(NamedTuple):
    file: str
    contents: Contents
    crcs: dict[str, int]


def _rank_in(file: RankFile) -> _MetaRank:
    contents = file.listed(file.entries(file.root, "the state dict"))
    return _MetaRank(file.name, contents, {name: file.crc(node) for name, node in contents.tensors.items()})


def _settings(folder: Folder, limits: Limits) -> dict[str, Any]:
    if (source := folder.find("params.json")) is None:
        raise FormatError(
            "the folder holds Meta's ranks, and only their params.json says how to join them: copy that "
            f"too, or {_BY_HAND}"
        )
    return read_object(source, limits)


def read(folder: Folder, limits: Limits) -> Contents | None:
    if folder.names is None and not any(map(folder.find, FORMAT.signs)):
        return None
    files = Ranks(folder, limits)
    (first,) = files.read(rank_file, range(1), _rank_in)
    settings, own = _settings(folder, limits), first.contents.tensors
    params, count = params_in(settings), ranks_in(own, settings)
    if unknown := [name for name in (*own, *first.contents.skipped) if params.shape_of(name, 0) is None]:
        raise UnsupportedError(
            f"{quote(first.file)} has {quote_list(unknown, 3)}, which a dense Llama with this params.json "
            f"lacks, so nothing says how they were cut: {_BY_HAND}"
        )
    if not count:
        raise FormatError(f"the attention heads in {quote(first.file)} are not those of this params.json")
    limits.check("max_tensors", count * len(own), "the number of tensors in all the ranks")
    ranks = [first, *files.read(rank_file, range(1, count), _rank_in)]
    files.refuse_others(
        [*(n for n in folder.names or () if re.fullmatch(FORMAT.rank_pattern, n)), rank_file(count)]
    )
    for rank in ranks:
        _check_alike(first, rank)
    vocabulary = params.vocab_size
    if vocabulary <= 0 and EMBEDDING in own and len(shape := own[EMBEDDING].shape) == 2:
        vocabulary = shape[0] * (count if shape[1] == params.dim else 1)
    tensors = {name: _whole(name, params.shape_of(name, vocabulary) or (), ranks) for name in own}
    contents = Contents(tensors, Metadata(first.contents.metadata.values, "meta"), first.contents.skipped)
    contents.checksums = files.checksums
    copied = (name for name, node in tensors.items() if node is own[name] and len(node.shape) > 1)
    if unsure := [name for name in copied if count > 1 and not all(rank.crcs[name] for rank in ranks)]:
        text = f"no checksum shows that the ranks agree on {quote_list(unsure)}. Those of rank 0 were taken"
        contents.notes = [noted("ranks-differ", text, unsure, "save the ranks again with torch.save")]
    return contents


def _check_alike(first: _MetaRank, other: _MetaRank) -> None:
    ours, theirs = first.contents.tensors, other.contents.tensors
    if odd := sorted(ours.keys() ^ theirs.keys()):
        raise of_different_runs(first.file, other.file, f"having {quote_list(odd, 3)}")
    for name, node in ours.items():
        if (node.dtype, node.shape) != (theirs[name].dtype, theirs[name].shape):
            raise of_different_runs(first.file, other.file, f"the shape or dtype of {quote(name)}")


def _whole(name: str, shape: Shape, ranks: Sequence[_MetaRank]) -> Node:
    """Rank 0's copy of a tensor that every rank has whole, or else the ranks' slices in their order."""
    pieces = [rank.contents.tensors[name] for rank in ranks]
    held = pieces[0].shape
    if held == shape:
        known = {rank.crcs[name]: rank.file for rank in ranks if rank.crcs[name]}
        if len(known) > 1:
            first, other, *_ = known.values()
            raise of_different_runs(first, other, f"the values of {quote(name)}")
        return pieces[0]
    for axis, length in enumerate(held):
        if (*held[:axis], length * len(ranks), *held[axis + 1 :]) == shape:
            return layout.concat(pieces, axis)
    sizes = f"{quote(name)} is {list(held)} in each of {len(ranks)} ranks, and {list(shape)} by params.json"
    is_repeated = len(held) == 2 and held[1:] == shape[1:] and held[0] < shape[0] < held[0] * len(ranks)
    if is_repeated and name.endswith(("wk.weight", "wv.weight")):
        raise UnsupportedError(
            f"{sizes}: the ranks hold duplicated key heads, as where they outnumber those. Use the release "
            f"with fewer ranks, or {_BY_HAND}"
        )
    raise FormatError(f"{sizes}: use the params.json that belongs to these files")
