"""Companion files from another repo: `--files-from`, and the tokenizer of an adapter that adds tokens."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from ckptio._checkpoint import dense
from ckptio._checkpoint.state import State
from ckptio._edits.adapter.vocabulary import tie_in
from ckptio._model.doubts import Doubt
from ckptio._model.dtypes import FLOAT32
from ckptio._model.errors import FormatError, PlanError, UnsupportedError, quote, quote_list
from ckptio._model.nodes import Node
from ckptio._quant.scheme import FILES, without_scheme
from ckptio._repo import sidecars
from ckptio._repo.origin import CONFIG, Origin, json_if_present
from ckptio._repo.reading import state_at
from ckptio._repo.sidecars import Borrowed
from ckptio._storage.store import File, Location

_VOCABULARY = frozenset(
    """tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json vocab.json vocab.txt
    merges.txt tokenizer.model spiece.model sentencepiece.bpe.model""".split()  # noqa: SIM905
)
_MODEL_KEYS = {"model_type", "architectures", "_class_name", "peft_type"}
_TEMPLATE = "chat_template.jinja"
# Older transformers saved these buffers, and every loader makes them anew.
_NOT_LEARNT = re.compile(r"\.(inv_freq|position_ids|masked_bias|attn\.bias)$")


def _small_files(folder: Location) -> dict[str, File]:
    return sidecars.collect(Origin(folder, folder, {}, True), None, {}).files


def with_tokenizer_of(state: State, origin: Origin | None) -> State:
    found = _small_files(origin.folder) if origin else {}
    files = {name: file for name, file in found.items() if name in _VOCABULARY or name == _TEMPLATE}
    if files.keys() <= {_TEMPLATE}:
        return state.with_notes(Doubt("the adapter adds tokens, but has no tokenizer: the base's lacks them"))
    # A loader would mix what is left of the base's tokenizer with the new one.
    borrowed = (*state.borrowed, Borrowed(files, replaces=True))
    return replace(state, borrowed=borrowed, dropped_files=state.dropped_files | _VOCABULARY)


def with_files_from(state: State, folder: Location) -> State:
    """The checkpoint's own files stay. Its config gives way if it is a neighbour's or a trainer's."""
    if state.models and "" not in state.models:
        raise PlanError("--files-from suits one model: choose the pipeline's component with --subtree")
    if not (files := _small_files(folder)):
        raise PlanError(f"--files-from found no config, tokenizer or other small file in {folder.url}")
    is_repo = state.origin is not None and state.origin.is_repo
    has_own = state.own_config is not None or (is_repo and not _MODEL_KEYS.isdisjoint(state.config or ()))
    config = stored = None if has_own else json_if_present(folder / CONFIG)
    if stored is not None and not dense.weights_in(state):
        config, files = without_scheme(stored), {n: file for n, file in files.items() if n not in FILES}
    state = replace(state, borrowed=(*state.borrowed, Borrowed(files, config=stored)))
    if config is None:
        return state
    state = replace(state, own_config=config).with_own_scales()
    return state.after_cast(state.cast_to) if state.cast_to else state


def _shapes(state: State) -> Mapping[str, Node]:
    return {name: node for name, node in state.nodes.items() if not _NOT_LEARNT.search(name)}


def differences(state: State, folder: Location) -> Iterator[Doubt]:
    """From the weights that the other repo's config describes, if it has any."""
    try:
        other = state_at(folder)
    except (FormatError, UnsupportedError):
        return
    with suppress(PlanError, UnsupportedError):
        other = other if dense.weights_in(state) else dense.dequantized(other, lambda name: FLOAT32, FLOAT32)
    ours, theirs = _shapes(state), _shapes(other)
    config = other.readable_config_of(other.models.get("")) or {}
    # A tied head may be stored or not.
    optional = {tie.head for nodes in (ours, theirs) if (tie := tie_in(nodes, config))}
    problems = {
        "lacks": [name for name in theirs if name not in ours and name not in optional],
        "adds": [name for name in ours if name not in theirs and name not in optional],
        "has another shape for": [
            n for n, node in ours.items() if n in theirs and node.shape != theirs[n].shape
        ],
    }
    if listed := [f"{how} {quote_list(names, 3)}" for how, names in problems.items() if names]:
        yield Doubt(
            f"the files are from {quote(folder.url)}, beside whose weights this model {', and '.join(listed)}"
        )
