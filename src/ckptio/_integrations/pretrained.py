"""`ckptio.from_pretrained`: a transformers model, or its tokenizer, with no weights on disk."""

import copy
import json
import shutil
import tempfile
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import ArgumentError, FormatError, PlanError, UnsupportedError, quote, quote_list
from ckptio._core.notes import warn_of
from ckptio._core.options import Options
from ckptio._core.workers import parallel_map
from ckptio._edits.dequantize import dequantized
from ckptio._edits.translate import for_transformers
from ckptio._integrations.libraries import library
from ckptio._integrations.torch_modules import doubts_about
from ckptio._ops import casting
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG
from ckptio._repo.model import Model
from ckptio._repo.training import NOT_LEARNT

_GENERATION_CONFIG, _CUSTOM_GENERATE = "generation_config.json", "custom_generate/generate.py"
# No tokenizer or processor reads these, and they may be large.
_UNREAD = (".safetensors", ".bin", ".pth", ".onnx", ".gguf", ".md", ".pdf", ".png", ".jpg", ".gif", ".mp4")
# transformers would take these without a word, and they would change nothing.
_ELSEWHERE = {
    **dict.fromkeys(("subfolder", "variant", "gguf_file", "use_safetensors"), "name it in the URL"),
    "revision": "name it in the URL, as in hf://owner/repo@revision",
    "token": "give it in storage_options",
    "state_dict": "give ckpt.replace(tensors) as the source",
}
_SHARDING = frozenset({"distributed_config", "device_mesh", "tp_plan", "tp_size"})
_SOLVED_BY_CODE = "If you have read the repo's code and trust it, pass trust_remote_code=True"


def _fetch(files: Mapping[str, bytes], paths: list[str], folder: Path) -> None:
    def fetch(path: str) -> None:
        if not (target := (folder / path).resolve()).is_relative_to(folder.resolve()):
            raise FormatError(f"the repo's file {quote(path)} lies outside its folder")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(files[path])

    parallel_map(fetch, paths)


def _named_class(transformers: Any, config: Mapping[str, Any], is_trusted: bool) -> Any:
    """The class that the config names, or the auto class under which the repo's own code offers that."""
    names, offered = config.get("architectures"), config.get("auto_map")
    name = str(names[0]) if names and isinstance(names, list) else ""
    autos = [
        auto
        for auto, path in (offered.items() if isinstance(offered, dict) else ())
        if auto.startswith("AutoModel") and str(path).endswith(f".{name}") and hasattr(transformers, auto)
    ]
    if autos and is_trusted:
        return getattr(transformers, autos[-1])
    found = getattr(transformers, name, None)
    if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
        return found
    what = f"transformers {transformers.__version__} has no model {quote(name)}"
    advice = _SOLVED_BY_CODE if autos else "Give the class, such as transformers.AutoModelForCausalLM"
    raise UnsupportedError(f"{what if name else 'the config names no architecture'}. {advice}")


def _as_transformers_reads_it(transformers: Any, model: Model) -> Model:
    """A scheme that it does not know would be passed over, and its codes taken for weights."""
    from transformers.integrations import is_deepspeed_zero3_enabled
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING

    config = model.config.value or {}
    scheme = config.get("quantization_config") or (config.get("text_config") or {}).get("quantization_config")
    method = scheme.get("quant_method") if isinstance(scheme, dict) else None
    if method == "torchao" or is_deepspeed_zero3_enabled():
        what = "torchao's weights" if method == "torchao" else "a model under DeepSpeed ZeRO-3"
        raise UnsupportedError(f"transformers loads {what} only from files: use ckptio.convert to fetch them")
    is_known = model.quantization == "bitsandbytes" or method in AUTO_QUANTIZER_MAPPING
    return dequantized(model, None) if model.quantization and not (scheme and is_known) else model


