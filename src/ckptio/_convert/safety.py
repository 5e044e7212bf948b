"""Which files a conversion must not touch, and which ones stand in its way."""

from collections.abc import Iterable
from typing import NamedTuple

from ckptio._convert.spec import Family, Spec
from ckptio._model.errors import PlanError
from ckptio._model.nodes import Node, sources
from ckptio._repo import filenames
from ckptio._storage.store import File, Location


def source_locations(nodes: list[Node]) -> list[Location]:
    return [source.location for source in sources(nodes) if isinstance(source, File)]


def identities(locations: Iterable[Location]) -> set[str]:
    return {identity for location in locations for identity in location.identities()}


def protect(protected: Iterable[Location], touched: Iterable[Location]) -> None:
    untouchable = identities(protected)
    for location in touched:
        if location.identities() & untouchable:
            raise PlanError(
                f"this would change or delete {location.url}, which is one of the source's files: "
                "choose another destination"
            )


def is_same_family(family: Family, name: str) -> bool:
    parsed = filenames.parse(name)
    return parsed is not None and parsed.family == (family.stem, family.variant, family.extension)


class InTheWay(NamedTuple):
    stale: list[str]
    """Files that would shadow or be mistaken for the new ones, and that `overwrite` deletes."""
    others: list[str]
    """Other weights, which it leaves alone."""


def in_the_way(spec: Spec, present: Iterable[str]) -> InTheWay:
    found, planned = InTheWay([], []), set(spec.files)
    families = {family.folder: family for family in spec.families}
    for path in sorted(set(present) - planned):
        folder, _, name = path.rpartition("/")
        family, parsed = families.get(folder), filenames.weights_among([name]).get(name)
        if family is None:
            continue
        if is_same_family(family, name):
            found.stale.append(path)
        elif family.beside_source:
            continue
        elif path == filenames.PIPELINE_INDEX:
            found.stale.append(path)
        elif parsed and not parsed.may_be_data:
            same_role = (parsed.stem == filenames.ADAPTER_STEM) == (family.stem == filenames.ADAPTER_STEM)
            rival = parsed.is_conventional and same_role and parsed.variant in ("", family.variant)
            (found.stale if rival else found.others).append(path)
    return found
