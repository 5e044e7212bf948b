"""The small files that a conversion makes itself, and the order in which small files appear."""

import json

from ckptio._convert import hashing
from ckptio._convert.spec import Extra, Spec
from ckptio._model.blobs import Memory
from ckptio._repo.filenames import PIPELINE_INDEX, parse


def literal(file: str, data: bytes) -> Extra:
    return Extra(file, hashing.byte_range(Memory(data), 0, len(data)))


def indexes_of(spec: Spec) -> list[Extra]:
    tasks, indexes = {task.file: task for task in spec.tasks}, []
    for family in spec.families:
        if family.index:
            own = [tasks[file] for file in family.files]
            weight_map = {name: task.file.rpartition("/")[2] for task in own for name in task.names}
            index = {"metadata": {"total_size": sum(task.nbytes for task in own)}, "weight_map": weight_map}
            indexes.append(literal(family.index, json.dumps(index, indent=2).encode() + b"\n"))
    return indexes


def publishing_order(extra: Extra) -> int:
    """Small files, then indexes, then the file that makes a pipeline whole."""
    parsed = parse(extra.file.rpartition("/")[2])
    return 2 if extra.file == PIPELINE_INDEX else int(parsed is not None and parsed.role == "index")
