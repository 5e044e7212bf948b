"""One rank's pieces of each tensor, from the way that DTensor and ShardedTensor are pickled."""

import re
from typing import Any, NamedTuple

from ckptio._core.dtypes import DType, Shape
from ckptio._core.errors import FormatError, UnsupportedError, error_prefix, quote
from ckptio._core.nodes import Node
from ckptio._formats.base import Contents, checked_size
from ckptio._formats.pickle.values import Call, Global
from ckptio._formats.tally import Tally
from ckptio._formats.torch.embedded import shape_of
from ckptio._formats.torch.objects import attributes_in
from ckptio._formats.torch.ranks import RankFile, not_joined
from ckptio._formats.torch.storages import Unreadable, malformed
from ckptio._formats.torch.tensors import dtype_of
from ckptio._formats.torch.text import valid

_WRAPPER = "torch._utils._rebuild_wrapper_subclass"
_MOST_FIELDS = 64
_PARALLEL_AXES = {
    "tensor": re.compile(r"e?tp|mp|tensor(_parallel)?|model(_parallel)?"),
    "pipeline": re.compile(r"pp|pipe(line)?(_parallel)?"),
    "expert": re.compile(r"ep|experts?(_parallel)?"),
}


class RankPiece(NamedTuple):
    origin: Shape | None
    """None for a DTensor's, which follows from the size of the mesh, and so from all the ranks."""
    node: Node
    crc: int


class MeshAxis(NamedTuple):
    """One dimension of a device mesh."""

    name: str
    placement: str
    cuts: int | None
    """The tensor's axis, if the placement is a `Shard`."""


class Sharding(NamedTuple):
    """What all ranks say of a tensor."""

    kind: str
    dtype: DType
    shape: Shape
    mesh: tuple[MeshAxis, ...] = ()


class LocalTensor(NamedTuple):
    """What one rank holds of a tensor."""

    layout: Sharding
    pieces: list[RankPiece]
    coordinate: Shape = ()


class Rank(NamedTuple):
    file: str
    tensors: dict[str, LocalTensor]
    rest: Contents
    """What is not a tensor, or cannot be read."""


def parallelism_of(axis: MeshAxis) -> str | None:
    """The kind of parallelism that a mesh axis's name shows, unless it is over data."""
    return next((kind for kind, names in _PARALLEL_AXES.items() if names.fullmatch(axis.name.lower())), None)


def _fields(state: Any) -> dict[str, Any]:
    """The attributes of a pickled record, or of its state."""
    attributes = attributes_in(state.state if type(state) is Call else state)
    # Tensors may share one record, so a large one would make the work quadratic.
    if len(attributes) > _MOST_FIELDS:
        raise malformed("record")
    return {key: value for key, value in attributes if type(key) is str}


def _described(value: Any) -> tuple[str, Any, Any, Any] | None:
    """The class, dtype, whole shape and state of a distributed tensor."""
    match value:
        case Call(args=(Global(), _, (Global() as kind, dtype, shape, *_), state)):
            name = kind[-100:].rpartition(".")[2]
            if value.args[0] == _WRAPPER and name in ("DTensor", "ShardedTensor"):
                return name, dtype, shape, state
    return None


def _piece(file: RankFile, name: str, value: Any, origin: Shape | None) -> RankPiece:
    if _described(value):
        raise not_joined("tensor", "a shard is itself distributed")
    node = file.tensor(name, value)
    return RankPiece(origin, node, file.crc(node))


def _axis(name: Any, placement: Any, rank: int) -> MeshAxis:
    if type(placement) is not Call:
        raise malformed("placement")
    kind, cuts = valid(placement.name[-100:].rpartition(".")[2]), None
    if kind == "Shard":
        cuts = _fields(placement).get("dim")
        if type(cuts) is not int or not -rank <= cuts < rank:
            raise malformed("placement")
        cuts %= rank
    return MeshAxis(valid(name[:100]) if type(name) is str else "", kind, cuts)


def _dtensor(file: RankFile, name: str, layout: Sharding, state: Any) -> LocalTensor:
    fields = _fields(state)
    spec = _fields(fields.get("_spec"))
    mesh, placements = _fields(spec.get("mesh")), spec.get("placements", ())
    if type(placements) not in (tuple, list):
        raise malformed("DTensor")
    if mesh.get("_coordinate_on_dim") is None:
        raise not_joined("pipeline", "this rank is not in the tensor's mesh")
    coordinate = shape_of(mesh["_coordinate_on_dim"], file.limits)
    # Older releases of torch have the second name.
    names = mesh.get("_mesh_dim_names") or mesh.get("mesh_dim_names") or [None] * len(coordinate)
    if type(names) not in (tuple, list) or not len(names) == len(placements) == len(coordinate):
        raise malformed("device mesh")
    axes = tuple(_axis(each, placement, len(layout.shape)) for each, placement in zip(names, placements))
    piece = _piece(file, name, fields.get("_local_tensor"), None)
    return LocalTensor(layout._replace(mesh=axes), [piece], coordinate)


def _sharded_tensor(file: RankFile, name: str, layout: Sharding, state: Any) -> LocalTensor:
    if type(state) is not tuple or not state or type(state[0]) is not list:
        raise malformed("ShardedTensor")
    pieces = []
    for shard in map(_fields, state[0]):
        place = _fields(shard.get("metadata"))
        origin, sizes = (shape_of(place.get(key), file.limits) for key in ("shard_offsets", "shard_sizes"))
        pieces.append(piece := _piece(file, name, shard.get("tensor"), origin))
        if piece.node.shape != sizes and (piece.node.count or 0 not in sizes):
            raise FormatError(f"a shard has shape {piece.node.shape}, but its record says {sizes}")
    return LocalTensor(layout, pieces)


def _local(file: RankFile, name: str, kind: str, dtype: Any, extents: Any, state: Any) -> LocalTensor:
    layout = Sharding(kind, dtype_of(dtype), shape_of(extents, file.limits))
    checked_size(name, layout.dtype, layout.shape, file.limits)
    return (_dtensor if kind == "DTensor" else _sharded_tensor)(file, name, layout, state)


def rank_in(file: RankFile) -> Rank:
    """Parse one rank's state dict into its pieces of each tensor."""
    entries = file.entries(file.root, "state dict")
    if not entries:
        raise FormatError("it is not a state dict, or is an empty one")
    found: dict[str, LocalTensor] = {}
    others: dict[str, Any] = {}
    skipped, pieces = {}, Tally(file.limits, "max_file_tensors", "the number of tensors in the file")
    for name, value in entries.items():
        if name.rpartition(".")[2] in ("_flat_param", "flat_param"):
            raise UnsupportedError(
                f"{quote(name)} is a flattened group of parameters, which does not say what it holds. Save "
                "with StateDictType.SHARDED_STATE_DICT"
            )
        if (described := _described(value)) is None:
            others[name] = value
            continue
        try:
            with error_prefix(f"tensor {quote(name)}"):
                found[name] = _local(file, name, *described)
        except Unreadable as reason:
            skipped[name] = str(reason)
        else:
            pieces.add(len(found[name].pieces))
    rest = file.listed(others)
    rest.skipped |= skipped
    for name, node in rest.tensors.items():
        whole = RankPiece((0,) * len(node.shape), node, file.crc(node))
        found.setdefault(name, LocalTensor(Sharding("tensor", node.dtype, node.shape), [whole]))
    return Rank(file.name, {name: found[name] for name in (*entries, *found) if name in found}, rest)
