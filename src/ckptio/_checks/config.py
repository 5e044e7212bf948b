"""Whether a model's tensors are those that its config describes."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain

from ckptio._checks.outline import outline_fit, with_other_experts
from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import FormatError, LimitError, PlanError, quote, quote_list
from ckptio._core.nodes import Node, Ref
from ckptio._core.notes import Note, noted
from ckptio._formats import registry
from ckptio._quant.scheme import METHODS
from ckptio._quant.weights import Paired
from ckptio._repo import filenames
from ckptio._repo.architectures import Architecture, Fit, Shape, architecture_of
from ckptio._repo.config import Config, Json
from ckptio._repo.loaders import has_foreign_names, loader_of
from ckptio._repo.model import Component, Model
from ckptio._repo.training import NOT_LEARNT

_WIDTH = re.compile(
    r"hidden_(sizes?|dims?)|d_model|n_embe?d|(emb|embed|embedding|model)_(dims?|size)|dim|d_embed"
)
# Published models often lack these, and only some uses need them.
_DISPENSABLE = re.compile(r"(^|\.)(pooler\.|masked_spec_embed$|mask_token$)")


def _has_width(section: Json) -> bool:
    return any(
        _WIDTH.fullmatch(str(key)) or (type(each) is dict and _has_width(each))
        for key, each in section.items()
    )


def _described(component: Component, nodes: Mapping[str, Node]) -> Json | None:
    """The config, if it describes a model of transformers and these weights are the ones that go with it."""
    config = component.config.readable or {}
    is_model = isinstance(config.get("model_type"), str) and _has_width(config)
    return config if is_model and loader_of(component, nodes.keys()) is None else None


def _dense(model: Model) -> dict[str, Node] | None:
    """The weights under their dense names, or None if ckptio does not know how they are stored."""
    if not (schemes := model.schemes) and not model.quantized:
        return model.stored
    if not model.quantized or any(each.method not in METHODS or each.method == "mlx" for each in schemes):
        return None
    values = model.weights
    if len(values.paired) < len(model.quantized):
        return None
    try:
        shapes = {name: _checked_shape(weight) for name, weight in values.paired.items()}
    except PlanError:
        return None
    return {name: _shaped(values.codes(name), shapes.get(values.stored_name(name))) for name in values}


def _checked_shape(weight: Paired) -> tuple[int, ...]:
    """Settings that the scales contradict give no shape to compare. Float8 codes need no settings for it."""
    return (
        weight.shape()
        if weight.codes.dtype.startswith("float8")
        else weight.layout.build(weight.module).shape
    )


def _shaped(stored: Node, shape: tuple[int, ...] | None) -> Node:
    """Stands for the values of codes that have a `shape`, since making their node takes long."""
    return stored if shape is None else Ref(FLOAT32, shape, 0)


def _is_mlx(model: Model, nodes: Mapping[str, Node], fit: Fit) -> bool:
    is_stacked = bool(fit.missing) and any(".switch_mlp." in name for name in nodes)
    return is_stacked or model.metadata.values.get("format") == "mlx"


def _shown(shape: Shape) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape)}]"


def _remedy(missing: str, unexpected: list[str]) -> str | None:
    if any(name.startswith("blk.") for name in unexpected):
        return "these are GGUF's names, which transformers does not read: convert the original model"
    if any(".base_layer." in name for name in unexpected):
        return "the weights are still in a LoRA's layers: name that adapter's folder with --adapter"
    tail = missing.partition(".")[2] if missing.count(".") > 1 else missing  # Any name may end in "weight".
    for name in unexpected:
        if name.endswith((f".{missing}", f".{tail}")):
            prefix = name.removesuffix(missing if name.endswith(f".{missing}") else tail)[:-1]
            return f"strip the prefix {quote(prefix + '.')} with --subtree auto, or with --subtree {prefix}"
    return None


def _notes(fit: Fit, nodes: Mapping[str, Node], table: Architecture | None, prefix: str) -> Iterator[Note]:
    """`prefix` is that of a pipeline's component."""
    left = [name for name in nodes if name not in fit.found] if table and len(fit.found) < len(nodes) else []
    extra = [name for name in left if not (NOT_LEARNT.search(name) or table.may_use(name))] if table else []
    spared = [prefix + name for name in fit.missing if _DISPENSABLE.search(name)]
    missing = [name for name in fit.missing if not _DISPENSABLE.search(name)]
    subjects, unexpected = [prefix + name for name in missing], [prefix + name for name in extra or left]
    faults = [f"asks for {quote_list(subjects, 3)}, which the weights lack"] if missing else []
    for name, shape in fit.misshapen[:1]:
        hint = " (see its vocab_size)" if re.search("embed|wte|head|shared", name) else ""
        faults.append(
            f"asks for {_shown(shape)}{hint}, where {quote(prefix + name)} is {_shown(nodes[name].shape)}"
        )
    if faults:
        faults += [f"does not expect {quote_list(unexpected, 1)}"] if extra else []
        subjects += [prefix + name for name, _ in fit.misshapen]
        remedy = _remedy(missing[0], left) if missing else None
        yield noted("config-mismatch", f"the config {', and '.join(faults)}", subjects, remedy)
        return
    if spared:
        yield noted(
            "optional-weights-missing", f"the weights lack {quote_list(spared)}, as many models do", spared
        )
    if extra:
        yield noted("extra-tensors", f"transformers does not use {quote_list(unexpected)}", unexpected)


