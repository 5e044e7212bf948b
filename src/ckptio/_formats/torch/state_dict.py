"""The pickle of a flat state dict, in the protocol 2 opcodes that `weights_only=True` accepts.

It memoises what Python's pickler would, so that the reader's shortcut knows it.
"""

from collections.abc import Mapping, Sequence

from ckptio._core.dtypes import Shape, unit_shape
from ckptio._core.nodes import Node
from ckptio._formats.base import Entry
from ckptio._formats.torch.dtypes import NAMES, STORAGE_CLASSES
from ckptio._ops.layout import row_major


def _text(text: str) -> bytes:
    data = text.encode()
    return b"X" + len(data).to_bytes(4, "little") + data  # BINUNICODE


def _integer(value: int) -> bytes:
    if value < 1 << 31:
        return b"J" + value.to_bytes(4, "little")  # BININT
    return b"\x8a\x08" + value.to_bytes(8, "little")  # LONG1


def _tuple(values: Shape) -> bytes:
    items = b"".join(map(_integer, values))
    return items + b")\x85\x86\x87"[len(values) : len(values) + 1] if len(values) < 4 else b"(%bt" % items


class _Memo:
    def __init__(self) -> None:
        self._size = 0
        self._gets: dict[bytes, bytes] = {}

    def put(self, code: bytes) -> bytes:
        self._size += 1
        return code + b"r" + (self._size - 1).to_bytes(4, "little")  # LONG_BINPUT

    def shared(self, code: bytes) -> bytes:
        """`code` the first time, and a reference to its result after that."""
        if code in self._gets:
            return self._gets[code]
        self._gets[code] = b"j" + self._size.to_bytes(4, "little")  # LONG_BINGET
        return self.put(code)

    def named(self, module: str, name: str) -> bytes:
        return self.shared(f"c{module}\n{name}\n".encode())  # GLOBAL


def pickle_state_dict(entries: Sequence[Entry], keys: Mapping[Node, int]) -> bytes:
    """Pickle the entries as a dict. `keys` numbers the storages, one for each distinct node."""
    memo = _Memo()
    out = [b"\x80\x02}("]  # PROTO 2, EMPTY_DICT, MARK
    for entry in entries:
        node = entry.node
        shape, typed = unit_shape(node.dtype, node.shape), STORAGE_CLASSES.get(node.dtype)
        out += [
            _text(entry.name),
            memo.named("torch._utils", "_rebuild_tensor_v2" if typed else "_rebuild_tensor_v3"),
            b"((",
            memo.shared(_text("storage")),
            memo.named("torch", typed) if typed else memo.named("torch.storage", "UntypedStorage"),
            memo.put(_text(str(keys[node]))),
            memo.shared(_text("cpu")),
            _integer(node.count if typed else node.nbytes),
            memo.put(b"t"),
            b"QK\0",  # BINPERSID, and an offset of 0
            memo.put(_tuple(shape)),
            memo.put(_tuple(row_major(shape))),
            b"\x89",  # requires_grad is False
            memo.named("collections", "OrderedDict"),
            memo.put(b")R"),  # no hooks
            b"" if typed else memo.named("torch", NAMES[node.dtype]),
            memo.put(b"t"),
            memo.put(b"R"),
        ]
    return b"".join([*out, b"u."])  # SETITEMS, STOP
