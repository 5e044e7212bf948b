"""What a `Checkpoint` holds, as a plain value. Other packages work on this, and never on its fields."""

from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TYPE_CHECKING, Any

from ckptio._checkpoint import casting
from ckptio._checkpoint.float32 import needing_float32
from ckptio._checkpoint.prepare import prepare
from ckptio._formats.base import Metadata
from ckptio._model.dtypes import DType
from ckptio._model.errors import FormatError, LimitError
from ckptio._model.limits import Limits
from ckptio._model.nodes import Node
from ckptio._quant.scheme import Scheme, scheme_in, without_scheme
from ckptio._quant.weights import ModelScales, Scales
from ckptio._storage.store import Store

if TYPE_CHECKING:
    from ckptio._repo.origin import Model, Origin
    from ckptio._repo.sidecars import Borrowed
    from ckptio._stream.pipeline import Filled


def _read_whole(limits: Limits, nodes: Mapping[str, Node]) -> dict[str, bytes]:
    from ckptio._stream.loading import load

    with closing(load(prepare(nodes, limits))) as filled:
        return {part.name: bytes(buffer[part.at : part.end]) for parts, buffer in filled for part in parts}


def scales_of(nodes: Mapping[str, Node], scheme: Callable[[], Scheme | None], limits: Limits) -> Scales:
    return ModelScales(nodes, scheme, partial(_read_whole, limits))


@dataclass(frozen=True, eq=False)
class State:
    """Checkpoints share the dicts in here, so nothing may change them or hand them to a user."""

    nodes: dict[str, Node]
    limits: Limits
    stores: list[Store]
    skipped: dict[str, str] = field(default_factory=dict)
    own_metadata: Metadata | None = None
    """None if nobody set any, which lets a recipe's result inherit its source's."""
    own_config: dict[str, Any] | None = None
    """A config that the user set. It takes the place of the one in the repo."""
    origin: "Origin | None" = None
    cast_to: DType | None = None
    """The type of the latest cast. The repo's configs learn of it only when they are read."""
    is_dequantized: bool = False
    """The configs lose their scheme in the same way."""
    scales: tuple[Scales, ...] = ()
    """What knows the scales of tensors that are codes, even once those are left out or renamed."""
    borrowed: "tuple[Borrowed, ...]" = ()
    """Companion files from other repos."""
    dropped_files: frozenset[str] = frozenset()
    """The names of the repo's own companion files that an edit has made false."""
    notes: tuple[str, ...] = ()
    """What the edits so far have to tell whoever writes the result."""

    @property
    def url(self) -> str | None:
        return self.origin.location.url if self.origin else None

    @property
    def models(self) -> "Mapping[str, Model]":
        return self.origin.models if self.origin else {}

    @property
    def format(self) -> str | None:
        return next((model.format for model in self.models.values()), None)

    @property
    def metadata(self) -> Metadata:
        return self.own_metadata or Metadata()

    def config_of(self, model: "Model | None") -> dict[str, Any] | None:
        """The config that goes with the tensors as they are now. It may take a request."""
        if self.own_config is not None:
            return self.own_config
        config = model.config if model else None
        config = without_scheme(config) if config and self.is_dequantized else config
        return casting.config_after_cast(config, self.cast_to)

    def readable_config_of(self, model: "Model | None") -> dict[str, Any] | None:
        """For work that a damaged config should not stop."""
        try:
            return self.config_of(model)
        except (FormatError, LimitError):
            return None

    def scheme_of(self, model: "Model | None") -> Scheme | None:
        if self.own_config is not None and (scheme := scheme_in(self.own_config)):
            return scheme
        scheme = model.scheme() if model and not self.is_dequantized else None
        return scheme if self.own_config is None or (scheme and scheme.file != "config.json") else None

    def components(self) -> "list[tuple[Model | None, Mapping[str, Node]]]":
        """Each model with its own tensors. Only a pipeline has several."""
        if "" in self.models or not self.models:
            return [(self.models.get(""), self.nodes)]
        found: dict[str, dict[str, Node]] = {}
        for name, node in self.nodes.items():
            found.setdefault(name.partition(".")[0], {})[name] = node
        return [(self.models.get(component), nodes) for component, nodes in found.items()]

    def needing_float32(self, dtype: DType, *, ask_neighbours: bool = True) -> set[str]:
        """Without `ask_neighbours`, no request looks for a config beside a file that was named alone."""
        found: set[str] = set()
        if not ask_neighbours and self.origin and not self.origin.is_repo and self.origin.folder.store.remote:
            return needing_float32(self.nodes, dtype, self.own_config)
        for model, nodes in self.components() if dtype.unit_bytes < 4 else ():
            # A component's own name must not match a pattern.
            prefixed = model is not None and "" not in self.models
            names = {name.partition(".")[2] if prefixed else name: name for name in nodes}
            found.update(
                names[each] for each in needing_float32(names, dtype, self.readable_config_of(model))
            )
        return found

    def with_own_scales(self) -> "State":
        """For tensors or a config that are new, and that may pair codes with scales anew."""
        model = self.models.get("")
        scheme = partial(replace(self, nodes={}, scales=()).scheme_of, model)
        return replace(self, scales=(scales_of(self.nodes, scheme, self.limits), *self.scales))

    def with_notes(self, *notes: str) -> "State":
        return replace(self, notes=(*self.notes, *notes))

    @property
    def config(self) -> dict[str, Any] | None:
        return self.config_of(self.models.get(""))

    @property
    def known_config(self) -> dict[str, Any] | None:
        """The config, if it takes no request."""
        model = self.models.get("")
        return self.config if model and model.has_read_config else self.own_config

    def with_nodes(self, nodes: dict[str, Node]) -> "State":
        """`nodes` must draw on the same files."""
        return replace(self, nodes=nodes)

    def with_metadata(self, values: dict[str, Any]) -> "State":
        """Keys keep their stored types, such as GGUF's uint32. Writers check that a value still fits."""
        return replace(self, own_metadata=Metadata(values, self.metadata.format, self.metadata.types))

    def after_cast(self, dtype: DType) -> "State":
        return replace(self, cast_to=dtype, own_config=casting.config_after_cast(self.own_config, dtype))

    def prepared(self) -> Mapping[str, Node]:
        return prepare(self.nodes, self.limits)

    def stream(self, memory: int, size: int, align: int) -> "Generator[Filled, None, None]":
        from ckptio._stream.pipeline import stream

        with closing(stream(self.prepared(), memory, size, align=align)) as filled:
            for each in filled:
                for store in self.stores:
                    store.check_open()
                yield each
