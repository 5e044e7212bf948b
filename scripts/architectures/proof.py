"""Trying an entry on random configs, with ckptio's own check, and taking back each claim that fails.

The study changes one setting at a time, behind the config's back. This finds what only several settings do
together, and what a config computes as it is made.
"""

import inspect
import json
import random
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import torch
from transformers import PreTrainedConfig
from transformers.core_model_loading import revert_weight_conversion

from ckptio._repo.architectures import Architecture, ModelType, Shape

_TRIALS = 24
_FIXED = re.compile(r"return_dict|output_(attentions|hidden_states)|is_encoder_decoder|.*_(id|index)$")


class _Tensor(NamedTuple):
    shape: tuple[int, ...]


def _varied(config: Any, counts: set[str], chance: random.Random, share: float) -> dict[str, Any]:
    """Arguments for another such config, with few layers and experts."""
    arguments: dict[str, Any] = {}
    for key in inspect.signature(type(config)).parameters:
        value = vars(config).get(key)
        if isinstance(value, PreTrainedConfig):
            arguments[key] = {"model_type": value.model_type, **_varied(value, counts, chance, share)}
        elif key in counts:
            arguments[key] = chance.choice([2, 3, 4, 8])
        elif _FIXED.match(key) or chance.random() >= share:
            continue
        elif isinstance(value, bool):
            arguments[key] = not value
        elif type(value) is int and value > 0:
            # No real model has a width that its heads do not divide.
            odd = [] if re.search("hidden|d_model|embd|embed_dim|head", key) else [3 * value, value + 1]
            arguments[key] = chance.choice([2 * value, max(1, value // 2), *odd])
    return arguments


def _samples(model_class: Any, config: Any, counts: set[str]) -> Iterator[tuple[Any, dict[str, Any]]]:
    """Each is a config as it is saved, and the tensors that go with it, under one spelling."""
    chance = random.Random(model_class.__name__)
    for trial in range(_TRIALS):
        try:
            arguments = _varied(config, counts, chance, (0.1, 0.25, 0.5)[trial % 3] if trial else 0)
            saved = json.loads(type(config)(**arguments).to_json_string())
            with torch.device("meta"):
                model = model_class(type(config).from_dict(json.loads(json.dumps(saved))))
            state = {k: v for k, v in model.state_dict().items() if k not in model.all_tied_weights_keys}
            spellings = state, revert_weight_conversion(model, state)
        except Exception:
            continue
        # Older versions saved the same model without this key, which tells ckptio to ask for no shapes.
        for section in (saved, *(each for each in saved.values() if isinstance(each, dict))):
            section.pop("per_layer_config", None)
        yield from ((saved, {k: _Tensor(tuple(v.shape)) for k, v in each.items()}) for each in spellings)


def _wrong_axes(wanted: Shape, found: Shape) -> set[int] | None:
    """None if not even the number of axes is right."""
    wrong = {at for at, (length, other) in enumerate(zip(wanted, found)) if length not in (None, other)}
    return wrong if len(wanted) == len(found) else None


def _take_back(body: dict[str, Any], missing: list[str], misshapen: dict[str, set[int] | None]) -> set[str]:
    """Drop the patterns of the missing tensors, which it returns, and the wrong axes of the others."""
    dropped = set()
    for group in body["groups"]:
        for pattern in list(group["tensors"]):
            name = ".".join(filter(None, [group.get("layers"), pattern or "*"]))
            regex = re.compile(
                re.sub(r"\\\$\d+", r"\\d+", re.escape(name.removeprefix(f"{body.get('prefix')}."))) + "$"
            )
            if any(map(regex.search, missing)):
                del group["tensors"][pattern]
                dropped.add(re.sub(r"\$\d+", "#", name))
            elif name := next(filter(regex.search, misshapen), ""):
                wrong, axes = misshapen[name], enumerate(group["tensors"][pattern].split(","))
                kept = ",".join("?" if at in wrong else axis for at, axis in axes) if wrong else "*"
                group["tensors"][pattern] = "*" if group["tensors"][pattern] == "*" else kept
    body["groups"] = [group for group in body["groups"] if group["tensors"]]
    return dropped


def _as_read(entry: dict[str, Any]) -> ModelType:
    """Through JSON, where a default that is a tuple becomes the list that a saved config has."""
    return msgspec.convert(json.loads(json.dumps(entry)), ModelType)


def prove(entry: dict[str, Any], model_class: Any, config: Any, counts: set[str]) -> set[str]:
    """Correct the body of this class in the entry. It gives the patterns that have turned out optional."""
    name, dropped = model_class.__name__, set[str]()
    body = entry["bodies"][entry["classes"][name]]
    for saved, tensors in _samples(model_class, config, counts):
        while table := Architecture(_as_read(entry), name, saved, needs_head=True):
            fit, before = table.fit(tensors), json.dumps(body)
            if not (fit.missing or fit.misshapen):
                break
            wrong = {each: _wrong_axes(shape, tensors[each].shape) for each, shape in fit.misshapen}
            dropped |= _take_back(body, fit.missing, wrong)
            if json.dumps(body) == before:  # Nothing tells which claim is at fault.
                body["groups"] = []
    return dropped
