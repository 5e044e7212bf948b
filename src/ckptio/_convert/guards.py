"""The doubts that keep an update from replacing a good output with a worse source's. They take no I/O."""

from collections.abc import Iterable, Iterator, Sequence

from ckptio._convert.inspection import FileState, Inspection
from ckptio._convert.safety import is_within
from ckptio._core.errors import quote_list
from ckptio._core.notes import Note, noted
from ckptio._records import plan_json
from ckptio._records.records import Claim, Origin
from ckptio._records.spec import Spec
from ckptio._repo import filenames

# A model is seldom saved again at a quarter of its size, and a head or an adapter is far below that.
_MOST_SHRINKING = 4
_CONFIGS = frozenset(filenames.ENTRY_NAMES) - {filenames.MODULES}
_VOCABULARIES = frozenset(
    ("tokenizer.json", "tekken.json", "vocab.json", "vocab.txt"),
) | {name for name in filenames.VOCABULARY_NAMES if name.endswith(".model")}
# A folder that had any file of a row still needs one of that row.
_NEEDED = (
    ("source-lost-config", _CONFIGS),
    ("source-lost-tokenizer", _VOCABULARIES),
    ("source-lost-tokenizer", frozenset({"tokenizer_config.json"})),
    ("source-lost-tokenizer", frozenset({"preprocessor_config.json", "processor_config.json"})),
    ("source-lost-module", frozenset({filenames.MODULES})),
    ("source-lost-module", frozenset({"scheduler_config.json"})),
)


def _code_for_losing(file: str, state: FileState, files: Sequence[str]) -> str | None:
    """The doubt, if the output needs this old file and gets nothing in its place among its `files`."""
    folder, _, name = file.rpartition("/")
    beside = {each.rpartition("/")[2] for each in files if each.rpartition("/")[0] == folder}
    if filenames.is_weights(file):
        # Weights of a usual name give way to the new ones. Nothing takes the place of a head or a projector.
        parsed = filenames.parse(name)
        is_side = state is FileState.FORMER and not (parsed and parsed.is_conventional)
        # Nor is it a loss where a cast has changed the variant. `_lost_variants` judges the others.
        is_variant = (
            parsed and parsed.is_conventional and parsed.variant and any(map(filenames.is_weights, beside))
        )
        is_lost = is_side or (state is FileState.SPARE and not is_variant)
        return ("source-lost-module" if folder else "source-lost-weights") if is_lost else None
    if name == "merges.txt" and "vocab.json" in beside and "tokenizer.json" not in beside:
        return "source-lost-tokenizer"
    return next((code for code, names in _NEEDED if name in names and names.isdisjoint(beside)), None)


def _variants(paths: Iterable[str]) -> dict[str, tuple[str, str]]:
    """The folder and the variant of each file of weights that has a usual name."""
    names = ((path, filenames.parse(path.rpartition("/")[2])) for path in paths)
    return {path: (path.rpartition("/")[0], n.variant) for path, n in names if n and n.is_conventional}


def _lost_variants(spec: Spec, found: Inspection, left_out: Sequence[str]) -> set[str]:
    """The old files of variants that the source has lost. A lone one may only be changing its name."""
    old = _variants(found.receipts.keys() & found.present.keys())
    still = set(_variants([*spec.files, *left_out]).values())
    staying = {folder for folder, _ in still.intersection(old.values())}
    return {file for file, each in old.items() if each[1] and each[0] in staying and each not in still}


def _lost_files(spec: Spec, found: Inspection, deleted: Sequence[str]) -> Iterator[Note]:
    # The source still has these, and the options or the defaults leave them out.
    left_out = [path for note in spec.notes if note.code == "left-out" for path in note.subjects]
    lost: dict[str, list[str]] = {}
    files, variants = spec.files, _lost_variants(spec, found, left_out)
    for file in deleted:
        state = found.findings[file].state
        code = "source-lost-weights" if file in variants else _code_for_losing(file, state, files)
        if code and not any(is_within(file, path) for path in left_out):
            lost.setdefault(code, []).append(file)
    for code, names in lost.items():
        yield noted(code, f"the source has lost {quote_list(names)}, which {spec.dest} has and needs", names)


