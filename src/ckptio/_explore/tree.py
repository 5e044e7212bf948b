"""Tensor names as a tree of modules, with repeated layers folded."""

import re
from collections import deque
from collections.abc import Container, Mapping
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from ckptio._core.dtypes import DType, Shape
from ckptio._core.globs import as_ranges
from ckptio._core.layer_order import in_layer_order
from ckptio._core.nodes import Node
from ckptio._quant.values import ListedWeight

_DEEPEST = 16
_NUMBERED = re.compile(r"([^0-9]*)([0-9]{1,9})(?![0-9])(.*)", re.DOTALL)
# `layers.[0-2]` and `layers.[3-60]` read better side by side than under a row of their own.
_MOST_LIFTED = 3
_FEWEST_SHOWN = 8


class TreeEntry(Struct, frozen=True, gc=False):
    """A module, or a tensor if it has a dtype. `tensors` and `nbytes` are of one of its `repeats`."""

    label: str
    repeats: int
    tensors: int
    nbytes: int
    children: "tuple[TreeEntry, ...]" = ()
    dtype: DType | None = None
    shape: Shape = ()
    tied: bool = False
    coding: str = ""


class TreeRow(Struct, gc=False):
    """An entry in its place. The figures are totals over its own repeats and those of the modules above."""

    label: str
    copies: int
    tensors: int
    nbytes: int
    dtype: DType | None
    shape: Shape
    tied: bool
    children: "list[TreeRow]"
    coding: str = ""


class _Folding:
    """Gives modules of the same structure the same number, so that each structure is folded once."""

    def __init__(self) -> None:
        self.numbers: dict[Any, int] = {}
        self.entries: list[TreeEntry] = []

    def tensor(self, node: Node | ListedWeight, tied: bool) -> int:
        coding, nbytes = (node.coding, node.nbytes) if isinstance(node, ListedWeight) else ("", None)
        key = node.dtype, node.shape, tied, coding, nbytes
        number = self.numbers.get(key)
        if number is None:
            number = self._add(key, TreeEntry("", 1, 1, 0 if tied else node.nbytes, (), *key[:-1]))
        return number

    def module(self, members: dict[str, Any]) -> int:
        """The number of a module. A member is a tensor's number, or a dict whose key ends in a dot."""
        listed = [(name, m if type(m) is int else self.module(m)) for name, m in members.items()]
        key = frozenset(listed)
        number = self.numbers.get(key)
        if number is None:
            children = tuple(lifted for entry in self._folded(dict(listed)) for lifted in _lifted(entry))
            tensors = sum(child.tensors * child.repeats for child in children)
            nbytes = sum(child.nbytes * child.repeats for child in children)
            number = self._add(key, TreeEntry("", 1, tensors, nbytes, children))
        return number

    def _add(self, key: object, entry: TreeEntry) -> int:
        self.numbers[key] = len(self.entries)
        self.entries.append(entry)
        return len(self.entries) - 1

    def _folded(self, members: dict[str, int]) -> list[TreeEntry]:
        """The members as entries, with those that differ only in a number folded into one."""
        alike: dict[tuple[str, str | None, int], list[str]] = {}
        for name in in_layer_order(members):
            number = members[name]
            label = name if self.entries[number].dtype else name[:-1]
            before, digits, after = m.groups() if (m := _NUMBERED.fullmatch(label)) else (label, "", None)
            alike.setdefault((before, after, number), []).append(digits)
        folded = []
        for (before, after, number), found in alike.items():
            entry = self.entries[number]
            # Pairs such as ln_1 and ln_2 are different parts that happen to look alike.
            if len(found) > (2 if before or after else 1):
                folded.append(
                    replace(entry, label=f"{before}[{as_ranges(found)}]{after}", repeats=len(found))
                )
            else:
                folded += (replace(entry, label=f"{before}{digits}{after or ''}") for digits in found)
        return folded


def _lifted(entry: TreeEntry) -> list[TreeEntry]:
    """The entry's children in its place, if it has only one, or only a few runs of layers."""
    children = entry.children
    starts = {child.label[:1] for child in children[: _MOST_LIFTED + 1]}
    are_layers = len(children) <= _MOST_LIFTED and "[" in starts and starts <= set("[0123456789")
    if len(children) == 1 or are_layers:
        return [
            replace(child, label=f"{entry.label}.{child.label}", repeats=entry.repeats * child.repeats)
            for child in children
        ]
    return [entry]


def fold(nodes: Mapping[str, Node | ListedWeight], tied: Container[str]) -> TreeEntry:
    """Arrange the tensors in a tree by their dotted names, and return its root."""
    folder = _Folding()
    root: dict[str, Any] = {}
    modules = {"": root}

    def module(path: str) -> dict[str, Any]:
        cut = path.rfind(".", 0, -1) + 1
        parent = modules.get(path[:cut])
        members = modules[path] = {}
        (module(path[:cut]) if parent is None else parent)[path[cut:]] = members
        return members

    for name, node in nodes.items():
        cut = name.rfind(".") + 1
        if name.count(".") > _DEEPEST:
            cut = len(name) - len(name.split(".", _DEEPEST)[-1])
        members = modules.get(name[:cut])
        if members is None:
            members = module(name[:cut])
        members[name[cut:]] = folder.tensor(node, name in tied)
    return folder.entries[folder.module(root)]


def rows(root: TreeEntry, most: int | None = None) -> list[TreeRow]:
    """The tree as about `most` rows, outer levels first. One row stands for the end of a long list."""
    top: list[TreeRow] = []
    waiting = deque([(root, 1, top)])
    made = 0
    while waiting:
        entry, copies, siblings = waiting.popleft()
        room = len(entry.children) if most is None else min(most // 3, most - made)
        if room < min(len(entry.children), _FEWEST_SHOWN):
            continue
        room += len(entry.children) == room + 1
        shown, rest = entry.children[:room], entry.children[room:]
        for child in shown:
            n = copies * child.repeats
            totals = n * child.tensors, n * child.nbytes
            row = TreeRow(child.label, n, *totals, child.dtype, child.shape, child.tied, [], child.coding)
            siblings.append(row)
            if child.children:
                waiting.append((child, n, row.children))
        if rest:
            tensors = copies * sum(child.repeats * child.tensors for child in rest)
            nbytes = copies * sum(child.repeats * child.nbytes for child in rest)
            siblings.append(TreeRow(f"… {len(rest):,} more", 1, tensors, nbytes, None, (), False, []))
        made += len(siblings)
    return top
