"""ckptio ls"""

from typing import Annotated

import msgspec
import typer

from ckptio._api.checkpoint import model_of
from ckptio._cli import options, output
from ckptio._cli.flags import Flags
from ckptio._core.sizes import counted, format_size
from ckptio._explore import catalog, tree
from ckptio._explore.overview import Overview, listing, parameters


def ls(
    flags: Flags,
    url: options.UrlArgument,
    globs: options.GlobArguments = None,
    as_tree: Annotated[
        bool, typer.Option("--tree", help="Show the modules as a tree, with repeated layers folded.")
    ] = False,
    dequantize: options.Dequantize = False,
) -> None:
    """List a checkpoint's tensors, from its headers alone."""
    checkpoint = flags.open(url, dequantize)
    checkpoint = checkpoint.select(*globs) if globs else checkpoint
    model = model_of(checkpoint)
    if flags.as_json:
        totals = {"tensors": len(checkpoint), "parameters": parameters(model), "bytes": checkpoint.nbytes}
        about = {"format": checkpoint.format, "metadata": model.metadata.values, "skipped": model.skipped}
        result = {**about, "totals": totals, "tensors": [row._asdict() for row in catalog.rows(model.stored)]}
        if as_tree:
            result["tree"] = msgspec.to_builtins(tree.rows(Overview(model).root), enc_hook=str)
        output.as_json(result)
        return
    if as_tree:
        print(*Overview(model).lines(), sep="\n")
        return
    rows = (
        [name, dtype, list(shape), format_size(nbytes), "" if alias_of is None else f"= {alias_of}"]
        for name, dtype, shape, nbytes, _, alias_of in catalog.rows(model.stored)
    )
    output.table(["name", "dtype", "shape", "size", ""], rows, right=["size"])
    output.line()
    size = format_size(checkpoint.nbytes)
    output.line(f"{checkpoint.format}: {counted(len(checkpoint), 'tensor')}, {size}")
    for line in listing("metadata", model.metadata.values):
        output.line(line)
    for name, reason in checkpoint.skipped.items():
        output.line(f"skipped {name}: {reason}")
