"""ckptio show"""

import ast
import sys
from itertools import takewhile
from math import prod
from typing import Annotated, Any

import typer

import ckptio
from ckptio._cli import options, output
from ckptio._cli.flags import Flags
from ckptio._cli.ls import Stored
from ckptio._core.errors import ArgumentError, quote
from ckptio._core.sizes import counted, format_size, parse_size

_MOST_PRINTED, _EDGE = 1000, 3
# What one value takes on its way to becoming text.
_BYTES_A_VALUE = 100


def _literal(node: ast.expr | None) -> Any:
    if isinstance(node, ast.Slice):
        return slice(*map(_literal, (node.lower, node.upper, node.step)))
    if isinstance(node, ast.Tuple):
        return tuple(map(_literal, node.elts))
    return None if node is None else ast.literal_eval(node)


def _split(checkpoint: ckptio.Checkpoint, wanted: str) -> tuple[str, str]:
    """The name and the index. A name may have brackets of its own, so the longest one wins."""
    cuts = [at for at, character in enumerate(wanted + "[") if character == "["]
    cut = next((at for at in reversed(cuts) if wanted[:at] in checkpoint), cuts[0])
    return wanted[:cut], wanted[cut:]


def _indexed(tensor: ckptio.Tensor, index: str) -> ckptio.Tensor:
    try:
        match ast.parse(f"_{index or '[...]'}", mode="eval").body:
            case ast.Subscript(value=ast.Name(), slice=inside):
                key = _literal(inside)
            case _:
                raise ValueError
    except (SyntaxError, ValueError, TypeError):
        raise ArgumentError(
            f"{quote(index)} is not an index: write one such as [0:4,:8] or [[1,5],-1]"
        ) from None
    try:
        return tensor[key]
    except (IndexError, TypeError, ValueError) as error:
        raise ArgumentError(
            f"cannot take {index} of a tensor of shape {list(tensor.shape)}: {error}"
        ) from None


def _edges(tensor: ckptio.Tensor) -> ckptio.Tensor:
    """Only the values that numpy's summary prints, and on each long axis one more for it to leave out."""
    for axis, extent in enumerate(tensor.shape):
        if extent > 2 * _EDGE + 1:
            ends = slice(_EDGE + 1), slice(-_EDGE, None)
            tensor = ckptio.concat([tensor[(*[slice(None)] * axis, end)] for end in ends], axis)
    return tensor


def _printable(tensor: ckptio.Tensor) -> ckptio.Tensor:
    """In a type that plain numpy has, without loss."""
    if tensor.dtype == "complex32":
        return tensor.cast("complex64")
    dtype = tensor.dtype
    is_small_float = dtype.kind == "float" and dtype.unit_bytes < 4 and dtype != "float16"
    if tensor.dtype.kind == "quantized":
        return tensor.dequantize()
    return tensor.cast("float32") if is_small_float else tensor


def show(
    flags: Flags,
    url: options.UrlArgument,
    wanted: Annotated[
        str, typer.Argument(metavar="NAME[INDEX]", help="A tensor, or part of one: 'embed.weight[0:4,:8]'.")
    ],
    everything: Annotated[
        bool, typer.Option("--all", help="Print every value of a large tensor, and not only its corners.")
    ] = False,
    raw: Annotated[bool, typer.Option("--raw", help="Print the stored bits, as unsigned integers.")] = False,
    memory: options.MemoryFlag = "512MiB",
    dequantize: options.Dequantize = False,
    stored: Stored = False,
) -> None:
    """Print a tensor's values, reading only those."""
    import numpy as np

    from ckptio._explore.values import has_values

    checkpoint = flags.open(url, dequantize)
    checkpoint = checkpoint.stored if stored or raw else checkpoint
    name, index = _split(checkpoint, wanted)
    try:
        whole = checkpoint[name]
    except KeyError as error:
        raise ArgumentError(str(error.args[0])) from None
    if name in checkpoint.stored and not has_values(checkpoint.stored[name].dtype):
        whole, raw = checkpoint.stored[name], True
    tensor = _indexed(whole if raw else _printable(whole), index)
    summary = not (everything or flags.as_json) and prod(tensor.shape) > _MOST_PRINTED
    needed = _edges(tensor) if summary and tensor.dtype.block == 1 else tensor
    # An empty tensor has no values, but JSON still spells out a list for each of its rows.
    items = prod(takewhile(bool, needed.shape)) if flags.as_json else prod(needed.shape)
    cost = needed.nbytes if summary else items * _BYTES_A_VALUE
    if cost > parse_size(memory):
        raise ArgumentError(f"printing this takes {format_size(cost)}: ask for a slice, or raise --memory")
    before = checkpoint.traffic
    values = needed.to_numpy(raw=raw)
    traffic = {key: now - then for key, now, then in zip(before._fields, checkpoint.traffic, before)}
    if flags.as_json:
        listed = np.stack([values.real, values.imag], -1) if values.dtype.kind == "c" else values
        about = {"name": name, "dtype": whole.dtype, "shape": tensor.shape, "raw": raw}
        output.as_json(about | {"values": listed.tolist(), "traffic": traffic})
        return
    output.line(f"{wanted}: {whole.dtype} {list(tensor.shape)}{', raw bits' if raw else ''}")
    print(np.array2string(values, 110, threshold=0 if summary else sys.maxsize, edgeitems=_EDGE))
    output.line(f"read {format_size(traffic['bytes'])} in {counted(traffic['requests'], 'request')}")
