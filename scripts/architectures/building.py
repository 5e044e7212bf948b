"""Building a model on the meta device with changed settings, and seeing what it does with its config."""

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from transformers import PreTrainedConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import PrefixChange, revert_weight_conversion
from transformers.initialization import no_init_weights

Shape = tuple[int, ...]
Settings = Mapping[str, Any]
"""Values by their dotted paths, such as `text_config.hidden_size`."""

# Other buffers are made anew by a loader that misses them.
_LEARNT_BUFFER = re.compile(r"(running_mean|running_var|correction_bias)$")
_NOT_SETTINGS = re.compile(
    r".*(token_id|token_index|tie_word_embeddings|dtype)$|rope_(parameters|scaling)|id2label"
)


def sections(config: Any, path: str = "") -> dict[str, Any]:
    """The config and those inside it, by the prefixes of their keys' paths."""
    found = {path: config}
    for key, value in vars(config).items():
        found |= sections(value, f"{path}{key}.") if isinstance(value, PreTrainedConfig) else {}
    return found


def locate(config: Any, path: str) -> tuple[Any, str]:
    above, dot, key = path.rpartition(".")
    return sections(config)[above + dot], key


def build(model_class: Any, config: Any, settings: Settings) -> Any:
    """The model, or None if it does not take these settings. Its head is tied, if it can be."""
    config = copy.deepcopy(config)
    for prefix, section in sections(config).items():
        vars(section).update(_prefix=prefix, tie_word_embeddings=True)
    for path, value in settings.items():
        section, key = locate(config, path)
        vars(section)[key] = value
    try:
        with torch.device("meta"):
            return model_class(config)
    except Exception:
        return None


@contextmanager
def without_values() -> Iterator[None]:
    with no_init_weights(), mock.patch.object(torch.Tensor, "uniform_", lambda self, *_: self):
        yield


def readers(model_class: Any, config: Any, settings: Settings) -> dict[str, set[str]]:
    """For each key that the model reads, or asks for in vain, the modules that do so."""
    found: dict[str, list[Any]] = defaultdict(list)
    original = PreTrainedConfig.__getattribute__

    def noting(section: Any, name: str) -> Any:
        own = object.__getattribute__(section, "__dict__")
        key = type(section).attribute_map.get(name, name)
        is_setting = key in own or not hasattr(type(section), key)
        declared = type(section).__dataclass_fields__.keys() - PreTrainedConfig.__dataclass_fields__.keys()
        is_private = key.startswith("_") and key not in declared
        if is_setting and "_prefix" in own and not (is_private or _NOT_SETTINGS.match(key)):
            frame = inspect.currentframe()
            while frame and not isinstance(frame.f_locals.get("self"), torch.nn.Module):
                frame = frame.f_back
            if frame and not isinstance(own.get(key), PreTrainedConfig):
                found[own["_prefix"] + key].append(frame.f_locals["self"])
        return original(section, name)

    with mock.patch.object(PreTrainedConfig, "__getattribute__", noting):
        model = build(model_class, config, settings)
    names = {id(module): name for name, module in model.named_modules()} if model else {}
    return {key: {names.get(id(each), "") for each in modules} for key, modules in sorted(found.items())}


def spy(value: Any, seen: list[Any]) -> Any:
    """An equal value that adds to `seen` whatever it is compared with."""
    kind = type(value)
    if kind in (list, tuple):
        return kind(spy(each, seen) for each in value)
    if kind not in (int, float, str):
        return value

    def noting(name: str) -> Any:
        def method(self: Any, other: Any) -> Any:
            seen.append(next((base(other) for base in (int, float, str) if isinstance(other, base)), None))
            return getattr(kind, name)(self, other)

        return method

    def is_true(self: Any) -> bool:
        seen.append(kind())
        return bool(value)

    names = ("__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__", "__contains__", "startswith")
    methods = {name: noting(name) for name in names if hasattr(kind, name)}
    same = {"__hash__": kind.__hash__, "__deepcopy__": lambda self, _: self, "__str__": lambda _: str(value)}
    return type(kind.__name__, (kind,), {**methods, **same, "__bool__": is_true})(value)


class Tensors(NamedTuple):
    """What a model must be given: the weights of its trunk, and its head for the vocabulary."""

    memory: dict[str, Shape]
    disk: dict[str, Shape]
    head: list[str]
    """Its names."""
    ties: list[list[str]]
    others: set[str]
    """The names of all its other tensors."""


def tensors_of(model: Any, conversions: list[Any]) -> Tensors | None:
    """None if transformers cannot save such a model."""
    state = model.state_dict(keep_vars=True)
    trunk = "" if model.base_model is model else f"{model.base_model_prefix}."
    spared = (*(model._keys_to_ignore_on_load_missing or ()), *(model._keys_to_ignore_on_save or ()))
    ignored, tied = "|".join(spared) or "$^", getattr(model, "all_tied_weights_keys", {})
    model._weight_conversions = conversions

    def on_disk(names: Any) -> dict[str, Shape]:
        chosen = {name: state[name] for name in names}
        stored = revert_weight_conversion(model, chosen) if conversions and chosen else chosen
        return {name: tuple(tensor.shape) for name, tensor in stored.items()}

    def is_learnt(name: str) -> bool:
        # Sinusoidal positions are frozen parameters.
        is_parameter = state[name].requires_grad or (
            isinstance(state[name], torch.nn.Parameter) and "pos" not in name
        )
        return bool(is_parameter or _LEARNT_BUFFER.search(name)) and not re.search(ignored, name)

    groups: dict[int, list[str]] = defaultdict(list)
    for name in state:
        groups[id(state.get(tied.get(name), state[name]))].append(name)
    try:
        output = model.get_output_embeddings()
        head = [f"{name}.weight" for name, module in model.named_modules() if module is output]
        head = [name for name in head if name in state]
        needed = [name for name in state if name in head or (name.startswith(trunk) and is_learnt(name))]
        others = state.keys() - set(needed)
        return Tensors(
            {name: tuple(state[name].shape) for name in needed},
            on_disk(needed),
            sorted({*head, *on_disk(head)}),
            [sorted({*names, *on_disk(names)}) for names in groups.values() if len(names) > 1],
            others | on_disk(others).keys(),
        )
    except Exception:
        return None


def saving_conversions(model: Any) -> list[Any]:
    every = get_model_conversion_mapping(model, add_legacy=False)
    return [each for each in every if not isinstance(each, PrefixChange)]
