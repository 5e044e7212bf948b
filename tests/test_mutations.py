"""Damaged files give a result or a `ckptio.Error`, in every parser."""

import random

import pytest

from support.fuzzing import TARGETS, exercise, seed_files

ROUNDS = 600
EDGES = [
    b"\x00",
    b"\x01",
    b"\x7f",
    b"\x80",
    b"\xff",
    b"\xff" * 4,
    b"\xff" * 7 + b"\x7f",
    b"\x00" * 8,
    b"-1",
    b"[[",
    b"9" * 20,
]


def mutate(data, chance):
    data = bytearray(data)
    for _ in range(chance.choice([1, 1, 2, 4])):
        # Headers sit at either end of a file.
        at = int(chance.choice([chance.random(), chance.betavariate(0.3, 0.3)]) * len(data))
        match chance.randrange(6):
            case 0:
                del data[at:]
            case 1:
                del data[at : at + chance.randint(1, 16)]
            case 2:
                data[at:at] = data[chance.randint(0, len(data)) :][: chance.randint(1, 32)]
            case 3:
                edge = chance.choice(EDGES)
                data[at : at + len(edge)] = edge
            case _:
                data[at : at + 1] = chance.randbytes(1)
    return data


@pytest.mark.heavy
@pytest.mark.parametrize("target", TARGETS)
def test_mutated_files(target, tmp_path):
    originals = {path: path.read_bytes() for path in seed_files(target, tmp_path)}
    assert all(exercise(target, path) for path in originals)
    chance, opened = random.Random(target), 0
    for _ in range(ROUNDS):
        path = chance.choice(list(originals))
        path.write_bytes(mutate(originals[path], chance))
        opened += exercise(target, path)
        path.write_bytes(originals[path])
    assert opened < ROUNDS
