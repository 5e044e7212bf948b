"""Giving a model other weights, while those that stay as they were keep their codes and scales."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from ckptio._core.errors import ArgumentError, quote
from ckptio._core.limits import DEFAULT_LIMITS
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._edits.dequantize import as_dense, without_schemes
from ckptio._quant.scheme import METHODS, scheme_in
from ckptio._quant.values import Values
from ckptio._quant.weights import is_unused, stray_scales
from ckptio._repo.model import Model

Wanted = Mapping[str, Node | str]
"""By name, each weight of the result: a new tensor, or the name of one of the model's own."""


def _fits(values: Values, name: str, given: Node | str) -> bool:
    """Whether the model's scheme, which says which layers have codes, is still true with this weight."""
    if isinstance(given, str):
        if given == name:
            return True
        weight = values.paired.get(values.stored_name(given))
        if weight and weight.endings[1] and name.rpartition(".")[2] != weight.endings[1]:
            return False  # No loader would find its scales.
        return name not in values or (weight is None) == (values.stored_name(name) not in values.paired)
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
    values, places = model.values, {name: at for at, name in enumerate(model.stored)}
    found: list[tuple[int, str, Node]] = []
    leading = []
    for name, given in wanted.items():
        old = given if isinstance(given, str) else name
        leading.append(place := places[values.stored_name(old)] if old in values else len(places))
        if not isinstance(given, str):
            found.append((place, name, given))
            continue
        stem = values.stem(old)
        stem, start = (old, name) if stem is None else (stem, name[: len(name) - len(old) + len(stem)])
        found += ((places[n], start + n[len(stem) :], model.stored[n]) for n in values.stored_names(old))
    found += ((places[old], new, model.stored[old]) for new, old in dict(_shared(values, wanted)).items())
    if all(a <= b for a, b in pairwise(leading)):
        found.sort(key=lambda each: each[0])
    stored: dict[str, Node] = {}
    for _, name, node in found:
        if stored.setdefault(name, node) is not node:
            raise _is_a_scale(name)
    return stored


def _is_a_scale(name: str) -> ArgumentError:
    return ArgumentError(
        f"{quote(name)} belongs to a quantised weight, whose values already include it: give the weight's "
        "values alone, or set codes and scales with ckpt.stored.replace"
    )


def with_weights(model: Model, wanted: Wanted, paired: Container[str] = ()) -> Model:
    """The model with the `wanted` weights. If the scheme cannot describe them all, it becomes dense.

    `paired` names the new tensors that are codes and scales of their own, for which the user answers.
    """
    values = model.values
    for name in wanted if values.has_scales else ():
        if name in model.stored and name not in values and name not in paired:
            raise _is_a_scale(name)
    misfits = (
        name for name, given in wanted.items() if name not in paired and not _fits(values, name, given)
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
    names = {values.codes(name): name for name in values}
    wanted: dict[str, Node | str] = {}
    for name, node in new.stored.items():
        codes = new.untouched.get(node, node)
        own = name if name in values and values.codes(name) == codes else names.get(codes)
        wanted[name] = own if own is not None and values[own] == node else node
    return wanted


def with_tensors_of(model: Model, new: Model) -> Model:
    """The same repo with the tensors of `new`, which a user has put together."""
    own = new.values
    coded = (name for name in own if own.stem(name) is not None) if own.paired else ()
    paired = {each for name in coded for each in own.stored_names(name)}
    paired.update(*own.companions.values())
    return replace(
        with_weights(model, _recognised(model, new), paired).drawing_on(new),
        limits=new.limits if model.limits == DEFAULT_LIMITS else model.limits,
        skipped={name: reason for name, reason in model.skipped.items() if name not in new.stored},
    )


def without_false_scheme(model: Model) -> Model:
    """A quantised model's config may come with just its values. Then it must not promise codes."""
    scheme = scheme_in(model.config.given)
    if not scheme or scheme.method not in METHODS or model.quantized:
        return model
    has_own_scales = any(is_unused(name, node, [scheme]) for name, node in model.stored.items())
    return model if has_own_scales or any(stray_scales(model.stored)) else without_schemes(model)
