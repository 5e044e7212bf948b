"""Giving a model other weights, while those that stay as they were keep their codes and scales."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from functools import cache
from itertools import filterfalse

from ckptio._core.collector import collector_paused
from ckptio._core.errors import ArgumentError, quote
from ckptio._core.limits import DEFAULT_LIMITS
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._edits.dequantize import as_dense, without_schemes
from ckptio._quant.scheme import METHODS, scheme_in
from ckptio._quant.values import Values
from ckptio._quant.weights import Paired, is_unused, stray_scales
from ckptio._repo.model import Model

Wanted = Mapping[str, Node | str]
"""By name, each weight of the result: a new tensor, or the name of one of the model's own."""


def _component(model: Model, name: str) -> str:
    folder = name.partition(".")[0]
    return folder if folder in model.components else ""


def _form(weight: Paired | None) -> object:
    """What a scheme's settings for a layer decide. They may differ from layer to layer."""
    if weight is None:
        return None
    # The vectors follow from the matrices, or are a description whose length means nothing.
    matrices = (node for node in (weight.codes, *weight.parts.values()) if len(node.shape) > 1)
    return weight.layout, [(node.dtype, node.shape) for node in matrices]


def _fits(model: Model, name: str, given: Node | str) -> bool:
    """Whether the model's scheme, which says which layers have codes, is still true with this weight."""
    values = model.values
    if isinstance(given, str):
        if given == name:
            return True
        weight = values.paired.get(values.stored_name(given))
        if weight and weight.endings[1] and name.rpartition(".")[2] != weight.endings[1]:
            return False  # No loader would find its scales.
        if weight and model.is_pipeline and _component(model, name) != _component(model, given):
            return False
        return name not in values.names or _form(weight) == _form(values.paired.get(values.stored_name(name)))
    if name in values:
        return values.weight(name) is None
    return not values.has_scales or len(given.shape) < 2 or given.dtype.kind != "float"


def _shared(values: Values, wanted: Wanted) -> Iterator[tuple[str, str]]:
    """The new and the old name of each scale of a whole module, such as a KV cache's, that is still there."""
    modules = values.shared
    for name, given in wanted.items() if modules else ():
        old = given if isinstance(given, str) else name
        for cut in (0, *(at + 1 for at, letter in enumerate(old) if letter == ".")):
            if old[:cut] in modules and name.endswith(old[cut:]):
                start = name.removesuffix(old[cut:])
                yield from ((start + each[cut:], each) for each in modules[old[:cut]])


def _stored(model: Model, wanted: Wanted) -> dict[str, Node]:
    """The tensors to store. Unless the weights are in a new order, they keep that of the files."""
    values, nodes = model.values, model.stored
    olds = [given if isinstance(given, str) else name for name, given in wanted.items()]
    found: list[tuple[str, str, str | None]]
    unvisited = iter(values.names)
    if is_in_order := all(old in unvisited for old in olds):
        takers = dict(zip(olds, wanted))
        found = [(each, takers[old], old) for each, old in values.owners.items() if old in takers]
    else:
        found = [
            (each, name, old)
            for name, old in zip(wanted, olds)
            for each in (values.stored_names(old) if old in values else (name,))
        ]
    found += ((each, name, None) for name, each in dict(_shared(values, wanted)).items())
    if is_in_order and values.shared:
        places = {name: at for at, name in enumerate(nodes)}
        found.sort(key=lambda row: places[row[0]])
    stored: dict[str, Node] = {}
    for each, name, old in found:
        if old is None:
            each, node = name, nodes[each]
        elif not isinstance(given := wanted[name], str):
            each, node = name, given
        else:
            node = nodes[each]
            if name != old:
                each = _followed(values, each, old, name)
        if stored.setdefault(each, node) is not node:
            raise _is_a_scale(each)
    return stored


def _followed(values: Values, stored: str, old: str, new: str) -> str:
    """The name of a `stored` tensor, once its weight has a `new` one."""
    if stored.startswith(old):
        return new + stored[len(old) :]
    stem = len(values.stem(old) or "")
    return new[: len(new) - len(old) + stem] + stored[stem:]


def _is_a_scale(name: str) -> ArgumentError:
    return ArgumentError(
        f"{quote(name)} belongs to a quantised weight, whose values already include it: give the weight's "
        "values alone, or set codes and scales with ckpt.stored.replace"
    )


@collector_paused()
def with_weights(model: Model, wanted: Wanted, paired: Container[str] = ()) -> Model:
    """The model with the `wanted` weights. If the scheme cannot describe them all, it becomes dense.

    `paired` names the new tensors that are codes and scales of their own, for which the user answers.
    """
    values = model.values
    for name in filterfalse(values.names.__contains__, wanted) if values.has_scales else ():
        if name in model.stored and name not in paired:
            raise _is_a_scale(name)
    misfits = (
        name
        for name, given in wanted.items()
        if given is not name and name not in paired and not _fits(model, name, given)
    )
    if (edited := next(misfits, None)) is not None:
        nodes = {name: values[given] if isinstance(given, str) else given for name, given in wanted.items()}
        text = f"the {model.quantization} scheme does not hold for {quote(edited)}, so all the model is dense"
        return as_dense(model, nodes).with_notes(noted("made-dense", text, [edited]))
    if values.has_scales:
        return model.with_tensors(_stored(model, wanted))
    stored = model.stored
    return model.with_tensors(
        {n: stored[each] if isinstance(each, str) else each for n, each in wanted.items()}
    )


def _recognised(model: Model, new: Model) -> Wanted:
    """The tensors of `new`, with its name in the place of each that is one of the model's own weights."""
    values = model.values
    if not (new.untouched or values.has_scales):
        return new.stored
    names = cache(lambda: {values.codes(name): name for name in values})
    wanted: dict[str, Node | str] = {}
    for name, node in new.stored.items():
        codes = new.untouched.get(node, node)
        own = name if name in values and values.codes(name) == codes else names().get(codes)
        wanted[name] = own if own is not None and values[own] == node else node
    return wanted


def with_tensors_of(model: Model, new: Model, known: Mapping[str, str | None] | None = None) -> Model:
    """The same repo with the tensors of `new`, which a user has put together.

    `known` lists all the names, each with that of the model's own weight if `new` therefore lacks it.
    """
    own, wanted = new.values, _recognised(model, new)
    coded = (name for name in own if own.stem(name) is not None) if own.paired else ()
    paired = {each for name in coded for each in own.stored_names(name)}
    paired.update(*own.shared.values())
    if known:
        wanted = {name: wanted[name] if old is None else old for name, old in known.items()}
    return replace(
        with_weights(model, wanted, paired).drawing_on(new),
        limits=new.limits if model.limits == DEFAULT_LIMITS else model.limits,
        skipped={name: reason for name, reason in model.skipped.items() if name not in wanted},
    )


def without_false_scheme(model: Model) -> Model:
    """A quantised model's config may come with just its values. Then it must not promise codes."""
    scheme = scheme_in(model.config.given)
    if not scheme or scheme.method not in METHODS or model.quantized:
        return model
    has_own_scales = any(is_unused(name, node, [scheme]) for name, node in model.stored.items())
    return model if has_own_scales or any(stray_scales(model.stored)) else without_schemes(model)
