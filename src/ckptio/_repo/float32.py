"""The tensors that a model needs in float32, whatever type the rest is cast to.

`_tables/float32.json` has a row for each `model_type` of transformers and each class of diffusers:

- `always` is a model's `_keep_in_fp32_modules_strict`, and `float16` its `_keep_in_fp32_modules`.
  transformers searches for each as a regular expression, anywhere in a name.
- The `_stored` lists add the names that those tensors have on disk, where they are renamed as they load, and
  tensors that the model's own code creates in float32.
- diffusers' `_keep_in_fp32_modules` are whole words of a name, and hold for every type.

scripts/float32_table.py makes the table, and tests/repos/test_float32.py compares it with the libraries.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ckptio._core.dtypes import DType
from ckptio._quant.scheme import nested_configs
from ckptio._repo.model import Model
from ckptio._tables import load


def table() -> dict[str, dict[str, Any]]:
    return load("float32")


def _rows(config: Mapping[str, Any] | None) -> Iterator[dict[str, list[str]]]:
    if config is None:
        return
    for part in nested_configs(config):
        if row := table()["transformers"].get(str(part.get("model_type"))):
            yield row
    if words := table()["diffusers"].get(str(config.get("_class_name"))):
        yield {"always": [rf"(?<![^.]){word}(?![^.])" for word in words]}


def is_in_table(config: Mapping[str, Any] | None) -> bool:
    return any(_rows(config))


def needing_float32(names: Collection[str], dtype: DType, config: Mapping[str, Any] | None) -> set[str]:
    """The tensors whose model gives other results once they are cast to `dtype`."""
    if dtype.unit_bytes >= 4:
        return set()
    # Only bfloat16 has the range that the `float16` lists are about.
    kinds = ("always",) if dtype == "bfloat16" else ("always", "float16")
    lists = [each for row in _rows(config) for kind, each in row.items() if kind.startswith(kinds)]
    patterns = [pattern.replace("*", ".*") for each in lists for pattern in each]
    # These two show in the names alone, so they also hold for a lone file, and for a model with its own code.
    if any(name.endswith("e_score_correction_bias") for name in names):
        patterns += ["e_score_correction_bias$", r"\.mlp\.gate\.weight$"]
    if dtype == "float16":
        patterns.append(r"\.DenseReluDense\.wo\.weight$")
    return set(filter(re.compile("|".join(patterns)).search, names)) if patterns else set()


def float32_names(model: Model, dtype: DType, *, may_read: bool = True) -> set[str]:
    """The model's tensors that a cast to `dtype` must spare. Without `may_read`, no config is fetched."""
    return {
        prefix + name
        for prefix, component, nodes in (model.parts() if dtype.unit_bytes < 4 else ())
        for name in needing_float32(
            nodes, dtype, component.config.readable if may_read else component.config.given
        )
    }
