"""What any language model's tensors owe to its config: its layers, its experts, and its vocabulary."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from ckptio._core.nodes import Node
from ckptio._repo.architectures import Fit, Shape, is_count
from ckptio._repo.config import Json

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
_LAYER_KEYS = ("num_hidden_layers", "num_layers", "n_layers", "n_layer")
_EXPERT_KEYS = ("num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
_LAYERS = ("layers", "layer", "h", "blocks", "block")
_OTHER_TOWER = re.compile(r"vis(ion|ual)|image|audio|speech|talker|codec|vocoder|mtp|draft")
_EMBEDDINGS = tuple(f"{name}.weight" for name in ("embed_tokens", "wte", "word_embeddings", "tok_embeddings"))
_HEAD, _EXPERTS = "lm_head.weight", ".experts."
_OF_VOCABULARY = (*_EMBEDDINGS, _HEAD)
Modules = Mapping[str, list[str]]
"""The last words of the modules' names, by what comes before them. Experts are many, and their lists few."""


def _least(section: Json, keys: Iterable[str]) -> int:
    return min((section[key] for key in keys if is_count(section.get(key))), default=0)


def _numbered(modules: Modules, words: Iterable[str]) -> dict[str, set[int]]:
    """The numbers in each list that has one of these names."""
    lists, item = defaultdict(set), re.compile(rf"(?:^|\.)(?:{'|'.join(words)})\.(?:(\d{{1,9}})\.|$)")
    for above, inside in modules.items():
        if match := item.search(f"{above}."):
            start, found = (above[: match.start(1)], [match[1]]) if match[1] else (f"{above}.", inside)
            if numbers := [int(each) for each in found if each.isdecimal() and len(each) < 10]:
                lists[start].update(numbers)
    return {start: numbers for start, numbers in lists.items() if not _OTHER_TOWER.search(start)}


def _gaps(start: str, numbers: set[int], count: int) -> list[str]:
    return [f"{start}{n}.*" for n in range(min(count, len(numbers) + 1000)) if n not in numbers]


def _text_section(config: Json) -> Json:
    return next((config[key] for key in _TEXT_SECTIONS if isinstance(config.get(key), dict)), config)


def _missing_layers(modules: Modules, section: Json) -> list[str]:
    count, layers = _least(section, _LAYER_KEYS), _numbered(modules, _LAYERS)
    # Any one of the lists may be the one that the config counts.
    return min((_gaps(*each, count) for each in layers.items()), key=len, default=[])


def _missing_experts(modules: Modules, count: int) -> Iterator[str]:
    for each in sorted(_numbered(modules, ["experts"]).items()) if count else ():
        yield from _gaps(*each, count)


def _few_experts(nodes: Mapping[str, Node], count: int) -> Iterator[tuple[str, Shape]]:
    """The tensors that stack all of a layer's experts, and have too few."""
    for name, node in nodes.items() if count else ():
        is_stacked = len(node.shape) == 3 and re.search(r"\.(experts|switch_mlp)\.[a-z]", name)
        if is_stacked and node.shape[0] < count and not _OTHER_TOWER.search(name):
            yield name, (count, None, None)


def _fits_vocabulary(node: Node, section: Json) -> bool:
    """A model's own code may pad the vocabulary, or size the embedding by a key of its own."""
    sizes = {key: value for key, value in section.items() if is_count(value)}
    if len(node.shape) != 2:
        return False
    rows, width = node.shape
    is_padded = rows % 64 == 0 and 0 < rows - section["vocab_size"] < 4096
    has_rows = is_padded or any(
        rows == n for key, n in sizes.items() if re.search("vocab|embedding_size", key)
    )
    return has_rows and (node.dtype.kind != "float" or width in sizes.values() or "hidden_size" not in sizes)


def _modules(names: Iterable[str]) -> Modules:
    found = defaultdict(list)
    for module in {name.rsplit(".", 2)[0] for name in names}:
        above, _, last = module.rpartition(".")
        found[above].append(last)
    return found


def with_other_experts(fit: Fit, nodes: Mapping[str, Node], config: Json, *, is_quantized: bool) -> Fit:
    """Count the experts that a table has passed over, or that are in another layout than the table's.

    A setting may take them from some layers. Any one layer's may be stacked, and quantised ones may be split.
    """

    def is_there(name: str) -> bool:
        above, found, rest = name.partition(_EXPERTS)
        if rest[:1].isdigit():
            return all(f"{above}{found}{stack}" in nodes for stack in ("gate_up_proj", "down_proj"))
        return is_quantized and bool(found) and f"{above}{found}0.down_proj.weight" in nodes

    relaid = set(filter(is_there, fit.missing))
    missing = [name for name in fit.missing if name not in relaid]
    count, misshapen, found = _least(_text_section(config), _EXPERT_KEYS), fit.misshapen, fit.found
    if count and not missing and len(found) < len(nodes):
        left = {name: node for name, node in nodes.items() if name not in found}
        missing = list(_missing_experts(_modules(left), count))
        misshapen = [*misshapen, *_few_experts(left, count)]
    if blocks := {name.partition(_EXPERTS)[0] for name in relaid}:
        found = found.union(name for name in nodes if name.partition(_EXPERTS)[0] in blocks)
    return Fit(missing, misshapen, found)


def outline_fit(nodes: Mapping[str, Node], config: Json, *, needs_head: bool) -> Fit:
    section, modules = _text_section(config), _modules(nodes)
    count = _least(section, _EXPERT_KEYS)
    missing = [*_missing_layers(modules, section), *_missing_experts(modules, count)]
    fit = Fit(missing, list(_few_experts(nodes, count)), set())
    if not is_count(section.get("vocab_size")):
        return fit
    named = [name for name in nodes if name.endswith(_OF_VOCABULARY) and not _OTHER_TOWER.search(name)]
    # A draft model or a second decoder may have a vocabulary of its own.
    for names in ([n for n in named if n.endswith(_EMBEDDINGS)], [n for n in named if n.endswith(_HEAD)]):
        if names and not any(_fits_vocabulary(nodes[name], section) for name in names):
            fit.misshapen.append(
                (names[0], (section["vocab_size"], _least(section, ["hidden_size"]) or None))
            )
    is_untied = {each.get("tie_word_embeddings", False) is False for each in (config, section)} == {True}
    is_stated = "tie_word_embeddings" in config or "tie_word_embeddings" in section
    if needs_head and is_untied and is_stated and named and "ForCausalLM" in str(config.get("architectures")):
        others = ((name, node) for name, node in nodes.items() if not name.endswith(_EMBEDDINGS))
        if not any("head" in name or nodes[named[0]].shape[:1] == node.shape[:1] for name, node in others):
            fit.missing.append(_HEAD)
    return fit
