"""What a `Checkpoint` holds, as a plain value. Other packages work on this, and never on its fields."""

from collections.abc import Generator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from ckptio._checkpoint import casting
from ckptio._checkpoint.prepare import prepare
from ckptio._formats.base import Metadata
from ckptio._model.dtypes import DType
from ckptio._model.limits import Limits
from ckptio._model.nodes import Node
from ckptio._storage.store import Store

if TYPE_CHECKING:
    from ckptio._repo.origin import Model, Origin
    from ckptio._stream.pipeline import Filled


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
        return casting.config_after_cast(model.config if model else None, self.cast_to)

    @property
    def config(self) -> dict[str, Any] | None:
        return self.config_of(self.models.get(""))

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
