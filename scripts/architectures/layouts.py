"""How transformers holds weights in memory, where no renaming says it. `Layouts` describes the entry."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import transformers
from transformers.conversion_mapping import _build_checkpoint_conversion_mapping
from transformers.core_model_loading import WeightConverter
from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES, model_type_to_module_name

MODELS = Path(transformers.__file__).with_name("models")


def code_of(model_type: str) -> str:
    folder = MODELS / model_type_to_module_name(model_type)
    return "".join(path.read_text() for path in sorted(folder.glob("modeling_*.py")))


def layouts() -> dict[str, Any]:
    stacks, chunks, turned = defaultdict(list), defaultdict(list), set()
    for key, conversions in sorted(_build_checkpoint_conversion_mapping().items()):
        # A key is a model type, or the name of a class.
        kind = getattr(transformers, key, None) if key[0].isupper() else None
        model_type = kind.config_class.model_type if kind else key
        for each in (each for each in conversions or () if isinstance(each, WeightConverter)):
            steps, sources, targets = each.operations, each.source_patterns, each.target_patterns
            names = [type(step).__name__ for step in steps]
            if names in (["MergeModulelist"], ["MergeModulelist", "Concatenate"]):
                known, words = stacks[targets[0].rpartition(".")[2]], [s.split(".")[-2] for s in sources]
                known += [words] * (words not in known)
            elif names == ["Chunk"] and steps[0].dim == 0:
                if [sources[0], targets] not in chunks[model_type]:
                    chunks[model_type].append([sources[0], targets])
            elif names == ["Transpose"] and sources == targets:
                turned.add(model_type)
    code = {model_type: code_of(model_type) for model_type in sorted(CONFIG_MAPPING_NAMES)}
    conv1d = {name: sorted({*re.findall(r"self\.(\w+) = Conv1D\(", text)}) for name, text in code.items()}
    return {
        "stacks": stacks,
        "chunks": chunks,
        "turned_on_disk": sorted(turned),
        "transposed": [name for name, text in code.items() if "is_transposed=True" in text],
        "conv1d": {name: words for name, words in conv1d.items() if words},
    }