def _unreadable(spec: Spec, found: Inspection) -> Iterator[Note]:
    paths = [path for note in spec.notes if note.code == "left-out-unreadable" for path in note.subjects]
    if needed := [path for path in paths if any(is_within(file, path) for file in found.receipts)]:
        text = f"cannot read the source's {quote_list(needed)}, of which {spec.dest} has an older copy"
        yield noted("source-unreadable", text, needed)


def _is_side_file(new: Origin, old: Origin | None, has_shrunk: bool) -> bool:
    """Whether the weights that the output was made from are gone, and these merely lay beside them."""
    if old and not old.files.keys().isdisjoint(new.files):
        return False
    name, old_name = (filenames.parse(next(iter(each.files), "")) if each else None for each in (new, old))
    if name and name.is_conventional:
        is_adapter, was_adapter = (each and each.stem == filenames.ADAPTER_STEM for each in (name, old_name))
        if not old_name or (name.variant, is_adapter) == (old_name.variant, was_adapter):
            return False  # It is the same model in another format, or in other shards.
        if is_adapter and not was_adapter and old_name.is_conventional:
            return True
    elif has_shrunk or (old_name and old_name.is_conventional):
        return True
    return old is not None and not new.files.keys().isdisjoint(old.beside)


def _written_since(new: Origin, old: Origin | None, converted: float) -> list[str]:
    """The files that were written after the output was made. Without a record, its own time has to do."""
    if old is None:
        return [name for name, info in new.files.items() if 0 < converted < info.modified]
    known = old.files
    if all(info == known.get(name) for name, info in new.files.items()):
        return []
    return [
        name
        for name, info in new.files.items()
        if info != known.get(name) or info.modified != known[name].modified
    ]


def _worse_weights(spec: Spec, found: Inspection, claim: Claim) -> Iterator[Note]:
    # What was carried over may be the very file that now passes for the model.
    carried = {
        *(extra.file for extra in spec.extras),
        *(name for each in spec.origins.values() for name in each.files),
    }
    old = {
        file: each
        for file, each in found.receipts.items()
        if filenames.is_weights(file) and file not in carried
    }
    old |= {task.file: found.receipts[task.file] for task in spec.tasks if task.file in found.receipts}
    if {found.stamps[task.file].sources for task in spec.tasks} <= {each.sources for each in old.values()}:
        return  # Only the options have changed.
    has_shrunk = _MOST_SHRINKING * sum(task.nbytes for task in spec.tasks) < sum(
        each.size for each in old.values()
    )
    converted = max((found.present[file].modified for file in old if file in found.present), default=0.0)
    for folder, new in spec.origins.items():
        names, before = list(new.files), claim.origins.get(folder)
        if _is_side_file(new, before, has_shrunk):
            text = f"the source has lost the weights of {spec.dest}, and has only {quote_list(names)}"
            yield noted("source-lost-weights", text, names)
        elif all(info.modified for info in new.files.values()):
            written = _written_since(new, before, converted)
            if written and (stale := [name for name in names if name not in written]):
                text = (
                    f"the source's {quote_list(written)} changed since {spec.dest} was converted and "
                    f"{quote_list(stale)} did not, so an upload may be under way"
                )
                yield noted("upload-in-progress", text, stale)


def guards(spec: Spec, found: Inspection, deleted: Sequence[str], *, is_mirror: bool) -> Iterator[Note]:
    """The doubts about replacing the output. In a mirror, a place belongs to the source that came first."""
    for claim in found.standing[:1]:
        if claim.source == plan_json.hash_of_url(spec.source or ""):
            yield from _worse_weights(spec, found, claim)
        elif claim.source and is_mirror:
            yield noted("other-source", f"{spec.dest} was converted from another source than {spec.source}")
    yield from _lost_files(spec, found, deleted)
    yield from _unreadable(spec, found)
    if found.broken:
        text = f"the source's {quote_list(found.broken)} is not valid JSON, so {spec.dest} would not load"
        yield noted("source-broken-config", text, found.broken)
