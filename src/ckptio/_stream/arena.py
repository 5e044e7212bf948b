"""Memory for the inputs of a slab, which are all dropped together."""

import numpy as np

from ckptio._core.dtypes import unit_dtype, unit_shape
from ckptio._core.nodes import Node
from ckptio._core.sizes import KIB, MIB, round_up
from ckptio._ops.units import Array
from ckptio._stream.buffers import address_of, scratch

# Until this much has been taken, the allocator has it at hand.
_FEW_BYTES = 256 * KIB
_HUGE_PAGE = 2 * MIB


class Arena:
    """Cuts buffers from blocks of one `size`.

    numpy asks for huge pages only for 4 MiB or more. Smaller buffers of their own would take a page fault for
    every 4 KiB, which costs more than reading them does.
    """

    def __init__(self, size: int) -> None:
        self._size, self._taken, self._rest = size, 0, memoryview(b"")

    def take(self, nbytes: int) -> memoryview:
        self._taken += nbytes
        if nbytes > len(self._rest):
            if self._taken <= _FEW_BYTES or self._size < 2 * _HUGE_PAGE:
                return scratch(nbytes)
            # What is never touched takes no memory.
            block = scratch(round_up(max(nbytes, self._size * 5 // 4), _HUGE_PAGE) + _HUGE_PAGE)
            self._rest = block[-address_of(block) % _HUGE_PAGE :]
        buffer, self._rest = self._rest[:nbytes], self._rest[round_up(nbytes, 64) :]
        return buffer

    def units(self, node: Node) -> Array:
        """An uninitialised array for the node's units."""
        return np.ndarray(unit_shape(node.dtype, node.shape), unit_dtype(node.dtype), self.take(node.nbytes))
