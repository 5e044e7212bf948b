"""`--files-from`: the config and the other small files of another repo."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from ckptio._core.dtypes import FLOAT32
from ckptio._core.errors import FormatError, PlanError, UnsupportedError, quote, quote_list
from ckptio._core.notes import Note, noted
from ckptio._edits.dequantize import dequantized
from ckptio._quant.scheme import FILES, without_scheme
from ckptio._repo.config import Config, ConfigFile, names_a_model
from ckptio._repo.filenames import CONFIG, LOADED_NAMES, is_companion
from ckptio._repo.folder import StoredFolder
from ckptio._repo.inputs import Input
from ckptio._repo.loaders import NATIVE, has_foreign_names, loader_of
from ckptio._repo.model import Files, Lender, Model
from ckptio._repo.opening import open_model
from ckptio._repo.training import NOT_LEARNT
from ckptio._storage.store import Location


def with_files_from(model: Model, folder: Location) -> Model:
    """Add the other repo's files that the model lacks. A neighbour's or a trainer's config gives way."""
    if model.is_pipeline:
        raise PlanError("--files-from suits one model: choose the pipeline's component with --subtree")
    stored = StoredFolder(folder)
    top = stored.listing or stored.probe(sorted(LOADED_NAMES))
    if not any(map(is_companion, top.files)):
        raise PlanError(f"--files-from found no config, tokenizer or other small file in {folder.url}")
    own, config, outdated = model.config, ConfigFile(folder / CONFIG), frozenset[str]()
    has_own = own.is_required or (model.source and model.source.is_repo and names_a_model(own.value))
    if not has_own and config.value is not None:
        edits = own.edits if model.quantized else (without_scheme, *own.edits)
        outdated = frozenset(() if model.quantized else FILES)
        model = model.with_config(Config(config, None, edits, is_required=True))
    lender = Lender(Input(folder, folder, {}, True, listing=stored.listing), outdated)
    return replace(model, files=Files(lender).after(model.files))


def differences(model: Model, folder: Location) -> Iterator[Note]:
    """A doubt if the other repo has weights, and their names or shapes are not the model's."""
    from ckptio._edits.adapter.vocabulary import tie_in

    try:
        other = open_model(folder)
    except (FormatError, UnsupportedError):
        return
    if any(map(has_foreign_names, other.components.values())):
        return
    with suppress(PlanError, UnsupportedError):
        other = other if model.quantized else dequantized(other, FLOAT32)
    ours, theirs = (
        {n: v for n, v in each.stored.items() if not NOT_LEARNT.search(n)} for each in (model, other)
    )
    # A tied head may be stored or not.
    optional = {tie.head for nodes in (ours, theirs) if (tie := tie_in(nodes, other.config.readable or {}))}
    problems = {
        "lacks": [name for name in theirs if name not in ours and name not in optional],
        "adds": [name for name in ours if name not in theirs and name not in optional],
        "has another shape for": [
            n for n, node in ours.items() if n in theirs and node.shape != theirs[n].shape
        ],
    }
    if listed := [f"{how} {quote_list(names, 3)}" for how, names in problems.items() if names]:
        text = f"the files are from {quote(folder.url)}, beside whose weights this model "
        text += ", and ".join(listed)
        remedy = "take the files from the repo that the model was made from"
        if loader_of(model.components[""], model.stored.keys()) is NATIVE:
            remedy = "for transformers' names, add --recipe transformers"
        yield noted("config-mismatch", text, (name for names in problems.values() for name in names), remedy)
