"""The tensors around codes, by their names: which are explained, and which may be part of the weight."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from itertools import chain

from ckptio._core.caching import cached_attribute
from ckptio._core.nodes import Node

COMPANION = re.compile(r"scale|zero|absmax|quant|code_?book|g_idx|perm|lut|^SCB$|^s[uv]h?$")
_OF_ACTIVATIONS = (
    r"(\w+_)?(input|output|activation)_(global_)?(scale|zero_point)(_ub)?|scale_input|qscale_act"
)
_OF_CACHE = r"([qkv]|kv|prob)_(scale|zero_point)"
UNUSED = re.compile(f"{_OF_ACTIVATIONS}|{_OF_CACHE}|scaled_fp8|comfy_quant")
"""What the dense model has no use for: the scales of activations and of the KV cache, and tools' markers."""
_ACTIVATION_SCALE = re.compile(_OF_ACTIVATIONS)

_OF_LAYER = frozenset({"bias", "e_score_correction_bias", "expert_bias", "tid2eid", "_extra_state"})
"""What a dense linear layer or a router has beside its weight."""
_ACTIVATION = re.compile(r"(\w+_)?(act|activation|nonlinearity|[a-z]*[ei]lu)(_fn|_func|_impl|_?\d)?")
_OF_ACTIVATION = re.compile(r"weight|bias|eps|(alpha|beta|gamma)(_\w+)?")
"""What PReLU, xIELU, Snake and their kin learn."""

_SCALE = re.compile(r"(?<!up)(?<!down)scal(e|ing)|a(bs)?max", re.IGNORECASE)
_LEARNT_SCALE = re.compile(r"(logit|layer|per_expert)_?scale|scale_shift|norm\w{0,32}\.scale$")
_FILLER = re.compile(
    r"scal(es?|ing)|factors?|inv|a(bs)?max|weights?|w|fp8|meta|(de)?q(uant\w*)?scale|(de)?quant\w*|"
)
_MOST = 8


def _words(name: str) -> list[str]:
    return re.split(r"[-._/]", name.lower())


def _subject(name: str) -> tuple[str, ...]:
    """The words of a name that say which layer it is about. A weight and its scale have the same ones."""
    return tuple(word for word in _words(name) if not _FILLER.fullmatch(word))


def _is_scale(name: str) -> bool:
    is_explained = _LEARNT_SCALE.search(name) or UNUSED.fullmatch(name.rpartition(".")[2])
    return _SCALE.search(name) is not None and not is_explained


def _is_unused(name: str, end: str) -> bool:
    # Model Optimizer gives the KV cache an offset, under the names of other models' learnt biases.
    return UNUSED.fullmatch(end) is not None or name.endswith(("k_proj.k_bias", "v_proj.v_bias"))


class Neighbours:
    """The tensors of a model that no known layout has claimed."""

    def __init__(self, tensors: Mapping[str, Node], claimed: Container[str]) -> None:
        self._tensors, self._names = tensors, sorted(name for name in tensors if name not in claimed)

    def _in_layer(self, stem: str) -> Iterator[tuple[str, str]]:
        """The names in a layer, each with what follows the stem. A stack's go on from that of its codes."""
        for prefix in (stem,) if stem[-1:] in ("", ".") else (f"{stem}_", f"{stem}."):
            at = bisect_left(self._names, prefix)
            while at < len(self._names) and (name := self._names[at]).startswith(prefix):
                yield name, name[len(prefix) :]
                at += 1

    @cached_attribute
    def has_unused(self) -> bool:
        """Whether any layer may have `unused` tensors, which is quicker to tell than to ask each."""
        words = ("scale", "zero_point", "comfy_quant", "k_bias", "v_bias")
        return any(word in end for end in {name.rpartition(".")[2] for name in self._names} for word in words)

    def unused(self, stem: str) -> list[str]:
        """The layer's tensors that only serve to round activations, or to mark it."""
        return [name for name, end in self._in_layer(stem) if _is_unused(name, end)]

    @cached_attribute
    def _steps(self) -> Mapping[str, list[str]]:
        """The tensors that would change what goes into a layer, by the module that holds both."""
        found: defaultdict[str, list[str]] = defaultdict(list)
        for name in self._names:
            *path, last = name.split(".")
            # AutoAWQ wraps an activation, whatever its name, in a module that divides by `scales`.
            places = [at for at, word in enumerate(path) if _ACTIVATION.fullmatch(word)]
            places += [len(path) - 1] if last == "scales" else []
            if places and not _OF_ACTIVATION.fullmatch(last):
                found[".".join(path[: places[0]])].append(name)
        return found

    def unexplained(self, stem: str, *, has_vector_scales: bool) -> list[str]:
        """The tensors in a quantised layer or in its activation that a dense one would not have.

        Without `has_vector_scales`, activations are rounded with one scale, and a vector would smooth them.
        """
        found = [
            name
            for name, end in self._in_layer(stem)
            if not (end in _OF_LAYER or _is_unused(name, end))
            or (not has_vector_scales and self._tensors[name].count > 1 and _ACTIVATION_SCALE.fullmatch(end))
        ]
        parent = stem.removesuffix(".").rpartition(".")[0]
        return found or self._steps.get(parent, [])

    @cached_attribute
    def _scales(self) -> Mapping[object, list[str]]:
        """What may be a weight's scale: by its subject, by its module, and by the weight a level above it."""
        found: defaultdict[object, list[str]] = defaultdict(list)
        for name in filter(_is_scale, self._names):
            module, _, last = name.rpartition(".")
            above, _, own = module.rpartition(".")
            # A layer that is called `scale_proj` is not the scale of `proj`.
            if not (last in ("weight", "bias") and _SCALE.search(own)):
                found[_subject(name)].append(name)
            if _SCALE.search(name, len(module)):
                found[module, "beside"].append(name)
            if _SCALE.search(name, len(above)):
                found[f"{above}.weight".removeprefix(".")].append(name)
        return found

    def scales_near(self, name: str) -> list[str]:
        """A few tensors that look like scales of these codes, and are in their layer or named after them."""
        module, _, last = name.rpartition(".")
        if not self._scales or _SCALE.search(last):
            return []
        found = (self._scales.get(key, [])[:_MOST] for key in (_subject(name), (module, "beside"), name))
        return [each for each in dict.fromkeys(chain(*found)) if each != name]


def is_file_of_scales(name: str, weights: str) -> bool:
    """Whether a file beside the file of `weights` is named as one that holds their scales."""
    stem, _, extension = name.rpartition(".")
    added = set(_words(stem)) - set(_words(weights))
    signs = {"scale", "scales", "map"} if stem.startswith(weights.rpartition(".")[0]) else {"scale", "scales"}
    is_data = extension in ("pt", "pth", "bin", "safetensors", "json", "npz", "npy", "pkl")
    return is_data and bool(added & signs) and all(map(_FILLER.fullmatch, added - signs))
