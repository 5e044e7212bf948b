"""Which tensors a stream's kernels have spoiled. That is known only once all their parts are computed."""

from collections.abc import Iterator
from typing import NamedTuple

from ckptio._core.errors import quote
from ckptio._core.nodes import Map
from ckptio._core.notes import Note, noted
from ckptio._ops.effects import Effect

_DOUBTS = (
    ("cast-overflow", "has finite values that overflowed in the cast"),
    ("non-finite", "had finite values that the computation made NaN or infinite"),
    ("all-zero", "has values that are all too small for its new type, and became zero"),
)


class Spoiled(NamedTuple):
    """The names of tensors, by what became of them."""

    overflowed: list[str]
    non_finite: list[str]
    zeroed: list[str]

    def notes(self) -> Iterator[Note]:
        for (code, text), names in zip(_DOUBTS, self):
            yield from (noted(code, f"tensor {quote(name)} {text}", [name]) for name in names)


class Effects:
    """Collects the effects of kernels, from any thread."""

    def __init__(self) -> None:
        self._seen: dict[Effect, set[tuple[str, str, str]]] = {}

    def add(self, name: str, step: Map, effect: Effect) -> None:
        # Each part has nodes of its own, so a step is known by its operation and its type.
        self._seen.setdefault(effect, set()).add((name, step.op, step.dtype))

    def _steps_with(self, wanted: Effect) -> set[tuple[str, str, str]]:
        return {step for effect, steps in self._seen.items() if wanted in effect for step in steps}

    def spoiled(self) -> Spoiled:
        zeroed = self._steps_with(Effect.ZEROED)
        found = (
            self._steps_with(Effect.OVERFLOWED),
            self._steps_with(Effect.NON_FINITE),
            zeroed and zeroed - self._steps_with(Effect.SURVIVED),
        )
        return Spoiled(*(sorted({name for name, *_ in steps}) for steps in found))
