"""What transformers and vLLM expect of one type of model, as far as quantising it depends on that."""

import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ckptio._edits.experts import LLAMA4, module_of_expert
from ckptio._edits.linear_layers import joined_names
from ckptio._repo.architectures import Trunk, layouts, model_type
from ckptio._repo.config import Json
from ckptio._repo.module_names import Naming

# The model types on which transformers itself fails in a scheme, whatever is spared: their code wants each
# `weight`, their layers are not plain ones, or its quantiser spoils the way in which it loads dense tensors.
_NOT_IN_FP8 = {"ctrl", "hrm_text", "hy_v4", "hy_v4_vl", "ibert", "qianfan_ocr"}
_NOT_PACKED = _NOT_IN_FP8 | {
    *("t5", "mt5", "umt5", "longt5", "switch_transformers", "falcon", "gpt_bigcode", "recurrent_gemma"),
    *("modernbert", "modernbert-decoder", "modernvbert", "neomme", "blt", "nanochat", "rwkv", "xlstm"),
    *("kimi_linear", "olmo_hybrid", "bailing_hybrid", "minimax_m3_vl", "ovis2_5"),
}
_NOT_IN_BLOCKS = {"ergo", "hrm_text", "qianfan_ocr", "unlimited_ocr"}
_UNLOADABLE = {"fp8": _NOT_IN_FP8, "fp8-block": _NOT_IN_BLOCKS, "int8": _NOT_PACKED, "int4": _NOT_PACKED}
# vLLM's other models want a matrix for each expert, if transformers saves them so.
_STACKS_IN_VLLM = {"qwen2_moe", "qwen3_moe", "qwen3_next", "qwen3_5_moe_text", "olmoe", "glm4_moe"}
# The modules that vLLM asks about under a name of its own, to which it does not rename a config's entries.
_RENAMED_IN_VLLM = {
    "": [(r"\.attention\.self\.", ".attention.output."), (r"^roberta\.", "bert."), (r"\.mamba\.", ".mixer.")],
    "falcon_h1": [(r"\.self_attn\.", ".")],
    "gemma3n_text": [(r"\.(altup_projections|per_layer_model_projection)", r".self_decoder.\1")],
    "minicpm3": [(r".*\.q_a_proj$", "")],
    "modernbert": [
        (r"^layers", ".encoder_layer.layers"),
        (r"^model\.layers", "modernbert.encoder_layer.layers"),
    ],
}
_EXPERT = re.compile(r"(\w+)\.experts\.\$\d+\.(\w+)\.weight$")
_TEXT_MODEL = re.compile(r"^(language_model\.model|model\.language_model)\.")


class ModelFamily:
    """The facts for a config, some of them from the table of architectures."""

    def __init__(self, config: Json) -> None:
        self._naming = Naming(config)
        types, table = self._naming.types, self._naming.table
        known = [body for kind in map(model_type, types) if kind for body in kind.bodies.values()]
        names = (name for body in known for group in body.groups for name in group.tensors)
        experts = [match for name in names if (match := _EXPERT.search(name))]
        self._bodies = [Trunk(prefix="model")] if table is None else [table.body, *table.kind.bodies.values()]
        self._renamed: list[tuple[str, Any]] = [
            rule for kind in ("", *types) for rule in _RENAMED_IN_VLLM.get(kind, ())
        ]
        if "falcon_h1" in types and type(count := config.get("num_hidden_layers")) is int:
            # vLLM numbers the mixers on from the last layer.
            self._renamed.append((r"layers\.(\d{1,9})\.mamba", lambda at: f"{count + int(at[1])}.mixer"))
        self.is_unstated = not types
        self.is_llama4 = not LLAMA4.isdisjoint(types)
        self.schemes = [name for name, kinds in _UNLOADABLE.items() if kinds.isdisjoint(types[:1])]
        """Those in which transformers loads it."""
        self.serves_stacks = not _STACKS_IN_VLLM.isdisjoint(types)
        self.has_plain_layers = bool(known) and layouts().conv1d.keys().isdisjoint(types)
        """Whether the layers of its MLPs are known to be `torch.nn.Linear`, whatever their names."""
        self.expert_layers = {match[2] for match in experts}
        """What an expert's layers are called, if transformers saves a matrix for each and stacks them."""
        self.expert_block = experts[0][1] if experts else None
        """What the module around the experts is then called."""

    def rebuilt(self, stored: Iterable[str]) -> set[str]:
        """The tensors that transformers rearranges as it loads them, which it cannot do to their scales."""
        # It does stack the codes and scales of experts.
        names = (name for name in stored if not module_of_expert(name))
        return set() if (table := self._naming.table) is None else table.rebuilt(names)

    def unstored(self, stored: Collection[str]) -> list[str]:
        """The layers that transformers builds with no tensor of their own: tied ones, and rebuilt ones."""
        names = [name for body in self._bodies for name in body.head]
        if (table := self._naming.table) is not None:
            names += (name for tie in table.ties for name in tie if name not in stored)
            built = table.built(stored) if self.rebuilt(stored) else ()
            names += (each for name in built for each in (name, table.stripped(name)))
        return [*(name.removesuffix(".weight") for name in names if name.endswith(".weight")), "lm_head"]

    def _in_transformers(self, module: str) -> str:
        return self._naming.in_memory(f"{module}.weight").removesuffix(".weight")

    def _in_vllm(self, module: str) -> list[str]:
        """Some of its models know a joined layer by its parts' names, and others only by its own."""
        names = [module]
        for regex, new in self._renamed:
            names += [re.sub(regex, new, name) for name in names if re.search(regex, name)]
        return [each for name in names for each in (name, *joined_names(name))]

    def names_of(self, modules: Iterable[str], stored: Iterable[str]) -> Iterator[str]:
        """Each module's name in the file, whose tensors are `stored`, and the loaders' names for it."""
        own = self._bodies[0].prefix or "model"
        # A base model's names lack the prefix of the classes that have a head, which vLLM builds.
        is_base = not any(f".{own}." in f".{name}" or name.startswith("model.") for name in stored)
        prefixes = ("", f"{own}.", "model.") if is_base else ("",)
        for module in modules:
            names = [*self._in_vllm(module), self._in_transformers(module)]
            # A text model beside a tower is in one place in old files and vLLM, and in another in new ones.
            names += [
                _TEXT_MODEL.sub(new, module) for new in ("language_model.model.", "model.language_model.")
            ]
            yield from (prefix + name for name in dict.fromkeys(names) for prefix in prefixes)
