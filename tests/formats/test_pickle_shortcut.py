"""The shortcut for a tensor's opcodes gives just what the plain interpreter gives."""

import io
import random
import zipfile

import pytest
import torch

import ckptio
from ckptio._formats.pickle import shortcut
from ckptio._formats.pickle.machine import Machine
from ckptio._formats.pickle.values import Call, Persistent


def state_dict_pickle(chance):
    # The shortcut knows only the opcodes that come after the first 256 entries of the memo.
    state = {"padding": [str(number) for number in range(10, 270)]}
    for number in range(12):
        storage = torch.empty(70_000, dtype=chance.choice([torch.float32, torch.int8, torch.bfloat16]))
        shape = [chance.choice([0, 1, 2, 300, 70_000]) for _ in range(chance.randrange(4))]
        shape += [1] * chance.choice([0, 0, 1, 6])
        state[f"w{number}"] = storage.as_strided(shape, [0] * len(shape), chance.choice([0, 7, 300, 66_000]))
    torch.save(state, saved := io.BytesIO())
    data = zipfile.ZipFile(saved).read("archive/data.pkl")
    return data.replace(b"\3\0\0\0cpu", b"\6\0\0\0cuda:1") if chance.random() < 0.5 else data


def spelled_out(value, seen):
    """The value with its types, and with the sharing of everything that a pickle can still change."""
    if isinstance(value, Call | Persistent | list):
        if id(value) in seen:
            return "again", seen[id(value)]
        seen[id(value)] = len(seen)
    if isinstance(value, Call | Persistent):
        return type(value), [spelled_out(getattr(value, name), seen) for name in value.__struct_fields__]
    if isinstance(value, tuple | list):
        return type(value), [spelled_out(item, seen) for item in value]
    return type(value), repr(value)


def outcome(data):
    try:
        return spelled_out(Machine(ckptio.Limits()).load(data), {})
    except ckptio.Error as error:
        return type(error), str(error)


@pytest.mark.parametrize("seed", range(6))
def test_the_shortcut_changes_nothing(monkeypatch, seed):
    chance = random.Random(seed)
    original = state_dict_pickle(chance)
    first_tensor = original.index(b"w0")
    # A tuple of the memo's entries, just before STOP, brings the memo into the comparison.
    entries = range(260, 330)
    memo = b"(" + b"".join(b"j" + index.to_bytes(4, "little") for index in entries) + b"t\x86."
    pickles = [original, original[:-1] + memo]
    for _ in range(200):
        data = bytearray(chance.choice(pickles[:2]))
        at = chance.randrange(first_tensor, len(data))
        data[at] = chance.choice([data[at] ^ 1, chance.randrange(256), chance.choice(b"hjKMJN()tRQ\x85\x88")])
        pickles.append(bytes(data))

    ends, take_tensor = [], shortcut.take_tensor
    monkeypatch.setattr(shortcut, "take_tensor", lambda *args: ends.append(take_tensor(*args)) or ends[-1])
    fast = list(map(outcome, pickles))
    assert sum(map(bool, ends)) > len(pickles)
    monkeypatch.setattr(shortcut, "take_tensor", lambda *args: 0)
    for data, expected in zip(pickles, fast):
        assert outcome(data) == expected
