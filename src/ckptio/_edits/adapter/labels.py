"""An adapter that makes a classifier or a reward model of its base: the new class, and its labels."""

import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ckptio._core.errors import PlanError, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits.adapter.config import LoraConfig
from ckptio._repo.config import Json
from ckptio._repo.module_names import Naming

_TASKS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
}
_ROLE = re.compile(r"(For[A-Z]\w*|LMHeadModel|Model)$")
_USUAL_HEADS = ("score", "classifier", "pre_classifier", "qa_outputs")
_POOLER, _MOST_LABELS = "pooler", 1_000_000


def _first(name: str) -> str:
    return name.partition(".")[0]


class Labeller(NamedTuple):
    """The class that an adapter was trained as."""

    name: str
    weights: list[str]
    """Those outside its trunk, with the one that has a row for each label last. Empty if not known."""

    def has_in_head(self, path: str) -> bool:
        return _first(path) in (map(_first, self.weights) if self.weights else _USUAL_HEADS)

    def described(self, config: Json) -> Json:
        return config | {"architectures": [self.name]} if self.name else config


def labeller_of(settings: LoraConfig, config: Json, naming: Naming) -> Labeller | None:
    kind = None if naming.table is None else naming.table.kind
    known = kind.labellers if kind else {}
    if (task := _TASKS.get(str(settings.task_type))) is None:
        # PEFT records the class where it has no word for the task, as for images.
        name = str((settings.auto_mapping or {}).get("base_model_class"))
        return Labeller(name, known[name]) if name in known else None
    code = config.get("auto_map")
    if own := isinstance(code, dict) and code.get(f"AutoModel{task}"):
        name = str(own).rpartition(".")[2]
    else:
        named = config.get("architectures")
        family = _ROLE.sub("", str(named[0])) if named and isinstance(named, list) else ""
        fitting = sorted((each for each in (kind.classes if kind else ()) if each.endswith(task)), key=len)
        name = fitting[0] if fitting and family + task not in fitting else family and family + task
    return Labeller(name, known.get(name, []))


def needed_by(labeller: Labeller, nodes: Mapping[str, Node], config: Json, naming: Naming) -> dict[str, str]:
    """The base's tensors that the class has, each with the name to give it. That leaves the old head."""
    table = Naming(labeller.described(config)).table if labeller.name else None
    if table is None or naming.table is None or table.name != labeller.name:
        return {name: name for name in nodes if _first(name) != "lm_head"}
    old, prefix = naming.table.body.prefix, table.body.prefix
    paths = {name: naming.in_memory(name) for name in nodes}
    is_bare = not any(_first(path) == old for path in paths.values())
    has_pooler = any(f"{_POOLER}." in name for group in table.body.groups for name in group.tensors)
    needed: dict[str, str] = {}
    for name, path in paths.items():
        if _first(path) != old and not is_bare:
            needed |= {name: name} if labeller.has_in_head(path) else {}
        elif has_pooler or _first(naming.key(name)) != _POOLER:
            # Older transformers would take a head beside a bare trunk for a part of that.
            is_moved = prefix and (is_bare or (old != prefix and _first(name) == old))
            needed[name] = f"{prefix}.{name.removeprefix(f'{old}.')}" if is_moved else name
    return needed


def with_labels(labeller: Labeller, nodes: Mapping[str, Node], config: Json) -> Json:
    """The config of the class, with as many labels as its head has rows. Their names stay if they fit."""
    matrices = sorted(n for n, node in nodes.items() if labeller.has_in_head(n) and len(node.shape) == 2)
    last = nodes.get((labeller.weights or matrices or [""])[-1])
    config = labeller.described(config)
    if not (last and last.count and last.shape):
        return config
    if isinstance(labels := config.get("id2label"), dict) and len(labels) == last.shape[0]:
        return config
    if last.shape[0] > _MOST_LABELS:
        raise PlanError(f"its head has {last.shape[0]:,} labels, which are too many to name in a config")
    names = [f"LABEL_{number}" for number in range(last.shape[0])]
    kept = {k: v for k, v in config.items() if k not in ("num_labels", "_num_labels", "problem_type")}
    ids = {name: number for number, name in enumerate(names)}
    return kept | {"id2label": {str(number): name for name, number in ids.items()}, "label2id": ids}


def untrained(labeller: Labeller, nodes: Mapping[str, Node], config: Json) -> Iterator[Note]:
    """A doubt about the layers that the run made up at random, and never saved."""
    table = Naming(config).table
    missing = [name for name in labeller.weights if name not in nodes]
    missing += (
        [] if labeller.weights or any(map(labeller.has_in_head, nodes)) else [f"{_USUAL_HEADS[0]}.weight"]
    )
    missing += [name for name in table.fit(nodes).missing if f".{_POOLER}." in f".{name}"] if table else []
    if missing:
        text = f"the classifier needs {quote_list(missing)}, which neither the base nor the adapter has"
        yield noted("head-incomplete", text, missing)
