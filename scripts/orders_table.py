"""Write src/ckptio/_tables/orders.zip from the installed transformers: `make tables`.

It holds the order of `named_parameters()` for the classes in the table of architectures, and
`_repo/parameters.py` describes the entries. A run renews only those of the installed major version, so run it
with transformers 4.57 for version 4's. Naming model types renews only those.
"""

import copy
import importlib
import json
import multiprocessing
import os
import re
import sys
import warnings
import zipfile
from collections import defaultdict
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

os.environ["HF_HUB_OFFLINE"] = "1"

import msgspec
import torch
import transformers
from architectures import OPEN_SIZES
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES

from ckptio._repo import architectures
from ckptio._repo.parameters import LAYER, ParameterOrder, outline, parameters

TABLE = Path(__file__).parents[1] / "src/ckptio/_tables/orders.zip"
MAJOR = int(transformers.__version__.partition(".")[0])
# Six layers have each kind of layer of nearly every model, and build quickly.
_MOST = {re.compile(r"(layers?|depth|blocks)$"): 6, re.compile(r"(^|_)(num|n)_(\w+_)?experts$"): 2}
Settings = dict[tuple[int, str], Any]
"""Values by the number of their section, and their key."""


class Built(NamedTuple):
    """What one class has, with one set of settings."""

    names: list[str]
    """Its state dict's."""
    parameters: list[str]
    """In the true order. A tied one has the name under which it is saved."""
    stored: dict[str, str]
    """What is saved, each with its name in memory."""
    undecayed: set[str]
    frozen: set[str]
    buffers: set[str]


def sections(config: Any) -> list[Any]:
    inner = (each for each in vars(config).values() if isinstance(each, transformers.PretrainedConfig))
    return [config, *(section for each in inner for section in sections(each))]


def settings_of(config: Any) -> Settings:
    return {(at, key): value for at, each in enumerate(sections(config)) for key, value in vars(each).items()}


def stored_names(model: Any, state: dict[str, Any]) -> dict[str, str]:
    if MAJOR == 4:
        back = [(new, re.sub(r"\(.*\)", "", old.lstrip("^"))) for old, new in renames_in_4(model).items()]
        saved = lambda name: next((re.sub(a, b, name) for a, b in back if re.search(a, name)), name)  # noqa: E731
        return {saved(name): name for name in state}
    from transformers import core_model_loading as loading
    from transformers.conversion_mapping import get_model_conversion_mapping

    every = get_model_conversion_mapping(model, add_legacy=False)
    if not (rules := [each for each in every if not isinstance(each, loading.PrefixChange)]):
        return {name: name for name in state}
    model._weight_conversions = rules
    kinds = loading.WeightRenaming, loading.WeightConverter
    renamings, converters = ([each for each in rules if isinstance(each, kind)] for kind in kinds)
    saved = loading.revert_weight_conversion(model, state)
    return {n: n if n in state else loading.rename_source_key(n, renamings, converters)[0] for n in saved}


def renames_in_4(model: Any) -> dict[str, str]:
    names = [each.__name__.lower() for each in type(model).__mro__]
    is_reverted = any(vlm in name for vlm in transformers.modeling_utils.VLMS for name in names)
    return model._checkpoint_conversion_mapping if is_reverted else {}


def build(model_class: Any, config: Any, settings: Settings) -> Built | None:
    config = copy.deepcopy(config)
    for (at, key), value in settings.items():
        vars(sections(config)[at])[key] = value
    try:
        with torch.device("meta"):
            model = model_class(config)
        model.tie_weights()
        state = model.state_dict(keep_vars=True)
        tied = getattr(model, "all_tied_weights_keys", None) or model._tied_weights_keys or ()
        aliases = defaultdict(list)
        for name, tensor in state.items():
            aliases[id(tensor)].append(name)
        kept = {
            key: min(names, key=lambda name: len(names) > 1 and any(re.search(each, name) for each in tied))
            for key, names in aliases.items()
        }
        stored = stored_names(model, {name: state[name] for name in kept.values()})
        order = [kept[id(each)] for each in model.parameters()]
    except Exception:
        return None
    learnt = dict(model.named_parameters(remove_duplicate=False))
    decayed = set(transformers.Trainer.get_decay_parameter_names(None, model))
    frozen = {name for name, each in learnt.items() if not each.requires_grad}
    return Built(list(state), order, stored, learnt.keys() - decayed, frozen, state.keys() - learnt.keys())


def chains_of(built: Built) -> set[tuple[str, tuple[str, ...]]]:
    """Each module, with what it holds."""
    children: dict[str, dict[str, None]] = defaultdict(dict)
    for words in (name.split(".") for name in built.names if name not in built.buffers):
        for depth, word in enumerate(words):
            children[".".join(words[:depth])][word] = None
    return {(outline(m), tuple(key for key, _ in groupby(map(outline, c)))) for m, c in children.items()}


