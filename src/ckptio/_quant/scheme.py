"""Where a repo says that it is quantised, and with what."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

_KEYS = ("quantization_config", "compression_config", "quantization")
FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json", "quantization_config.json")
"""Some repos say it only in one of these. A dense repo must not have them."""
METHODS = (
    "fp8",
    "mxfp8",
    "fbgemm_fp8",
    "modelopt",
    "compressed-tensors",
    "mxfp4",
    "gptq",
    "awq",
    "bitsandbytes",
    "mlx",
)
"""Those that some layout reads."""
COMFY = "comfyui"
"""The method of what ComfyUI says inside a file. It limits how FP8 is read, and adds no layout."""
METADATA_KEYS = ("_quantization_metadata", "quantization_config")


class Scheme(NamedTuple):
    method: str
    settings: Mapping[str, Any]
    file: str


def _method(settings: Mapping[str, Any], file: str) -> str:
    """The method that the settings name, or failing that the one that their keys show."""
    if method := settings.get("quant_method"):
        name = str(method).lower().replace("compressed_tensors", "compressed-tensors")
        return "modelopt" if name.startswith("modelopt") else name
    signs = {
        "modelopt": "quant_algo" in settings,
        "bitsandbytes": settings.get("load_in_4bit") or settings.get("load_in_8bit"),
        "compressed-tensors": "config_groups" in settings,
        "fp8": settings.get("qformat_weight") == "fp8_e4m3",  # Mistral's params.json
        "awq": "w_bit" in settings,
        "gptq": file == "quantize_config.json" or "desc_act" in settings,
        "mlx": "bits" in settings and "group_size" in settings,
    }
    return next((method for method, shown in signs.items() if shown), "an unnamed method")


def nested_configs(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """A config, and those of the models inside it."""
    yield config
    for key, value in config.items():
        if isinstance(value, dict) and key.endswith("_config") and key not in _KEYS:
            yield from nested_configs(value)


def _says_so(key: str, value: object) -> bool:
    """Whether this key of a config describes quantisation. Some models use the same keys for other things."""
    signs = {"quant_method", "quant_algo", "qformat_weight", "config_groups", "sparsity_config", "bits"}
    if key == "quantization_config":
        return bool(value)
    return key in _KEYS and isinstance(value, dict) and not signs.isdisjoint(value)


def scheme_in(config: Mapping[str, Any] | None, file: str = "config.json") -> Scheme | None:
    """The scheme that a config or one of the `FILES` describes, if any."""
    for part in nested_configs(config or {}):
        for key in _KEYS:
            if _says_so(key, value := part.get(key)):
                settings = value if isinstance(value, dict) else {}
                return Scheme(_method(settings, file), settings, file)
    return Scheme(_method(config, file), config, file) if config and file in FILES else None


def without_scheme(config: Mapping[str, Any]) -> dict[str, Any]:
    """The config as a dense model would have it."""
    return {
        key: without_scheme(value) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in config.items()
        if not _says_so(key, value) and (key, value) != ("expert_dtype", "fp4")
    }


def dtype_in(config: Mapping[str, Any] | None) -> str | None:
    """The type that the model computes in."""
    given = (part.get(key) for part in nested_configs(config or {}) for key in ("dtype", "torch_dtype"))
    return next((name for name in given if name in ("bfloat16", "float16", "float32")), None)


def widths_in(config: Mapping[str, Any] | None) -> set[int]:
    """The numbers in a config that may be the width of a layer's input."""
    found: set[int] = set()
    for part in nested_configs(config or {}):
        found.update(
            v for key, v in part.items() if type(v) is int and key.endswith(("_size", "_dim", "_rank"))
        )
        if (
            type(heads := part.get("num_attention_heads")) is int
            and type(each := part.get("head_dim")) is int
        ):
            found.add(heads * each)
    return found
