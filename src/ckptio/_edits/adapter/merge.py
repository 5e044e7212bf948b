"""`--adapter`: finding a place in the base for each of an adapter's tensors."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from ckptio._core.errors import PlanError, error_prefix, quote, quote_list
from ckptio._core.names import nearest
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits import borrowing
from ckptio._edits.adapter import experts, updates, vocabulary
from ckptio._edits.adapter.config import LoraConfig, settings_of
from ckptio._edits.adapter.names import BaseNames, by_module
from ckptio._edits.dequantize import refuse_quantized
from ckptio._ops import casting
from ckptio._repo.classify import weights_in
from ckptio._repo.filenames import ADAPTER_CONFIG, ADAPTER_STEM
from ckptio._repo.model import Files, Model
from ckptio._repo.opening import open_model
from ckptio._storage.store import Location

_FACTORS = (("lora_A.weight", "lora_B.weight"), ("lora_embedding_A", "lora_embedding_B"))


class _Merge:
    def __init__(self, base: Mapping[str, Node], config: Mapping[str, Any], settings: LoraConfig) -> None:
        self.nodes, self.config, self.notes = dict(base), config, list[Note]()
        self.changed_settings: dict[str, Any] = {}
        self.grown: int | None = None
        self._base, self._settings, self._tie = base, settings, vocabulary.tie_in(base, config)
        if self._tie:
            self.nodes[self._tie.head] = base[self._tie.embedding]
        self._names = BaseNames(self.nodes)

    def _place(self, path: str) -> str:
        if name := self._names.find(path):
            return name
        raise PlanError(f"the base has no tensor {quote(path)}{nearest(path, self.nodes)}")

    def _sharing(self, name: str) -> tuple[str, ...]:
        return self._tie if self._tie and name in self._tie else (name,)

    def _replace(self, name: str, new: Node, *, shared: bool) -> None:
        old = self.nodes[name]
        if new.shape != old.shape:
            is_longer = new.shape[1:] == old.shape[1:] and new.shape > old.shape
            if not (is_longer and vocabulary.has_a_row_for_each_token(name)):
                raise PlanError(f"it has the shape {list(new.shape)}, and the base's {list(old.shape)}")
            self.grown = new.shape[0]
        new = casting.cast(name, new, old.dtype) if new.dtype.kind == old.dtype.kind == "float" else new
        self.nodes |= dict.fromkeys(self._sharing(name) if shared else [name], new)

    def _is_copy(self, module: str) -> bool:
        """PEFT trains a copy of each of `modules_to_save`, which is no longer tied to anything."""
        saved = self._settings.modules_to_save or ()
        return any(f".{each}." in f".{module}." or module.endswith(each) for each in saved)

    def replace_base_layers(self, module: str, tensors: dict[str, Node]) -> None:
        """These are the base's own tensors as training left them, so they go before any update."""
        for role in [role for role in tensors if "lora_" not in role and role != "trainable_tokens_delta"]:
            if role.startswith("base_layer.") or not self._is_copy(module):
                path = f"{module}.{role.removeprefix('base_layer.')}".removeprefix(".")
                self._replace(self._place(path), tensors.pop(role), shared=True)

    def _update(self, module: str, tensors: dict[str, Node], a: Node, b: Node, *, is_embedding: bool) -> None:
        settings = self._settings
        if stacked := experts.parameter_of(module, settings):
            self.nodes |= dict(experts.updated_experts(self.nodes, self._names, *stacked, a, b, settings))
            return
        name = self._place(f"{module}.weight")
        targets = settings.target_parameters or ()
        is_parameter = any(f".{module}.weight".endswith(f".{each}") for each in targets)
        key = f"{module}.weight" if is_parameter else module
        if a.shape[:1] != (settings.rank(key),) or not a.count:
            raise PlanError(
                f"its first factor is {list(a.shape)}, and the config's rank {settings.rank(key)}"
            )
        magnitude = tensors.pop("lora_magnitude_vector", None)
        if settings.use_dora and magnitude is None:
            raise PlanError("the config has use_dora, and it has no lora_magnitude_vector")
        self.nodes[name] = updates.updated(
            self.nodes[name],
            a,
            b,
            settings.scale(key),
            turned=is_embedding or bool(settings.fan_in_fan_out),
            rounds_twice=is_parameter or (is_embedding and magnitude is None),
            magnitude=magnitude,
        )
        if "lora_B.bias" in tensors:
            bias = self._place(f"{module}.bias")
            change = tensors.pop("lora_B.bias")
            self.nodes[bias] = updates.with_added(self.nodes[bias], change, settings.scale(key))

    def _train_tokens(self, module: str, rows: Node) -> None:
        indices, name = self._settings.trainable_token_indices, self._place(f"{module}.weight")
        if isinstance(indices, dict):
            owners = [module, *(each.removesuffix(".weight") for each in self._sharing(name))]
            indices = next((v for owner in owners for k, v in indices.items() if owner.endswith(k)), None)
        # PEFT gives a tied head the embedding's new rows too.
        trained = updates.with_rows(self.nodes[name], indices or (), rows)
        self.nodes |= dict.fromkeys(self._sharing(name), trained)

    def apply(self, module: str, tensors: dict[str, Node]) -> None:
        for a, b in _FACTORS:
            if a in tensors and b in tensors:
                self._update(module, tensors, tensors.pop(a), tensors.pop(b), is_embedding="embedding" in a)
        if "trainable_tokens_delta" in tensors:
            self._train_tokens(module, tensors.pop("trainable_tokens_delta"))
        if strays := [role for role in tensors if "lora_" in role]:
            raise PlanError(f"its {quote_list(strays)} is not one of a pair of LoRA factors")
        for role, node in tensors.items():
            self._replace(self._place(f"{module}.{role}"), node, shared=False)

    def finish(self) -> None:
        """Make the config, and the head, true of the merged tensors."""
        if self._tie:
            self._finish_tie(*self._tie)
        if self.grown:
            names = filter(vocabulary.has_a_row_for_each_token, self.nodes)
            rows = {name: self.nodes[name].shape[0] for name in names}
            if short := [name for name, count in rows.items() if count != self.grown]:
                raise PlanError(f"it grows the vocabulary to {self.grown:,}, but has no {quote_list(short)}")
            self.changed_settings["vocab_size"] = self.grown

    def _finish_tie(self, embedding: str, head: str) -> None:
        changed = [name for name in (embedding, head) if self.nodes[name] != self._base[embedding]]
        if self._settings.ensure_weight_tying and changed:
            self.nodes |= dict.fromkeys((embedding, head), self.nodes[changed[0]])
        if self.nodes[embedding] == self.nodes[head]:
            if head not in self._base:
                del self.nodes[head]
            elif not changed:
                self.nodes[head] = self._base[head]
            return
        if self.config.get("is_encoder_decoder"):
            raise PlanError(
                "it parts an encoder-decoder's head from its embedding, which its config cannot say"
            )
        self.changed_settings["tie_word_embeddings"] = False
        text = f"the adapter unties {quote(head)} from {quote(embedding)}, and the config says so"
        self.notes.append(noted("adapter-unties", text, [head]))


