"""What the names of the files in a model's folder mean."""

import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from ckptio._formats import registry

MODEL_STEMS = ("model", "pytorch_model", "diffusion_pytorch_model")
ADAPTER_STEM = "adapter_model"
PIPELINE_INDEX = "model_index.json"
STATE_FOLDER = ".ckptio"

# In order of precedence.
_EXTENSIONS = (
    ".safetensors",
    ".bin",
    ".pt",
    ".pth",
    ".ckpt",
    ".tar",
    ".gguf",
    ".npz",
    ".npy",
    ".parquet",
    ".arrow",
)
_CONVENTIONAL_EXTENSIONS = (".safetensors", ".bin", ".gguf", ".npz", ".parquet", ".arrow")
# Files with these endings are as often data as weights.
_DATA_EXTENSIONS = (".tar", ".npz", ".npy", ".parquet", ".arrow")

_INDEX = re.compile(
    r"(?P<base>.+?)(?P<extension>\.[a-z]+)(?P<old>\.\w+)?\.index(?P<new>\.[\w-]+)?\.json", re.I
)
_SHARD = re.compile(r"-\d{5,6}-of-\d{5,6}")
_LEFTOVER = re.compile(
    r"training_args\.bin|trainer_state\.json|(optimizer|scheduler|scaler|sampler|rng_state|random_states)(_\d+)?"
    r"\.(pt|pth|bin|pkl|safetensors)|.*_optim_states\.pt|events\.out\.tfevents.*|zero_to_fp32\.py|latest"
)
_FOREIGN = re.compile(
    r".+\.(onnx(_data|\.data)?|h5|keras|msgpack|ot|tflite|mlmodel|pb|distcp)(\.index\.json)?", re.I
)
_WEIGHTLESS = re.compile(r"tokenizer|scheduler|feature_?extractor|processor|guid|watermark", re.I)
_LEFTOVER_FOLDER = re.compile(r"checkpoint-\d+|global_step\d+|runs|wandb|lightning_logs|__pycache__")


class WeightName(NamedTuple):
    """`model.fp16-00001-of-00002.safetensors` has the stem "model" and the variant ".fp16"."""

    stem: str
    variant: str
    extension: str
    role: str
    """One of index, whole and shard."""

    @property
    def family(self) -> tuple[str, str, str]:
        return self.stem, self.variant, self.extension

    @property
    def is_conventional(self) -> bool:
        return self.stem in (*MODEL_STEMS, ADAPTER_STEM) and self.extension in _CONVENTIONAL_EXTENSIONS

    @property
    def may_be_data(self) -> bool:
        return self.extension in _DATA_EXTENSIONS and not self.is_conventional and self.role == "whole"

    def precedence(self) -> tuple[object, ...]:
        rank = _EXTENSIONS.index(self.extension) if self.extension in _EXTENSIONS else len(_EXTENSIONS)
        return self.stem == ADAPTER_STEM, self.variant, rank, self.role != "index", self.stem


@cache
def _is_weight_extension(extension: str) -> bool:
    if extension in _EXTENSIONS or extension in (".json", ".txt", ".md", ".model", ".py"):
        return extension in _EXTENSIONS  # the common cases, without importing every format
    return any(extension in format.extensions for format in registry.plugins().values())


def parse(name: str) -> WeightName | None:
    """None if the name is not that of weights or of their index."""
    variant = ""
    if match := _INDEX.fullmatch(name):
        base, extension, role = match["base"], match["extension"], "index"
        variant = match["old"] or match["new"] or ""
    else:
        base, dot, extension = name.rpartition(".")
        base, shards = _SHARD.subn("", base)
        extension, role = dot + extension, "shard" if shards else "whole"
    if not base or name.startswith(".") or not _is_weight_extension(extension.lower()):
        return None
    stem, dot, rest = base.partition(".")
    if stem in (*MODEL_STEMS, ADAPTER_STEM) and not variant:
        base, variant = stem, dot + rest
    return WeightName(base, variant, extension.lower(), role)


def is_split(name: str) -> bool:
    """Whether a set of such files has no index, and is known by its names alone."""
    return name.lower().endswith(".gguf")


def set_name(shard: str) -> str:
    """`x.gguf` for `x-00001-of-00002.gguf`."""
    return _SHARD.sub("", shard)


def is_leftover(name: str) -> bool:
    """Whether training left this file, which a model does not need."""
    return _LEFTOVER.fullmatch(name) is not None


def is_leftover_folder(name: str) -> bool:
    return _LEFTOVER_FOLDER.fullmatch(name) is not None


def is_foreign_weights(name: str) -> bool:
    """Whether this is a copy of the weights for a framework whose files we do not read."""
    return _FOREIGN.fullmatch(name) is not None


def needs_no_weights(component: str, class_name: str) -> bool:
    """Whether a pipeline's component is of a kind that has only a config."""
    return _WEIGHTLESS.search(f"{component} {class_name}") is not None


def weights_among(names: Iterable[str]) -> dict[str, WeightName]:
    return {name: parsed for name in names if not is_leftover(name) and (parsed := parse(name))}


def conventional_names() -> list[str]:
    """What to try where a folder cannot be listed, in order of precedence."""
    files = ["model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model.bin"]
    files += ["diffusion_pytorch_model.bin", "adapter_model.safetensors", "adapter_model.bin"]
    files += [f"model{extension}" for extension in _CONVENTIONAL_EXTENSIONS[1:]]
    return [name for file in files for name in (f"{file}.index.json", file)]


def shard_names(stem: str, variant: str, extension: str, count: int) -> list[str]:
    numbers = [f"-{number:05d}-of-{count:05d}" for number in range(1, count + 1)] if count > 1 else [""]
    return [f"{stem}{variant}{number}{extension}" for number in numbers]


def index_name(stem: str, variant: str, extension: str) -> str:
    return f"{stem}{extension}.index{variant}.json"
