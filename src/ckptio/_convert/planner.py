"""Step 1, plan: from the sources' headers to the files to write."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

from ckptio._checks import source as source_checks
from ckptio._checks.config import config_notes, unreadable_configs
from ckptio._checks.tensors import tensor_notes
from ckptio._convert import safety
from ckptio._convert.companions import Companions, companions
from ckptio._convert.layout import Sharder, told_apart
from ckptio._convert.origins import inputs_in, origins
from ckptio._convert.source_crcs import crcs_by_shard
from ckptio._convert.target import Target, target_of
from ckptio._core.collector import collector_paused
from ckptio._core.errors import PlanError, blaming, error_prefix, quote_list
from ckptio._core.log import log
from ckptio._core.nodes import Node
from ckptio._core.notes import Note, in_order, noted
from ckptio._core.options import MODES, STORED, Options
from ckptio._core.sizes import KIB
from ckptio._edits.apply import check_edits, check_format, edited, for_format
from ckptio._edits.dequantize import refuse_cast_codes
from ckptio._edits.llama_cpp import FORMAT as LLAMA_CPP
from ckptio._formats import registry
from ckptio._records.ledger import Ledger
from ckptio._records.spec import Family, Spec, Task
from ckptio._repo.companions import Wanted
from ckptio._repo.filenames import Role, is_weights
from ckptio._repo.model import Component, Model
from ckptio._repo.opening import open_model
from ckptio._repo.variants import Variants, variants_of
from ckptio._storage.store import Location
from ckptio._storage.urls import Url, locate

# Each already says why the tensors would not fit their config, and a cause needs leave only once.
_PARTIAL = (
    *("codes-without-scales", "config-mismatch", "empty-parameters"),
    *("partial-source", "unindexed-shard", "wrapper-prefix"),
)


class Planned(NamedTuple):
    """What the later steps need: the files to write, where, and the options that are not yet spent."""

    spec: Spec
    ledger: Ledger
    options: Options

    def within(self, memory: int) -> "Planned":
        return self._replace(options=self.options.within(memory))


def check_options(options: Options) -> None:
    """Refuse the options that would fail whatever the source."""
    check_edits(options)
    with blaming("to"):
        registry.writer_for(options.to or registry.DEFAULT)


def _opened(source: Url | Model, target: Target, options: Options) -> Model:
    """The source as a model. When writing beside it, our own earlier output must not be taken for it."""
    if isinstance(source, Model):
        return replace(source, limits=options.limits or source.limits)
    location = locate(source, options.source_options, options.limits)
    claims = Ledger(location).claims() if location.identities() & target.location.identities() else []
    earlier = [claim for claim in claims if claim.beside_source and claim.format == target.format]
    return open_model(location, hidden={(location / file).path for claim in earlier for file in claim.files})


def plan(
    sources: Sequence[Url | Model],
    dest: Url,
    options: Options,
    *,
    weights: Sequence[float] = (1,),
    nested: Collection[str] | None = None,
    spared: Collection[str] = (),
) -> Planned:
    """Open the sources, edit them, and lay the result out. Several sources are averaged with these `weights`.

    A job of a bulk run gives `nested`, the paths in its repo that other jobs convert, and `spared`, the
    paths from its destination's folder that they read.
    """
    target = target_of(dest, options)
    with blaming("quantize"):
        check_format(target.format, options)
    models = [_opened(source, target, options) for source in sources]
    with error_prefix(models[0].url) if models[0].url else nullcontext():
        model = for_format(edited(models, weights, options, is_job=nested is not None), target.format)
        log.info("planning %s -> %s", model.url or "tensors", target.location.url)
        # An edit may narrow a source to one of its folders.
        whole = [] if target.is_file else [source for each in (*models, model) for source in each.inputs]
        whole += [model.files.lender.repo] if model.files.lender and not target.is_file else []
        spared = {*spared, *inputs_in(target.folder, whole)}
        return lay_out(model, target, options, nested=nested or (), spared=spared)


def _holds_its_config(model: Model, target: Target) -> bool:
    """Whether the config and the tokenizer have become metadata, and the tensors are now tied to that."""
    return LLAMA_CPP == target.format == model.metadata.format != model.format


def _notes_on_target(model: Model, target: Target, options: Options) -> Iterator[Note]:
    """What the model loses, or what may surprise, by going to this destination."""
    if len(target.named) == 1 and target.format not in target.named:
        text = f"{target.location.name} will be a {target.format} file, though its name says otherwise"
        yield noted("extension-differs", text)
    if options.memory < 16 * KIB:
        text = f"a memory of {options.memory:,} bytes is very slow"
        yield noted("tiny-memory", text, remedy="give a unit, as in 512MiB")
    if not target.is_file:
        if model.format and not registry.named(model.format).keeps_module_names:
            text = f"{model.format.upper()} exporters rename and transpose weights, so the repo may not load"
            yield noted("exported-names", text)
        return
    as_folder = "end it with '/'"
    if Options.max_shard_size != options.max_shard_size < sum(node.nbytes for node in model.stored.values()):
        text = "the destination is one file, so the shard size does not apply"
        yield noted("shard-size-ignored", text, remedy=as_folder)
    weights = model.source.weights.values() if model.source else ()
    side = [file for each in weights for file in source_checks.with_role(each, Role.SIDE, Role.STRAY)]
    if side := side + list(filter(is_weights, model.files.replacing)):
        text = f"one file leaves out {quote_list(side)}, which the model may need"
        yield noted("weights-left-out", text, side, "end the destination with '/'")
    has_config = model.files.lender or model.files.replacing or model.config.is_required
    if has_config and not _holds_its_config(model, target):
        is_borrowed = model.files.lender or (model.files.replacing and model.config.is_required)
        code = "config-not-written" if is_borrowed or model.schemes else "config-left-out"
        yield noted(code, "the destination is one file, so the config is not written", (), as_folder)


def _outputs(
    model: Model, target: Target, notes: list[Note]
) -> dict[str, tuple[Component, Mapping[str, Node]]]:
    """Each model to write, with its tensors, by its folder. Only a pipeline has several."""
    parts = {prefix[:-1]: (component, nodes) for prefix, component, nodes in model.parts()}
    if not model.is_pipeline or target.is_file or "" in parts:
        if model.is_pipeline and not target.is_file:
            text = "the names no longer start with the pipeline's components: writing one model"
            notes.append(noted("pipeline-flattened", text))
        return {"": (model.components[""], model.stored)}
    if model.config.is_required:
        raise PlanError(
            "a pipeline has a config for each component, and cannot take a single one: "
            "convert one component at a time, with --subtree"
        )
    if missing := sorted(model.components.keys() - parts.keys() - {""}):
        text = f"no tensors are left for {quote_list(missing)}, so the pipeline will not load whole"
        notes.append(noted("pipeline-incomplete", text, missing))
    return parts


@collector_paused()
def lay_out(
    model: Model,
    target: Target,
    options: Options,
    *,
    nested: Collection[str] = (),
    protected: Sequence[Location] = (),
    spared: Collection[str] = (),
    fed: dict[str, Node] | None = None,
) -> Planned:
    """The plan for a model that has had its edits. It raises for what no option would allow.

    If the caller will supply the data, in the model's order, `fed` has nodes that only describe it.
    """
    if not model.stored:
        raise PlanError("there are no tensors to convert")
    if model.dtype:
        refuse_cast_codes(model, "add --dequantize, or convert it without --cast")
    for problem in source_checks.split_inputs(model):
        raise PlanError(problem)
    notes = [*(note for each in model.inputs for note in each.notes), *model.notes]
    notes += [*tensor_notes(model), *source_checks.input_notes(model)]
    notes += _notes_on_target(model, target, options)
    is_repo = not target.is_file or model.config.is_required or (model.source and model.source.is_repo)
    if is_repo and not any(note.code in _PARTIAL for note in notes):
        notes += unreadable_configs(model)
        notes += config_notes(model, target.format, is_dequantized=options.dequantize)
    wanted = Wanted.by(options, target.folder, target.format, nested)
    if is_translated := _holds_its_config(model, target):
        options = replace(options, ties="copy")  # Its one tie is dropped, and its loader knows no other.
    variants = Variants() if target.is_file or fed or is_translated else variants_of(model, wanted)
    model = model.with_tensors(fed or dict(model.prepared()))
    # Each input is protected whole, even where the edits use only a part of it.
    read = safety.source_locations(list(model.stored.values()))
    protected = [*protected, *read, *(file.location for each in model.inputs for file in each.files)]
    protected += [file.location for file in variants.files]
    source_folders = safety.identities({each.parent.url: each.parent for each in protected}.values())
    tasks: list[Task] = []
    families: dict[Family, Component] = {}
    for folder, (component, nodes) in _outputs(model, target, notes).items():
        beside = not source_folders.isdisjoint((target.folder / folder).identities())
        sharders = [Sharder(model, component, nodes, target, options, notes)]
        for each in variants.models.get(folder, ()):
            sharders.append(Sharder(each, each.components[""], each.prepared(), target, options, notes))
        for sharder in sharders:
            family, own = sharder.lay_out(folder, beside_source=beside, is_fed=fed is not None)
            tasks += own
            families |= {family: sharder.component} if family else {}
    others = companions(model, families, variants, wanted) if families else Companions([], [], [])
    files = [task.file for task in tasks] + [extra.file for extra in others.extras]
    spec = Spec(
        model.url,
        target.location.url,
        target.folder.url,
        tuple(tasks),
        tuple(told_apart(family, files) for family in families),
        tuple(others.extras),
        tuple(in_order([*notes, *others.notes])),
        crcs_by_shard(tasks),
        origins(model, read),
        tuple(sorted(spared)),
    )
    lent = model.files.lender.locations if model.files.lender else []
    safety.protect_from_plan([*protected, *others.read, *lent], spec, target.folder)
    return Planned(spec, Ledger(target.folder), replace(options.only((*STORED, *MODES)), limits=model.limits))