def _class_and_config(
    transformers: Any, kind: Any, folder: Path, keywords: dict[str, Any]
) -> tuple[Any, Any]:
    """As an auto class would find them, which takes no state dict. The config uses up its `keywords`."""
    import torch

    is_auto, trust = not issubclass(kind, transformers.PreTrainedModel), keywords["trust_remote_code"]
    if (config := keywords.pop("config", None)) is None:
        held = {
            key: keywords[key] for key in ("dtype", "torch_dtype", "quantization_config") if key in keywords
        }
        given = {key: value for key, value in keywords.items() if key not in held}
        reader = transformers.AutoConfig if is_auto else kind.config_class
        config, unused = reader.from_pretrained(folder, return_unused_kwargs=True, **given)
        keywords.clear()
        keywords |= unused | held | {"trust_remote_code": trust}
        keywords.pop("name_or_path", None)
    if is_auto:
        with torch.device("meta"):
            example = kind.from_config(copy.deepcopy(config), trust_remote_code=trust)
        kind = type(example)
        if type(example.config) is not type(config):  # the text model of a larger one
            scheme, config = getattr(config, "quantization_config", None), config.get_text_config()
            if scheme is not None:
                config.quantization_config = scheme
    return kind, config


def _refuse_gaps(model: Model, kind: Any, info: Mapping[str, Any]) -> None:
    """transformers fills what it did not get with random values, and only logs that."""
    problems = [
        f"{quote(name)} is {list(found)} in the checkpoint and {list(wanted)} in the model"
        for name, found, wanted in sorted(info["mismatched_keys"])[:3]
    ]
    if missing := sorted(name for name in info["missing_keys"] if not NOT_LEARNT.search(name)):
        problems.append(f"the checkpoint lacks {quote_list(missing)}")
        problems += [f"{quote(n)} was skipped: {model.skipped[n]}" for n in missing if n in model.skipped][:1]
    if problems and (unused := sorted(info["unexpected_keys"])):
        problems.append(f"the model has no place for {quote_list(unused, 3)}")
    if problems:
        raise PlanError(
            f"cannot load {kind.__name__}: {'; '.join(problems)}. For new layers that you mean to train, "
            "pass strict=False"
        )


def _load_model(
    model: Model, kind: Any, folder: Path, strict: bool, options: Options, keywords: dict[str, Any]
) -> Any:
    import transformers
    from transformers.core_model_loading import dot_natural_key

    from ckptio._integrations.lazy_state import LazyState

    wants_info = keywords.pop("output_loading_info", False)
    generation = keywords.pop("generation_config", None)
    if generation is None and (folder / _GENERATION_CONFIG).exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
    kind, config = _class_and_config(transformers, kind, folder, keywords)
    if generation is None and kind.can_generate():
        # Older repos keep these settings in config.json, from which the config's class drops them.
        generation = transformers.GenerationConfig.from_model_config(
            json.loads((folder / CONFIG).read_bytes())
        )
    keywords |= {"config": config, "generation_config": generation, "output_loading_info": True}
    keywords |= {"ignore_mismatched_sizes": True} if strict else {}
    values = {name: casting.dequantized(name, node, FLOAT32) for name, node in model.stored.items()}
    nodes = dict(model.with_tensors(values).prepared())
    with LazyState(nodes, sorted(nodes, key=dot_natural_key)) as state:
        if kind.__name__ in (config.architectures or ()) and _SHARDING.isdisjoint(keywords):
            state.start_early()
        try:
            loaded, info = kind.from_pretrained(None, state_dict=state.slices, **keywords)
        except RuntimeError as error:
            if "automatic conversion of the weights" not in str(error):
                raise
            raise PlanError(
                f"cannot load {kind.__name__}: tensors that it joins, such as experts, are missing or have "
                "other shapes. transformers has logged which"
            ) from error
    if strict:
        _refuse_gaps(model, kind, info)
    options.refuse_doubts(state.notes)
    warn_of(state.notes)
    loaded.name_or_path = loaded.config.name_or_path = model.url or ""
    if (folder / _CUSTOM_GENERATE).exists() and loaded.can_generate():
        loaded.generate = partial(loaded.load_custom_generate(folder, trust_remote_code=True), model=loaded)
    return (loaded, info) if wants_info else loaded


