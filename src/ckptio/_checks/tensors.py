"""What names, dtypes and shapes show of tensors that are not the model that they were."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._core.errors import quote, quote_list
from ckptio._core.nodes import Map, Node, Stored, Tiled, View
from ckptio._core.notes import Note, noted
from ckptio._core.sizes import counted
from ckptio._formats import registry
from ckptio._ops.casting import uncast
from ckptio._ops.model_ops import quantized_share
from ckptio._quant.scheme import FILES
from ckptio._repo import filenames, float32
from ckptio._repo.loaders import loader_of
from ckptio._repo.model import Component, Model
from ckptio._repo.training import NOT_LEARNT, WRAPPERS, wrapper_of

_PARAMETER = re.compile(r"(^|[._])(weight|bias)$")


def empty_parameters(model: Model) -> Iterator[Note]:
    if (
        not (model.stored or model.skipped)
        and (loader := loader_of(model.components[""]))
        and loader.is_adapter
    ):
        yield noted(
            "empty-parameters", "the adapter has no tensors, as ZeRO-3 saves it when they are not gathered"
        )
    if empty := [
        name for name, node in model.stored.items() if node.shape == (0,) and _PARAMETER.search(name)
    ]:
        text = (
            f"{counted(len(empty), 'parameter')} with no values ({quote_list(empty, 3)}), as ZeRO-3 "
            "saves them when they are not gathered"
        )
        yield noted("empty-parameters", text, empty)


def misnamed_variant(variant: str, nodes: Iterable[Node]) -> Iterator[Note]:
    counts = Counter[str]()
    for node in nodes if variant in filenames.VARIANT_DTYPES else ():
        counts[node.dtype] += node.count if node.dtype.kind == "float" else 0
    # Tensors that must stay float32 may outweigh the rest, as in T5.
    if counts.total() and not counts[filenames.VARIANT_DTYPES[variant]]:
        held = counts.most_common(1)[0][0]
        text = f"the files are named as the variant {quote(variant[1:])}, but hold {held}"
        yield noted("variant-misnamed", text)


def _rounded(component: Component, nodes: Mapping[str, Node], trained: Container[Node]) -> list[str]:
    """The float32 tensors that a cast rounds, if most of the model was in 16 bits already.

    Those that an adapter has `trained` are float32 for the optimizer's sake, and not for the model's.
    """
    before = {name: each for name, node in nodes.items() if (each := uncast(node)) not in trained}
    writer = registry.named(component.stored.format).writer if component.stored else None
    names = [
        name
        for name, node in before.items()
        if node is not nodes[name] and node.dtype is FLOAT32 and isinstance(node, Stored | View | Tiled)
    ]
    halves = sum(node.count for node in before.values() if node.dtype.unit_bytes == 2) if names else 0
    singles = (node.count for node in before.values() if node.dtype is FLOAT32 and type(node) is not Map)
    if halves <= sum(singles):
        return []
    # Where a format has all its vectors in float32, that says nothing about the model.
    loaded = (name for name in names if nodes[name].count > 1 and not NOT_LEARNT.search(name))
    return [name for name in loaded if not (writer and writer.needs_float32(name, nodes[name].shape))]


def _cast_notes(model: Model, dtype: DType) -> Iterator[Note]:
    precise = float32.float32_names(model, dtype)
    floats = (n for n, node in model.stored.items() if node.dtype.kind == "float" and node.dtype is not dtype)
    if kept := [name for name in floats if name in precise]:
        text = f"the cast keeps {counted(len(kept), 'tensor')} that must be in float32: {quote_list(kept)}"
        yield noted("cast-keeps-float32", text, kept)
    # Blocks that this conversion makes are of the cast values.
    if packed := [
        n for n, node in model.stored.items() if node.dtype.block > 1 and not quantized_share([node])
    ]:
        text = f"the cast leaves the quantised tensors {quote_list(packed)} as they are"
        yield noted("cast-keeps-quantized", text, packed, "--dequantize includes them")
    trained = set(model.unrounded.values())
    for prefix, component, nodes in model.parts() if dtype.unit_bytes == 2 else ():
        if not float32.is_in_table(component.config.readable) and (
            rounded := _rounded(component, nodes, trained)
        ):
            names = [prefix + name for name in rounded]
            text = f"the cast rounds {quote_list(names)}, which this 16-bit model may need in float32"
            yield noted("cast-rounds-float32", text, names)


def _stale_scales(model: Model) -> Iterator[Note]:
    """A doubt if a weight that is no longer codes has taken their place beside their scales."""
    stored, stale = model.stored, []
    for weight in (weight for each in model.scales for weight in each.paired.values()):
        for name in dict.fromkeys((weight.dense_name(weight.name), weight.name)):
            is_dense = name in stored and name not in model.quantized
            if is_dense and any(stored.get(each) == node for each, node in weight.parts.items()):
                stale.append(name)
    # A checkpoint that was built from a dict has no earlier account of its scales, only their names.
    if model.source is None and model.schemes:
        from ckptio._quant.table import has_parts_in

        matrices = (
            name for name, node in stored.items() if len(node.shape) > 1 and name not in model.quantized
        )
        claimed = {node for weight in model.quantized.values() for node in weight.parts.values()}
        loose = {name for name, node in stored.items() if node not in claimed}
        stale += (name for name in matrices if name in loose and has_parts_in(loose, name))
    if stale:
        text = f"{quote_list(stale)} would be values beside the scales of the codes that they replace"
        yield noted("scales-without-codes", text, stale)


def _lost_scheme(model: Model) -> Iterator[Note]:
    """A doubt if an edit has left codes with a config by which a loader would take them for weights."""
    if model.unedited is None or not model.quantized or model.schemes or not model.config.readable:
        return
    was_made_dense = not model.files.dropped.isdisjoint(FILES)
    known = set() if was_made_dense else set(model.unedited.values())
    if bare := [n for n, each in model.quantized.items() if each.is_described or each.codes not in known]:
        text = f"{quote_list(bare)} would be quantised codes, and the config no longer says so"
        yield noted("codes-without-scheme", text, bare)


def tensor_notes(model: Model) -> Iterator[Note]:
    """The notes on the tensors that a conversion is about to write."""
    yield from _cast_notes(model, model.dtype) if model.dtype else ()
    yield from empty_parameters(model)
    present = set(model.stored.values()) if model.quantized else set()
    if bare := [
        n for n, each in model.quantized.items() if not (each.parts and present >= {*each.parts.values()})
    ]:
        text = f"{quote_list(bare)} would be quantised codes without their scales"
        yield noted("codes-without-scales", text, bare)
    yield from _stale_scales(model)
    yield from _lost_scheme(model)
    if wrapper := wrapper_of(model.stored):
        yield noted("wrapper-prefix", f"every name starts with '{wrapper}.', which no loader expects")
        return
    names = "." + ".".join(model.stored)
    if inner := next((each for each in WRAPPERS[1:] if f".{each}." in names), None):
        yield noted("wrapper-prefix", f"some names have '{inner}.' in them, which no loader expects")
