"""One walk over a pickled object, which names its tensors and keeps everything else as metadata."""

from collections.abc import Container, Iterable
from typing import Any, NamedTuple

from ckptio._core.errors import LimitError
from ckptio._core.nodes import Node
from ckptio._formats.base import Contents, Metadata
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.strings import BYTES
from ckptio._formats.pickle.values import Call, Global, Pairs, Persistent
from ckptio._formats.tally import Tally
from ckptio._formats.torch import embedded, objects, text
from ckptio._formats.torch.storages import Finder, Saved, Unreadable, is_storage
from ckptio._formats.torch.tensors import PLAIN, TensorBuilder, is_tensor

_NOTHING: Any = object()
"""In place of the metadata of something that has none, such as a tensor."""
_CONTAINERS = (Call, Pairs, list, tuple, Persistent)
_LETTERS_PER_NODE = 32
_NODES_WORTH_KEEPING = 8
_BARE_STORAGE = "a bare storage, which has no shape"

Path = str | None
"""The dotted name of a value; None for the root."""


def contents_of(saved: Saved, find: Finder | None = None) -> Contents:
    """List the tensors and the metadata in what was saved. `find` takes the place of its `places`."""
    builder = TensorBuilder(saved.machine, find or saved.places.get, big_endian=saved.big_endian)
    # The first walk only counts the tensors that it meets again, so that a pickle which doubles them at
    # each level is refused at once. Most pickles repeat no group of tensors, and need no second walk.
    for abridge in (True, False):
        walk = _PickleWalk(saved.machine, builder, abridge)
        try:
            values = walk.visit(None, saved.root)
            if type(constants := saved.constants) is tuple:  # named as TorchScript's code names them
                walk.entries("CONSTANTS", ((f"c{index}", each) for index, each in enumerate(constants)))
        except RecursionError:
            raise LimitError("the pickle is nested more deeply than Python's recursion limit") from None
        if walk.complete:
            break
    if type(values) is not dict:
        values = {} if values is _NOTHING else {"value": values}
    containers = frozenset(walk.containers)
    return Contents(walk.tensors, Metadata(values, "torch"), walk.skipped, saved.checksums, containers)


def _free_name(name: str, repeats: dict[str, int], *taken: Container[str]) -> str:
    """`name`, or if that is taken, `name#2`, `name#3` and so on."""
    free = name
    while any(free in names for names in taken):
        repeats[name] = repeats.get(name, 1) + 1
        free = f"{name}#{repeats[name]}"
    return free


class _Visited(NamedTuple):
    value: Any
    """Held so that its id stays its own."""
    metadata: Any
    nodes: int
    height: int
    has_tensors: bool


