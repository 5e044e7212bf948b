"""Write src/ckptio/_tables/architectures.zip from the installed transformers: `make tables`.

It holds the tensors of each class that can be built from its default config, with their shapes as products of
the config's keys. `_repo/architectures.py` describes the entries. Naming model types renews only those.
"""

import importlib
import json
import math
import multiprocessing
import os
import re
import sys
import warnings
import zipfile
from collections import defaultdict
from fractions import Fraction
from itertools import cycle
from pathlib import Path
from typing import Any

# Some models would fetch a backbone's config or a kernel, and the table must depend on the version alone.
os.environ["HF_HUB_OFFLINE"] = "1"

import torch
import transformers
from architectures import OPEN_SIZES, building
from architectures.layouts import layouts
from architectures.proof import prove
from architectures.study import SPELLINGS, Rule, Study
from transformers.conversion_mapping import get_checkpoint_conversion_mapping, get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

TABLE = Path(__file__).parents[1] / "src/ckptio/_tables/architectures.zip"
Json = dict[str, Any]
LABELS = 13
"""No default config has this as a size."""


def shape_of(study: Study, rule: Rule, keys: list[str]) -> str:
    """As in `2*a/b,?`, where a letter is a place in `keys`."""
    if rule.axes is None or rule.first.shape is None:
        return "*"
    axes = []
    for length, powers in zip(rule.first.shape, rule.axes):
        known = (powers or {}).items()
        scale = length / math.prod((Fraction(study.value(key)) ** n for key, n in known), start=Fraction(1))
        above = [str(scale.numerator)] * (scale.numerator != 1) + [
            symbol(k, keys) for k, n in known for _ in range(n)
        ]
        below = [str(scale.denominator)] * (scale.denominator != 1) + [
            symbol(k, keys) for k, n in known for _ in range(-n)
        ]
        axes.append("?" if powers is None else "/".join(["*".join(above) or "1", *below]))
    return ",".join(axes)


def symbol(key: str, keys: list[str]) -> str:
    keys += [] if key in keys else [key]
    return f"${keys.index(key)}"


def groups_of(study: Study, head: list[str], keys: list[str]) -> list[Json]:
    """The patterns, gathered by their list and their conditions."""
    found: dict[tuple[Any, ...], dict[str, dict[str, str]]] = defaultdict(lambda: defaultdict(dict))
    for (spelling, pattern), rule in study.rules.items():
        name = re.sub(r"\{(.*?)\}", lambda match: symbol(match[1], keys), pattern)
        layers, rest = match.groups() if (match := re.match(r"(.*?\$\d+)\.?(.*)", name)) else ("", name)
        needs, fixes = rule.needs | ({"head"} if pattern in head else set()), rule.fixes - rule.needs
        if rule.first.layers and (rest or not rule.layers):
            found[layers, tuple(sorted(needs)), tuple(sorted(fixes)), rule.layers][spelling][rest] = shape_of(
                study, rule, keys
            )
    groups = []
    for (layers, needs, fixes, some), spelt in found.items():
        # Only a layer of which nothing else is asked needs a rule that it is there.
        memory, disk = ({k: v for k, v in spelt[s].items() if k or len(spelt[s]) == 1} for s in SPELLINGS)
        both = (
            {} if some and memory != disk else dict(item for item in memory.items() if item in disk.items())
        )
        for spelling, tensors in (("", both), ("memory", memory), ("disk", disk)):
            if own := {name: shape for name, shape in tensors.items() if not (spelling and name in both)}:
                group = {
                    "layers": layers,
                    "some": bool(some),
                    "spelling": spelling,
                    "needs": needs,
                    "fixes": fixes,
                }
                groups.append({key: value for key, value in group.items() if value} | {"tensors": own})
    return groups


def renames_of(conversions: list[Any]) -> list[list[str]]:
    """What transformers makes of old names as it loads them: a prefix, a regex after it, its replacement."""
    rules = []
    for each in (each for each in conversions if isinstance(each, WeightRenaming)):
        scope = f"{each.scope_prefix}." if each.scope_prefix else ""
        for source, target in zip(each.source_patterns, cycle(each.target_patterns)):
            rules.append([scope, source.replace(".*.", r"\..*\."), target])
    return rules


def body_of(study: Study, model: Any, tensors: building.Tensors) -> Json:
    # Tensors that layers share may be stored under any one layer's name.
    spread = (names for names in tensors.ties if any(study.pattern(name)[1] for name in names))
    shared = {study.pattern(name)[0] for names in spread for name in names}
    study.others |= shared
    study.rules = {each: rule for each, rule in study.rules.items() if each[1] not in shared}
    keys: list[str] = []
    groups = groups_of(study, tensors.head, keys)
    conditions = {each for group in groups for each in (*group.get("needs", ()), *group.get("fixes", ()))}
    settings = sorted({each.partition(">")[0] for each in conditions} - {"head"})
    aliases = {}
    for path in (*keys, *settings):
        section, key = building.locate(study.config, path)
        if names := [alias for alias, name in section.attribute_map.items() if name == key]:
            aliases[path] = names
    is_any = {path for path in study.sections if is_of_any_type(*building.locate(study.config, path))}
    body = {
        "prefix": model.base_model_prefix,
        "keys": keys,
        "aliases": aliases,
        "sections": {
            path: each.model_type if path in is_any else "" for path, each in study.sections.items()
        },
        "defaults": {path: study.defaults[path] for path in settings},
        "derived": list(filter(study.is_derived, settings)),
        "head": tensors.head,
        "is_tied": any(
            getattr(each, "tie_word_embeddings", False) for each in building.sections(study.config).values()
        ),
        "ties": [names for names in tensors.ties if not any(study.pattern(name)[1] for name in names)],
        "renames": renames_of(get_model_conversion_mapping(model, add_legacy=False)),
        "groups": groups,
    }
    return {key: value for key, value in body.items() if value}


