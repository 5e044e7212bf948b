"""The last edit of a conversion to GGUF: llama.cpp's names and keys, or a doubt that says why not."""

from dataclasses import replace

from ckptio._core.collector import collector_paused
from ckptio._core.dtypes import FLOAT32, Shape
from ckptio._core.errors import FormatError, LimitError, quote, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._edits.llama_cpp import FORMAT
from ckptio._edits.llama_cpp.families import ARCHITECTURE, PAIRS_NEIGHBOURS, LlamaFamily, LostInGguf, names
from ckptio._edits.llama_cpp.rope import rope_for
from ckptio._edits.llama_cpp.settings import GgufSettings, family_of, keys_of, settings_of, shapes_of
from ckptio._edits.llama_cpp.tokenizer import TOKEN_TYPES, tokenizer_keys
from ckptio._edits.name_maps import translated
from ckptio._edits.originals import is_original
from ckptio._formats.base import Metadata, worth_reporting
from ckptio._formats.registry import writer_for
from ckptio._ops import casting
from ckptio._ops.model_ops import ROUNDED
from ckptio._repo.config import Json
from ckptio._repo.filenames import MODULES, NATIVE_CONFIG
from ckptio._repo.folder import StoredFolder
from ckptio._repo.model import Model
from ckptio._repo.training import NOT_LEARNT

_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"


def _checked(name: str, node: Node | None, shape: Shape) -> Node:
    if node is None:
        raise LostInGguf(
            f"it lacks the tensor {quote(name)}", "convert all the weights that the config describes"
        )
    if node.shape != shape:
        text = f"its config asks for {list(shape)}, where {quote(name)} is {list(node.shape)}"
        raise LostInGguf(text, "use the config that belongs to these weights")
    if node.dtype not in ROUNDED and not (node.dtype.kind == "quantized" and len(shape) > 1):
        raise LostInGguf(f"{quote(name)} is {node.dtype}", f"cast it to one of {', '.join(ROUNDED)}")
    return node


def _tensors(model: Model, settings: GgufSettings, family: LlamaFamily) -> dict[str, Node]:
    """The tensors to write, still under transformers' names. Without a head, llama.cpp uses the embedding."""
    nodes = {name: node for name, node in model.stored.items() if not NOT_LEARNT.search(name)}
    is_tied = settings.tie_word_embeddings
    if _HEAD in nodes and nodes[_HEAD] == nodes.get(_EMBEDDING, nodes[_HEAD] if is_tied else None):
        nodes[_EMBEDDING], is_tied = nodes.pop(_HEAD), True
    found = {name: _checked(name, nodes.get(name), shape) for name, shape in shapes_of(settings, family)}
    if _HEAD in nodes or not is_tied:
        found[_HEAD] = _checked(_HEAD, nodes.get(_HEAD), found[_EMBEDDING].shape)
    if extra := [name for name in nodes if name not in found]:
        remedy = "if the model does not need them, leave them out with --exclude"
        raise LostInGguf(f"llama.cpp has no place for {quote_list(extra)}", remedy)
    # llama.cpp takes vectors only in float32, so a cast of the whole model need not round them first.
    for name, node in nodes.items():
        if len(node.shape) == 1:
            nodes[name] = casting.cast(name, casting.uncast(node) if model.dtype else node, FLOAT32)
    return nodes


def _has_params(model: Model) -> bool:
    folder = model.source and is_original(model) and StoredFolder(model.source.folder)
    return bool(folder and folder.among([NATIVE_CONFIG]))


def _metadata(model: Model, keys: Json, nodes: list[Node]) -> Metadata:
    """The model's own metadata with these keys, typed as llama.cpp insists where it could be otherwise."""
    types = {key: "float32" for key, value in keys.items() if type(value) is float}
    own = {key: model.metadata.values[key] for key in worth_reporting(model.metadata) if key not in keys}
    metadata = Metadata(keys | own, FORMAT, types | {TOKEN_TYPES: "array:int32"})
    return writer_for(FORMAT).describe(metadata, nodes)


def _mapped(model: Model, config: Json) -> Model:
    if _has_params(model):
        remedy = "add --recipe transformers, and name the same model's transformers repo with --files-from"
        raise LostInGguf("it has Meta's or Mistral's own names and settings", remedy)
    if "model_type" not in config:
        if model.source and model.source.is_repo and model.config.value is not None:
            raise LostInGguf("its config names no model_type")
        return model
    family = family_of(config)
    if method := model.quantization:
        raise LostInGguf(
            f"it is quantised with {quote(method)}", "add --dequantize, and perhaps --quantize q8_0"
        )
    if model.source and model.source.listing and MODULES in model.source.listing.files:
        raise LostInGguf(f"it would lose the layers that {MODULES} lists, such as its pooling")
    settings = settings_of(config, family)
    architecture, tensors = family.architecture, _tensors(model, settings, family)
    rope, added = rope_for(config, settings, family)
    head_dim = settings.head if architecture == PAIRS_NEIGHBOURS else None
    nodes = added | translated(tensors, names(), to_transformers=False, head_dim=head_dim).nodes
    model.limits.check("max_array_items", settings.vocab_size, "the number of tokens")
    keys: Json = {ARCHITECTURE: architecture, "general.type": "model", "general.file_type": 0}
    keys |= {f"{architecture}.{key}": value for key, value in (keys_of(settings) | rope).items()}
    keys |= tokenizer_keys(model, config, settings.vocab_size)
    return replace(model, stored=nodes, metadata=_metadata(model, keys, list(nodes.values())))


@collector_paused()
def for_llama_cpp(model: Model, config: Json) -> Model:
    """The model as llama.cpp runs it. Where that would lose something, the same model with a doubt.

    Tensors that no settings describe stay as they are.
    """
    try:
        return _mapped(model, config)
    except (LostInGguf, FormatError, LimitError) as error:
        cause, *remedy = error.args if isinstance(error, LostInGguf) else (str(error),)
        text = f"the GGUF file would be a plain container that llama.cpp cannot run, since {cause}"
        return model.with_notes(noted("no-architecture", text, (), *remedy))
