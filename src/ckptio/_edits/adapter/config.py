"""adapter_config.json: the settings that a merge follows, and those that rule one out."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from ckptio._core.caching import cached_attribute
from ckptio._core.errors import PlanError, quote
from ckptio._core.patterns import matcher

# The saved tensors already say what these chose, or they matter only in training.
_IGNORED = """base_model_name_or_path bias eva_config exclude_modules inference_mode layers_pattern
    layers_to_transform lora_bias lora_dropout megatron_config megatron_core modules_to_tie qalora_group_size
    revision runtime_config target_modules target_modules_to_tie merge_weights
    unsloth_fixed""".split()  # noqa: SIM905
# Every other way to start, such as PiSSA's, also changes the base model.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# It is matched against a reversed pattern, and stops short of an escape such as \d.
_PLAIN_ENDING = re.compile(r"(?:[\w.](?!\\))+")
_ALTERS_ENDING = re.compile(r"\||\(\?[a-zA-Z]|\\[xuU0-9]")
_DEEPEST, _LONGEST, _MOST_ALIKE = 32, 200, 1000


class LoraConfig(msgspec.Struct, dict=True):
    r: int = 8
    lora_alpha: float = 8
    peft_type: str = "LORA"
    init_lora_weights: bool | str | None = True
    use_rslora: bool | None = False
    use_dora: bool | None = False
    fan_in_fan_out: bool | None = False
    ensure_weight_tying: bool | None = False
    rank_pattern: dict[str, int] | None = None
    alpha_pattern: dict[str, float] | None = None
    modules_to_save: list[str] | None = None
    target_parameters: list[str] | None = None
    trainable_token_indices: list[int] | dict[str, list[int]] | None = None
    peft_version: str | None = None
    task_type: str | None = None
    auto_mapping: dict[str, Any] | None = None

    @cached_attribute
    def _ranks(self) -> "_Patterns":
        return _Patterns(self.rank_pattern or {}, self.r)

    @cached_attribute
    def _alphas(self) -> "_Patterns":
        return _Patterns(self.alpha_pattern or {}, self.lora_alpha)

    @cached_attribute
    def _saved(self) -> frozenset[str]:
        return frozenset(self.modules_to_save or ())

    @cached_attribute
    def _parameters(self) -> frozenset[str]:
        return frozenset(self.target_parameters or ())

    def rank(self, module: str) -> int:
        return int(self._ranks[module])

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        return self._alphas[module] / (math.sqrt(rank) if self.use_rslora else rank)

    def saves(self, path: str) -> bool:
        """Whether this tensor is in one of `modules_to_save`, of which PEFT trains a copy."""
        words = path.split(".")[:_DEEPEST]
        return any(not self._saved.isdisjoint(_endings(words[:end])) for end in range(1, len(words) + 1))

    def targets(self, path: str) -> bool:
        """Whether this tensor is one of `target_parameters`."""
        return not self._parameters.isdisjoint(_endings(path.split(".")[-_DEEPEST:]))


def _endings(words: list[str]) -> Iterator[str]:
    return (".".join(words[start:]) for start in range(len(words)))


def _folded(text: str) -> str:
    """A pattern's dot also matches an underscore."""
    return text.replace("_", ".")


class _Patterns:
    """A value for each module: that of the first pattern to match its name, or all after one of its dots.

    There may be a pattern for every module, so a name is tried only on those whose plain ending it has.
    """

    def __init__(self, patterns: Mapping[str, float], default: float) -> None:
        self._default = default
        self._by_ending: dict[str, list[tuple[int, Callable[[str], bool], float]]] = {}
        for number, (key, value) in enumerate(patterns.items()):
            plain = _PLAIN_ENDING.match(key.removesuffix("$").replace("\\.", ".")[::-1])
            ending = plain[0][::-1][-_LONGEST:] if plain and not _ALTERS_ENDING.search(key) else ""
            alike = self._by_ending.setdefault(_folded(ending), [])
            alike.append((number, _matcher(key), value))
            if len(alike) > _MOST_ALIKE:
                raise PlanError(f"its config has over {_MOST_ALIKE:,} patterns that end as {quote(key)} does")
        self._lengths = set(map(len, self._by_ending))

    def __getitem__(self, module: str) -> float:
        name = _folded(module)
        lists = (self._by_ending.get(name[len(name) - n :], ()) for n in self._lengths if n <= len(name))
        fitting = ((number, value) for each in lists for number, matches, value in each if matches(module))
        return min(fitting, default=(0, self._default))[1]


def _matcher(key: str) -> Callable[[str], bool]:
    pattern = rf"(?:.*\.)?(?:{key})"
    if not _PLAIN_ENDING.fullmatch(key):
        return matcher(pattern)
    # Most keys are just names, and compiling one takes longer than planning its module.
    return lambda module: f".{module}".endswith(f".{key}") or matcher(pattern)(module)


def settings_of(config: Mapping[str, Any] | None) -> LoraConfig:
    if config is None or "peft_type" not in config:
        raise PlanError("it has no adapter_config.json, which gives the scale of a PEFT adapter's update")
    if str(config["peft_type"]).upper() != "LORA":
        raise PlanError(f"its peft_type is {quote(str(config['peft_type']))}, and ckptio merges only LORA")
    for key, value in config.items():
        # PEFT adds methods often, each with a key that is empty unless it is used.
        if value and key not in LoraConfig.__struct_fields__ and key not in _IGNORED:
            raise PlanError(f"its config sets {quote(key)}, which ckptio does not know how to merge")
    try:
        settings = msgspec.convert(config, LoraConfig)
    except msgspec.ValidationError as error:
        raise PlanError(f"its config is damaged: {error}") from None
    if settings.lora_alpha == 0 and not settings.alpha_pattern:
        raise PlanError("its lora_alpha is 0, which would change nothing: put the run's value in its config")
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise PlanError(
            f"its init_lora_weights is {quote(str(settings.init_lora_weights))}, for which PEFT alters the "
            "base model too: save it as a plain LoRA with PEFT first"
        )
    return settings