def _check_source(model: Model, files: Mapping[str, bytes]) -> None:
    where = model.url or "the checkpoint"
    if model.is_pipeline:
        raise UnsupportedError(f"{where} is a pipeline: name the folder of one of its transformers models")
    if ADAPTER_CONFIG in files:
        raise PlanError(
            f"{where} has an adapter: give ckptio.open(base).merge_adapter(adapter) as the source"
        )
    if CONFIG not in files:
        raise PlanError(
            f"{where} has no {CONFIG}: name the model's folder, or give ckpt.replace(config=…) as the source"
        )


def from_pretrained(
    model: Model,
    files_of: Callable[[Model], Mapping[str, bytes]],
    kind: Any,
    strict: bool,
    options: Options,
    keywords: dict[str, Any],
) -> Any:
    """`files_of` gives a model's other files."""
    transformers = library("transformers", "from_pretrained", "transformers torch")
    if int(transformers.__version__.partition(".")[0]) < 5:
        raise UnsupportedError(f"from_pretrained needs transformers 5, and finds {transformers.__version__}")
    for keyword in keywords.keys() & _ELSEWHERE.keys():
        raise ArgumentError(f"from_pretrained takes no {keyword}: {_ELSEWHERE[keyword]}")
    if kind is not None and not (isinstance(kind, type) and hasattr(kind, "from_pretrained")):
        raise TypeError(f"from_pretrained takes a class of transformers after the source, not {kind!r}")
    # Left unset, transformers would ask on the terminal.
    is_trusted = keywords["trust_remote_code"] = bool(keywords.get("trust_remote_code"))
    if is_model := kind is None or hasattr(kind, "from_config") or hasattr(kind, "state_dict"):
        library("torch", "from_pretrained", "torch")
        if (given := keywords.get("config")) is not None:
            if not isinstance(given, transformers.PreTrainedConfig):
                raise TypeError(f"config takes one of transformers' configs, not a {type(given).__name__}")
            model = model.with_config(model.config.replaced(json.loads(given.to_json_string())))
        _check_source(model := for_transformers(model), files_of(model))
        options.refuse_doubts(doubts := doubts_about(model))
        kind = kind or _named_class(transformers, model.config.value or {}, is_trusted)
        if not issubclass(kind, transformers.PreTrainedModel) and hasattr(kind, "state_dict"):
            raise UnsupportedError(f"{kind.__name__} is not a model of transformers: use ckpt.load_into")
        warn_of(doubts)
        model = _as_transformers_reads_it(transformers, model)

    def is_wanted(path: str) -> bool:
        if path.endswith(".py"):
            return is_trusted
        return path in (CONFIG, _GENERATION_CONFIG) if is_model else not path.endswith(_UNREAD)

    files, folder = files_of(model), Path(tempfile.mkdtemp(prefix="ckptio-"))
    with ExitStack() as cleanup:
        cleanup.callback(remove := partial(shutil.rmtree, folder, ignore_errors=True))
        _fetch(files, list(filter(is_wanted, files)), folder)
        try:
            if is_model:
                return _load_model(model, kind, folder, strict, options, keywords)
            loaded = kind.from_pretrained(folder, **keywords)
        except ValueError as error:
            if is_trusted or "trust_remote_code" not in str(error):
                raise
            raise UnsupportedError(f"{kind.__name__} needs code from the repo. {_SOLVED_BY_CODE}") from None
        # Some tokenizers save themselves by copying the file that they were made from.
        with suppress(TypeError):
            weakref.finalize(getattr(loaded, "tokenizer", loaded), remove)
            cleanup.pop_all()
        return loaded
