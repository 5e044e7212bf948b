"""Naming the arrays in one of JAX's trees, and keeping the rest of it as metadata."""

from dataclasses import dataclass, replace
from typing import Any

from ckptio._core.dtypes import DTYPES, DType
from ckptio._core.errors import UnsupportedError, quote
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._formats.base import Contents, Metadata, check_name_and_rank
from ckptio._formats.tally import Tally
from ckptio._formats.torch.text import json_scalar

_NOTHING: Any = object()
"""In place of the metadata of something that has none, such as an array."""


@dataclass(frozen=True)
class Skipped:
    """A leaf that may be an array, and the `reason` that it cannot be read."""

    reason: str


def array_dtype(name: str) -> DType | None:
    """The dtype that numpy calls `name`. Ours pack the types of under 8 bits, which numpy pads to a byte."""
    dtype = DTYPES.get(name)
    return dtype if dtype and dtype.block == 1 and dtype.kind != "bits" else None


def unknown_dtype(name: str) -> Skipped:
    return Skipped(f"its dtype is {quote(name)}, which ckptio does not read")


def contents_of(tree: Any, format: str, limits: Limits) -> Contents:
    """List a tree of dicts and lists. An array's name is the keys and indices above it, joined by dots."""
    found, containers = Contents({}), set[str]()
    # A long key is stored once, and is part of every name below it.
    letters = Tally(limits, "max_header_bytes", "the size of the names")

    def visit(path: str | None, value: Any) -> Any:
        if type(value) is dict or type(value) is list:
            kept = {}
            for key, inner in value.items() if type(value) is dict else enumerate(value):
                name, listed = str(key) if path is None else f"{path}.{key}", len(found.tensors)
                letters.add(len(name))
                if (rest := visit(name, inner)) is not _NOTHING:
                    kept[str(key)] = rest
                if path is None and len(found.tensors) > listed and name not in found.tensors:
                    containers.add(name)
            # Once arrays are gone from a list, what is left needs its indices.
            if type(value) is list and len(kept) == len(value):
                return list(kept.values())
            return kept if kept or not value else _NOTHING
        if not isinstance(value, Node | Skipped):
            return json_scalar(value)
        name = "tensor" if path is None else path
        if name in found.tensors or name in found.skipped:
            raise UnsupportedError(f"two arrays have the name {quote(name)}, since a key has a dot in it")
        if isinstance(value, Skipped):
            found.skipped[name] = value.reason
        else:
            check_name_and_rank(name, value.shape, limits)
            found.tensors[name] = value
        return _NOTHING

    values = visit(None, tree)
    if type(values) is not dict:
        values = {} if values is _NOTHING else {"value": values}
    return replace(found, metadata=Metadata(values, format), containers=frozenset(containers))
