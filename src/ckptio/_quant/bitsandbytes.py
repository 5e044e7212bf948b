"""The layouts of bitsandbytes, whose tensors describe themselves."""

from math import prod
from typing import Annotated

import msgspec
from msgspec.structs import replace

from ckptio._core.dtypes import UINT8, Shape
from ckptio._core.errors import quote
from ckptio._core.nodes import Node, Stored
from ckptio._ops import arithmetic, layout
from ckptio._ops.model_ops import ROUNDED, groups
from ckptio._ops.table import as_arguments
from ckptio._quant import steps
from ckptio._quant.module import Module

STATES = ("weight.quant_state.bitsandbytes__nf4", "weight.quant_state.bitsandbytes__fp4")
_Size = Annotated[int, msgspec.Meta(gt=0)]


class _QuantState(msgspec.Struct):
    shape: Annotated[tuple[_Size, ...], msgspec.Meta(min_length=1, max_length=8)]
    blocksize: _Size
    nested_blocksize: _Size | None = None
    nested_offset: float = 0.0


def _state(module: Module) -> _QuantState:
    suffix = next((name for name in STATES if name in module.tensors), STATES[0])
    try:
        return msgspec.json.decode(module.read(module.need(suffix, ["uint8"])), type=_QuantState)
    except (ValueError, RecursionError) as error:
        module.refuse(f"{quote(module.stem + suffix)} is damaged ({error})")


def shape_of(module: Module) -> Shape:
    shape = _state(module).shape
    if module.codes.nbytes != groups(prod(shape), 2):
        module.refuse(f"it is not the {groups(prod(shape), 2):,} bytes that the shape {list(shape)} needs")
    return shape


def _largest_of_blocks(module: Module, state: _QuantState, count: int) -> Node:
    """Each block's scale, which may itself be quantised."""
    if state.nested_blocksize is None:
        return steps.floats(module.need("weight.absmax", ROUNDED, (count,)))
    book = module.need("weight.nested_quant_map", ["float32"], (256,))
    outer = module.need("weight.nested_absmax", ["float32"], (groups(count, state.nested_blocksize),))
    codes = steps.taken(book, module.need("weight.absmax", ["uint8"], (count,)))
    centred = steps.scaled(codes, state.nested_blocksize, outer)
    return arithmetic.elementwise("add", [centred], as_arguments(state.nested_offset, 1))


def four_bit(module: Module) -> Node:
    """The values of NF4 or FP4 codes, whose blocks run over the flattened tensor."""
    module.require_method(None, "bitsandbytes")
    state, stored = _state(module), module.codes
    count, size, columns = prod(shape_of(module)), state.blocksize, state.shape[-1]
    # For FSDP the same bytes may be stored under a wider type.
    if isinstance(stored, Stored) and stored.strides is None:
        stored = replace(stored, dtype=UINT8, shape=(stored.nbytes,))
    if stored.dtype is not UINT8:
        module.need("weight", ["uint8"])
    scales = _largest_of_blocks(module, state, groups(count, size))
    # Where rows are whole blocks, a slice of the result is a plain slice of the codes.
    outer = state.shape[:-1] if not columns % size and not columns % 2 else ()
    pairs = layout.reshape(stored, (*outer, stored.count // prod(outer)))
    scales = layout.reshape(scales, (*outer, scales.count // prod(outer)))
    codes = steps.first(steps.unpacked(pairs, 4, "high"), count // prod(outer))
    book = steps.floats(module.need("weight.quant_map", ROUNDED, (16,)))
    return layout.reshape(steps.scaled(steps.taken(book, codes), size, scales), state.shape)


def eight_bit(module: Module) -> Node:
    """The values of LLM.int8() codes, with a scale for each row."""
    module.require_method(None, "bitsandbytes")
    codes = module.need("weight", ["int8"], rank=2)
    if "weight_format" in module.tensors and any(module.read(module.tensors["weight_format"])):
        module.refuse("its weight_format is a tiled one, for a certain GPU")
    product = steps.scaled(codes, 0, module.grid("SCB", codes.shape, (1, 0)))
    return arithmetic.elementwise("multiply", [product], as_arguments(1 / 127, 1))
