"""What the headers say of a checkpoint, ready to be shown as text or as HTML."""

import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from ckptio._core.dtypes import DType
from ckptio._core.errors import Error, printable
from ckptio._core.nodes import first_names
from ckptio._core.sizes import counted, format_size
from ckptio._explore import tree
from ckptio._formats.pickle.imports import what_was_not_read
from ckptio._repo import pickles
from ckptio._repo.model import Model

_MOST_LISTED, _LONGEST_VALUE, _WIDEST_COLUMN, _BAR_WIDTH = 50, 100, 70, 12
LONGEST_RANGES = 1000
_COMMIT = re.compile(r"^(hf://[^@]+@[0-9a-f]{7})[0-9a-f]{33}")


def short_url(url: str) -> str:
    """The URL with a Hub commit cut to seven digits."""
    return _COMMIT.sub(r"\1", url)


def architecture(config: Mapping[str, Any], metadata: Mapping[str, Any]) -> str | None:
    """The model's architecture, as transformers, diffusers, timm or GGUF names it."""
    named = [config.get(key) for key in ("architectures", "_class_name", "architecture", "model_type")]
    found = next(filter(None, [*named, metadata.get("general.architecture")]), None)
    return found and brief(", ".join(map(str, found)) if isinstance(found, list) else found)


def short_count(count: float) -> str:
    for unit in ("", " k", " M", " B"):
        if count < 999.95:
            return f"{count:.1f}{unit}" if unit else f"{count:.0f}"
        count /= 1000
    return f"{count:,.1f} T"


def brief(value: object) -> str:
    """The start of a metadata value, which may be a vocabulary of 100,000 tokens."""
    pieces = islice(json.JSONEncoder(ensure_ascii=False).iterencode(value), _LONGEST_VALUE + 1)
    text = value if isinstance(value, str) else "".join(pieces)
    if len(text) <= _LONGEST_VALUE:
        return text
    return text[:_LONGEST_VALUE] + (f"… ({len(value):,} items)" if isinstance(value, list | dict) else "…")


def listing(kind: str, items: Mapping[str, Any], most: int | None = _MOST_LISTED) -> Iterator[str]:
    for key, value in islice(items.items(), most):
        yield f"{kind} {brief(key)}: {brief(value)}"
    if most is not None and len(items) > most:
        yield f"{kind}: and {len(items) - most:,} more"


def refused_imports(model: Model) -> list[str]:
    """What the model's pickles import that torch refuses, as far as a listing reads them."""
    return pickles.refused(model)


def refusals(names: list[str]) -> Iterator[str]:
    """What to say of the result of `refused_imports`."""
    unread = [what for name in names if (what := what_was_not_read(name))]
    for words, items in [
        ("pickle imports that weights_only=True refuses", [n for n in names if not what_was_not_read(n)]),
        ("pickles that were not read", unread),
    ]:
        if items:
            rest = f" and {len(items) - _MOST_LISTED:,} more" * (len(items) > _MOST_LISTED)
            yield f"{words}: {', '.join(map(brief, items[:_MOST_LISTED]))}{rest}"


def label(row: tree.TreeRow) -> str:
    """A list of layers is kept whole where it can be, since it is a glob too."""
    return row.label if row.copies > 1 and len(row.label) <= LONGEST_RANGES else brief(row.label)


