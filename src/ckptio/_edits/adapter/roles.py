"""What the names of an adapter's tensors say: the module that each is for, and what it is to that module."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from ckptio._core.errors import PlanError, quote
from ckptio._core.nodes import Node
from ckptio._repo.training import HOLDER, INNER_WRAPPER, WRAPPERS

PREFIX, WRAPPED = "base_model.model.", ".base_layer"
_OUTER = re.compile(rf"(?:(?:{'|'.join((*WRAPPERS, HOLDER))})\.)*{re.escape(PREFIX)}")
# A model's own state dict has the adapter's name after each role, and a saved adapter does not.
_PART = re.compile(
    r"\.(?:token_adapter\.)?(lora_[AB]|lora_embedding_[AB]|lora_magnitude_vector|trainable_tokens_delta)"
    r"(?:\.(?!(?:weight|bias)$)([^.]+))?(?:\.weight|(\.bias))?$"
)
_OF_DIFFUSERS = re.compile(r"\.lora(?:_linear_layer)?\.(down|up)\.weight$")
_WRAPPING = re.compile(r"\.(?:base_layer|token_adapter|original_module)(?=\.)")
_ORIGINAL, _COPY = ".original_module.", ".modules_to_save."


@dataclass
class Trained:
    """An adapter's tensors, by their paths in the loaded model."""

    parts: dict[str, dict[str, Node]] = field(default_factory=dict)
    """Each module's factors and the like, by their role, such as `lora_A`."""
    wholes: dict[str, Node] = field(default_factory=dict)
    copies: dict[str, Node] = field(default_factory=dict)
    """Those whose names say that they are of `modules_to_save`."""
    originals: dict[str, Node] = field(default_factory=dict)
    """What such a copy was made from."""


def path_of(name: str) -> str:
    """The name without what PEFT, torch.compile and the like put around and inside it."""
    outer = _OUTER.match(name := INNER_WRAPPER.sub("", name))
    return name[outer.end() :] if outer else name


def has_factors(names: Iterable[str]) -> bool:
    return any(".lora_" in name or ".lora." in name for name in names)


def sorted_by_role(tensors: Mapping[str, Node]) -> Trained:
    trained, parts = Trained(), {}
    for name in tensors:
        path = _OF_DIFFUSERS.sub(lambda m: ".lora_A" if m[1] == "down" else ".lora_B", path_of(name))
        parts[name] = path, _PART.search(path)
    adapters = {part[2] for _, part in parts.values() if part and part[2]} or {"default"}
    if len(adapters) > 1:
        raise PlanError(f"it holds the adapters {' and '.join(map(quote, sorted(adapters)))}: save one alone")
    own = f"{_COPY}{adapters.pop()}."
    for name, (path, part) in parts.items():
        plain = (path[: part.start()] if part else path).replace(own, ".").replace(_COPY, ".")
        if part is None:
            kind = trained.copies if _COPY in path else trained.wholes
            (trained.originals if _ORIGINAL in path else kind)[_WRAPPING.sub("", plain)] = tensors[name]
        elif _ORIGINAL not in path:  # The model runs the copy, and never the original.
            module = plain.removesuffix(own[:-1]).removesuffix(_COPY[:-1])
            roles, role = trained.parts.setdefault(module, {}), part[1] + (part[3] or "")
            if roles.setdefault(role, tensors[name]) != tensors[name]:
                raise PlanError(f"it has two tensors for {quote(f'{module}.{role}')}")
    return trained


def unwrapped(tensors: Mapping[str, Node]) -> tuple[Mapping[str, Node], Trained]:
    """The base and the adapter, of a model that was saved with PEFT's layers still in it."""
    if not any(f"{WRAPPED}." in name for name in tensors):
        return tensors, Trained()
    found = sorted_by_role(tensors)
    return found.originals | found.wholes, Trained(found.parts, copies=found.copies)
