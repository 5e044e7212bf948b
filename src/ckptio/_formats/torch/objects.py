"""What an object of any class holds, judged from how it was pickled and never from its code."""

from typing import Any

from ckptio._formats.pickle.values import Call, Global, Pairs

Entries = list[tuple[Any, Any]]

_MAPPINGS = {"collections.OrderedDict", "collections.defaultdict", "collections.Counter", "builtins.dict"}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_SEQUENCES = {"builtins.set", "builtins.frozenset", "builtins.list", "builtins.tuple", "torch.Size"}
_SCRIPT_NOISE = ("training", "_is_full_backward_hook")


def pairs_of(pairs: Pairs | None) -> Entries:
    return list(zip(pairs[::2], pairs[1::2])) if pairs else []


def attributes_in(state: Any) -> Entries:
    """The attributes that a state sets. One of a class's own devising is a single attribute, "state"."""
    match state:
        case None:
            return []
        case Pairs():
            return pairs_of(state)
        case tuple((None | Pairs() as plain, Pairs() as slots)):
            return pairs_of(plain) + pairs_of(slots)
        case Call(name="collections.OrderedDict", args=()):
            return pairs_of(state.pairs)
    return [("state", state)]


def normalized(call: Call) -> Call:
    """The same object, as it would be had it been pickled in the usual way."""
    match call:
        # Protocols 0 and 1 make instances through a helper, whose first argument is the class.
        case Call(name="copyreg._reconstructor", args=(kind, _, content)):
            name = kind if type(kind) is Global else ""
            return Call(name, () if content is None else (content,), call.state, call.pairs, call.items)
        case Call(name="torch.fx.graph_module.reduce_graph_module", args=(Pairs() as attributes, *_)):
            return Call(call.name, (), attributes)
        case Call(name="torch._dynamo.eval_frame.OptimizedModule", args=(original, *_)):
            children = Pairs(["_orig_mod", original])
            return Call(call.name, (), Pairs(["_parameters", None, "_buffers", None, "_modules", children]))
    return call


def stands_for(call: Call) -> Any:
    """The plain list, tuple or dict that a call only wraps, if it does."""
    if call.state is not None or call.pairs is not None:
        return None
    if call.items is not None:
        return call.items if call.name == "collections.deque" or not call.args else None
    if call.name in _SEQUENCES or call.name.startswith("torch.jit._pickle."):
        return call.args[0] if call.args and isinstance(call.args[0], list | tuple) else None
    return None


def mapping_entries(value: Any) -> Entries:
    """The items of a dict or of a subclass of it."""
    if type(value) is not Call:
        return pairs_of(value) if type(value) is Pairs else []
    return _given_entries(value) + pairs_of(value.pairs)


def _given_entries(call: Call) -> Entries:
    """The items that a mapping's constructor was given."""
    match call.args:
        case (Pairs() as given,):
            return pairs_of(given)
        case (list(given),) if call.name in _MAPPINGS:  # Python 2
            return [(p[0], p[1]) if type(p) in (list, tuple) and len(p) == 2 else ("item", p) for p in given]
    return []


def is_module(attributes: dict[str, Any]) -> bool:
    return "_parameters" in attributes and "_buffers" in attributes and "_modules" in attributes


def module_entries(attributes: dict[str, Any]) -> tuple[Entries, int]:
    """What a module's `state_dict()` would visit, in its order; and how many items were looked at."""
    hidden = attributes.get("_non_persistent_buffers_set")
    if type(hidden) is Call:
        hidden = stands_for(hidden)
    hidden = hidden if type(hidden) is list else []
    names = {name for name in hidden if type(name) is str}
    buffers = mapping_entries(attributes["_buffers"])
    entries = mapping_entries(attributes["_parameters"])
    entries += [(key, value) for key, value in buffers if not (type(key) is str and key in names)]
    # Quantised layers keep their weights outside all three, and add them to the state dict in code.
    entries.append(("_packed_params", attributes.get("_packed_params")))
    return entries + mapping_entries(attributes["_modules"]), len(hidden) + len(buffers)


def object_entries(call: Call, attributes: Entries) -> Entries:
    """An object's items, attributes and constructor arguments, each value once."""
    entries = mapping_entries(call)
    args = () if _given_entries(call) else call.args
    if call.name in _MAPPINGS:
        # The factory of a defaultdict, and the module versions that a state dict carries.
        args = tuple(arg for arg in args if type(arg) is not Global and arg is not None and arg != [])
        attributes = [(key, value) for key, value in attributes if key != "_metadata"]
    elif call.name.startswith("__torch__."):
        attributes = [(key, value) for key, value in attributes if key not in _SCRIPT_NOISE]
    if entries and attributes:
        # Dicts that offer their items as attributes save each of them twice.
        items = {key: value for key, value in entries if type(key) is str}
        attributes = [(k, v) for k, v in attributes if not (type(k) is str and k in items and items[k] is v)]
    entries += attributes
    entries += enumerate(call.items or ())
    if args:
        seen = {id(value) for _, value in entries if type(value) is Call}
        entries += [(index, arg) for index, arg in enumerate(args) if id(arg) not in seen]
    return entries


def shows_class(call: Call) -> bool:
    """Whether the metadata should say what class an object was."""
    plain = call.name in _MAPPINGS or call.name in _NAMESPACES or call.pairs is not None
    plain = plain or (len(call.args) == 1 and type(call.args[0]) is Pairs)
    return bool(call.name) and not plain and not call.name.startswith("__torch__.")
