"""Telling a training run's steps from their names."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import NamedTuple

_WORDS = r"checkpoint|ckpt|(?:global_?)?steps?|iter(?:ation)?s?|epochs?|ep|ba|batch|updates?|tokens?"
# A number after a word for counting, or one that is padded so that the names sort.
COUNTER = re.compile(rf"(?<![a-z])(?:{_WORDS})[-_=]?(\d{{1,30}})|(?<![\d.])(0\d{{4,29}})(?!\d)", re.I)
_METRIC = re.compile(r"(loss|acc(uracy)?|f1|auc|map|ppl|wer|bleu|score|val)\w*[-_=]?\d+\.\d+", re.I)
_SHARD = re.compile(r"\d-of-\d")
_BARE = re.compile(r"(?:model[-_])?(\d{1,30})")
_NUMBER = re.compile(r"(\d+(?:\.\d+)*)")
_COUNT = re.compile(r"\d{1,18}(?![^-_.])")
_STEM = re.compile(r"\D*\d+")
_UPDATES = re.compile(r"global|step|iter|ba|update", re.I)


class Step(NamedTuple):
    series: str
    """Its name without what changes from step to step. Only the steps of one series can be compared."""
    numbers: tuple[int, ...]


def steps_among(names: Iterable[str]) -> dict[str, Step]:
    """The steps among the names in one folder, which have no extensions.

    Runs and models are numbered too, as in `runs/7` and `llama-13`. So a number that nothing marks as a step
    is one only if it is the whole name, and most of those beside it are round.
    """
    steps: dict[str, Step] = {}
    bare: defaultdict[str, dict[str, int]] = defaultdict(dict)
    for name in names:
        plain = _METRIC.sub(r"\1", name)
        numbers = tuple(int(counted or padded) for counted, padded in COUNTER.findall(plain))
        if numbers and not _SHARD.search(name):
            steps[name] = Step(COUNTER.sub(lambda match: match[0].rstrip("0123456789"), plain), numbers)
        elif match := _BARE.fullmatch(name):
            bare[name[: match.start(1)]][name] = int(match[1])
    for series, found in bare.items():
        is_padded = any(step.series == series for step in steps.values())
        if is_padded or 2 * sum(number % 50 == 0 for number in found.values()) > len(found):
            steps |= {name: Step(series, (number,)) for name, number in found.items()}
    return steps


def one_number_each(steps: Mapping[str, Step]) -> dict[str, int] | None:
    """A number for each step of one series, such as 400 for `epoch=3-step=400`, if one orders them all."""
    names = sorted(steps, key=lambda name: steps[name].numbers)
    words = [match[0] for match in COUNTER.finditer(_METRIC.sub(r"\1", names[0]))] or [""]
    for at in sorted(range(len(words)), key=lambda at: (not _UPDATES.match(words[at]), -at)):
        numbers = [steps[name].numbers[at] for name in names]
        if all(a < b for a, b in pairwise(numbers)):
            return dict(zip(names, numbers))
    return None


def _by_the_number_that_varies(alike: list[list[str]]) -> dict[str, Step]:
    """Names that differ only in their numbers, each split at those. That of `7b` or `2.5` counts nothing."""
    places = range(1, len(alike[0]), 2)
    varying = [at for at in places if len({pieces[at] for pieces in alike}) > 1] or places
    if len(varying) != 1:
        return {}
    (at,) = varying
    # The models `resnet50-100` and `resnet101-100` are at one step.
    if any(text.endswith(("-", "_", "=")) for text in alike[0][at + 1 : -1 : 2]):
        return {}
    if not all(each[at].isdecimal() and _COUNT.match(each[at] + each[at + 1]) for each in alike):
        return {}
    return {"".join(each): Step("".join(each[:at] + each[at + 1 :]), (int(each[at]),)) for each in alike}


def steps_of_a_run(names: Iterable[str]) -> dict[str, Step]:
    """For names known to be a run's. If none has a word for steps, the one number that varies counts."""
    names = list(dict.fromkeys(names))
    steps = steps_among(names)
    if not all(map(_BARE.fullmatch, steps)):
        return steps
    alike = defaultdict(list)
    for pieces in (_NUMBER.split(name) for name in names if not _SHARD.search(name)):
        alike[tuple(pieces[::2])].append(pieces)
    steps = {name: step for each in alike.values() for name, step in _by_the_number_that_varies(each).items()}
    # The 2 of `gpt2_best` belongs to the stem that it shares with `gpt2_500`.
    stems = {match[0] for step in steps.values() if (match := _STEM.match(step.series))}
    return {
        name: step
        for name, step in steps.items()
        if _STEM.match(step.series) or _STEM.findall(name)[0] not in stems
    }
