"""Pickles in no container, where every mutation reaches the interpreter."""

import collections
import pickle
from pathlib import Path

import numpy as np
import torch

from seeds.torch_zip import training_state

Point = collections.namedtuple("Point", "x y")


def write(folder: Path) -> list[Path]:
    cycle: list = [np.zeros((2, 1, 2)).transpose(1, 2, 0), np.str_("text"), frozenset([1]), bytearray(b"a")]
    cycle.append(cycle)
    odd = [cycle, Point(torch.ones(2), -1), collections.deque([1]), collections.defaultdict(list, a=[])]
    contents = {f"odd{protocol}": pickle.dumps(odd, protocol) for protocol in (2, 5)}
    contents["training"] = pickle.dumps(training_state(), 4)
    contents["text"] = b"\x80\x02" + pickle.dumps({"numpy": [np.ones(1), 1.5, True, 1 << 70]}, 0)
    for name, data in contents.items():
        (folder / f"{name}.pkl").write_bytes(data)
    return [folder / f"{name}.pkl" for name in contents]