class _PickleWalk:
    def __init__(self, machine: Machine, builder: TensorBuilder, abridge: bool) -> None:
        self.complete, self._abridge = True, abridge
        self.tensors: dict[str, Node] = {}
        self.skipped: dict[str, str] = {}
        self.containers: set[str] = set()
        self._limits, self._builder = machine.limits, builder
        # Sharing lets a small pickle stand for a vast tree, so every visit counts, and long text more.
        self._nodes = Tally(machine.limits, "max_pickle_nodes", "the number of values in the pickle")
        self._repeats: dict[str, int] = {}
        self._ancestors: set[int] = set()
        self._visited: dict[int, _Visited] = {}
        self._deepest = 0

    def _descend(self, depth: int) -> None:
        if depth > self._deepest:
            self._deepest = depth
            self._limits.check("max_depth", depth, "the nesting of the pickle")

    def _found(self) -> int:
        return len(self.tensors) + len(self.skipped)

    def _claim(self, path: Path) -> str:
        """A free name for the tensor at `path`, checked against the limits."""
        name, limits = "tensor" if path is None else path, self._limits
        if name in self.tensors or name in self.skipped:
            name = _free_name(name, self._repeats, self.tensors, self.skipped)
        if (
            len(name) * 4 > limits.max_name_bytes
            or len(self.tensors) + len(self.skipped) >= limits.max_file_tensors
        ):
            limits.check("max_name_bytes", len(name.encode()), "the length of a tensor's name")
            limits.check("max_file_tensors", self._found() + 1, "the number of tensors in the file")
        return name

    def _scalar(self, value: Any) -> Any:
        value = text.json_scalar(value)
        if type(value) is str:
            self._nodes.add(len(value) // _LETTERS_PER_NODE)
        return value

    def visit(self, path: Path, value: Any) -> Any:
        """List the tensors in `value`, and return the rest of it as JSON."""
        if type(value) not in _CONTAINERS:
            return self._scalar(value)
        identity, depth = id(value), len(self._ancestors)
        if identity in self._ancestors:
            return "<cycle>"
        if known := self._visited.get(identity):
            self._nodes.add(known.nodes)
            self._descend(depth + known.height)
            self.complete &= not known.has_tensors
            return known.metadata
        nodes, found, deepest = self._nodes.total, self._found(), self._deepest
        self._deepest = depth
        self._descend(depth + 1)
        self._ancestors.add(identity)
        result = self._container(path, value)
        self._ancestors.remove(identity)
        nodes, has_tensors = self._nodes.total - nodes, self._found() > found
        if nodes > _NODES_WORTH_KEEPING and (self._abridge or not has_tensors):
            self._visited[identity] = _Visited(value, result, nodes, self._deepest - depth, has_tensors)
        self._deepest = max(deepest, self._deepest)
        return result

    def _container(self, path: Path, value: Any) -> Any:
        if type(value) is Call:
            return self._call(path, objects.normalized(value))
        if type(value) is Pairs:
            return self.entries(path, objects.pairs_of(value))
        if type(value) is Persistent:
            return self._reference(path, value)
        if not any(type(item) in _CONTAINERS for item in value):
            self._nodes.add(len(value))
            return [self._scalar(item) for item in value]
        kept = self.entries(path, enumerate(value))
        # Once tensors are gone from a list, what is left needs its indices.
        return list(kept.values()) if kept is not _NOTHING and len(kept) == len(value) else kept

    def entries(self, path: Path, entries: Iterable[tuple[Any, Any]]) -> Any:
        """`visit` each value under its key, and return the rest as a dict, or `_NOTHING` if none is left."""
        prefix = "" if path is None else path + "."
        kept: dict[str, Any] = {}
        repeats: dict[str, int] = {}
        empty, view = True, self._builder.view
        for key, value in entries:
            empty = False
            if type(key) is not str or not key.isascii():
                key = self._key(prefix, key)
            name = prefix + key
            self._nodes.add(1 + len(name) // _LETTERS_PER_NODE)
            # Nearly every tensor is of this one kind, and needs none of what `visit` does.
            if type(value) is Call and value.name == PLAIN and len(value.args) == 6:
                name = self._claim(name)
                try:
                    self.tensors[name] = view(name, value.args)
                except Unreadable as reason:
                    self.skipped[name] = str(reason)
                continue
            listed = len(self.tensors)
            result = self.visit(name, value)
            if path is None and len(self.tensors) > listed and name not in self.tensors:
                self.containers.add(name)
            if result is not _NOTHING:
                kept[_free_name(key, repeats, kept) if key in kept else key] = result
        return kept if kept or empty else _NOTHING

    def _key(self, prefix: str, key: Any) -> str:
        # Keys are walked too: a live optimizer's state has parameters for keys.
        return text.key_text(self.visit(prefix + text.OTHER_KEY, key))

    def _reference(self, path: Path, reference: Persistent) -> Any:
        match reference.id:
            case Call() as tensor:
                return self.visit(path, tensor)
            case ("module", Global() as kind, *_) | (Global() as kind, *_):
                return self._scalar(kind)
            case identity if is_storage(identity):
                reason = _BARE_STORAGE
            case _:
                reason = "a reference to something outside the pickle"
        self.skipped[self._claim(path)] = reason
        return _NOTHING

    def _call(self, path: Path, call: Call) -> Any:
        if call.name in embedded.ARRAYS and (items := embedded.objects_in(call)) is not None:
            return self.visit(path, items)
        if is_tensor(call):
            self._tensor(path, call)
            return _NOTHING
        if call.name == embedded.PICKLED_STORAGE:
            self.skipped[self._claim(path)] = _BARE_STORAGE
            return _NOTHING
        if call.name in BYTES:
            simple: Any = self._builder.embedded.bytes_of(call)
        elif call.name in embedded.SCALARS:
            simple = self._builder.embedded.scalar(call)
        else:
            simple = text.described(call) or objects.stands_for(call)
        return self._object(path, call) if simple is None else self.visit(path, simple)

    def _tensor(self, path: Path, call: Call) -> None:
        name = self._claim(path)
        inner, states = self._builder.unwrap(call)
        self._nodes.add(len(states))
        try:
            self.tensors[name] = self._builder.node(name, inner)
        except Unreadable as reason:
            self.skipped[name] = str(reason)
        for state in states:
            self.entries(name, objects.attributes_in(state))

    def _layers(self, path: Path, entries: objects.Entries) -> Any:
        """Visit a module's children. They are parts of one model, even if one of them is named "model"."""
        kept = self.entries(path, entries)
        if path is None:
            self.containers.clear()
        return kept

    def _object(self, path: Path, call: Call) -> Any:
        attributes = objects.attributes_in(call.state)
        self._nodes.add(len(attributes) + len(call.args))
        named = {key: value for key, value in attributes if type(key) is str}
        if objects.is_module(named):
            entries, looked_at = objects.module_entries(named)
            self._nodes.add(looked_at)
            self._layers(path, entries)
            return _NOTHING
        if call.name.startswith("__torch__."):
            return self._layers(path, objects.object_entries(call, attributes)) or _NOTHING
        kept = self.entries(path, objects.object_entries(call, attributes))
        if kept is _NOTHING or not objects.shows_class(call):
            return kept
        return {"__class__": self._scalar(call.name), **kept}
