"""ckptio ls"""

from typing import Annotated

import msgspec
import typer

from ckptio._cli import options, output
from ckptio._explore import tree
from ckptio._explore.overview import listing
from ckptio._model.sizes import counted, format_size


def ls(
    url: options.Url,
    globs: options.Globs = None,
    as_tree: Annotated[
        bool, typer.Option("--tree", help="Show the modules as a tree, with repeated layers folded.")
    ] = False,
    as_json: options.Json = False,
    verbose: options.Verbose = 0,
    storage_option: options.StorageOptions = None,
    limit: options.LimitOptions = None,
) -> None:
    """List a checkpoint's tensors, from its headers alone."""
    checkpoint = options.opened(url, globs, storage_option, limit)
    if as_json:
        about = {"format": checkpoint.format, "metadata": checkpoint.metadata, "skipped": checkpoint.skipped}
        modules = (
            {"tree": msgspec.to_builtins(tree.rows(checkpoint._overview().root), enc_hook=str)}
            if as_tree
            else {}
        )
        output.as_json(about | {"tensors": [row._asdict() for row in checkpoint._rows()]} | modules)
        return
    if as_tree:
        print(*checkpoint._overview().lines(), sep="\n")
        return
    rows = (
        [name, dtype, list(shape), format_size(nbytes), "" if alias_of is None else f"= {alias_of}"]
        for name, dtype, shape, nbytes, _, alias_of in checkpoint._rows()
    )
    output.table(["name", "dtype", "shape", "size", ""], rows, right=["size"])
    output.line()
    output.line(
        f"{checkpoint.format}: {counted(len(checkpoint), 'tensor')}, {format_size(checkpoint.nbytes)}"
    )
    for line in listing("metadata", checkpoint.metadata):
        output.line(line)
    for name, reason in checkpoint.skipped.items():
        output.line(f"skipped {name}: {reason}")
