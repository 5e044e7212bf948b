"""A checkpoint: an immutable mapping of names to lazy tensors."""

import operator
from collections.abc import Callable, ItemsView, Iterable, Iterator, Mapping, ValuesView
from dataclasses import replace
from functools import partial
from numbers import Number
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar

from ckptio._api import editing, entries
from ckptio._api.tensor import Tensor
from ckptio._core.dtypes import as_dtype
from ckptio._core.errors import ArgumentError, quote
from ckptio._core.json import copied, strict
from ckptio._core.layer_order import LayerOrder
from ckptio._core.nodes import Node, Stored, first_names
from ckptio._core.notes import warn_of
from ckptio._core.options import Options, float_dtype
from ckptio._core.sizes import counted, format_size, parse_size
from ckptio._edits import naming, replacing
from ckptio._edits.dequantize import dense, dequantized
from ckptio._quant.weights import CODE_DTYPES
from ckptio._repo.model import Model
from ckptio._storage.urls import Url, locate
from ckptio._stream import pieces as cache

if TYPE_CHECKING:
    import pyarrow as pa
    import torch

    from ckptio._api.tokens import Tokens
    from ckptio._core.progress import Progress
    from ckptio._explore.overview import Overview
    from ckptio._integrations.torch_modules import Unmatched
    from ckptio._ops.units import Array
    from ckptio._stream.chunks import Chunk

T = TypeVar("T")
Size = int | str
Globs = str | Iterable[str]

_PRINTED_ROWS = 80


class Traffic(NamedTuple):
    """What has been read since the checkpoint was opened."""

    requests: int
    bytes: int