def detail(row: tree.TreeRow) -> str:
    what = f"{row.dtype} {list(row.shape)}" if row.dtype else counted(row.tensors // row.copies, "tensor")
    what += f" in {row.coding}" if row.coding else ""
    return f"{row.copies:,} × {what}" if row.copies > 1 else what


def size(row: tree.TreeRow) -> str:
    return "tied" if row.tied else format_size(row.nbytes)


def _adapter_facts(model: Model) -> dict[str, str]:
    stored = model.components[""].stored
    config = (model.config.value if stored and stored.is_adapter else model.config.known) or {}
    keys = {"adapter": "peft_type", "rank": "r", "base": "base_model_name_or_path"}
    return {
        fact: brief(config[key]) for fact, key in keys.items() if config.get(key) and "peft_type" in config
    }


def _dense_counts(model: Model) -> Counter[DType]:
    """The dense model's parameters by their stored type. Tied ones count once, and scales not at all."""
    values, counts = model.weights, Counter[DType]()
    for codes, name in {values.codes(name): name for name in values}.items():
        counts[codes.dtype] += (values.paired.get(values.stored_name(name)) or codes).count
    return +counts


def parameters(model: Model) -> int:
    """The number of the dense model's parameters, with tied tensors counted once."""
    with suppress(Error):  # A damaged config leaves the count of what is stored.
        if model.quantized:
            return _dense_counts(model).total()
    return sum(node.count for node in set(model.stored.values()))


class Overview:
    """The facts and the tree that a view shows. Tied tensors count once, except in the number of tensors."""

    def __init__(self, model: Model) -> None:
        self.title = short_url(model.url or "Checkpoint") + " (edited)" * model.is_edited
        self.metadata, self.skipped = model.metadata.values, model.skipped
        self.refused = refused_imports(model)
        listed = model.values.listed if model.values.is_coded else None
        self.ties = first_names(
            {name: each.codes for name, each in listed.items()} if listed else model.stored
        )
        self.root = tree.fold(listed or model.stored, self.ties)
        self.dtypes: Counter[DType] = Counter()
        """The number of parameters of each, as they are stored."""
        self._count(self.root, 1)
        self.facts = {"format": model.format} if model.format else {}
        with suppress(Error):  # a closed checkpoint, or one whose config is damaged, still has a view
            self.facts |= _adapter_facts(model)
            if model.quantized:
                self.facts["quantization"] = str(model.quantization)
            if listed or model.quantized:
                self.dtypes = _dense_counts(model)
        self.parameters = self.dtypes.total()
        self.config = model.config.known or {}
        if named := architecture(self.config, self.metadata):
            self.facts = {"architecture": named} | self.facts
        self.facts |= {
            "size": format_size(
                sum(n.nbytes for n in set(model.stored.values())) if listed else self.root.nbytes
            ),
            "parameters": short_count(self.parameters),
            "tensors": f"{len(model.values):,}",
        }
        if (files := len(model.source.files) if model.source else 0) > 1:
            self.facts["files"] = f"{files:,}"

    def _count(self, entry: tree.TreeEntry, copies: int) -> None:
        for child in entry.children:
            if child.dtype is None:
                self._count(child, copies * child.repeats)
            elif child.nbytes:
                units = child.nbytes // child.dtype.unit_bytes
                self.dtypes[child.dtype] += copies * child.repeats * units * child.dtype.block

    def shares(self) -> Iterator[tuple[DType, float, str]]:
        for dtype, count in self.dtypes.most_common():
            share = count / self.parameters
            text = "<0.1%" if share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"
            yield dtype, share, text

    def share(self, row: tree.TreeRow) -> float:
        return row.nbytes / self.root.nbytes if row.nbytes else 0.0

    def _cells(self, rows: list[tree.TreeRow], indent: str | None) -> Iterator[tuple[str, str, str, str]]:
        for row in rows:
            branch, below = ("└─ ", "   ") if row is rows[-1] else ("├─ ", "│  ")
            if indent is None:
                branch = below = ""
            whole, eighths = divmod(round(self.share(row) * _BAR_WIDTH * 8), 8)
            bar = "█" * whole + " ▏▎▍▌▋▊▉"[eighths]
            yield (indent or "") + branch + printable(label(row)), detail(row), size(row), bar
            yield from self._cells(row.children, (indent or "") + below)

    def lines(self, most_rows: int | None = None) -> Iterator[str]:
        yield printable(self.title)
        yield printable(", ".join(f"{key} {value}" for key, value in self.facts.items()))
        if self.dtypes:
            yield ", ".join(f"{dtype} {text}" for dtype, _, text in self.shares())
        yield from map(printable, refusals(self.refused))
        if cells := list(self._cells(tree.rows(self.root, most_rows), None)):
            yield ""
            widths = [min(_WIDEST_COLUMN, max(map(len, column))) for column in zip(*cells)]
            for name, what, nbytes, bar in cells:
                yield f"{name:{widths[0]}}  {what:{widths[1]}}  {nbytes:>{widths[2]}}  {bar}".rstrip()
        if self.ties or self.metadata or self.skipped:
            yield ""
        for kind, items in [("tied", self.ties), ("metadata", self.metadata), ("skipped", self.skipped)]:
            yield from map(printable, listing(kind, items))
