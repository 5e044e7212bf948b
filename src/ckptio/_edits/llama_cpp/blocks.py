"""`--quantize q8_0`: a model's matrices in llama.cpp's blocks of 32 values."""

from collections.abc import Container

from ckptio._core.dtypes import DTYPES, FLOAT32
from ckptio._core.errors import quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import noted
from ckptio._edits.llama_cpp import FORMAT
from ckptio._formats.registry import writer_for
from ckptio._ops import casting
from ckptio._ops.layout import mapped
from ckptio._ops.model_ops import ROUNDED
from ckptio._repo.model import Model

_Q8_0 = DTYPES["Q8_0"]


def in_blocks(model: Model, kept: Container[str]) -> Model:
    """Every matrix of floats, with the embedding and the head, but those that are `kept` or do not fit."""
    needs_float32 = writer_for(FORMAT).needs_float32
    blocks: dict[str, Node] = {}
    misfits = []
    for name, node in model.stored.items():
        if node.dtype.kind != "float" or not node.count or name in kept or needs_float32(name, node.shape):
            continue
        if node.shape[-1] % _Q8_0.block:
            misfits.append(name)
        else:
            values = node if node.dtype in ROUNDED else casting.cast(name, node, FLOAT32)
            blocks[name] = mapped(values, "quantize_blocks", _Q8_0)
    if misfits:
        text = f"q8_0 spares {quote_list(misfits)}, whose rows do not divide by {_Q8_0.block}"
        model = model.with_notes(noted("quantize-spares", text, misfits))
    if not blocks:
        text = "no matrix is left for q8_0 to quantise, so the model is as large as it was"
        model = model.with_notes(noted("nothing-quantized", text))
    return model.with_tensors(model.stored | blocks)