def is_of_any_type(section: Any, key: str) -> bool:
    """Whether this inner config may be of another model type in another repo."""
    return section.sub_configs.get(key, transformers.AutoConfig) in (
        transformers.AutoConfig,
        transformers.PreTrainedConfig,
    )


def classes_of(config: Any) -> list[Any]:
    """Those with a head for the vocabulary come first, so that the others can share their entries."""
    package = importlib.import_module(type(config).__module__.rpartition(".")[0])
    found = []
    for name in sorted(package.__all__):
        if re.search("Model$|For[A-Z]|With[A-Z]|(En|De)coder$|Backbone$", name) and "PreTrained" not in name:
            each = getattr(package, name)
            found += [each] if getattr(each, "config_class", None) is type(config) else []
    return sorted(found, key=lambda each: not re.search("LM|Generation", each.__name__))


def trunk_of(model: Any, tensors: building.Tensors) -> object:
    prefix, spellings = f"{model.base_model_prefix}.", (tensors.memory, tensors.disk)
    return prefix, [
        {n.removeprefix(prefix): s for n, s in each.items() if n not in tensors.head} for each in spellings
    ]


def labellers_of(every: list[Any], config: Any) -> dict[str, list[str]]:
    """Each class that gives labels, with the weights outside its trunk. The last has a row a label."""
    found = {}
    for each in every:
        if re.search(r"For(\w+Classification|QuestionAnswering)$", each.__name__):
            model = building.build(each, config, {"id2label": dict.fromkeys(range(LABELS), "")})
            state = model.state_dict() if model and model.base_model is not model else {}
            top = [
                n for n in state if n.endswith("weight") and not n.startswith(f"{model.base_model_prefix}.")
            ]
            if last := [name for name in top if len(state[name]) == LABELS][-1:]:
                found[each.__name__] = [name for name in top if name not in last] + last
    return found


def configured(model_type: str) -> tuple[Any, list[Any]]:
    """The type's default config, and its classes."""
    try:
        config = transformers.CONFIG_MAPPING[model_type]()
        every = classes_of(config)
    except Exception:
        return None, []
    if every and not any(building.build(each, config, {}) for each in every):
        for section in building.sections(config).values():
            vars(section).update({k: v for k, v in OPEN_SIZES.items() if vars(section).get(k, 0) is None})
    return config, every


def entry_of(model_type: str) -> Json:
    """A body goes by the name of the class that it was learnt from."""
    classes: dict[str, str] = {}
    bodies: dict[str, Json] = {}
    known: list[tuple[str, object, list[str]]] = []
    heads, others, counts, small = [], set[str](), set[str](), None
    config, every = configured(model_type)
    for each in every:
        name, study = each.__name__, None
        if small is None and (model := building.build(each, config, {})):
            small = (study := Study(each, config, model)).small
        model = building.build(each, config, small or {})
        if not (tensors := model and building.tensors_of(model, building.saving_conversions(model))):
            continue
        trunk = trunk_of(model, tensors)
        same = [body for body, other, head in known if other == trunk and tensors.head in ([], head)]
        if not same:
            if not (study or (full := building.build(each, config, {}))):
                continue
            if not (study := study or Study(each, config, full)).run():
                continue
            bodies[name] = body_of(study, model, tensors)
            known.append((name, trunk, tensors.head))
            others |= study.others | {pattern for (_, pattern), rule in study.rules.items() if rule.needs}
            counts |= {key.rpartition(".")[2] for key in study.counts.values()}
        classes[name] = same[0] if same else name
        heads += [name] if tensors.head else []
        others |= tensors.others
    base = MODEL_MAPPING_NAMES.get(model_type, "")
    entry = {"classes": classes, "heads": heads, "others": [], "bodies": bodies}
    for each in (each for each in every if each.__name__ in bodies):
        others |= prove(entry, each, config, counts)
    entry["others"] = sorted({".".join(re.sub(r"\{.*?\}|\b\d+\b", "#", n).split(".")[-2:]) for n in others})
    print(model_type, len(classes), "classes", file=sys.stderr)
    entry |= {"base": base} if isinstance(base, str) and base in classes else {}
    labellers = labellers_of([each for each in every if each.__name__ in classes], config)
    return entry | ({"labellers": labellers} if labellers else {})


def save(entries: dict[str, Json]) -> None:
    """A member for each model type, so that a reader unpacks only its own."""
    legacy = renames_of(get_checkpoint_conversion_mapping("legacy"))
    about = {"transformers": transformers.__version__, "renames": legacy}
    with zipfile.ZipFile(TABLE, "w") as table:
        for name, entry in sorted((entries | {"_about": about, "_layouts": layouts()}).items()):
            text = json.dumps(entry, separators=(",", ":"))
            table.writestr(zipfile.ZipInfo(f"{name}.json"), text, zipfile.ZIP_DEFLATED, 9)


def main(model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    kept = zipfile.Path(TABLE).iterdir() if model_types else ()
    entries = {each.stem: json.loads(each.read_bytes()) for each in kept}
    names = model_types or sorted(CONFIG_MAPPING_NAMES)
    with building.without_values(), multiprocessing.get_context("fork").Pool(maxtasksperchild=40) as pool:
        entries |= {name: each for name, each in zip(names, pool.imap(entry_of, names)) if each["classes"]}
    save(entries)


if __name__ == "__main__":
    main(sys.argv[1:])
