"""Keeping a conversion from changing or deleting its own sources."""

from collections.abc import Iterable, Sequence

from ckptio._core.errors import PlanError
from ckptio._core.nodes import Node, sources
from ckptio._records.spec import Spec
from ckptio._storage.store import File, Location


def source_locations(nodes: list[Node]) -> list[Location]:
    return [source.location for source in sources(nodes) if isinstance(source, File)]


def identities(locations: Iterable[Location]) -> set[str]:
    return {identity for location in locations for identity in location.identities()}


def is_within(file: str, path: str) -> bool:
    """Whether the file is at this path or below it. Everything is below the empty path."""
    return not path or f"{file}/".startswith(f"{path.removesuffix('/')}/")


def changing_an_input(url: str) -> PlanError:
    return PlanError(
        f"this would change or delete {url}, which is one of the source's files: choose another destination"
    )


def protect(protected: Iterable[Location], touched: Iterable[Location]) -> None:
    untouchable = identities(protected)
    for location in touched:
        if location.identities() & untouchable:
            raise changing_an_input(location.url)


def protect_from_plan(protected: Sequence[Location], spec: Spec, folder: Location) -> None:
    """Refuse a plan that writes a protected file, or that would have to delete one as an older shard."""
    older = [
        family.path(each.name) for family in spec.families for each in protected if family.includes(each.name)
    ]
    protect(protected, [folder / file for file in (*spec.files, *older)])
