"""Pickles that lie in a file with nothing to say how long they are."""

from ckptio._core.blobs import Source
from ckptio._formats.cursor import HeaderCursor
from ckptio._formats.pickle.machine import Loaded, Machine, Truncated


class PickleStream(HeaderCursor):
    _setting, _subject = "max_pickle_bytes", "the size of the pickle"

    def __init__(self, source: Source, machine: Machine, position: int = 0, stop: int | None = None) -> None:
        super().__init__(source, machine.limits, position, stop)
        self._machine = machine

    def pickle(self) -> Loaded:
        """Read the next pickle. Each request starts it over, which stays linear as the requests grow."""
        self.start_header()
        while True:
            try:
                loaded = self._machine.load(self._data, self.position - self._data_start)
            except Truncated as error:
                self.require(error.needed)
            else:
                self.position += loaded.length
                self.start_header()
                return loaded
