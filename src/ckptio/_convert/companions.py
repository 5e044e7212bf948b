"""The files of an output that are not tensors: those that are carried over, and rewritten configs."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import NamedTuple

from ckptio._core.errors import quote, quote_list
from ckptio._core.nodes import byte_range
from ckptio._core.notes import Note, noted
from ckptio._formats.registry import DEFAULT, writer_for
from ckptio._records.spec import Extra, Family, literal
from ckptio._repo import hazards
from ckptio._repo.companions import FileChoice, Found, Wanted, collect, secrets_among
from ckptio._repo.config import WEIGHTS_KEY, naming_weights, rewritten
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG, Role
from ckptio._repo.inputs import Input
from ckptio._repo.model import Component, Model, read_whole
from ckptio._repo.variants import Variants
from ckptio._storage.store import File, Location

_CODES = {
    Role.OTHER_JOB: "left-out-other-job",
    Role.UNREADABLE: "left-out-unreadable",
    Role.DAMAGED: "left-out-unreadable",
}
_ALARMS = {
    Role.UNREADABLE: "unreadable-file",
    Role.MISSING: "missing-file",
    Role.DAMAGED: "variant-damaged",
    Role.KEY: "secrets-found",
}


class Companions(NamedTuple):
    extras: list[Extra]
    notes: list[Note]
    read: list[Location]
    """The source's files, which must not be written."""


def _notes_on(found: Found) -> Iterator[Note]:
    for path, role in found.items():
        if isinstance(role, Role) and role is not Role.MISSING:  # `left_out` lists only what is there
            yield noted(_CODES.get(role, "left-out"), role.value, [path])
    for role, code in _ALARMS.items():
        if paths := [path for path, each in found.items() if each is role]:
            yield noted(code, f"left out {quote_list(paths)} ({role.value})", paths)


def _own(repo: Input, outputs: Mapping[Family, Component], variants: Variants, wanted: Wanted) -> Found:
    """What becomes of the source's files, apart from those that are converted."""
    found = collect(repo, wanted)
    found |= {path: role for path, role in variants.left_out.items() if found.get(path) is Role.VARIANT}
    folders = {family.folder for family in outputs}
    for folder, weights in repo.weights.items():
        if folder and folder not in folders:
            found |= {f"{folder}/{file.location.name}": Role.UNSELECTED for file in weights.files}
    converted = {file.path for file in variants.files}
    return {path: each for path, each in found.items() if (repo.folder / path).path not in converted}


def _lent(model: Model, outputs: Iterable[Family], wanted: Wanted) -> Found:
    """What becomes of the files of `--files-from`. Its weights are no news where ours have their names."""
    if (lender := model.files.lender) is None:
        return {}
    found = collect(lender.repo, wanted._replace(nested=(), outdated=wanted.outdated | lender.outdated))
    ours = {file for family in outputs for file in (*family.files, family.index)}
    ours.update(file.location.name for file in (model.source.files if model.source else ()))
    return {path: each for path, each in found.items() if path not in ours}


def _joined(own: Found, lent: Found) -> Found:
    """The source's own files come first. Nor does another model's file make up for a broken link."""
    found = dict(lent)
    for path, each in own.items():
        if isinstance(each, File) or each is Role.UNREADABLE or not isinstance(lent.get(path), File):
            found[path] = each
    filled = {path.partition("/")[0] + "/" for path, each in own.items() if isinstance(each, File)}
    return {path: each for path, each in found.items() if path not in filled}


def _of_other_inputs(model: Model, found: Found, wanted: Wanted) -> Found:
    """An adapter's files and those that give way to them, and the secrets beside any other input."""
    names = (name for each in model.other_inputs if each.listing for name in each.listing.files)
    result: Found = {name: Role.SECRET for name in names if hazards.is_secret(name) and name not in found}
    result |= {path: role for path, role in model.files.unused.items() if path not in found}
    result |= dict.fromkeys(filter(model.files.supersedes, found), Role.OUTDATED)
    for path, file in model.files.replacing.items():
        result[path] = Role.EXCLUDED if wanted.choice.excludes(path) else file
    return result


def _is_of(family: Family, path: str) -> bool:
    folder, _, name = path.rpartition("/")
    return folder == family.folder and family.includes(name)


