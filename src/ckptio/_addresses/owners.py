"""Deciding which one store and host, of all that a call reaches, a set of storage options is for."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from ckptio._addresses.azure_address import account_named_in
from ckptio._addresses.chains import is_url
from ckptio._addresses.options import foreign_names, is_section, only_kind
from ckptio._addresses.parts import KINDS
from ckptio._addresses.services import Assigned, Service, service_of, start_of
from ckptio._core.errors import ArgumentError
from ckptio._core.options import Options
from ckptio._core.shared_options import SharedOptions


def _services(places: Iterable[object], options: Mapping[str, Any]) -> list[Service]:
    """The servers that the places lead to. What is no address, such as an open checkpoint, leads to none."""
    urls = dict.fromkeys(os.fspath(each) for each in places if isinstance(each, str | os.PathLike))
    return [each for each in dict.fromkeys(service_of(url, options) for url in urls) if each.kind]


def _takes(service: Service, options: Mapping[str, Any]) -> bool:
    """Whether nothing in the options shows that they are another's."""
    if service.kind == "az" and (account := account_named_in(options)):
        return account.name == service.host.partition(".")[0]
    return not foreign_names(service.kind, options)


def _owner(options: Mapping[str, Any], first: list[Service], others: list[Service]) -> Service:
    """The one service that the options are for."""
    takers = [each for each in first or others if _takes(each, options)]
    # A `token` or `headers` that the source has no use for may be a slip, and is no less secret for that.
    takers = takers or [each for each in others if each.kind == only_kind(options) and _takes(each, options)]
    if len(takers) > 1 and options.keys() == {"token"}:
        takers = [each for each in takers if each.kind != "s3"]  # S3's token goes with a key.
    # If none takes them, the first is left to say what is wrong with them.
    owner, *rivals = takers or first[:1] or [Service("")]
    if rivals:
        raise ArgumentError(
            f"the storage options could be for {owner} or for {rivals[0]}, and a credential must go to only "
            "one. Give them for one side (--source-option, --dest-option, --a-option, --b-option) or under "
            "a store's scheme (s3.KEY=VALUE), or give each host a run of its own"
        )
    return owner


def _with_owners(
    options: Mapping[str, Any], first: Sequence[object], others: Sequence[object]
) -> Iterator[tuple[Service | None, Mapping[str, Any]]]:
    """The options that stand under each scheme are a set of their own, and the rest are another."""
    sections = {name: value for name, value in options.items() if is_section(name, value)}
    if rest := {name: value for name, value in options.items() if name not in sections}:
        yield _owner(rest, _services(first, rest), _services(others, rest)), rest
    for name, section in sections.items():
        kind, named = KINDS.get(name, name), {name: section}
        own = [[each for each in _services(rank, named) if each.kind == kind] for rank in (first, others)]
        if any(own):
            yield _owner(section, own[0] or own[1], own[1]), named
        elif name not in KINDS:
            yield None, named


def assign(
    options: Mapping[str, Any] | None,
    first: Sequence[object],
    others: Sequence[object] = (),
    across: tuple[Sequence[object], Sequence[object]] = ((), ()),
) -> Assigned:
    """The options, tied to one of the `first` places, or to one of the `others` if only that can be meant.

    Those that were given for a whole command may also be for the places `across`, on its other side.
    """
    if isinstance(options, Assigned):
        if options.filesystem and options.starts is None:
            options = copy(options)
            options.starts = {
                start_of(os.fspath(each)) for each in first if isinstance(each, str | os.PathLike)
            }
        return options
    result, own = Assigned(), options or {}
    sets: list[tuple[Service | None, Mapping[str, Any]]] = []
    if isinstance(options, SharedOptions):
        own, kinds = options.own, {each.kind for each in _services(first, options)}
        # The two sides of a diff were both named, and share the options if they are stores of one kind.
        rivals = [url for url in options.beside if service_of(url, options).kind not in kinds]
        sets += _with_owners(options.shared, [*first, *across[0], *rivals], [*others, *across[1]])
    for owner, each in (*sets, *_with_owners(own, first, others)):
        result.setdefault(owner, []).append(each)
    return result


def with_scheme(place: Any, options: Mapping[str, Any] | None) -> Any:
    """A bare path on the options' filesystem as a URL, so that nothing takes it for a local one."""
    if not (isinstance(options, Assigned) and options.filesystem and isinstance(place, str | os.PathLike)):
        return place
    if is_url(path := os.fspath(place)) or not options.filesystem_of(path):
        return path
    fs = options.filesystem()
    return fs.unstrip_protocol(fs._strip_protocol(path)) + "/" * path.endswith("/")


def check_reaches_workers(options: Mapping[str, Any] | None) -> None:
    if isinstance(options, Assigned) and options.filesystem:
        options.filesystem.check_travels()


def takes(url: str, options: Mapping[str, Any] | None) -> bool:
    """Whether the place is on a server that the options may be for."""
    if isinstance(options, Assigned) and options.filesystem:
        return False
    return any(_takes(service, options or {}) for service in _services([url], options or {}))


def assigned(
    options: Options,
    sources: Sequence[object],
    dests: Sequence[object],
    inputs: Sequence[object] = (),
    outputs: Sequence[object] = (),
) -> Options:
    """A conversion's options, with the storage options of each side tied to their owner.

    `inputs` and `outputs` are what it reads and writes besides.
    """
    inputs = [*inputs, options.adapter, options.files_from]
    return replace(
        options,
        source_options=assign(options.source_options, sources, inputs, (dests, outputs)),
        dest_options=assign(options.dest_options, dests, outputs, (sources, inputs)),
    )
