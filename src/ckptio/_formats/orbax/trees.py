"""The tree that Orbax saved, with a `Pointer` in place of each value that it kept apart."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from ckptio._core.errors import FormatError, quote
from ckptio._core.limits import Limits
from ckptio._formats.flax.tree import Skipped
from ckptio._formats.orbax.files import AGGREGATE, PLACEHOLDER, TREE
from ckptio._formats.orbax.metadata import TreeMetadata

_EMPTY: dict[str, Any] = {"None": None, "Dict": {}, "List": [], "Tuple": [], "NamedTuple": {}}
ARRAY_TYPES = ("jax.Array", "np.ndarray", "scalar")


@dataclass(frozen=True)
class Pointer:
    name: str
    """Its name in the store."""
    type: str = ARRAY_TYPES[0]


def _aggregated(tree: Any, keys: list[str]) -> Any:
    for key in keys:
        branches = {str(n): each for n, each in enumerate(tree)} if type(tree) is list else tree
        if type(branches) is not dict or key not in branches:
            raise FormatError(f"{TREE} puts {quote('.'.join(keys))} in the file {AGGREGATE}, which lacks it")
        tree = branches[key]
    return tree


def from_metadata(metadata: TreeMetadata, aggregate: Callable[[], Any], limits: Limits) -> Any:
    """The tree that `_METADATA` describes. `aggregate` gives that of the msgpack file."""
    limits.check("max_file_tensors", len(metadata.tree_metadata), "the number of leaves in the tree")
    top: dict[str, Any] = {}
    branches = {id(top)}
    for leaf in metadata.tree_metadata.values():
        keys, kind = [str(each.key) for each in leaf.key_metadata], leaf.value_metadata.value_type
        limits.check("max_depth", len(keys), "the nesting of the tree")
        *path, last = ["", *keys]
        branch = top
        for key in path:
            if key not in branch:
                branches.add(id(branch.setdefault(key, {})))
            if id(branch := branch[key]) not in branches:
                break
        if id(branch) not in branches or last in branch:
            raise FormatError(f"{TREE} gives two different things for {quote('.'.join(keys))}")
        if kind in _EMPTY:
            branch[last] = _EMPTY[kind]
        elif kind == "placeholder":
            branch[last] = Skipped("it was saved as a placeholder, with no values")
        elif leaf.value_metadata.skip_deserialize:
            branch[last] = _aggregated(aggregate(), keys)
        else:
            branch[last] = Pointer(".".join(keys), kind)
    return top.get("", {})


def _pointer(value: Any) -> Pointer | None:
    match value:
        case Pointer():
            return value
        case str() if value.startswith(PLACEHOLDER):
            return Pointer(value.removeprefix(PLACEHOLDER))
        case {"driver": "zarr", "kvstore": {"path": str(path)}} | {"driver": "zarr", "path": str(path)}:
            return Pointer(path.removesuffix("/"))
    return None


def pointers_in(branch: dict[Any, Any] | list[Any]) -> Iterator[tuple[Any, Any, Pointer]]:
    """Each pointer below `branch`, after the dict or list that holds it and its key there."""
    for key, value in branch.items() if isinstance(branch, dict) else enumerate(branch):
        if pointer := _pointer(value):
            yield branch, key, pointer
        elif isinstance(value, dict | list):
            yield from pointers_in(value)
