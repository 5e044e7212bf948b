"""The folders of tokenizers and processors that lie beside a job, as MLflow saves them."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence, Set
from dataclasses import replace
from itertools import islice
from typing import Any

from ckptio._bulk.survey import ancestors, is_within
from ckptio._records.report import JobAction, Report
from ckptio._repo import filenames
from ckptio._repo.filenames import ADAPTER_CONFIG, CONFIG, NATIVE_CONFIG
from ckptio._repo.folder_map import FolderMap
from ckptio._storage.store import is_relative

_FILES = filenames.VOCABULARY_NAMES | {
    *("tekken.json", filenames.CHAT_TEMPLATE),
    *(f"{kind}processor_config.json" for kind in ("", "pre", "video_pre")),
}
_USUAL_PATH = re.compile(r"(.*/)?(tokenizer|(\w+_)?processor|feature_extractor)(_\d+)?")
_LIKELY_PATH = re.compile(r"(.*/)?(components/|[^/]*(tok|vocab|process|extractor))[^/]*", re.IGNORECASE)
_GRAVEST_FIRST: tuple[JobAction, ...] = ("refuse", "update", "write", "keep")


def _holds_tokenizer(folder: str, names: Set[str]) -> bool:
    """Its name must say so too, since a repo whose weights are lost or still to come has the same files."""
    has_config = not names.isdisjoint((CONFIG, ADAPTER_CONFIG, NATIVE_CONFIG))
    pattern = _USUAL_PATH if has_config else _LIKELY_PATH
    return not names.isdisjoint(_FILES) and pattern.fullmatch(folder) is not None and is_relative(folder)


def tokenizer_folders(maps: Mapping[str, FolderMap]) -> list[str]:
    return [folder for folder, each in maps.items() if _holds_tokenizer(folder, each.listing.files.keys())]


def by_job(folders: Iterable[str], jobs: Sequence[tuple[str, str]]) -> dict[str, list[str]]:
    """Each folder that is in no job goes with the jobs next to it, or else next to its parent."""
    taken, homes = {path for job in jobs for path in job}, {path.rpartition("/")[0] for path, _ in jobs}
    found: dict[str, list[str]] = {}
    for folder in folders:
        home = next((top for top, _ in islice(ancestors(folder), 2) if top in homes), None)
        if home is not None and not is_within(folder, taken):
            taken.add(folder)
            found.setdefault(home, []).append(folder)
    return {path: found[home] for path, _ in jobs if (home := path.rpartition("/")[0]) in found}


def with_folder(job: Report, folder: Report, way: str) -> Report:
    """A job's report, with that of a folder beside it. `way` leads there from the job's destination."""

    def reached(paths: Iterable[str]) -> list[str]:
        return [posixpath.join(way, path) for path in paths]

    fields: dict[str, Any] = {
        "status": job.status if folder.status == "skipped" else folder.status,
        "action": next((each for each in _GRAVEST_FIRST if each in (job.action, folder.action)), None),
        "error": folder.error and f"could not carry over {way}: {folder.error}",
        "error_type": folder.error_type,
        "bytes": job.bytes + folder.bytes,
        "files": [*job.files, *folder.files],
        "copied": [*job.copied, *reached(folder.copied)],
        "notes": [
            *job.notes,
            *(replace(note, subjects=tuple(reached(note.subjects))) for note in folder.notes),
        ],
    }
    if job.would_write is not None:
        fields["would_write"] = job.would_write + (folder.would_write or 0)
        fields["would_delete"] = [*(job.would_delete or ()), *reached(folder.would_delete or ())]
    return replace(job, **fields)