def _operator(function: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[..., "Checkpoint"]:
    def method(self: "Checkpoint", other: Any) -> "Checkpoint":
        if isinstance(other, Checkpoint):
            return self._combined(function, other)
        if not isinstance(other, Number) and getattr(other, "shape", None) != ():
            return NotImplemented  # type: ignore[no-any-return]
        return self._combined(lambda t: function(other, t) if reflected else function(t, other))

    return method


class Checkpoint(Mapping[str, Tensor]):
    """Tensors by name, with their metadata and config. Get one from `ckptio.open`, or build one.

    It iterates with layer 2 before layer 10. `table()`, streams and conversions keep the files' order.

    A quantised weight has its plain name and its values. `stored` has its codes and scales. `+`, `-`, `*`
    and `/` work lazily on all the float tensors, with a number or a checkpoint of the same names and shapes.

    Args:
        tensors: Lazy tensors, numpy arrays and torch tensors on the CPU, by name. A state dict will do.
        metadata: Values to store beside the tensors, which JSON must be able to hold.
        config: What is to be written as config.json.

    >>> ckptio.Checkpoint({"w": np.zeros((2, 3), "float32")}, metadata={"epoch": 7})
    <Checkpoint: 1 tensor, 24 B>

    In the examples of its methods, `ckpt` is `ckptio.open("model")`.
    """

    _iterated: dict[LayerOrder, None] | None = None
    """In a recipe, the orders that its checkpoint and those derived from it have given."""

    def __init__(
        self,
        tensors: "Mapping[str, Tensor | Array | torch.Tensor]",
        *,
        metadata: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> None:
        self._cache = cache.Cache()
        self._hold(editing.built(tensors, metadata, config))

    def _hold(self, model: Model) -> None:
        self._model = model
        self._tensors: dict[str, Tensor] = {}
        self._order = LayerOrder()
        self._seen: Overview | None = None
        self._stored: tuple[Model, Self] | None = None
        self._optimizer: Checkpoint | None = None
        self._tokens: Tokens | None = None
        # The user gets copies, made on first use, so that changing them reaches no other checkpoint.
        self._metadata_copy: dict[str, Any] | None = None
        self._config_copy: dict[str, Any] | None = None

    def __getstate__(self) -> dict[str, Any]:
        made = dict.fromkeys(["_seen", "_stored", "_optimizer", "_tokens", "_iterated"])
        return vars(self) | made | {"_tensors": {}, "_order": LayerOrder()}

    def _configured(self) -> Model:
        """The model, with the changes that the user has made to `config` so far, on which values depend."""
        model, config = self._model, self._config_copy
        if config is not None and config != model.config.value:
            given = model.config.replaced(strict(config, is_config=True))
            self._model = model = model.for_user().with_config(given)
            self._order = LayerOrder()
            self._tensors = {name: each for name, each in self._tensors.items() if not each._codes}
        return model

    def _snapshot(self) -> Model:
        """The model, with the changes that the user has made to `metadata` and `config` so far."""
        model = self._configured()
        if self._config_copy is not None and not model.as_stored:
            model = replacing.without_false_scheme(model)
        if self._metadata_copy is not None and self._metadata_copy != model.metadata.values:
            model = model.with_metadata(copied(self._metadata_copy))
        return model

    def _with(self, model: Model) -> Self:
        derived = object.__new__(type(self))
        vars(derived).update(vars(self))
        derived._hold(model)
        return derived

    def _edited(self, edit: Callable[[Model], Model]) -> Self:
        before = self._snapshot()
        return self._with(editing.warning_of_doubts(edit(before), before))

    def replace(
        self,
        tensors: "Mapping[str, Tensor | Array | torch.Tensor] | None" = None,
        *,
        metadata: Mapping[str, Any] | None = None,
        config: Mapping[str, Any] | None = None,
    ) -> Self:
        """The same repo, with each of `tensors`, `metadata` and `config` that is given replaced whole.

        A quantised model keeps its codes, unless a quantised weight gets other values. Then it becomes dense.

        >>> doubled = ckpt.replace({**ckpt, "embed.weight": ckpt["embed.weight"] * 2})
        >>> doubled.config == ckpt.config
        True
        """
        model = self._snapshot()
        tensors = tensors and editing.in_file_order(tensors, self._order)
        return self._with(editing.replaced(model, self._model.values, tensors, metadata, config))

    def map(self, function: "Callable[[Tensor], Tensor | Array]", *globs: str, exclude: Globs = ()) -> Self:
        """The same repo, with `function` applied to each tensor that `select(*globs, exclude=…)` would give.

        The result is lazy if the function's are. A quantised model becomes dense as it does in `replace`.
        Tied tensors that both match share one call, and stay tied.

        >>> pruned = ckpt.map(lambda t: ckptio.where(abs(t) < 2, 0, t), "embed.*")
        >>> pruned["embed.weight"][0].to_numpy()
        array([0., 0., 2.], dtype=float32)
        """
        return self._with(editing.mapped(self._snapshot(), self, function, globs, exclude))

    def _combined(self, function: Callable[..., Tensor], *others: "Checkpoint") -> Self:
        return self._with(editing.combined(function, [self._snapshot(), *map(model_of, others)]))

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, reflected=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, reflected=True)
    __pow__ = _operator(operator.pow)
    __array_ufunc__ = None  # A numpy scalar on the left then leaves the work to us.

    def __neg__(self) -> Self:
        return self._combined(operator.neg)

    def __abs__(self) -> Self:
        return self._combined(operator.abs)

    def __eq__(self, other: object) -> bool:
        """Whether both describe the same tensors. It reads no data: `ckptio.diff` compares values."""
        if not isinstance(other, Mapping):
            return NotImplemented
        return self.keys() == other.keys() and all(
            isinstance(theirs := other[name], Tensor) and theirs._node == self[name]._node for name in self
        )

    def __getitem__(self, name: str) -> Tensor:
        tensor = self._tensors.get(name)
        if tensor is not None and (tensor._codes is None or self._config_copy is None):
            return tensor
        model = self._model
        if (node := model.values.plain(name)) is not None:
            tensor = Tensor(node, name, model.limits, self._cache)
            tensor._is_edited = type(node) is not Stored and model.computes(node)
        elif name not in model.values.names:
            raise model.key_error(name)
        else:
            if self._config_copy is not None and model.values.codes(name).dtype in CODE_DTYPES:
                model = self._configured()
            if name in self._tensors:
                return self._tensors[name]
            tensor = entries.tensor_of(model, name, self._cache)
        tensor._order, self._tensors[name] = self._order, tensor
        return tensor

    def __iter__(self) -> Iterator[str]:
        if self._iterated is not None:
            self._iterated[self._order] = None
        return iter(self._order.of(self._model.values.names))

    def __len__(self) -> int:
        return len(self._model.values.names)

    def __contains__(self, name: object) -> bool:
        return name in self._model.values.names

    def get(self, name: str, default: Any = None) -> Any:
        """The tensor called `name`, or `default` if there is none.

        >>> ckpt.get("lm_head.weight", ckpt["embed.weight"]).shape
        (4, 3)
        """
        return self[name] if name in self else default  # noqa: SIM401

    def values(self) -> ValuesView[Tensor]:
        """The tensors, in the order of their layers.

        >>> ckpt["embed.weight"] in ckpt.values()
        True
        """
        return entries.Tensors(self)

    def items(self) -> ItemsView[str, Tensor]:
        """The names and the tensors, in the order of their layers.

        >>> [(name, tensor.shape) for name, tensor in ckpt.items()]
        [('embed.weight', (4, 3)), ('layers.0.q_proj.weight', (128, 128))]
        """
        return entries.NamedTensors(self)

    def _ipython_key_completions_(self) -> list[str]:
        return list(self)

    def __repr__(self) -> str:
        where = f" {self.format} {quote(self.url)}{' (edited)' * self._model.is_edited}" if self.url else ""
        size = format_size(sum(node.nbytes for node in self._model.stored.values()))
        return f"<Checkpoint{where}: {counted(len(self), 'tensor')}, {size}>"

    def _overview(self) -> "Overview":
        from ckptio._explore.overview import Overview

        # A notebook asks for both the text and the HTML.
        model = self._snapshot()
        may_be_edited = self._metadata_copy is not None
        if not self._seen or may_be_edited or self._seen.config != (model.config.known or {}):
            self._seen = Overview(model)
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
        return self._model.url

    @property
    def format(self) -> str | None:
        return self._model.format

    @property
    def metadata(self) -> dict[str, Any]:
        """Changing this dict changes this checkpoint, and what is derived from it afterwards."""
        if self._metadata_copy is None:
            self._metadata_copy = copied(self._model.metadata.values)
        return self._metadata_copy

    @property
    def skipped(self) -> dict[str, str]:
        """Why each thing that looks like a tensor, but cannot be read, is left out."""
        return dict(self._model.skipped)

    @property
    def pickle_imports(self) -> list[str]:
        """Every global that the pickles in its files name, sorted, as `module.name`. Edits drop none.

        Pickles among the data, such as numpy's arrays of objects, are read on first use. One that cannot be
        read appears as `<not read: …>`.
        """
        from ckptio._repo.pickles import imports

        return imports(self._model)

    @property
    def stored(self) -> Self:
        """The checkpoint as its files hold it: codes and scales under their own names, and GGUF's blocks.

        >>> list(ckpt.quantize("fp8").stored.subtree("layers.0.q_proj"))
        ['weight', 'weight_scale']
        """
        model = self._snapshot()
        if model.as_stored:
            return self
        if self._stored is None or self._stored[0] is not model:
            self._stored = model, self._with(replace(model, as_stored=True))
        return self._stored[1]

    @property
    def files(self) -> Mapping[str, bytes]:
        """The repo's other files by their paths, as a conversion would write them. Each is read on use.

        >>> list(ckpt.files)
        ['config.json']
        """
        from ckptio._convert.companions import OtherFiles

        return OtherFiles(self._snapshot())

    @property
    def optimizer(self) -> "Checkpoint":
        """The optimizer's state that was saved in or beside it, as `PARAMETER.exp_avg` and so on.

        Its names are those that were saved, whatever the edits since. If they are unsure, this raises.
        """
        from ckptio._edits.optimizer import optimizer_of

        if self._optimizer is None:
            self._optimizer = from_model(optimizer_of(self._model))
        return self._optimizer

    @property
    def tokens(self) -> "Tokens":
        """The tokenizer's tokens by id, read on first use. A list or an array of ids gives a list."""
        from ckptio._api.tokens import Tokens

        if self._tokens is None:
            self._tokens = Tokens(self._snapshot())
        return self._tokens

    def _sizes(self) -> Iterator[int]:
        model = self._configured()
        if not model.values.is_coded:
            return (node.nbytes for node in model.stored.values())
        return (dtype.nbytes(shape) for dtype, shape in map(model.values.described, model.values))

    @property
    def nbytes(self) -> int:
        """The size of the tensors' values. `stored.nbytes` is what they take in the files."""
        return sum(self._sizes())

    @property
    def max_tensor_nbytes(self) -> int:
        return max(self._sizes(), default=0)

    @property
    def config(self) -> dict[str, Any] | None:
        """The config that was set, or else the config.json beside the weights, read on first use."""
        if self._config_copy is None:
            self._config_copy = copied(self._model.config.value)
        return self._config_copy

    @property
    def quantization(self) -> str | None:
        """The scheme, such as "fp8" or "gptq", if weights are stored as codes with separate scales."""
        return self._snapshot().quantization

    @property
    def traffic(self) -> Traffic:
        stores = self._model.stores
        return Traffic(sum(each.requests for each in stores), sum(each.bytes for each in stores))

    @property
    def closed(self) -> bool:
        return any(store.closed for store in self._model.stores)

    def close(self) -> None:
        """Stop all read-ahead, here and in what was derived from the same files. Arrays stay valid.

        >>> ckpt.close()
        >>> ckpt.closed
        True
        """
        for store in self._model.stores:
            store.close()
        self._cache.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def table(self) -> "pa.Table":
        """The catalog: one row a tensor, in the files' order, from the headers alone.

        >>> ckpt.table()["shape"].to_pylist()
        [[4, 3], [128, 128]]
        """
        from ckptio._explore.marking import marked

        return marked(self._catalog(), "catalog")

    def _catalog(self) -> "pa.Table":
        from ckptio._explore.catalog import as_table, weight_rows
        from ckptio._stream.schema import CATALOG_SCHEMA

        return as_table(weight_rows(self._configured()), CATALOG_SCHEMA)

    def stats(
        self,
        *globs: str,
        columns: Mapping[str, Callable[[Tensor], Any]] | None = None,
        sample: Size | None = None,
        memory: Size = "512MiB",
        progress: "Progress" = None,
    ) -> "pa.Table":
        """One row a tensor, from one streaming pass. Moments are over the finite values, in float64.

        Args:
            globs: Measure only the tensors that match any of these.
            columns: More columns, each from a function that is given the whole lazy tensor. Several threads
                call them, for as many tensors at a time as fit in `memory`.
            sample: Estimate a larger tensor from about this many bytes of its file. Its row says `sampled`.
            memory: The most tensor data to hold at a time.
            progress: Whether to show a bar, or a function of `(bytes_done, bytes_total)`.

        >>> ckpt.stats().select(["name", "max", "nans"]).to_pylist()[0]
        {'name': 'embed.weight', 'max': 11.0, 'nans': 0}
        >>> ckpt.stats("embed.*", columns={"peak_row": lambda t: t.norm(1).argmax()})["peak_row"].to_pylist()
        [3]
        """
        from ckptio._explore.stats import stats

        chosen, functions = self.select(*globs) if globs else self, {} if columns is None else columns
        if not isinstance(functions, Mapping) or not all(
            isinstance(name, str) and callable(function) for name, function in functions.items()
        ):
            raise TypeError("columns is a dict from each column's name to a function of a tensor")
        measures = {name: partial(chosen._measured, function) for name, function in functions.items()}
        return stats(chosen._snapshot(), measures, sample, memory, progress)

    def _measured(self, function: Callable[[Tensor], Any], name: str) -> Any:
        value = function(self[name])
        return value.to_numpy() if isinstance(value, Tensor) else value

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._catalog().__arrow_c_stream__(requested_schema)

    def __arrow_c_schema__(self) -> object:
        from ckptio._stream.schema import CATALOG_SCHEMA

        return CATALOG_SCHEMA.__arrow_c_schema__()

    def select(self, *globs: str, exclude: Globs = ()) -> Self:
        """The tensors that match any of the `globs` (all, if there is none), and none in `exclude`.

        >>> list(ckpt.select("*.weight", exclude="layers.*"))
        ['embed.weight']
        """
        return self._with(naming.selected(self._snapshot().for_user(), globs, exclude, of_weights=True))

    def subtree(self, prefix: str) -> Self:
        """The tensors of the module called `prefix`, without it. "auto" finds a training checkpoint's model.

        >>> list(ckpt.subtree("layers.0"))
        ['q_proj.weight']
        """
        from ckptio._edits.subtree import subtree

        return self._edited(lambda model: subtree(model, prefix))

    def rename(self, mapping_or_function: Mapping[str, str] | Callable[[str], str], /) -> Self:
        """New names. `mapping_or_function` is a function of the old name, or a mapping of those that change.

        >>> list(ckpt.rename(lambda name: f"model.{name}"))
        ['model.embed.weight', 'model.layers.0.q_proj.weight']
        """
        if not (isinstance(mapping_or_function, Mapping) or callable(mapping_or_function)):
            raise TypeError(f"rename takes a dict or a function, not a {type(mapping_or_function).__name__}")
        return self._with(naming.renamed(self._snapshot().for_user(), mapping_or_function, of_weights=True))

    def cast(self, dtype: Any, *, keep: Globs = ()) -> Self:
        """The floating-point tensors as `dtype`, except those that the globs in `keep` match or need float32.

        >>> [tensor.dtype for tensor in ckpt.cast("bfloat16", keep="embed.*").values()]
        [float32, bfloat16]
        """
        from ckptio._edits.cast import cast

        source = self._model.source
        # No request looks for a config beside a remote file that was named alone.
        may_read = not source or source.is_repo or not source.folder.store.remote
        return self._with(cast(dense(self._snapshot()), float_dtype(dtype), keep, may_read=may_read))

    def dequantize(self, dtype: Any = "float32") -> Self:
        """The dense model: each quantised weight's values as `dtype`, with no scales and no scheme.

        With None, the values have the model's own type, as `--dequantize` gives them.

        >>> ckpt.quantize("int4").dequantize("bfloat16")["layers.0.q_proj.weight"]
        <Tensor 'layers.0.q_proj.weight' bfloat16 [128, 128] 32.8 kB>
        """
        return self._with(dequantized(self._snapshot(), None if dtype is None else as_dtype(dtype)))

    def quantize(self, scheme: str, *, keep: Globs = (), group_size: int | None = None) -> Self:
        """The linear layers as codes and scales, lazily. A doubt warns here, and stops a conversion.

        Args:
            scheme: "fp8", "fp8-block", "int8" or "int4"; or for a GGUF file "q8_0", which takes every matrix.
            keep: Globs of the weights to leave as they are, with those that loaders join them with.
            group_size: For int4, the weights to a scale: 128, 64 or 32. By default, the most that fit.

        >>> ckpt.quantize("fp8").stored["layers.0.q_proj.weight"].dtype
        float8_e4m3fn
        """
        from ckptio._edits.quantize import quantized

        return self._edited(lambda model: quantized(dense(model), scheme, keep, group_size))

    def merge_adapter(self, adapter: "Url | Checkpoint") -> Self:
        """The model with a PEFT LoRA `adapter`, a URL or a checkpoint, merged into it, in its own dtypes.

        A `cast` of the result starts from the float32 sums, and so rounds only once.

        >>> ckptio.diff(ckpt, ckpt.merge_adapter("lora"))["status"].to_pylist()
        ['equal', 'changed']
        """
        from ckptio._edits.adapter.merge import merged

        base = self._snapshot()
        base = dequantized(base, None, may_unround=True) if base.values.is_coded else base
        other = adapter._snapshot() if isinstance(adapter, Checkpoint) else locate(adapter, None, base.limits)
        return self._with(editing.warning_of_doubts(merged(base, other), base))

    def chunks(self, *, chunk_size: Size = "16MiB", memory: Size = "512MiB") -> "Iterator[Chunk]":
        """Every tensor in the files' order, in pieces of at most `chunk_size`, within `memory`.

        >>> [chunk.count for chunk in ckpt.select("layers.*").chunks(chunk_size="32KiB")]
        [8192, 8192]
        """
        from ckptio._stream.chunks import as_chunks

        filled = self._configured().decoded().stream(parse_size(memory), parse_size(chunk_size), 64)
        return (chunk for parts, buffer in filled for chunk in as_chunks(parts, buffer))

    def batches(
        self, *, batch_size: Size = "16MiB", memory: Size = "512MiB", values: Any = None
    ) -> "pa.RecordBatchReader":
        """Every tensor in the files' order, as Arrow batches with a row for each chunk.

        Args:
            batch_size: The most tensor data in a batch.
            memory: The most tensor data to hold at a time.
            values: A dtype, to get a list column of such numbers in place of the bytes in `data`.

        >>> ckpt.batches(values="float32").read_all().column_names
        ['name', 'dtype', 'shape', 'offset', 'count', 'values']
        """
        import pyarrow as pa

        from ckptio._integrations.chunk_table import in_chunk_view
        from ckptio._stream.chunks import as_batch

        model = self._configured().decoded()
        source, schema = in_chunk_view(model, values)
        filled = source.stream(parse_size(memory), parse_size(batch_size), 1)
        batches = (as_batch(*each, schema, model.stored) for each in filled)
        return pa.RecordBatchReader.from_batches(schema, batches)

    def to_polars(self, *, chunk_size: Size = "16MiB", memory: Size = "512MiB", values: Any = None) -> Any:
        """The rows of `batches` as a Polars LazyFrame. A query reads only the chunks whose data it needs.

        Args:
            chunk_size: The most tensor data in a row.
            memory: The most tensor data to read ahead of Polars.
            values: A dtype, to get a list column of such numbers in place of the bytes in `data`.

        >>> import polars as pl
        >>> frame = ckpt.to_polars(values="float32").filter(pl.col("name").str.contains("embed"))
        >>> frame.select(pl.col("values").list.sum()).collect().item()
        66.0
        """
        from ckptio._integrations.chunk_table import ChunkTable
        from ckptio._integrations.polars_frames import lazy_frame

        size = parse_size(chunk_size)
        return lazy_frame(ChunkTable.of(self._configured(), values, size), size, parse_size(memory))

    def to_ray(self, *, chunk_size: Size = "16MiB", values: Any = None) -> Any:
        """The rows of `batches` as a Ray dataset, which Ray's workers read. `ckptio.write` takes it back.

        Args:
            chunk_size: The most tensor data in a row.
            values: A dtype, to get a list column of such numbers in place of the bytes in `data`.

        >>> ckpt.to_ray().count()
        2
        """
        from ckptio._integrations.chunk_table import ChunkTable
        from ckptio._integrations.ray_datasets import dataset

        return dataset(ChunkTable.of(self._configured(), values, parse_size(chunk_size)))

    def _load_once(self, load: Callable[[Mapping[str, Node]], dict[str, T]]) -> dict[str, T]:
        """Tied names share one result, as they do in torch."""
        nodes = self._configured().decoded().prepared()
        first = first_names(nodes)
        loaded = load({name: node for name, node in nodes.items() if name not in first} if first else nodes)
        return {name: loaded[first.get(name, name)] for name in self}

    def to_numpy(self) -> "dict[str, Array]":
        """Read every tensor into a new array. Tied names share one.

        >>> ckpt.to_numpy()["embed.weight"][1]
        array([3., 4., 5.], dtype=float32)
        """
        from ckptio._stream.arrays import to_numpy

        return self._load_once(to_numpy)

    def to_torch(self, device: Any = "cpu", *, memory: Size = "512MiB") -> "dict[str, torch.Tensor]":
        """Read a state dict onto `device`. `memory` bounds the host memory on the way to a CUDA device.

        >>> ckpt.to_torch()["embed.weight"][1]
        tensor([3., 4., 5.])
        """
        from ckptio._stream.torch import to_torch

        return self._load_once(lambda nodes: to_torch(nodes, device, parse_size(memory)))

    def load_into(
        self, module: "torch.nn.Module", *, strict: bool = True, allow: str | Iterable[str] = ()
    ) -> "Unmatched":
        """Read the tensors straight into a torch module's own memory, cast to its dtypes.

        A quantised weight gives its values, or its codes and scales if the module has places for those.
        Names and shapes are checked before anything changes. Tied parameters stay tied, and those on the meta
        device get memory on the CPU. A doubt raises `DoubtError`. One that only the values show, such as an
        overflow, does so once they are in the module.

        Args:
            module: A `torch.nn.Module`.
            strict: Refuse names that only one side has. Otherwise they are returned.
            allow: Go on despite doubts with these codes.

        >>> import torch
        >>> embedding = torch.nn.Embedding(4, 3, device="meta")
        >>> ckpt.subtree("embed").load_into(embedding)
        Unmatched(missing_keys=[], unexpected_keys=[])
        >>> embedding.weight[1].tolist()
        [3.0, 4.0, 5.0]
        """
        from ckptio._integrations.torch_modules import load_into

        unmatched, notes = load_into(self._snapshot(), module, strict, Options().parse({"allow": allow}))
        warn_of(notes)
        return unmatched

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # `load_state_dict` asks for this first, which is the one chance to say what to call instead.
            if name == "_metadata":
                raise ArgumentError(
                    "a Checkpoint is lazy, and not a state dict: call ckpt.load_into(module), or "
                    "module.load_state_dict(ckpt.to_torch())"
                )
            return object.__getattribute__(self, name)


def model_of(value: Checkpoint | Tensor) -> Model:
    """The model that a checkpoint wraps. A tensor counts as a checkpoint of one."""
    return value._alone() if isinstance(value, Tensor) else value._snapshot()


def result_of(function: Callable[[Checkpoint], Any], model: Model) -> Any:
    """What a recipe returns, with the files' order even if it made an array of each tensor in turn."""
    given = from_model(model)
    given._iterated = orders = dict[LayerOrder, None]()
    result = function(given)
    if not isinstance(result, Checkpoint) or result._model.source:
        return result
    made = result._snapshot()
    stored = dict(editing.in_file_order(made.stored, *orders))
    return result if list(stored) == list(made.stored) else result._with(made.with_tensors(stored))


def from_model(model: Model) -> Checkpoint:
    checkpoint = object.__new__(Checkpoint)
    checkpoint._cache = cache.Cache()
    checkpoint._hold(model)
    return checkpoint
