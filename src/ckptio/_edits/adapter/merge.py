"""`--adapter`: the model that PEFT computes with, from a base and a run's folder."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

from ckptio._core.errors import PlanError, error_prefix, quote_list
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, noted
from ckptio._edits.adapter.config import settings_of
from ckptio._edits.adapter.folder import RunFolder
from ckptio._edits.adapter.opening import (
    Adapter,
    adapter_files,
    adapters_in,
    config_beside_ranks,
    folder_beside_ranks,
    open_adapter,
)
from ckptio._edits.adapter.roles import Trained, unwrapped
from ckptio._edits.adapter.updates import rows_of
from ckptio._edits.adapter.weights import Merge
from ckptio._edits.dequantize import refuse_quantized
from ckptio._edits.likeness import token_count
from ckptio._ops import casting
from ckptio._quant.scheme import dtype_in, without_scheme
from ckptio._repo.config import WEIGHTS_KEY, Json, with_dtype
from ckptio._repo.filenames import ADAPTER_CONFIG
from ckptio._repo.loaders import loader_of
from ckptio._repo.model import Files, Model
from ckptio._storage.store import Location


def _are_equal(model: Model, pairs: Sequence[tuple[Node, Node]]) -> bool:
    """Whether each pair has the same values, whatever its types. It may read them."""
    pairs = [(a, b) for a, b in pairs if a != b]
    if any(a.shape != b.shape for a, b in pairs):
        return False
    # Tensors that differ nearly always do so in their first row.
    for most in (1, None) if pairs else ():
        nodes = {}
        for number, pair in enumerate(pairs):
            dtype = max((each.dtype for each in pair), key=lambda each: each.unit_bytes)
            for side, node in enumerate(pair):
                rows = rows_of(node, range(node.shape[0])[:most]) if node.shape else node
                nodes[f"{number}.{side}"] = casting.cast("a tensor", rows, dtype)
        digests = list(model.with_tensors(nodes).digests().values())
        if digests[::2] != digests[1::2]:
            return False
    return True


def _run_folder(own: Model, base: Model) -> RunFolder | None:
    """None where the adapter's neighbours have nothing to do with it."""
    loader, source = loader_of(own.components[""]), own.source
    if source is None or not (source.is_repo or (loader and loader.name == "PEFT")):
        return None
    return RunFolder(source, base)


def _adopted(run: Json, base: Json) -> Json:
    """The run's config, but for what it says of how the run loaded the base's weights."""
    config = {key: value for key, value in without_scheme(run).items() if key != WEIGHTS_KEY}
    stated = dtype_in(base)
    return with_dtype(config, stated) if stated and stated != dtype_in(config) else config


def _by_component(base: Model, adapters: Mapping[str, Adapter]) -> dict[str, Adapter]:
    """The adapters for the base's components, by the prefixes of their names."""
    if base.is_pipeline and "" in adapters:
        raise PlanError("it merges into one model: choose the pipeline's component with --subtree")
    if base.is_pipeline:
        return {f"{name}.": each for name, each in adapters.items() if name in base.components}
    name = base.source.folder.name if base.source else ""
    if len(adapters) > 1 and name not in adapters:
        raise PlanError(
            f"it is for {quote_list(list(adapters))}: merge it into their pipeline, or into a folder so named"
        )
    return {"": adapters.get(name) or next(iter(adapters.values()))}


def _compared(model: Model, held: Trained, given: Trained) -> Iterator[Note]:
    """A doubt if the base holds a LoRA of its own, and the adapter that takes its place is another."""
    pairs = [
        (node, given.parts.get(m, {}).get(role))
        for m, own in held.parts.items()
        for role, node in own.items()
    ]
    # The copy for PEFT may be in 16 bits.
    shared = [(casting.cast("a factor", a, b.dtype), b) for a, b in pairs if b]
    if len(shared) < len(pairs) or not _are_equal(model, shared):
        text = "the base holds a LoRA of its own, which is not this adapter and is left out"
        yield noted("weights-left-out", text, held.parts, "merge that one first")


def _tokenizer_doubts(base: Model, old: int, new: int) -> Iterator[Note]:
    """For an adapter that resizes the vocabulary, and has no tokenizer. A cut may take only spare rows."""
    if (count := token_count(base)) is not None and new > old:
        text = "the adapter adds tokens, but has no tokenizer, and the base's lacks them"
        yield noted("tokenizer-missing", text)
    elif count and count > new:
        text = f"the adapter keeps {new:,} tokens, but has no tokenizer, and the base's has {count:,}"
        yield noted("tokenizer-missing", text)


def _merged(base: Model, own: Model | None, adapters: Mapping[str, Adapter]) -> Model:
    folder = _run_folder(own, base) if own else None
    model = base.drawing_on(*([own] if own else []), *(folder.sides.values() if folder else ()))
    chosen, stored, components = _by_component(base, adapters), dict[str, Node](), dict(base.components)
    notes, unrounded = list(folder.doubts() if folder else ()), dict(base.unrounded)
    if left := [name for name, each in adapters.items() if not any(each is c for c in chosen.values())]:
        text = f"the adapter is also for {quote_list(left)}, which the base does not have"
        notes.append(noted("weights-left-out", text, left, "merge it into the whole pipeline"))
    are_equal = cache(lambda a, b: _are_equal(model, [(a, b)]))
    for prefix, component, nodes in base.parts():
        if prefix in chosen:
            trained = chosen[prefix].trained
            (nodes, held), config = unwrapped(nodes), component.config.value or {}
            notes += _compared(model, held, trained)
            run = folder if folder and not prefix else None
            run_config = _adopted(run.config, config) if run and run.config else None
            merge = Merge(
                nodes, config, run_config, chosen[prefix], {} if base.dtype else base.unrounded, are_equal
            )
            for side in run.trained(merge.has) if run else ():
                merge.replace(side, may_add=True)
            merge.replace(replace(trained, copies=held.copies | trained.copies))
            merge.update()
            nodes = merge.finish()
            notes += merge.notes
            unrounded |= merge.unrounded
            if merge.resized and not (run and run.has_tokenizer):
                notes += _tokenizer_doubts(base, *merge.resized)
            if merge.config != config and (config or run_config):
                components[prefix[:-1]] = replace(component, config=component.config.replaced(merge.config))
        stored |= {prefix + name: node for name, node in nodes.items()}
    # An adapter that lay beside the base would be applied a second time.
    copies = [f"{name}/"] if (name := folder_beside_ranks(base)) else []
    beside = Files(superseded=frozenset([ADAPTER_CONFIG, *copies, *adapter_files(base)]))
    files = beside.after(base.files)
    files = folder.files().after(files) if folder else files
    model = replace(model, stored=stored, components=components, files=files, unrounded=unrounded)
    return model.with_notes(*notes)


def merged(base: Model, adapter: Location | Model | None) -> Model:
    """With None, the adapter is the one that the base's ranks hold, if its settings are beside them."""
    if adapter is None:
        if (config := config_beside_ranks(base)) is None:
            return base
        with error_prefix("the LoRA in the ranks"):
            model = _merged(base, None, {"": Adapter(settings_of(config), unwrapped(base.stored)[1])})
        return model.with_notes(noted("adapter-merged", "the ranks hold a LoRA, which is now merged"))
    refuse_quantized(base, "the base", "merge an adapter")
    own = adapter if isinstance(adapter, Model) else open_adapter(adapter)
    with error_prefix(f"the adapter {own.url or ''}".strip()):
        return _merged(base, own, adapters_in(own))
