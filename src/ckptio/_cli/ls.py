"""ckptio ls"""

from typing import Annotated

import msgspec
import typer

from ckptio._api.checkpoint import model_of
from ckptio._cli import options, output
from ckptio._cli.flags import Flags
from ckptio._core.sizes import counted, format_size
from ckptio._explore import catalog, tree
from ckptio._explore.overview import Overview, listing, parameters, refusals, refused_imports
from ckptio._quant.values import ListedWeight

Stored = Annotated[
    bool, typer.Option("--stored", help="Look at a quantised repo's codes and scales, and not at its values.")
]


def _remark(weight: ListedWeight | None, alias_of: str | None) -> str:
    if alias_of is not None:
        return f"= {alias_of}"
    return f"in {weight.coding}" if weight and weight.coding else ""


def ls(
    flags: Flags,
    url: options.UrlArgument,
    globs: options.GlobArguments = None,
    as_tree: Annotated[
        bool, typer.Option("--tree", help="Show the modules as a tree, with repeated layers folded.")
    ] = False,
    dequantize: options.Dequantize = False,
    stored: Stored = False,
) -> None:
    """List a checkpoint's tensors, from its headers. Sizes are those in the files."""
    checkpoint = flags.open(url, dequantize)
    checkpoint = checkpoint.stored if stored else checkpoint
    checkpoint = checkpoint.select(*globs) if globs else checkpoint
    model = model_of(checkpoint)
    listed = model.values.listed if model.values.is_coded else {}
    nbytes = sum(node.nbytes for node in model.stored.values())
    if flags.as_json:
        totals = {"tensors": len(checkpoint), "parameters": parameters(model), "bytes": nbytes}
        about = {"format": checkpoint.format, "metadata": model.metadata.values, "skipped": model.skipped}
        tensors = [row._asdict() for row in catalog.weight_rows(model, listed)]
        for tensor, each in zip(tensors, listed.values()):
            tensor["coding"] = each.coding or None
        result = {**about, "refused_imports": refused_imports(model), "totals": totals, "tensors": tensors}
        if as_tree:
            result["tree"] = msgspec.to_builtins(tree.rows(Overview(model).root), enc_hook=str)
        output.as_json(result)
        return
    if as_tree:
        print(*Overview(model).lines(), sep="\n")
        return
    rows = (
        [name, dtype, list(shape), format_size(size), _remark(listed.get(name), alias_of)]
        for name, dtype, shape, size, _, alias_of in catalog.weight_rows(model, listed)
    )
    output.table(["name", "dtype", "shape", "size", ""], rows, right=["size"])
    output.line()
    output.line(f"{checkpoint.format}: {counted(len(checkpoint), 'tensor')}, {format_size(nbytes)}")
    for line in (*refusals(refused_imports(model)), *listing("metadata", model.metadata.values)):
        output.line(line)
    for name, reason in checkpoint.skipped.items():
        output.line(f"skipped {name}: {reason}")
