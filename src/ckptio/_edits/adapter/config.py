"""adapter_config.json: the settings that a merge follows, and those that rule one out."""

import math
from collections.abc import Mapping
from typing import Any

import msgspec

from ckptio._core.errors import PlanError, quote
from ckptio._core.patterns import fullmatch

# The saved tensors already say what these chose, or they matter only in training.
_IGNORED = """auto_mapping base_model_name_or_path bias eva_config exclude_modules inference_mode
    layers_pattern layers_to_transform lora_bias lora_dropout megatron_config megatron_core modules_to_tie
    peft_version qalora_group_size revision runtime_config target_modules target_modules_to_tie task_type
    merge_weights unsloth_fixed""".split()  # noqa: SIM905
# Every other way to start, such as PiSSA's, also changes the base model.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")


class LoraConfig(msgspec.Struct):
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

    def rank(self, module: str) -> int:
        return int(_for_module(self.rank_pattern, module, self.r))

    def scale(self, module: str) -> float:
        rank = self.rank(module)
        alpha = _for_module(self.alpha_pattern, module, self.lora_alpha)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def _for_module(patterns: Mapping[str, float] | None, module: str, default: float) -> float:
    """The first pattern wins that matches the name, or all that follows one of its dots."""
    fitting = (value for key, value in (patterns or {}).items() if fullmatch(rf"(?:.*\.)?(?:{key})", module))
    return next(fitting, default)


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
    if settings.init_lora_weights not in _PLAIN_STARTS:
        raise PlanError(
            f"its init_lora_weights is {quote(str(settings.init_lora_weights))}, for which PEFT alters the "
            "base model too: save it as a plain LoRA with PEFT first"
        )
    return settings
