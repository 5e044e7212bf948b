"""Verifying every repo under a prefix."""

from collections.abc import Callable, Iterator

from ckptio._bulk import search
from ckptio._bulk.search import Sorted
from ckptio._bulk.survey import Survey, join, surveyed
from ckptio._convert.verify import Verification, verify_carried, verify_one
from ckptio._core.errors import Error, NotFoundError
from ckptio._core.workers import CONNECTIONS
from ckptio._records.spec import CARRIED_CLAIM
from ckptio._repo import filenames
from ckptio._repo.filenames import PIPELINE_INDEX, STATE_FOLDER
from ckptio._repo.folder import StoredFolder
from ckptio._repo.folder_map import FolderMap, Kind
from ckptio._storage.store import Listing, Location


def _may_be_prefix(location: Location) -> bool:
    """Whether to search the place. A file needs no search, and nor does a usual repo."""
    is_named_as_file = filenames.parse(location.name) or location.name.lower().endswith(".json")
    if is_named_as_file and not location.store.is_folder(location.path):
        return False
    if not (folder := StoredFolder(location)).is_listed() or folder.listing is None:
        return False
    found = folder.classify(None)
    if not found.is_standard:
        return True
    # A bulk run that wrote this repo may have written others inside it.
    is_ours = found.kind is Kind.MODEL and STATE_FOLDER in found.listing.folders
    has_folders = any(not name.startswith(".") for name in found.listing.folders)
    return has_folders and (is_ours or not found.is_described)


def _written(survey: Survey, found: Sorted, jobs: set[str]) -> Iterator[str]:
    """The paths of ckptio's outputs, whatever is left of them. A claim is named after the weights."""
    for folder, names in survey.claimed.items():
        held = found.maps.get(folder, FolderMap(Kind.NONE, Listing()))
        for name in names:
            parsed, path = filenames.parse(name), join(folder, name)
            if name in (PIPELINE_INDEX, CARRIED_CLAIM) or (parsed and parsed.is_conventional):
                yield folder
            elif name in held.listing.files:
                yield folder if folder in jobs and name == held.entry else path
            else:  # It is in shards, or gone.
                yield folder if folder in jobs or (held.entry and survey.files_of(path)) else path


def _together(url: str, repos: list[Verification]) -> Verification:
    def gathered(field: str) -> list[str]:
        texts = ((repo.url, text) for repo in repos for text in getattr(repo, field))
        return [text if own in text else f"{own}: {text}" for own, text in texts]

    lists = {field: gathered(field) for field in ("problems", "unchecked", "doubts", "errors")}
    refused = sorted({name for repo in repos for name in repo.refused_imports})
    return Verification(url, repos=repos, refused_imports=refused, **lists)


def audit(typed: str, root: Location, again: Callable[[], Location], deep: bool) -> Verification | None:
    """Check each repo under `root`, which `again` gives in a new store. None if it is one checkpoint."""
    if not _may_be_prefix(root):
        return None
    survey = surveyed(typed, root)
    found = search.sort_out(survey)
    jobs, top = {path for path, _ in found.paths}, found.maps[""]
    lacking = search.lacking_weights(survey, found, found.weightless)
    paths = sorted({*jobs, *_written(survey, found, jobs), *lacking, *found.odd})
    carried = {folder for folder, names in survey.claimed.items() if names == [CARRIED_CLAIM]} - jobs
    has_below = any(path and ("/" in path or path in found.maps or path in survey.claimed) for path in paths)
    opens_as_one = "" in jobs or (top.entry and top.listing.files.keys() >= set(paths))
    if not (has_below or carried) and (opens_as_one or len(paths) < 2):
        return None

    def check(prefix: Location, path: str) -> Verification:
        if path in found.odd:
            url = f"{root.url.rstrip('/')}/{path}"
            return Verification(url, unchecked=[f"{url} has a path that is not a plain one: rename it"])
        location = prefix / path
        try:
            return (verify_carried if path in carried else verify_one)(location, deep)
        except NotFoundError as error:
            return Verification(location.url, problems=[str(error)])
        except Error as error:
            return Verification(location.url, errors=[str(error)])

    # A deep check fills the connections and its share of memory by itself.
    return _together(root.url, survey.visit(check, paths, again, 1 if deep else CONNECTIONS))
