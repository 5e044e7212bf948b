"""The files of an output that are not tensors: those that are carried over, and rewritten configs."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from ckptio._convert.target import Target
from ckptio._core.errors import quote, quote_list
from ckptio._core.nodes import byte_range
from ckptio._core.notes import Note, noted
from ckptio._core.sizes import format_size
from ckptio._formats.registry import DEFAULT
from ckptio._records.spec import Extra, Family, literal
from ckptio._repo import hazards
from ckptio._repo.companions import LeftOut, collect
from ckptio._repo.config import WEIGHTS_KEY, naming_weights, rewritten
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG, Role
from ckptio._repo.inputs import Input
from ckptio._repo.model import Component, Model
from ckptio._storage.store import Location

_CODES = {Role.OTHER_JOB: "left-out-other-job", Role.UNREADABLE: "left-out-unreadable"}


class Companions(NamedTuple):
    extras: list[Extra]
    notes: list[Note]
    read: list[Location]
    """The source's files, which must not be written."""


def _notes_on(left_out: Mapping[str, LeftOut]) -> Iterator[Note]:
    for path, (role, size) in left_out.items():
        reason = role.value + (f" ({format_size(size)})" if size else "")
        yield noted(_CODES.get(role, "left-out"), reason, [path])
    if unread := [path for path, each in left_out.items() if each.role is Role.UNREADABLE]:
        yield noted("unreadable-file", f"left out {quote_list(unread)} ({Role.UNREADABLE.value})", unread)
    if large := [path for path, each in left_out.items() if each.role is Role.SIDE]:
        text = f"left out {quote_list(large)}, which the model may need"
        yield noted("weights-left-out", text, large, "convert or copy them too")


def folder_files(folder: Location, dest: Location) -> Companions:
    """The files to carry over from a folder that has no weights."""
    files, left_out = collect(Input(folder, folder, {}, True), dest)
    extras = [Extra(path, byte_range(file, 0, file.size)) for path, file in files.items()]
    notes = [*_notes_on(left_out), *hazards.notes_on(files)]
    return Companions(extras, notes, [file.location for file in files.values()])


def companions(
    model: Model, target: Target, outputs: Mapping[Family, Component], nested: Collection[str]
) -> Companions:
    """The other files to write beside the `outputs`, each of which comes with the component that it holds."""
    repo = model.source if any(each.stored for each in outputs.values()) else None
    in_place = repo is not None and bool(target.folder.identities() & repo.folder.identities())
    carries = repo is not None and repo.is_repo and not in_place
    own, left_out = collect(repo, target.folder, nested) if repo and carries else ({}, {})
    files = model.files.applied_to(own)
    left_out |= {path: LeftOut(Role.OUTDATED) for path in (*model.files.fallback, *own) if path not in files}
    extras = {path: Extra(path, byte_range(file, 0, file.size)) for path, file in files.items()}
    read, notes = [file.location for file in files.values()], [*_notes_on(left_out), *hazards.notes_on(files)]
    for family, component in outputs.items():
        config, stored = component.config, component.stored
        is_adapter = "peft_type" in (config.given or ()) or (stored and stored.is_adapter)
        path = family.path(ADAPTER_CONFIG if is_adapter else CONFIG)
        if not (config.is_required or in_place or path in files):
            continue
        value = config.value if config.edits else config.readable
        named = (value or {}).get(WEIGHTS_KEY)
        # Where a folder cannot be listed, the usual names are tried before the config is read.
        if stored and not stored.listing and type(named) is str and named != stored.files[0].location.name:
            text = f"the config's {WEIGHTS_KEY} says that transformers loads {quote(named)}"
            notes.append(noted("config-mismatch", text, [named], "name that file instead"))
        if not in_place:  # there it goes on naming the source's weights, which stay
            entry = (family.index or family.files[0]).rpartition("/")[2]
            value = naming_weights(value, entry if target.format == DEFAULT else None)
        there = target.folder / path if in_place else files[path].location if path in files else None
        is_same_file = value is not None and config.file and there and there.url == config.file.location.url
        if text_of_config := rewritten(value, config.file.value if config.file and is_same_file else None):
            extras[path] = literal(path, text_of_config)
            read += [config.file.location] if config.file else []
    return Companions(list(extras.values()), notes, read)
