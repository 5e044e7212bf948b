"""The sizes and thread counts of the read path. docs/architecture.md gives the reasons."""

from typing import NamedTuple

from ckptio._core.blobs import Blob, Source
from ckptio._core.nodes import Node, sources
from ckptio._core.sizes import KIB, MIB
from ckptio._core.workers import CONNECTIONS, CORES

# Below this many ranges, requests overlap so well that saving one is worth few bytes.
_FEW_RANGES = 256
# An SSD reaches its speed only with this many reads waiting, however few cores there are.
_DISK_QUEUE = 16
_LONGEST_READ = 128 * MIB


class Tuning(NamedTuple):
    threads: int
    part: int
    """The most that one read asks for."""
    scratch: int
    """The same, for bytes that a kernel will work on."""
    small_gap: int
    large_gap: int
    request: int
    """How long a request takes, as the bytes that could be read from a local file in that time."""

    def gap(self, ranges: int) -> int:
        """The most unwanted bytes to read in order to join two of this many ranges."""
        return self.small_gap if ranges <= _FEW_RANGES else self.large_gap

    @property
    def ahead(self) -> int:
        """Reading further ahead than this gains nothing."""
        return self.threads * self.part * 3 // 2


LOCAL = Tuning(min(32, max(4, CORES)), 4 * MIB, 2 * MIB, 16 * KIB, 16 * KIB, 16 * KIB)
REMOTE = Tuning(CONNECTIONS, 8 * MIB, 8 * MIB, 32 * KIB, 256 * KIB, 4 * MIB)


def for_blob(blob: Blob) -> Tuning:
    return REMOTE if isinstance(blob, Source) and blob.remote else LOCAL


def for_nodes(nodes: list[Node]) -> Tuning:
    return REMOTE if any(source.remote for source in sources(nodes)) else LOCAL


def for_loading(nodes: list[Node]) -> tuple[int, int]:
    """The threads and the length of a read, where all the memory is there from the start.

    Linux fills its cache in large pages, at a third of the cost, only for a read that runs on for long.
    """
    if for_nodes(nodes) is REMOTE:
        return REMOTE.threads, 0
    threads = max(_DISK_QUEUE, LOCAL.threads)
    return threads, min(_LONGEST_READ, sum(node.nbytes for node in nodes) // threads)
