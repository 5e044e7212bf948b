"""Write src/ckptio/_tables/float32.json from the installed transformers and diffusers: `make tables`.

Each model of transformers is built on the meta device from its default config. That shows which tensors it
holds in float32, and reverting its weight conversions gives the names that they have on disk.
"""

import importlib
import inspect
import json
import os
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

# Some models would fetch a backbone's config or a kernel, and the table must depend on the versions alone.
os.environ["HF_HUB_OFFLINE"] = "1"

import diffusers
import torch
import transformers
from transformers.core_model_loading import revert_weight_conversion

TABLE = Path(__file__).parents[1] / "src/ckptio/_tables/float32.json"
DTYPES = {"always": torch.bfloat16, "float16": torch.float16}

# Settings for the models whose default config does not build, and that have such tensors.
SETTINGS: dict[str, dict[str, Any]] = {"lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16}}
# Names on disk that no model built from a config shows.
UNDERIVED: dict[str, dict[str, list[str]]] = {
    # transformers renames this one only for the whole model, though it belongs to the text model.
    "mistral_large4_text": {"always": [r"\blerope\.alpha$"]},
    # Its `latent_mean` and `latent_std`, as gradium_phonon_tts, which derives from it, stores them.
    "pocket_tts": {"always": [r"\bemb_mean$", r"\bemb_std$"]},
}

Row = dict[str, list[str]]


def sets() -> dict[str, set[str]]:
    return {kind: set() for kind in DTYPES}


@dataclass
class Facts:
    """About all the classes of one `model_type`. `names` and `kept` are names on disk."""

    declared: dict[str, set[str]] = field(default_factory=sets)
    kept: dict[str, set[str]] = field(default_factory=sets)
    names: set[str] = field(default_factory=set)


def classes(package: ModuleType, files: str, base: type) -> Iterator[Any]:
    root = Path(inspect.getfile(package)).parent
    for path in sorted(set(root.glob(files)) - set(root.rglob("__init__.py"))):
        name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
        try:
            module = importlib.import_module(name)
        except ImportError as error:
            if "_keep_in_fp32_modules" in path.read_text("utf-8"):
                raise
            print(f"passed over {name}: {error}", file=sys.stderr)
            continue
        for _, each in inspect.getmembers(module, inspect.isclass):
            if issubclass(each, base) and each.__module__ == name:
                yield each


def matching(patterns: Iterable[str], names: Iterable[str]) -> set[str]:
    """As transformers searches, and ckptio after it."""
    joined = "|".join(patterns).replace("*", ".*")
    return set(filter(re.compile(joined).search, names)) if joined else set()


def on_meta(model_class: Any) -> Any:
    """None where that takes another library, or more than the default config."""
    config_class = model_class.config_class
    try:
        with torch.device("meta"):
            config = config_class(**SETTINGS.get(config_class.model_type, {}))
            return model_class._from_config(config, dtype=torch.bfloat16)
    except Exception:
        return None


def on_disk(model: Any, names: Iterable[str]) -> set[str]:
    """With 0 for every index, since the layers and experts of a model are alike."""
    state = model.state_dict()
    stored = revert_weight_conversion(model, {name: state[name] for name in names})
    return {re.sub(r"\b\d+\b", "0", name) for name in stored}


def learn(facts: Facts, model: Any) -> None:
    state = model.state_dict()
    # A tensor that the model's code creates in float32 is loaded as that too.
    created = {name for name, tensor in state.items() if tensor.dtype == torch.float32}
    for kind, dtype in DTYPES.items():
        plan = model._get_dtype_plan(dtype)
        if kept := created | matching(plan, state):
            facts.kept[kind] |= on_disk(model, kept)
    # A built model has added the lists of the models inside it to its own.
    facts.declared["always"] |= set(model._keep_in_fp32_modules_strict or ())
    facts.declared["float16"] |= set(model._keep_in_fp32_modules or ())
    if facts.kept["float16"]:
        facts.names |= on_disk(model, state)


def candidates(name: str) -> Iterator[str]:
    """Patterns for runs of whole words in a name: first its endings, then the modules that it lies in."""
    words = [r"\d+" if word == "0" else word for word in name.split(".")]
    for stop in range(len(words), 0, -1):
        for start in reversed(range(stop)):
            run = words[start:stop]
            # A row also applies to any model around this one, so a lone `q` or `weight` says too little.
            if len(run) > 1 or len(run[0]) > len("weight") or len(words) == 1:
                yield r"\b" + r"\.".join(run) + ("$" if stop == len(words) else r"\.")


def covering(wanted: set[str], others: set[str]) -> list[str]:
    """A few patterns that match all of `wanted` and none of `others`."""
    patterns, left = [], set(wanted)
    while left:
        name = min(left)
        fit = [each for each in candidates(name) if not matching([each], others)]
        best = max(fit, key=lambda each: len(matching([each], left)), default=f"^{re.escape(name)}$")
        patterns.append(best)
        left -= matching([best], left)
    return patterns


def row_of(model_type: str, facts: Facts) -> Row:
    row = {kind: sorted(patterns) for kind, patterns in facts.declared.items()}
    known: list[str] = []
    for kind, kept in facts.kept.items():
        underived = UNDERIVED.get(model_type, {}).get(kind, [])
        known += row[kind] + underived
        derived = covering(kept - matching(known, kept), facts.names - kept)
        known += derived
        row[f"{kind}_stored"] = sorted(derived + underived)
    return {kind: patterns for kind, patterns in row.items() if patterns}


def transformers_facts() -> dict[str, Facts]:
    found: dict[str, Facts] = defaultdict(Facts)
    built = set()
    for each in classes(transformers, "models/*/modeling_*.py", transformers.PreTrainedModel):
        if "PreTrained" not in each.__name__ and (model_type := getattr(each.config_class, "model_type", "")):
            facts = found[model_type]
            facts.declared["always"] |= set(each._keep_in_fp32_modules_strict or ())
            facts.declared["float16"] |= set(each._keep_in_fp32_modules or ())
            if (model := on_meta(each)) is not None:
                learn(facts, model)
                built.add(model_type)
    if stale := (SETTINGS.keys() - built) | (UNDERIVED.keys() - found.keys()):
        raise SystemExit(f"the entries for these no longer fit transformers: {', '.join(sorted(stale))}")
    print(f"not built, so only as declared: {', '.join(sorted(found.keys() - built))}", file=sys.stderr)
    return found


def diffusers_rows() -> dict[str, list[str]]:
    return {
        each.__name__: list(each._keep_in_fp32_modules)
        for each in classes(diffusers, "models/**/*.py", diffusers.ModelMixin)
        if each._keep_in_fp32_modules and hasattr(diffusers.models, each.__name__)
    }


def as_json(table: dict[str, dict[str, Any]]) -> str:
    """A line for each row, so that a new release gives a short diff."""
    parts = []
    for title, rows in table.items():
        lines = [f"    {json.dumps(name)}: {json.dumps(rows[name])}" for name in sorted(rows) if rows[name]]
        parts.append(f"  {json.dumps(title)}: {{\n" + ",\n".join(lines) + "\n  }")
    return "{\n" + ",\n".join(parts) + "\n}\n"


def main() -> None:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    table: dict[str, dict[str, Any]] = {
        "versions": {"diffusers": diffusers.__version__, "transformers": transformers.__version__},
        "transformers": {name: row_of(name, facts) for name, facts in transformers_facts().items()},
        "diffusers": diffusers_rows(),
    }
    TABLE.write_text(as_json(table), "utf-8")


if __name__ == "__main__":
    main()
