"""ckptio ls"""

import json

from ckptio._cli import options, output
from ckptio._model.sizes import counted, format_size

_MOST_KEYS, _LONGEST_VALUE = 50, 100


def _brief(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _LONGEST_VALUE else text[:_LONGEST_VALUE] + "…"


def ls(
    url: options.Url,
    globs: options.Globs = None,
    as_json: options.Json = False,
    storage_option: options.StorageOptions = None,
    limit: options.LimitOptions = None,
) -> None:
    """List a checkpoint's tensors, from its headers alone."""
    checkpoint = options.opened(url, globs, storage_option, limit)
    rows = list(checkpoint._rows())
    if as_json:
        about = {"format": checkpoint.format, "metadata": checkpoint.metadata, "skipped": checkpoint.skipped}
        output.as_json(about | {"tensors": [row._asdict() for row in rows]})
        return
    output.table(
        ["name", "dtype", "shape", "size", ""],
        (
            [
                row.name,
                row.dtype,
                list(row.shape),
                format_size(row.nbytes),
                f"= {row.alias_of}" if row.alias_of else "",
            ]
            for row in rows
        ),
        right=["size"],
    )
    output.line()
    output.line(f"{checkpoint.format}: {counted(len(rows), 'tensor')}, {format_size(checkpoint.nbytes)}")
    for key, value in list(checkpoint.metadata.items())[:_MOST_KEYS]:
        output.line(f"metadata {_brief(key)}: {_brief(value)}")
    if len(checkpoint.metadata) > _MOST_KEYS:
        output.line(f"and {len(checkpoint.metadata) - _MOST_KEYS:,} more metadata keys, which --json prints")
    for name, reason in checkpoint.skipped.items():
        output.line(f"skipped {name}: {reason}")
