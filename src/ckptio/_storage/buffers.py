"""Treating several buffers as one run of bytes."""

from collections.abc import Sequence


def scatter(data: bytes | memoryview, buffers: Sequence[memoryview]) -> None:
    view, start = memoryview(data), 0
    for buffer in buffers:
        buffer[:] = view[start : start + len(buffer)]
        start += len(buffer)


def first(buffers: Sequence[memoryview], count: int) -> list[memoryview]:
    """The first `count` bytes of `buffers`."""
    for index, buffer in enumerate(buffers):
        if count <= len(buffer):
            return [*buffers[:index], buffer[:count]]
        count -= len(buffer)
    return list(buffers)


def after(buffers: Sequence[memoryview], count: int) -> Sequence[memoryview]:
    """What is left of `buffers` once their first `count` bytes are filled."""
    for index, buffer in enumerate(buffers):
        if count < len(buffer):
            return [buffer[count:], *buffers[index + 1 :]]
        count -= len(buffer)
    return []
