"""A running count that is held to one of the limits."""

from ckptio._core.limits import Limits


class Tally:
    """Adds up `what` a parser meets, and raises `LimitError` once that is over the `setting`."""

    def __init__(self, limits: Limits, setting: str, what: str) -> None:
        self.total, self._most = 0, getattr(limits, setting)
        self._limits, self._setting, self._what = limits, setting, what

    def add(self, count: int = 1) -> None:
        self.total += count
        if self.total > self._most:
            self._limits.check(self._setting, self.total, self._what)
