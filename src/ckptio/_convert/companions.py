"""The files of an output that are not tensors: those that are carried over, and rewritten configs."""

from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ckptio._checkpoint.state import State
from ckptio._convert.extras import literal
from ckptio._convert.hashing import byte_range
from ckptio._convert.spec import Extra, Family
from ckptio._formats.registry import DEFAULT
from ckptio._model.doubts import Doubt
from ckptio._model.errors import quote_list
from ckptio._repo import hazards, sidecars
from ckptio._repo.config import naming_weights, rewritten
from ckptio._repo.neighbours import Kinds
from ckptio._repo.origin import ADAPTER_CONFIG, CONFIG, Model
from ckptio._repo.soundness import other_weights_named
from ckptio._storage.store import File, Location


class Companions(NamedTuple):
    extras: list[Extra]
    left_out: dict[str, str]
    notes: list[str]
    read: list[Location]
    """The source's files, which must not be written."""


def _carried(state: State, own: sidecars.Sidecars) -> dict[str, File]:
    """It adds to `own.left_out`."""
    files = {path: file for borrowed in state.borrowed for path, file in borrowed.files.items()} | own.files
    dropped = [path for path in files if path.rpartition("/")[2] in state.dropped_files]
    files = {path: file for path, file in files.items() if path not in dropped}
    files |= {path: file for each in state.borrowed if each.replaces for path, file in each.files.items()}
    own.left_out.update({path: "no longer true of the weights" for path in dropped if path not in files})
    return files


def _doubts(left_out: Mapping[str, str]) -> list[str]:
    doubts: list[str] = []
    if unread := [file for file, reason in left_out.items() if reason == sidecars.UNREADABLE]:
        doubts.append(Doubt(f"left out {quote_list(unread)}: {sidecars.UNREADABLE}"))
    if large := [file for file, reason in left_out.items() if reason.startswith(sidecars.LARGE_WEIGHTS)]:
        doubts.append(
            Doubt(f"left out {quote_list(large)}, which the model may need: convert or copy them too")
        )
    return doubts


def _stored_config(state: State, model: Model | None, file: File | None) -> dict[str, Any] | None:
    """What the config that is carried over holds."""
    for borrowed in state.borrowed:
        if file is not None and file is borrowed.files.get(CONFIG):
            return borrowed.config
    return model.config if model else None


def companions(
    state: State,
    folder: Location,
    format: str,
    outputs: Mapping[Family, Model | None],
    kinds: Kinds,
    nested: Collection[str],
) -> Companions:
    """`outputs` has the source of each output model."""
    origin = state.origin if any(outputs.values()) else None
    in_place = origin is not None and bool(folder.identities() & origin.folder.identities())
    found = sidecars.Sidecars({}, {})
    if origin and origin.is_repo and not in_place:
        found = sidecars.collect(origin, folder, kinds, nested)
    files = _carried(state, found)
    extras = {path: Extra(path, byte_range(file, 0, file.size)) for path, file in files.items()}
    read, notes = [file.location for file in files.values()], _doubts(found.left_out)
    notes += hazards.warnings_about(files)
    for family, model in outputs.items():
        name = model.config_name if model else CONFIG
        name = ADAPTER_CONFIG if "peft_type" in (state.own_config or ()) else name
        path = family.path(name)
        is_kept = in_place or path in files
        if state.own_config is None and not is_kept:
            continue
        is_edited = state.cast_to or state.is_dequantized
        config = state.config_of(model) if is_edited else state.readable_config_of(model)
        if model and model.listing is None and (doubt := other_weights_named(config, model)):
            notes.append(Doubt(doubt))
        if not in_place:  # there it goes on naming the source's weights, which stay
            entry = (family.index or family.files[0]).rpartition("/")[2]
            config = naming_weights(config, entry if format == DEFAULT else None)
        stored = _stored_config(state, model, files.get(path)) if is_kept and config is not None else None
        if text := rewritten(config, stored):
            extras[path] = literal(path, text)
            read += [model.folder / name] if model else []
    return Companions(list(extras.values()), found.left_out, notes, read)
