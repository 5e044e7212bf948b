"""A pickle, or a whole file of `torch.save`, inside another file. Only what it imports is of interest."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

from ckptio._archives.zip_reader import Member, data_offsets
from ckptio._core.blobs import Blob, Encoded, Source
from ckptio._core.errors import FormatError, LimitError, quote
from ckptio._core.sizes import KIB
from ckptio._formats.base import cut_short
from ckptio._formats.pickle.imports import Pickles, cost_of, defer, pickles_of
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.torch.sniffing import container

_HEAD_BYTES, _DEEPEST = 16 * KIB, 2

Read = Callable[[int, int], bytes]


class _Inner(Source):
    """`size` bytes from `start`, as a file of their own. What they import counts for the `outer` file."""

    def __init__(self, outer: Source, read: Read, start: int, size: int) -> None:
        self.url, self.remote, self.limits = outer.url, outer.remote, outer.limits
        self.pickles = Pickles(pickles_of(outer).imports)
        self.depth: int = outer.depth + 1 if isinstance(outer, _Inner) else 1
        self._name, self._read, self._start, self._size = outer.name, read, start, size
        self._head = read(start, min(size, _HEAD_BYTES))

    @property
    def name(self) -> str:
        return self._name

    @property
    def size(self) -> int:
        return self._size

    def head(self) -> bytes:
        return self._head

    def read(self, offset: int, length: int) -> bytes:
        if offset < 0 or length < 0 or offset + length > self._size:
            raise cut_short(offset + length, self._size)
        held = self._head[offset : offset + length]
        return held if len(held) == length else self._read(self._start + offset, length)

    def read_many(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        return [self.read(offset, length) for offset, length in ranges]

    def read_into(self, offset: int, buffers: Sequence[memoryview]) -> None:
        for buffer in buffers:
            buffer[:] = self.read(offset, len(buffer))
            offset += len(buffer)

    def sibling(self, name: str) -> Source:
        raise FormatError(f"a pickle inside {self.url} has no file {quote(name)} beside it")


def read_inner(blob: Blob | bytes, start: int, size: int, source: Source, *, is_bare: bool = False) -> None:
    """Read the pickles in `size` bytes of `blob`, for the record of `source`. With `is_bare`, just one."""
    if isinstance(blob, Encoded):
        from ckptio._stream.codecs.decoders import decode

        source.limits.check("max_pickle_bytes", max(blob.size, blob.length), "the size of the pickle")
        blob = b"".join(decode(blob, iter([source.read(blob.offset, blob.length)])))
    assert isinstance(blob, Source | bytes)
    data = blob
    read = data.read if isinstance(data, Source) else lambda at, length: data[at : at + length]
    inner = _Inner(source, read, start, size)
    if inner.depth > _DEEPEST:
        raise LimitError("the pickles are nested too deeply")
    if is_bare or (kind := container(inner.head())) in (None, "plain"):
        PickleStream(inner, Machine(inner.limits, inner)).pickle()
    else:
        import_module(f"{__package__}.{kind}").load(inner, inner.limits)
    for what in list(inner.pickles.pending):
        inner.pickles.read(inner, what)


def _read_member(member: Member, source: Source) -> None:
    (offset,) = data_offsets(source, [member])
    read_inner(*member.place(source, offset), member.size, source)


def defer_member(source: Source, member: Member) -> None:
    """Record that this member of a zip holds pickles."""
    if member.size:
        defer(source, member.name, cost_of(member.size), partial(_read_member, member))