def _adapter_files(model: Model) -> list[str]:
    """The names of an adapter's weights that lie beside this model, the likeliest first."""
    stored = model.components[""].stored
    names = weights_in(stored.listing.files if stored and stored.listing else (), None)
    return [name for name, parsed in names.items() if parsed.stem == ADAPTER_STEM]


def _open_adapter(location: Location) -> Model:
    """Open the adapter, though its folder may hold a base model too."""
    model = open_model(location)
    stored, own = model.components[""].stored, _adapter_files(model)
    return open_model(location / own[0]) if stored and own and not stored.is_adapter else model


def merged(base: Model, adapter: Location | Model) -> Model:
    if base.is_pipeline:
        raise PlanError("an adapter merges into one model: choose the pipeline's component with --subtree")
    refuse_quantized(base, "the base", "merge an adapter")
    own = adapter if isinstance(adapter, Model) else _open_adapter(adapter)
    with error_prefix(f"the adapter {own.url or ''}".strip()):
        merge = _Merge(base.stored, base.config.value or {}, settings_of(own.config.value))
        modules = by_module(own.stored)
        if own.skipped or not own.stored:
            raise PlanError(
                f"it has no tensors, or some that cannot be read: {quote_list(list(own.skipped))}"
            )
        for step in merge.replace_base_layers, merge.apply:
            for module, tensors in modules.items():
                with error_prefix(f"module {quote(module)}"):
                    step(module, tensors)
        merge.finish()
    # An adapter that lay beside the base would be applied a second time.
    files = Files(dropped=frozenset([ADAPTER_CONFIG, *_adapter_files(base)])).after(base.files)
    result = replace(base, stored=merge.nodes, files=files).drawing_on(own).with_notes(*merge.notes)
    for key, value in merge.changed_settings.items():
        edit = partial(vocabulary.with_setting, key=key, value=value)
        result = result.with_config(result.config.edited(edit, required=True))
    return borrowing.with_tokenizer_of(result, own.source) if merge.grown else result
