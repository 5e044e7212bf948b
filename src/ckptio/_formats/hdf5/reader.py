"""A file's tensors and metadata, from the graph of its groups and datasets."""

from collections.abc import Iterator
from typing import Any

from ckptio._core.blobs import Source
from ckptio._core.errors import FormatError, quote
from ckptio._core.json import strict
from ckptio._core.limits import Limits
from ckptio._core.nodes import Node
from ckptio._formats.base import Contents, Metadata, check_name_and_rank
from ckptio._formats.hdf5.child import list_objects
from ckptio._formats.hdf5.datasets import node_of
from ckptio._formats.hdf5.messages import (
    Dataset,
    Hdf5Group,
    Object,
    Other,
    UndecodedDataset,
    damaged,
    text_of,
)
from ckptio._formats.hdf5.shards import notes_on_shard
from ckptio._formats.tally import Tally

_MOST_SOFT_LINKS = 16  # as in libhdf5


def _resolved(objects: dict[int, Object], group: int, target: int | bytes) -> int | None:
    """The address that a link in `group` leads to, if any. The root is the first object."""
    if isinstance(target, int):
        return target
    at, steps, hops = group, [target], 0
    while steps and hops <= _MOST_SOFT_LINKS:
        path = steps.pop()
        at = next(iter(objects)) if path.startswith(b"/") else at
        name, _, rest = path.lstrip(b"/").partition(b"/")
        if rest := rest.lstrip(b"/"):
            steps.append(rest)
        if name not in (b"", b"."):
            holder = objects[at]
            link = holder.links.get(name) if isinstance(holder, Hdf5Group) else None
            if link is None:
                return None
            if isinstance(link, int):
                at = link
            else:
                steps.append(link)
                hops += 1
    return None if steps else at


def _paths(objects: dict[int, Object], limits: Limits) -> Iterator[tuple[str, int | None]]:
    """Every path that passes no group twice, with the address that it leads to."""
    count = Tally(limits, "max_file_tensors", "the number of paths in the file")
    length = Tally(limits, "max_header_bytes", "the length of all the paths in the file")
    due: list[tuple[str, int | None, tuple[int, ...]]] = [("", next(iter(objects)), ())]
    while due:
        path, address, above = due.pop()
        yield path, address
        if address is not None and isinstance(group := objects[address], Hdf5Group):
            limits.check("max_depth", len(above), "the nesting of groups")
            count.add(len(group.links))
            above += (address,)
            for name, link in reversed(group.links.items()):
                below = f"{path}/{text_of(name)}" if path else text_of(name)
                length.add(len(below) + (len(link) if isinstance(link, bytes) else 0))
                if (target := _resolved(objects, address, link)) not in above:
                    due.append((below, target, above))


def read(source: Source, base: int, limits: Limits) -> Contents:
    objects = list_objects(source, base, limits)
    nodes: dict[int, Node] = {}
    places: dict[str, tuple[int, int]] = {}
    values: dict[str, Any] = {}
    skipped, described = {}, set()
    for path, address in _paths(objects, limits):
        check_name_and_rank(path, (), limits)
        if path in places or path in skipped:
            raise FormatError(f"two names in the file are both spelled {quote(path)}: rename one")
        if address is None:
            skipped[path] = "it is a soft link that leads to nothing in the file"
            continue
        found = objects[address]
        if isinstance(found, UndecodedDataset):
            skipped[path] = found.reason
            continue
        if address not in described:
            described.add(address)
            values |= {f"{path}@{key}" if path else key: value for key, value in found.attributes.items()}
            if isinstance(found, Other) and found.value is not None:
                values[path] = found.value
            if isinstance(found, Dataset):
                nodes[address] = node_of(path, found, source, base, limits)
        if isinstance(found, Dataset):
            places[path] = found.chunks[0].offset if found.chunks else address, address
    # Chunks that shared their bytes would let a small file take any time to decode.
    if sum(chunk.length for each in objects.values() for chunk in getattr(each, "chunks", ())) > source.size:
        raise damaged("its datasets overlap")
    tensors = {path: nodes[places[path][1]] for path in sorted(places, key=places.__getitem__)}
    return Contents(
        tensors, Metadata(strict(values), "hdf5"), skipped, notes=notes_on_shard(source.url, objects)
    )
