"""One model's tensors and config, with each of an adapter's tensors in its place."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from functools import partial

from ckptio._core.dtypes import FLOAT32, DType
from ckptio._core.errors import PlanError, error_prefix, quote, quote_list
from ckptio._core.names import nearest
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits.adapter import chunks, labels, updates, vocabulary
from ckptio._edits.adapter.experts import Parameter, Parameters
from ckptio._edits.adapter.names import BaseNames
from ckptio._edits.adapter.opening import Adapter
from ckptio._edits.adapter.roles import Trained
from ckptio._ops import casting
from ckptio._repo.config import Json
from ckptio._repo.module_names import Naming

_FACTORS = (("lora_A", "lora_B"), ("lora_embedding_A", "lora_embedding_B"))
_TOKENS = "trainable_tokens_delta"
_IN_LAYER = re.compile(r"(?<![^.])(layers?|blocks?|h)\.\d+\.")


class Merge:
    """`nodes` has each changed tensor unrounded, until `finish`."""

    def __init__(
        self,
        base: Mapping[str, Node],
        config: Json,
        run_config: Json | None,
        adapter: Adapter,
        unrounded: Mapping[Node, Node],
        are_equal: Callable[[Node, Node], bool],
    ) -> None:
        """`config` is the base's, and `run_config` the one that the adapter's folder has."""
        self.config, self.notes, self.unrounded = run_config or config, list[Note](), dict[Node, Node]()
        self.resized: tuple[int, int] | None = None
        """The rows of the vocabulary, before and after."""
        self._settings, self._modules, self._are_equal = adapter.settings, adapter.trained.parts, are_equal
        self._base_config, self._has_run_config, self._naming = config, bool(run_config), Naming(config)
        self._labeller = labels.labeller_of(adapter.settings, config, self._naming)
        if labeller := self._labeller:
            needed = labels.needed_by(labeller, base, config, self._naming)
            base = {new: base[old] for old, new in needed.items()}
            config = labeller.described(config)
            self._naming = Naming(config)
        self._ties = vocabulary.ties_in(base, config, self._naming)
        # A run may have given the head a tensor of its own before it began.
        self._is_untied = bool(run_config) and self.config.get(vocabulary.TIED) is False
        self._is_untied &= config.get(vocabulary.TIED) is not False
        self._implied = {name: base[tie[0]] for tie in self._ties for name in tie if name not in base}
        self._base = {**base, **self._implied}
        self._chunks = chunks.chunks_in(base, self._naming, self._modules)
        for name, parts in self._chunks.items():
            self._base |= chunks.cut(unrounded.get(base[name], base[name]), parts)
        self.nodes = {name: unrounded.get(node, node) for name, node in self._base.items()}
        self._before = dict(self.nodes)
        self._names = BaseNames(self.nodes, self._naming)
        self._parameters = Parameters(self.nodes, self._names, self._naming, self._settings)

    def has(self, path: str) -> bool:
        return self._names.find(path) is not None

    def _place(self, path: str) -> str:
        if name := self._names.find(path) or (path in self.nodes and path):
            return name
        raise PlanError(f"the base has no tensor {quote(path)}{nearest(path, self.nodes)}")

    def _sharing(self, name: str) -> list[str]:
        """The names that were one tensor in training. transformers ties stored ones only if equal."""
        tie = next((tie for tie in self._ties if name in tie and not self._is_untied), [name])
        return [each for each in tie if self._are_equal(self._base[name], self._base[each])]

    def _is_resized_vocabulary(self, name: str, old: Node, new: Node) -> bool:
        is_known = vocabulary.has_a_row_for_each_token(name) or any(name in tie for tie in self._ties)
        is_of_tokens = is_known or old.shape[:1] == (vocabulary.size_in(self._base_config),)
        is_as_wide = len(new.shape) == len(old.shape) and new.shape[1:] == old.shape[1:]
        return is_of_tokens and is_as_wide and new.count > 0

    def _put(self, path: str, new: Node, *, may_add: bool) -> str:
        is_head = self._labeller is not None and self._labeller.has_in_head(path)
        # Inside a known model's layers, a name that is not found is that of a tensor stored in another form.
        is_fixed = self._naming.table is not None and not self._has_run_config and _IN_LAYER.search(path)
        name = self._names.find(path) or (
            path if is_head or (may_add and not is_fixed) else self._place(path)
        )
        if (old := self._base.get(name)) and new.shape != old.shape and not is_head:
            if self._is_resized_vocabulary(name, old, new):
                if self.resized and self.resized[1] != new.shape[0]:
                    raise PlanError(
                        f"it has vocabularies of both {self.resized[1]:,} and {new.shape[0]:,} tokens"
                    )
                if self.resized and self.resized[0] != old.shape[0]:
                    raise PlanError(
                        f"it gives {new.shape[0]:,} rows to tensors that have {self.resized[0]:,} and "
                        f"{old.shape[0]:,} in the base, and no config can describe that"
                    )
                self.resized = old.shape[0], new.shape[0]
            # The check of the config then tells whether the run's own describes the new shape.
            elif not (may_add and (self._has_run_config or not self._base_config)):
                raise PlanError(
                    f"its {quote(path)} has the shape {list(new.shape)}, and the base's {list(old.shape)}: "
                    "if the run changed that, save its config.json beside the adapter"
                )
        self.nodes[name] = new
        return name

    def _share(self, changed: Mapping[str, Node]) -> None:
        """Give each tensor to the names that are tied to it, and that the adapter has nothing for."""
        tied = {name for tie in self._ties for name in tie}
        for name in (name for name in changed if name in tied):
            if any(each not in changed for tie in self._ties if name in tie for each in tie):
                self.nodes |= {each: changed[name] for each in self._sharing(name) if each not in changed}

    def replace(self, trained: Trained, *, may_add: bool = False) -> None:
        """Take the tensors that were saved whole. A copy is tied to nothing, unlike its original."""
        copies = {path: node for path, node in trained.wholes.items() if self._settings.saves(path)}
        copies |= trained.copies
        originals = ((self._names.find(path), node) for path, node in trained.originals.items())
        self._share({name: node for name, node in originals if name})
        stored = (
            self._parameters.as_stored(*each) for each in trained.wholes.items() if each[0] not in copies
        )
        wholes = (each for parts in stored for each in parts.items())
        self._share({self._put(path, node, may_add=may_add): node for path, node in wholes})
        for path, node in copies.items():
            for name, part in self._parameters.as_stored(path, node).items():
                self._put(name, part, may_add=True)

    def _with_tokens(self, module: str, rows: Node) -> tuple[str, Node]:
        indices, name = self._settings.trainable_token_indices, self._place(f"{module}.weight")
        if isinstance(indices, dict):
            tied = (each.removesuffix(".weight") for tie in self._ties if name in tie for each in tie)
            owners = [module, *tied]
            indices = next((v for owner in owners for k, v in indices.items() if owner.endswith(k)), None)
        return name, updates.with_rows(self.nodes[name], indices or (), rows)

    def _update(
        self, module: str, parts: dict[str, Node], roles: tuple[str, str], own: Parameter | None
    ) -> None:
        settings, a, b = self._settings, *map(parts.pop, roles)
        name = own.whole if own and own.whole else self._place(f"{module}.weight")
        key = own.path if own else module
        if a.shape[:1] != (settings.rank(key),) or not a.count:
            raise PlanError(
                f"its first factor is {list(a.shape)}, and the config's rank {settings.rank(key)}"
            )
        magnitude = parts.pop("lora_magnitude_vector", None)
        if settings.use_dora and magnitude is None:
            raise PlanError("the config has use_dora, and it has no lora_magnitude_vector")
        # PEFT goes by each layer's class, and saves only the last one's answer in fan_in_fan_out.
        known = self._naming.has_inputs_first(module)
        has_inputs_first = bool(settings.fan_in_fan_out) if known is None else known
        turned = "embedding" in roles[0] or (has_inputs_first and not own)
        scale = settings.scale(key)
        self.nodes[name] = updates.updated(self.nodes[name], a, b, scale, turned=turned, magnitude=magnitude)
        if change := parts.pop("lora_B.bias", None):
            bias = self._place(f"{module}.bias")
            self.nodes[bias] = updates.with_added(self.nodes[bias], change, scale)

    def update(self) -> None:
        """Apply the trained tokens and the factors."""
        parameters, tokens = self._parameters, dict[str, Node]()
        found: dict[str, Parameter | None] = {}
        for module, parts in self._modules.items():
            with error_prefix(f"module {quote(module)}"):
                tokens |= dict([self._with_tokens(module, parts[_TOKENS])] if _TOKENS in parts else [])
                found[module] = own = parameters.of(module)
                if own and "lora_A" in parts:
                    parameters.observe(own, parts["lora_A"])
        self.nodes |= tokens
        self._share(tokens)
        for module, own in found.items():
            left = {role: node for role, node in self._modules[module].items() if role != _TOKENS}
            with error_prefix(f"module {quote(module)}"):
                for roles in (roles for roles in _FACTORS if left.keys() >= set(roles)):
                    if own and parameters.is_stack(own):
                        self.nodes.update(list(parameters.updated(own, *map(left.pop, roles))))
                    else:
                        self._update(module, left, roles, own)
                if left:
                    raise PlanError(f"its {quote_list(list(left))} is not one of a pair of LoRA factors")

    def _changed(self, names: Collection[str]) -> list[str]:
        return [name for name in names if self.nodes[name] != self._before[name]]

    def _finish_ties(self) -> None:
        """Leave out the names that a loader ties by itself, unless the adapter has parted some."""
        parted = []
        for tie in self._ties:
            changed = self._changed(tie)
            if changed and self._settings.ensure_weight_tying:
                source = min(changed, key=lambda name: name in self._implied or "head" in name)
                self.nodes |= dict.fromkeys(self._sharing(source), self.nodes[source])
            is_same = partial(self._are_equal, self.nodes[tie[0]])
            if changed and not all(is_same(self.nodes[name]) for name in tie[1:]):
                parted += tie
        if not (parted or self._is_untied):
            for name in self._implied:
                del self.nodes[name]
        elif parted and self.config.get("is_encoder_decoder"):
            # There the setting has other effects: T5 scales its outputs by it.
            text = f"the adapter unties {quote_list(parted)}, which transformers before version 5 ties again"
            self.notes.append(noted("adapter-unties", text, parted))
        elif parted:
            self.config = vocabulary.with_setting(self.config, vocabulary.TIED, False)
            text = f"the adapter unties {quote_list(parted)}, and the config says so"
            self.notes.append(noted("adapter-unties", text, parted))

    def _rounded(self, name: str, node: Node, usual: DType) -> Node:
        old = self._base.get(name)
        if old and node == self._before[name]:
            return old
        dtype = old.dtype if old else usual
        if not node.dtype.kind == dtype.kind == "float":
            return node
        rounded = casting.by_parts(name, node, dtype)
        self.unrounded[rounded] = node
        return rounded

    def finish(self) -> dict[str, Node]:
        """The merged tensors in the base's types, of which `config` is then true."""
        for name, parts in self._chunks.items():
            is_changed, rows = self._changed(parts), [self.nodes.pop(part) for part in parts]
            self.nodes |= {name: chunks.rejoined(self.nodes[name], rows)} if is_changed else {}
        self._finish_ties()
        if self.resized:
            followers, self.config = vocabulary.resized(self.nodes, self.config, *self.resized)
            self.nodes |= followers
        if self._labeller:
            self.config = labels.with_labels(self._labeller, self.nodes, self.config)
            self.notes += labels.untrained(self._labeller, self.nodes, self.config)
        types = Counter(node.dtype for node in self._base.values() if node.dtype.kind == "float")
        usual = max(types, key=types.__getitem__, default=FLOAT32)
        return {name: self._rounded(name, node, usual) for name, node in self.nodes.items()}
