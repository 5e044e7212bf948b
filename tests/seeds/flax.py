"""Flax's msgpack, with each kind of leaf."""

from pathlib import Path

import numpy as np
from msgspec.msgpack import Ext, encode


def array(values, code=1):
    values = np.asarray(values)
    return Ext(code, encode([values.shape, values.dtype.name, values.tobytes()]))


def chunked(shape, *chunks):
    def numbered(items):
        return {str(index): item for index, item in enumerate(items)}

    return {"__msgpack_chunked_array__": True, "shape": numbered(shape), "chunks": numbered(chunks)}


def write(folder: Path) -> list[Path]:
    weights = array(np.arange(6, dtype="f4").reshape(2, 3))
    trees = {
        "state": {"params": {"w": weights, "b": array([True])}, "step": array(1, 3), "rate": 0.5, "e": {}},
        "chunked": {"w": chunked((2, 2), array([1, 2, 3]), array([4])), "z": Ext(2, encode([1.0, 2.0]))},
        "lists": [weights, Ext(4, encode([None, weights])), {1: b"raw", -40: "text"}, array(["words"])],
    }
    for name, tree in trees.items():
        (folder / name).write_bytes(encode(tree))
    return [folder / name for name in trees]
