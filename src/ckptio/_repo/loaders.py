"""The loaders, other than transformers, that look for a repo's weights under a name of their own."""

from collections.abc import Callable, Set
from typing import NamedTuple

from ckptio._repo import filenames
from ckptio._repo.config import Json
from ckptio._repo.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_STEM,
    DIFFUSERS_LORA_STEM,
    DIFFUSERS_STEM,
    NATIVE_STEM,
    TRANSFORMERS_STEMS,
)
from ckptio._repo.inputs import WeightFiles
from ckptio._repo.model import Component


class Loader(NamedTuple):
    name: str
    stem: str
    """Of its safetensors files. Empty if that is the format's usual one."""
    reads_shards: bool = False
    torch_stem: str = ""
    """Of its PyTorch files, if that is another."""
    is_described_by: Callable[[Json, set[str]], bool] = lambda config, files: False
    """Whether a config, or the names of the other files, show weights of any name to be for this loader."""

    @property
    def is_adapter(self) -> bool:
        return self.stem in ("adapters", ADAPTER_STEM, DIFFUSERS_LORA_STEM)

    def stem_in_place_of(self, usual: str) -> str:
        """The stem for a format in which transformers has this one."""
        return (usual == TRANSFORMERS_STEMS[1] and self.torch_stem) or self.stem or usual


NATIVE = Loader("Mistral's or Meta's code", NATIVE_STEM, True)
_LOADERS = (
    Loader("mlx-lm", "adapters"),
    Loader("PEFT", ADAPTER_STEM, is_described_by=lambda config, _: "peft_type" in config),
    Loader("diffusers", DIFFUSERS_LORA_STEM),
    Loader("diffusers", "learned_embeds"),
    Loader("diffusers", DIFFUSERS_STEM, True, is_described_by=lambda config, _: "_class_name" in config),
    Loader(
        "open_clip",
        "open_clip_model",
        torch_stem="open_clip_pytorch_model",
        is_described_by=lambda config, files: "open_clip_config.json" in files and not config,
    ),
    Loader("timm", "", is_described_by=lambda config, _: {"architecture", "num_classes"} <= config.keys()),
    NATIVE,
)


def _stem_of(stored: WeightFiles) -> str:
    """That of its file, or of the first of the ranks that were joined."""
    names = (file.location.name for file in stored.files)
    name = stored.name or filenames.parse(next(filter(filenames.format_of_rank, names), ""))
    return name.stem.partition(".")[0] if name else ""


def loader_of(component: Component, names: Set[str] = frozenset()) -> Loader | None:
    """Who loads this model, by the name that its weights had, or else by its config.

    `names` are its tensors' present ones. Mistral's and Meta's code reads no others than it wrote.
    """
    stored = component.stored
    stem = _stem_of(stored) if stored else ""
    if stored and stem == NATIVE_STEM and not names <= stored.contents.tensors.keys():
        return None
    files = set(stored.listing.files) if stored and stored.listing else set()
    # mlx-lm puts a step's number first.
    stem = stem.lstrip("0123456789_") if ADAPTER_CONFIG in files else stem
    if named := next((each for each in _LOADERS if stem and stem in (each.stem, each.torch_stem)), None):
        return named
    config = component.config.readable or {}
    if "model_type" in config and "peft_type" not in config:
        return None
    return next((each for each in _LOADERS if each.is_described_by(config, files)), None)


def has_foreign_names(component: Component, names: Set[str] = frozenset()) -> bool:
    """Whether another framework saved the component, and these `names` are still among those that it gave."""
    stored = component.stored
    if stored is None or stored.foreign_format is None:
        return False
    return names <= stored.contents.tensors.keys()
