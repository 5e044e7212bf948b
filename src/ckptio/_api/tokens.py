"""`Checkpoint.tokens`."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

from ckptio._core.errors import FormatError
from ckptio._core.sizes import counted
from ckptio._repo.model import Lacking, Model
from ckptio._repo.vocabulary import tokens_of

_MOST_GAPS = 1 << 20


class Tokens(Sequence[str | None]):
    """A vocabulary by id. A row of the embedding that no token has, such as padding at its end, is None."""

    def __init__(self, model: Model) -> None:
        by_id, where = tokens_of(model), model.url or "the checkpoint"
        if not by_id:
            raise Lacking(
                f"{where} has no list of tokens: ckptio reads tokenizer.json, vocab.json, vocab.txt and a "
                "GGUF file's, but not SentencePiece's files"
            )
        if (last := max(by_id)) > len(by_id) + _MOST_GAPS:
            raise FormatError(f"{where} has {counted(len(by_id), 'token')}, and gives one the id {last}")
        self._tokens = list(map(by_id.get, range(last + 1)))
        config = model.config.readable or {}
        sizes = (each.get("vocab_size") for each in (config, config.get("text_config")) if type(each) is dict)
        self._rows = max([0, *(size for size in sizes if type(size) is int)])

    def __getitem__(self, at: Any) -> Any:
        """One token for an id, and a list for a slice, a list, an array or a tensor of ids."""
        if isinstance(at, slice):
            return self._tokens[at]
        at = at.to_numpy() if hasattr(at, "to_numpy") else at
        at = at.tolist() if hasattr(at, "tolist") else at
        if isinstance(at, list | tuple | range):
            return [self[each] for each in at]
        if isinstance(at, str | bool):
            raise TypeError("tokens are looked up by id: for the id of a token, call tokens.index(token)")
        if not -len(self) <= operator.index(at) < max(len(self), self._rows):
            raise IndexError(f"there is no token {at}: the last is {len(self) - 1}")
        return self._tokens[at] if at < len(self) else None

    def __len__(self) -> int:
        return len(self._tokens)

    def __iter__(self) -> Iterator[str | None]:
        return iter(self._tokens)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, list | Tokens) and self._tokens == list(other)

    def __repr__(self) -> str:
        return f"<{counted(len(self), 'token')}: {', '.join(repr(each)[:40] for each in self[:5])}, …>"