def switched(key: str, value: Any) -> Any:
    """The setting's other value, if it is of a kind that adds or removes modules."""
    if type(value) is bool:
        return not value
    if type(value) is int and key.endswith("lora_rank"):
        return None
    if key == "layer_types" and value and "full_attention" not in value:
        return ["full_attention", *value[1:]]
    return 1 if type(value) is int and value == 0 and "token" not in key else value


def builds_of(model_type: str) -> dict[str, list[Built]]:
    """Each class of the table, with the default settings, and with each switch that changes a module."""
    config = transformers.CONFIG_MAPPING[model_type]()
    package = importlib.import_module(type(config).__module__.rpartition(".")[0])
    known = architectures.model_type(model_type)
    every = [getattr(package, name) for name in (known.classes if known else ()) if hasattr(package, name)]
    own = settings_of(config)
    small = {
        path: most
        for path, value in own.items()
        for regex, most in _MOST.items()
        if type(value) is int and value > most and regex.search(path[1])
    }
    filled = {
        path: OPEN_SIZES[path[1]] for path, value in own.items() if value is None and path[1] in OPEN_SIZES
    }
    tries = ((each, settings) for each in every for settings in (small, small | filled, filled))
    first, base, usual = next((each, s, built) for each, s in tries if (built := build(each, config, s)))
    common = vars(transformers.PretrainedConfig()).keys() - {"tie_word_embeddings", "add_cross_attention"}
    variants = [base]
    for path, value in own.items():
        if (changed := switched(path[1], value)) is not value and path[1] not in {*common, "use_cache"}:
            other = build(first, config, settings := base | {path: changed})
            variants += [settings] if other and other[:2] != usual[:2] else []
    found = {each.__name__: [build(each, config, settings) for settings in variants] for each in every}
    return {name: list(filter(None, builds)) for name, builds in found.items() if builds[0]}


def is_never_wrong(order: ParameterOrder, builds: list[Built]) -> bool:
    for built in builds:
        found = parameters(order, dict.fromkeys(built.stored, ()))
        if found and [built.stored.get(each.name, each.name) for each in found] != built.parameters:
            return False
    return True


def entry_of(model_type: str) -> dict[str, Any] | None:
    try:
        classes = builds_of(model_type)
    except Exception:
        return None
    builds = [built for each in classes.values() for built in each]
    modules = defaultdict(list)
    for module, chain in sorted(set().union(*map(chains_of, builds))):
        modules[module].append(list(chain))
    renamed = {(outline(a), outline(b)) for each in builds for a, b in each.stored.items() if a != b}
    entry: dict[str, Any] = {
        "modules": {m: c for m, c in modules.items() if any(each not in (LAYER, LAYER[:1]) for each in c)},
        "in_memory": {old: new for old, new in sorted(renamed) if new.count("#") <= old.count("#")},
        **{
            key: sorted({outline(name) for each in builds for name in getattr(each, key)})
            for key in ("undecayed", "frozen", "buffers")
        },
    }
    entry["undecayed"] = [name for name in entry["undecayed"] if not name.endswith(".bias")]
    order = msgspec.convert({"classes": [], **entry}, ParameterOrder)
    proven = [name for name, each in classes.items() if is_never_wrong(order, each)]
    print(model_type, "order of", len(proven), "of", len(classes), "classes", file=sys.stderr)
    return {"classes": proven} | {key: value for key, value in entry.items() if value} if proven else None


def save(found: dict[str, Any]) -> None:
    """A member for each model type, with an entry for each major version."""
    entries = defaultdict(
        dict, {each.stem: json.loads(each.read_bytes()) for each in zipfile.Path(TABLE).iterdir()}
    )
    for name, entry in found.items():
        entries[name][str(MAJOR)] = entry
    with zipfile.ZipFile(TABLE, "w") as table:
        for name, majors in sorted(entries.items()):
            if kept := {major: entry for major, entry in sorted(majors.items()) if entry}:
                text = json.dumps(kept, separators=(",", ":"))
                table.writestr(zipfile.ZipInfo(f"{name}.json"), text, zipfile.ZIP_DEFLATED, 9)


def main(model_types: list[str]) -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)
    names = model_types or sorted(CONFIG_MAPPING_NAMES)
    assert transformers.Trainer  # Imported once, before the fork.
    with (
        mock.patch.object(transformers.PreTrainedModel, "init_weights", lambda self: None),
        mock.patch.object(torch.Tensor, "uniform_", lambda self, *_, **__: self),
        mock.patch.object(torch.Tensor, "normal_", lambda self, *_, **__: self),
        multiprocessing.get_context("fork").Pool() as pool,
    ):
        save(dict(zip(names, pool.imap(entry_of, names))))


if __name__ == "__main__":
    main(sys.argv[1:])
