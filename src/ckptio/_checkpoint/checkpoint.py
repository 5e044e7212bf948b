"""A checkpoint: an immutable mapping of names to lazy tensors."""

import copy
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from ckptio._checkpoint import cache, casting
from ckptio._checkpoint.catalog import Row, as_table, first_names, rows
from ckptio._checkpoint.names import matching, nearest
from ckptio._checkpoint.origin import Origin
from ckptio._checkpoint.prepare import prepare, stores_of
from ckptio._checkpoint.tensor import Tensor, as_tensor
from ckptio._formats.base import Contents, Metadata
from ckptio._model.dtypes import DType, as_dtype, in_numpy
from ckptio._model.errors import ArgumentError, quote
from ckptio._model.json import strict
from ckptio._model.limits import Limits
from ckptio._model.nodes import Node
from ckptio._model.sizes import counted, format_size, parse_size

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from ckptio._explore.overview import Overview
    from ckptio._stream.buffers import Array
    from ckptio._stream.chunks import Chunk
    from ckptio._stream.pipeline import Filled
    from ckptio._stream.progress import Progress

T = TypeVar("T")
Size = int | str
Globs = str | Iterable[str]

_PRINTED_ROWS = 80


class Traffic(NamedTuple):
    """What has been read since the checkpoint was opened."""

    requests: int
    bytes: int


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name. Get one from `ckptio.open`, or build one from tensors and numpy arrays."""

    def __init__(
        self, tensors: "Mapping[str, Tensor | Array]", *, metadata: Mapping[str, Any] | None = None
    ) -> None:
        if not all(isinstance(name, str) for name in tensors):
            raise TypeError("the names of tensors must be strings")
        given = [as_tensor(value, name) for name, value in tensors.items()]
        self._nodes: dict[str, Node] = {name: tensor._node for name, tensor in zip(tensors, given)}
        self._metadata = Metadata(strict(metadata or {}))
        self._skipped: dict[str, str] = {}
        self._limits = next((tensor._limits for tensor in given if tensor._limits != Limits()), Limits())
        self._stores = stores_of(list(self._nodes.values()))
        self._origin: Origin | None = None
        self._cast_to: DType | None = None
        self._tensors: dict[str, Tensor] = {}
        self._cache = cache.Cache()
        self._seen: Overview | None = None

    @classmethod
    def _opened(cls, origin: Origin, contents: Contents) -> Self:
        self = cls({})
        self._nodes, self._metadata, self._skipped = contents.tensors, contents.metadata, contents.skipped
        self._origin, self._stores, self._limits = (
            origin,
            [origin.location.store],
            origin.location.store.limits,
        )
        return self

    def _derive(self, nodes: dict[str, Node], skipped: dict[str, str] | None = None) -> Self:
        derived = copy.copy(self)
        derived._nodes, derived._tensors, derived._seen = nodes, {}, None
        derived._skipped = self._skipped if skipped is None else skipped
        return derived

    def __getitem__(self, name: str) -> Tensor:
        if name not in self._nodes:
            if name in self._skipped:
                raise KeyError(f"tensor {quote(name)} was skipped: {self._skipped[name]}")
            raise KeyError(f"there is no tensor {quote(str(name))}{nearest(str(name), self._nodes)}")
        if name not in self._tensors:
            self._tensors[name] = Tensor(self._nodes[name], name, self._limits, self._cache)
        return self._tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._nodes)

    def __len__(self) -> int:
        return len(self._nodes)

    def __contains__(self, name: object) -> bool:
        return name in self._nodes

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self._nodes else default

    def _ipython_key_completions_(self) -> list[str]:
        return list(self._nodes)

    def __repr__(self) -> str:
        where = f" {self.format} {quote(self.url)}" if self.url else ""
        return f"<Checkpoint{where}: {counted(len(self), 'tensor')}, {format_size(self.nbytes)}>"

    def _overview(self) -> "Overview":
        from ckptio._explore.overview import Overview

        # A notebook asks for both the text and the HTML.
        self._seen = self._seen or Overview(self)
        return self._seen

    def __str__(self) -> str:
        return "\n".join(self._overview().lines(_PRINTED_ROWS))

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self) if printer.indentation else str(self))

    def _repr_html_(self) -> str:
        from ckptio._explore.view import checkpoint_html

        return checkpoint_html(self._overview())

    @property
    def url(self) -> str | None:
        """Where it was opened, without credentials."""
        return self._origin.location.url if self._origin else None

    @property
    def format(self) -> str | None:
        return next(iter(self._origin.models.values())).format if self._origin else None

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata.values

    @property
    def skipped(self) -> dict[str, str]:
        """Why each thing that looks like a tensor, but cannot be read, is left out."""
        return dict(self._skipped)

    @property
    def nbytes(self) -> int:
        return sum(node.nbytes for node in self._nodes.values())

    @property
    def max_tensor_nbytes(self) -> int:
        return max((node.nbytes for node in self._nodes.values()), default=0)

    @property
    def config(self) -> dict[str, Any] | None:
        """The config.json beside the weights, read on first use."""
        model = self._origin.models.get("") if self._origin else None
        return model.config if model else None

    @property
    def traffic(self) -> Traffic:
        return Traffic(
            sum(store.requests for store in self._stores), sum(store.bytes for store in self._stores)
        )

    @property
    def closed(self) -> bool:
        return any(store.closed for store in self._stores)

    def close(self) -> None:
        """Stop all read-ahead, here and in what was derived from the same files. Arrays stay valid."""
        for store in self._stores:
            store.close()
        self._cache.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _rows(self) -> Iterator[Row]:
        return rows(self._nodes)

    def table(self) -> "pa.Table":
        """The catalog: one row a tensor, from the headers alone."""
        from ckptio._stream.schema import CATALOG_SCHEMA

        return as_table(self._rows(), CATALOG_SCHEMA)

    def stats(
        self, *, sample: Size | None = None, memory: Size = "512MiB", progress: "Progress" = None
    ) -> "pa.Table":
        """One row a tensor, from one streaming pass. Moments are over the finite values, in float64.

        With `sample`, a larger tensor is estimated from that many of its bytes, and its row says `sampled`.
        """
        from ckptio._explore.stats import stats

        return stats(self, sample, memory, progress)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self.table().__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        from ckptio._stream.schema import CATALOG_SCHEMA

        return CATALOG_SCHEMA.__arrow_c_schema__()

    def _renamed(self, new_name: Callable[[str], str | None]) -> Self:
        """Without the tensors whose new name is None."""
        old_names: dict[str, str] = {}
        for old in [*self._nodes, *self._skipped]:
            new = new_name(old)
            if new is not None and old_names.setdefault(new, old) != old:
                raise ArgumentError(
                    f"both {quote(old_names[new])} and {quote(old)} would be named {quote(new)}"
                )
        return self._derive(
            {new: self._nodes[old] for new, old in old_names.items() if old in self._nodes},
            {new: self._skipped[old] for new, old in old_names.items() if old in self._skipped},
        )

    def select(self, *globs: str, exclude: Globs = ()) -> Self:
        """The tensors that match any glob (all, if there is none) and no excluded one."""
        names = self._nodes.keys() | self._skipped.keys() if self._skipped else self._nodes.keys()
        chosen = (matching(globs, names) if globs else set(names)) - matching(exclude, names)
        return self._renamed(lambda name: name if name in chosen else None)

    def subtree(self, prefix: str) -> Self:
        """The tensors under `prefix.`, with that removed from their names."""
        prefix = prefix.removesuffix(".")
        below = self._renamed(lambda name: name[len(prefix) + 1 :] if name.startswith(f"{prefix}.") else None)
        if not below and not below._skipped:
            tops = dict.fromkeys(name.rpartition(".")[0] or name for name in self._nodes)
            raise ArgumentError(f"no tensor is under {quote(prefix)}{nearest(prefix, tops)}")
        if self._origin and prefix in self._origin.models:
            below._origin = self._origin.component(prefix)
        return below

    def rename(self, mapping_or_function: Mapping[str, str] | Callable[[str], str], /) -> Self:
        """New names, from a function or from a mapping of those that change."""
        if isinstance(mapping_or_function, Mapping):
            mapping = mapping_or_function
            for name in mapping.keys() - self._nodes.keys() - self._skipped.keys():
                self[name]  # raises, with the nearest names
            mapping_or_function = lambda name: mapping.get(name, name)  # noqa: E731
        elif not callable(mapping_or_function):
            raise TypeError(f"rename takes a dict or a function, not a {type(mapping_or_function).__name__}")

        def checked(name: str) -> str:
            new = mapping_or_function(name)
            if not isinstance(new, str):
                raise TypeError(f"the new name of {quote(name)} is {new!r}; to drop tensors, use select")
            return new

        return self._renamed(checked)

    def cast(self, dtype: Any, *, keep: Globs = ()) -> Self:
        """Cast the floating-point tensors, except those that `keep` matches or that need float32."""
        target = as_dtype(dtype)
        if target.kind != "float" or target.block > 1:
            raise ArgumentError(
                f"a checkpoint casts to floating-point types such as bfloat16, and not to {target}"
            )
        kept = matching(keep, self._nodes) | casting.known_to_need_float32(self._nodes, target)
        chosen = {
            n for n, node in self._nodes.items() if node.dtype.kind == "float" and node.dtype.block == 1
        } - kept
        derived = self._derive(
            {
                name: casting.cast(name, node, target) if name in chosen else node
                for name, node in self._nodes.items()
            }
        )
        derived._cast_to = target
        return derived

    def dequantize(self, dtype: Any = "float32") -> Self:
        """The values of the block-quantised tensors; the others stay as they are."""
        target = as_dtype(dtype)
        return self._derive(
            {name: casting.dequantized(name, node, target) for name, node in self._nodes.items()}
        )

    def _prepared(self) -> Mapping[str, Node]:
        return prepare(self._nodes, self._limits)

    def _stream(self, memory: int, size: int, align: int) -> "Generator[Filled, None, None]":
        from ckptio._stream.pipeline import stream

        with closing(stream(self._prepared(), memory, size, align=align)) as filled:
            for each in filled:
                for store in self._stores:
                    store.check_open()
                yield each

    def chunks(self, *, chunk_size: Size = "16MiB", memory: Size = "512MiB") -> "Iterator[Chunk]":
        """Every tensor in order, in pieces of at most `chunk_size`, within `memory`."""
        from ckptio._stream.chunks import as_chunks

        filled = self._stream(parse_size(memory), parse_size(chunk_size), 64)
        return (chunk for parts, buffer in filled for chunk in as_chunks(parts, buffer))

    def batches(
        self, *, batch_size: Size = "16MiB", memory: Size = "512MiB", values: Any = None
    ) -> "pa.RecordBatchReader":
        """The chunk view as Arrow batches. With `values`, a list column of that dtype replaces `data`."""
        import pyarrow as pa

        from ckptio._stream.chunks import as_batch, values_schema
        from ckptio._stream.schema import CHUNK_SCHEMA

        source, schema = self, CHUNK_SCHEMA
        if values is not None:
            dtype = as_dtype(values)
            if not in_numpy(dtype) or dtype.kind not in ("int", "uint", "float"):
                raise ArgumentError(f"Arrow has no list of {dtype}: use values='float32'")
            source = self._derive({name: self[name].dequantize(dtype)._node for name in self})
            schema = values_schema(dtype)
        filled = source._stream(parse_size(memory), parse_size(batch_size), 1)
        return pa.RecordBatchReader.from_batches(
            schema, (as_batch(*each, schema, self._nodes) for each in filled)
        )

    def _load_once(self, load: Callable[[Mapping[str, Node]], dict[str, T]]) -> dict[str, T]:
        """Tied names share one result, as they do in torch."""
        nodes = self._prepared()
        first = first_names(nodes)
        loaded = load({name: node for name, node in nodes.items() if name not in first} if first else nodes)
        return {name: loaded[first.get(name, name)] for name in nodes}

    def to_numpy(self) -> "dict[str, Array]":
        from ckptio._stream.arrays import to_numpy

        return self._load_once(to_numpy)

    def to_torch(self, device: Any = "cpu", *, memory: Size = "512MiB") -> "dict[str, torch.Tensor]":
        """`memory` bounds the host memory on the way to a CUDA device."""
        from ckptio._stream.torch import to_torch

        return self._load_once(lambda nodes: to_torch(nodes, device, parse_size(memory)))
