"""Pickles that lie in a file with nothing to say how long they are."""

from ckptio._formats.pickle.machine import Loaded, Machine, Truncated
from ckptio._model.blobs import Source
from ckptio._model.errors import FormatError

_LEAST_READ = 4096


class Stream:
    """A cursor over a file, from `at` up to `stop`, that reads ahead in growing steps."""

    def __init__(self, source: Source, machine: Machine, at: int = 0, stop: int | None = None) -> None:
        self.at = at
        self._source, self._machine = source, machine
        self._start, self._data = 0, source.head()
        self._stop = source.size if stop is None else stop

    def _fill(self, needed: int) -> None:
        """Hold the next `needed` bytes, and four times as many as before, so that retries stay linear."""
        if self.at + needed > self._stop:
            raise FormatError(
                f"the file is cut short or damaged: its header needs at least {self.at + needed:,} bytes "
                f"but ends at {self._stop:,}. Download or copy it again"
            )
        limits = self._machine.limits
        limits.check("max_pickle_bytes", needed, "the size of the pickle")
        held = self._data[self.at - self._start :]
        length = min(max(needed + _LEAST_READ, 4 * len(held)), limits.max_pickle_bytes, self._stop - self.at)
        self._start, self._data = self.at, held + self._source.read(self.at + len(held), length - len(held))

    def pickle(self) -> Loaded:
        while True:
            try:
                loaded = self._machine.load(self._data, self.at - self._start)
            except Truncated as error:
                self._fill(error.needed)
            else:
                self.at += loaded.length
                return loaded

    def take(self, length: int) -> bytes:
        if self.at + length > self._start + len(self._data):
            self._fill(length)
        self.at += length
        return self._data[self.at - length - self._start : self.at - self._start]