def _carrying(found: Found, choice: FileChoice) -> Companions:
    files = {path: each for path, each in found.items() if isinstance(each, File)}
    notes = [*_notes_on(found), *hazards.notes_on(files)]
    if secrets := secrets_among(files, choice):
        text = f"carried over {quote_list(secrets)}, which may hold secrets"
        notes.append(noted("secrets-carried", text, secrets, "check before you publish it"))
    extras = [Extra(path, byte_range(file, 0, file.size)) for path, file in files.items()]
    return Companions(extras, notes, [file.location for file in files.values()])


def folder_files(folder: Location, wanted: Wanted) -> Companions:
    """The files to carry over from a folder that has no weights."""
    return _carrying(collect(Input(folder, folder, {}, True), wanted), wanted.choice)


def companions(
    model: Model, outputs: Mapping[Family, Component], variants: Variants, wanted: Wanted
) -> Companions:
    """The other files to write beside the `outputs`, each of which comes with the component that it holds."""
    repo = model.source if any(each.stored for each in outputs.values()) else None
    in_place = repo is not None and wanted.is_in(repo.folder)
    wanted = wanted._replace(outdated=model.files.dropped)
    own = _own(repo, outputs, variants, wanted) if repo and repo.is_repo and not in_place else {}
    found = _joined(own, _lent(model, outputs, wanted))
    found |= _of_other_inputs(model, found, wanted)
    for path, each in found.items():
        if isinstance(each, File) and any(_is_of(family, path) for family in outputs):
            found[path] = Role.TAKEN
    carried, notes, read = _carrying(found, wanted.choice)
    extras = {extra.file: extra for extra in carried}
    files = {path: each for path, each in found.items() if isinstance(each, File)}
    is_default = wanted.extension == writer_for(DEFAULT).extension
    # Variants share the config of the plain weights, which come first.
    for family in (next(group) for _, group in groupby(outputs, lambda family: family.folder)):
        config, stored = outputs[family].config, outputs[family].stored
        is_adapter = "peft_type" in (config.given or ()) or (stored and stored.is_adapter)
        path = family.path(ADAPTER_CONFIG if is_adapter else CONFIG)
        if not (config.is_required or in_place or path in files) or wanted.choice.excludes(path):
            continue
        value = config.value if config.edits else config.readable
        named = (value or {}).get(WEIGHTS_KEY)
        # A listing shows that the file is gone, unless it lies in a subfolder.
        is_other = stored and named != stored.files[0].location.name
        if stored and is_other and type(named) is str and ("/" in named or not stored.listing):
            text = f"the config's {WEIGHTS_KEY} says that transformers loads {quote(named)}"
            notes.append(noted("config-mismatch", text, [named], "name that file instead"))
        if wanted.dest and not in_place:  # there it goes on naming the source's weights, which stay
            entry = (family.index or family.files[0]).rpartition("/")[2]
            value = naming_weights(value, entry if is_default else None)
        there = repo.folder / path if repo and in_place else files[path].location if path in files else None
        is_same_file = value is not None and config.file and there and there.url == config.file.location.url
        if text_of_config := rewritten(value, config.file.value if config.file and is_same_file else None):
            extras[path] = literal(path, text_of_config)
            read += [config.file.location] if config.file else []
    return Companions(list(extras.values()), notes, read)


class OtherFiles(Mapping[str, bytes]):
    """The files that a conversion of the model would write beside its weights, by their paths."""

    def __init__(self, model: Model) -> None:
        writer = writer_for(DEFAULT)
        outputs = {
            Family(folder, writer.stem, "", writer.extension, 1, False, False): component
            for folder, component in model.components.items()
            if folder or not model.is_pipeline
        }
        found = companions(model, outputs, Variants(), Wanted(None, writer.extension, FileChoice((), ()), ()))
        self._limits = model.limits
        self._contents = {extra.file: extra.content for extra in sorted(found.extras, key=lambda e: e.file)}

    def __getitem__(self, path: str) -> bytes:
        return read_whole(self._limits, {path: self._contents[path]})[path]

    def __contains__(self, path: object) -> bool:
        return path in self._contents

    def __iter__(self) -> Iterator[str]:
        return iter(self._contents)

    def __len__(self) -> int:
        return len(self._contents)

    def __repr__(self) -> str:
        return f"<Files: {quote_list(list(self), 20) if self else 'none'}>"
