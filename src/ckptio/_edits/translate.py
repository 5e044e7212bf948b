"""A model that TensorFlow or Flax saved, as transformers loads it."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial

from ckptio._core.errors import PlanError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._edits.name_maps import NameMap, main_dtype, name_map, translated
from ckptio._edits.unsaved import unsaved
from ckptio._repo.architectures import Architecture, ModelType, model_type
from ckptio._repo.config import Json, names_a_model, with_dtype
from ckptio._repo.filenames import usual_foreign_names
from ckptio._repo.loaders import has_foreign_names
from ckptio._repo.model import NO_METADATA, Model
from ckptio._repo.training import NOT_LEARNT

TRANSFORMERS = "transformers"
"""The recipe that asks for a translation, where none would be made by itself."""
_SHARES = "share_encoder_decoder_embeddings"


def _doubted(model: Model, text: str, subjects: list[str], remedy: str | None = None) -> Model:
    return model.with_notes(noted("untranslated", text, subjects, remedy))


def _class_of(model: Model, names: NameMap, kind: ModelType, config: Json) -> str:
    """The class that saved the weights. TensorFlow's long left in a config the class that it began with."""
    found = (re.search(names.scope, name) for name in model.stored if names.scope)
    scopes = {match[1].replace("_", "") for match in found if match}
    if saved := [name for name in kind.classes if name.lower() in scopes]:
        return max(saved, key=lambda name: name != kind.base)  # A trunk may have been built on its own.
    listed = config.get("architectures")
    stated = re.sub("^(TF|Flax)", "", str(listed[0])) if listed and isinstance(listed, list) else ""
    return names.classes.get(stated, stated)


def _true_of(config: Json, name: str, dtype: str) -> Json:
    """The config with this class. transformers casts to its dtype, which may be that of a PyTorch copy."""
    config = config | {"architectures": [name]} if name else config
    if config.get(_SHARES) is False:  # Only PyTorch's Marian can have two embeddings.
        config = config | {_SHARES: True}
    is_stale = any(config.get(key) not in (None, dtype) for key in ("dtype", "torch_dtype"))
    return with_dtype(config, dtype) if is_stale else config


def _misplaced(nodes: Mapping[str, Node], table: Architecture) -> Iterator[str]:
    """The names that the class cannot have. The table lists no head, and for some configs no layer."""

    def holder(name: str) -> str:
        """What comes before the last two words, which `may_use` judges."""
        return ".".join(table.outline(name).split(".")[:-2])

    found = table.fit(nodes).found
    holders = {holder(f"{g.layers}.{name}".lstrip(".")) for g in table.body.groups for name in g.tensors}
    for name in (name for name in nodes if name not in found and not NOT_LEARNT.search(name)):
        if not table.may_use(name) or ("#" in holder(name) and holder(name) not in holders):
            yield name


def _by_map(model: Model, names: NameMap, config: Json) -> Model:
    kind = model_type(config["model_type"])
    assert kind
    translate = partial(translated, names=names, to_transformers=True, model_type=config["model_type"])
    whole = translate(model.unedited).nodes if model.unedited else None
    nodes, old_names, _ = translate(model.stored)
    name = _class_of(model, names, kind, config)
    edit = partial(_true_of, name=name, dtype=main_dtype(model))
    table = Architecture(kind, name if name in kind.classes else kind.base, edit(config), needs_head=True)
    odd = [old_names[each] for each in _misplaced(nodes, table)]
    shares_head = names.own_heads is not None and config["model_type"] not in names.own_heads
    added = partial(unsaved, table=table, config=config, shares_head=shares_head)
    # What the user left out is not made anew.
    nodes |= {each: node for each, node in added(nodes).items() if each not in (whole or ())}
    whole = whole and whole | added(whole)
    # TensorFlow's bare models have the trunk's name before their weights', as those with heads do.
    start = f"{table.body.prefix}."
    if name == kind.base and all(each.startswith(start) for each in whole or nodes):
        nodes = {each.removeprefix(start): node for each, node in nodes.items()}
    model = replace(model, stored=nodes, unedited=whole, metadata=NO_METADATA).with_configs_edited(edit)
    if odd:
        text = f"transformers' {table.name} has no place for {quote_list(odd, 3)}"
        return _doubted(model, text, odd, "if the model does not need them, --exclude them")
    if name and name not in kind.classes:
        return _doubted(model, f"the config names {quote(name)}, a class that transformers lacks", [name])
    return model


def _is_untouched(model: Model, names: NameMap | None) -> bool:
    """Whether the tensors still have another framework's names. The user may have translated them."""
    if not any(has_foreign_names(each) for each in model.components.values()):
        return False
    if names and names.sign and any(re.search(names.sign, name) for name in model.stored):
        return True
    return not model.unedited or any(has_foreign_names(c, nodes.keys()) for _, c, nodes in model.parts())


def _has_loader(model: Model) -> bool:
    """Whether the output has a config of transformers or diffusers. Keras has configs of its own."""
    if not (model.source and (model.source.is_repo or model.config.is_required)):
        return False
    if model.is_pipeline:
        return True
    has_usual_name = model.source.files[0].location.name in usual_foreign_names()
    return model.config.value is not None if has_usual_name else names_a_model(model.config.readable)


def _from_framework(model: Model, names: NameMap | None) -> Model:
    framework = next(c.stored for c in model.components.values() if c.stored and has_foreign_names(c))
    config, kind = model.config.readable or {}, (model.config.readable or {}).get("model_type")
    if model.is_pipeline:
        what = "a pipeline"
    elif not names or not any(re.search(names.sign, name) for name in framework.contents.tensors):
        what = "a file that transformers did not save"
    elif "auto_map" in config:
        what = "a model with code of its own"
    elif isinstance(kind, str) and kind in names.model_types:
        return _by_map(model, names, config)
    else:
        what = f"the model type {quote(str(kind))}" if kind else "a config with no model_type"
    file = framework.files[0].location.name
    text = (
        f"{quote(file)} has another framework's names and layouts, which ckptio does not translate for "
        f"{what}, so the result would load with random weights"
    )
    return _doubted(model, text, [file])


def for_transformers(model: Model, *, is_asked: bool = False) -> Model:
    """The model with transformers' names and layouts, or with a doubt if it needs them and cannot get them.

    Unless that `is_asked`, a file that was named alone keeps its own, and so do Meta's and Mistral's models.
    """
    names = name_map(model.format) if model.format and has_foreign_names(model.components[""]) else None
    is_foreign = _is_untouched(model, names)
    if is_asked:
        from ckptio._edits.originals import from_original, is_original

        if is_original(model):
            return from_original(model)
        if not (model.is_pipeline or names_a_model(model.config.value)):
            raise PlanError(
                "the transformers recipe needs Meta's or Mistral's weights, or a config.json of transformers "
                "beside the weights or in --files-from"
            )
        if is_foreign and model.source and not model.source.is_repo:
            model = model.with_config(replace(model.config, is_required=True))
    return _from_framework(model, names) if is_foreign and _has_loader(model) else model
