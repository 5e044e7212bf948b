"""The tensors that transformers loads, and that TensorFlow and Flax share or compute and so do not save."""

from collections.abc import Iterator, Mapping

from ckptio._core.blobs import Memory
from ckptio._core.dtypes import FLOAT32
from ckptio._core.nodes import Node, Stored
from ckptio._ops import casting
from ckptio._repo.architectures import Architecture, is_count
from ckptio._repo.config import Json

_MOST_WAVES = 1 << 22
"""A plan holds these values. Published models have a quarter as many at most."""


def _copies(nodes: Mapping[str, Node], table: Architecture, *, shares_head: bool) -> dict[str, Node]:
    """Where a config unties the head, transformers unties every other shared tensor too."""
    stored, found = {table.stripped(name): name for name in nodes}, {}
    has_head = shares_head and table.name in table.kind.heads
    for names in table.body.ties if table.ties_nothing else ():
        sources = [stored.get(table.stripped(name)) for name in names if name not in table.body.head]
        if source := next(filter(None, sources), None):
            is_bare = source not in names
            for name in (name for name in names if has_head or name not in table.body.head):
                if table.stripped(name) not in stored:
                    found[table.stripped(name) if is_bare else name] = nodes[source]
    return found


def _waves(count: int, width: int, *, in_halves: bool) -> Node:
    """Sinusoidal positions. Sines and cosines take turns in a row, or each have a half of it."""
    import numpy as np

    columns = np.arange(width)
    angles = np.arange(count)[:, None] / 10000 ** (2 * (columns // 2) / width)
    values = np.where(columns % 2, np.cos(angles), np.sin(angles))
    values = np.hstack([values[:, ::2], values[:, 1::2]]) if in_halves else values
    return Stored(FLOAT32, (count, width), Memory(values.astype("<f4").tobytes()), 0)


def _positions(nodes: Mapping[str, Node], table: Architecture, config: Json) -> Iterator[tuple[str, Node]]:
    if is_marian := table.name == "MarianModel":  # Its classes with heads do not look for them.
        words, modules = "shared.weight", ["encoder.embed_positions", "decoder.embed_positions"]
    elif config["model_type"] == "distilbert" and config.get("sinusoidal_pos_embds"):
        words, modules = "embeddings.word_embeddings.weight", ["embeddings.position_embeddings"]
    else:
        return
    count = config.get("max_position_embeddings", 1024 if is_marian else 512)
    for name, node in nodes.items():
        is_embedding = table.stripped(name) == words and len(node.shape) == 2
        if is_embedding and is_count(count) and 0 < count * node.shape[1] <= _MOST_WAVES:
            for new in (f"{name.removesuffix(words)}{module}.weight" for module in modules):
                if new not in nodes:
                    waves = _waves(count, node.shape[1], in_halves=is_marian)
                    yield new, casting.cast(new, waves, node.dtype)


def unsaved(
    nodes: Mapping[str, Node], table: Architecture, config: Json, *, shares_head: bool
) -> dict[str, Node]:
    """What to add to these translated `nodes`. With `shares_head`, the framework's head is its embedding."""
    return _copies(nodes, table, shares_head=shares_head) | dict(_positions(nodes, table, config))