def _compared(model: Model, is_dequantized: bool) -> dict[str, list[Note]]:
    """The notes on each component that has a config to compare it with."""
    configs = {
        prefix: config
        for prefix, each, nodes in model.parts()
        if (config := _described(each, nodes)) and not has_foreign_names(each, nodes.keys())
    }
    dense = _dense(model) if configs else None
    listing = model.source and model.source.listing
    # An embedding model often keeps the class name of the language model that it was made from.
    needs_head = not (listing and filenames.MODULES in listing.files)
    found = {}
    for prefix, _, nodes in (model if dense is None else replace(model, stored=dense)).parts():
        if (config := configs.get(prefix)) is None:
            continue
        table = fit = None
        if dense is not None and (is_dequantized or "auto_map" not in config):
            table = architecture_of(config, needs_head=needs_head, takes_any_class=is_dequantized) or None
        if table and (fit := table.fit(nodes)) and not is_dequantized:
            # Codes that no layout has claimed stand for the weights that seem to be missing.
            unclaimed = (node.dtype.kind != "float" for name, node in nodes.items() if name not in fit.found)
            if _is_mlx(model, nodes, fit) or (fit.missing and model.schemes and any(unclaimed)):
                table = fit = None
        fit = fit and with_other_experts(fit, nodes, config, is_quantized=bool(model.schemes))
        fit = fit or outline_fit(nodes, config, needs_head=needs_head)
        fit = fit._replace(missing=[name for name in fit.missing if prefix + name not in model.skipped])
        found[prefix] = list(_notes(fit, nodes, table, prefix))
    return found


def _has_doubts(compared: Mapping[str, list[Note]]) -> bool:
    return any(note.level == "doubt" for notes in compared.values() for note in notes)


def _fitted_before_edits(model: Model) -> bool:
    """Whether the tensors satisfied the config, as it is or as it was, until the user changed them."""
    if model.unedited is None:
        return False
    as_stored = {
        name: replace(each, config=Config(each.config.file)) for name, each in model.components.items()
    }
    before = (
        replace(model, stored=model.unedited, components=each) for each in (as_stored, model.components)
    )
    return any((compared := _compared(each, False)) and not _has_doubts(compared) for each in before)


def unreadable_configs(model: Model) -> Iterator[Note]:
    for _, component, _ in model.parts():
        try:
            _ = component.config.value
        except FormatError as error:
            yield noted("config-unreadable", f"{error}, so the weights cannot be compared with it")
        except LimitError:
            continue


def config_notes(model: Model, format: str | None = None, *, is_dequantized: bool = False) -> list[Note]:
    """A doubt if the model, in this format or its own, lacks a weight of its config or has a wrong shape.

    A dequantised model is promised to be one of transformers, whatever its source's names or code.
    """
    own = model.format or registry.DEFAULT
    if registry.named(format or own).has_own_config or not registry.named(own).keeps_module_names:
        return []
    if any(note.code == "untranslated" for note in model.notes):  # A cause needs leave only once.
        return []
    compared = _compared(model, is_dequantized)
    return [] if _has_doubts(compared) and _fitted_before_edits(model) else list(chain(*compared.values()))
