"""Opening one file, or a set of shards through its index."""

from collections import defaultdict
from functools import partial

from ckptio._core.errors import (
    FormatError,
    NotFoundError,
    SourceChangedError,
    error_prefix,
    quote,
    quote_list,
)
from ckptio._core.limits import Limits
from ckptio._core.notes import noted
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._formats import registry
from ckptio._formats.base import Contents, Format, Metadata
from ckptio._repo import filenames
from ckptio._repo.config import read_json
from ckptio._repo.inputs import WeightFiles
from ckptio._storage.store import File


class MissingShard(FormatError):
    pass


def is_json(file: File) -> bool:
    head = file.head()[:64]
    # Weights may start with a brace too, as part of a length whose high bytes are zero.
    looks_like = head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"{") and b"\0" not in head
    explained = not head or head.startswith((b"<", b"version "))  # as an empty file, a page or a pointer
    return looks_like or (file.path.lower().endswith(".json") and not explained)


def open_file(file: File, format: str | None) -> WeightFiles:
    """Open one file of weights, or the set that an index names."""
    location, limits = file.location, file.limits
    if is_json(file):
        files, found, contents = _open_set(file, format, limits)
    else:
        files = []
        found, single = registry.read(file, format, limits)
        contents = [single]
    files += [data for each in contents for data in each.data_files if isinstance(data, File)]
    whole = contents[0] if len(contents) == 1 else merge([("", each) for each in contents], limits)
    return WeightFiles(location.parent, [file, *files], filenames.parse(location.name), found.name, whole)


def open_numbered(index: File, names: list[str], format: str | None) -> WeightFiles:
    """Open a whole set of shards, in place of the other set that the index beside them names."""
    files = list(map(index.sibling, names))
    read = partial(registry.read, format=format, limits=index.limits)
    results = parallel_map(read, files, HEADER_THREADS if index.remote else 1)
    whole = merge([("", contents) for _, contents in results], index.limits)
    if len(whole.tensors) < sum(len(contents.tensors) for _, contents in results):
        raise FormatError(f"{index.url} names none of the shards beside it, and two of those share a tensor")
    text = f"{index.url} names only shards that are not there, so {quote_list(names)} were taken"
    whole.notes = [noted("stale-index", text, names)]
    name = filenames.parse(index.location.name)
    return WeightFiles(index.location.parent, [index, *files], name, results[0][0].name, whole)


def shards_of(index: File) -> list[str]:
    return list(_weight_map(index))


def _weight_map(index: File) -> dict[str, set[str]]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise FormatError("this JSON file is not an index of shards: it has no weight_map with entries")
    index.limits.check("max_tensors", len(weight_map), "the number of tensors")
    names = defaultdict(set)
    for name, given in weight_map.items():
        for shard in (
            given if isinstance(given, list) and given else [given]
        ):  # Keras lists several for a group.
            if not isinstance(shard, str):
                raise FormatError(f"the weight_map gives no file name for {quote_list([name])}")
            names[shard.removeprefix("./")].add(name)
    return dict(sorted(names.items()))


def _open_set(index: File, format: str | None, limits: Limits) -> tuple[list[File], Format, list[Contents]]:
    with error_prefix(index.url):
        expected = _weight_map(index)
        files = {shard: index.sibling(shard) for shard in expected}

    def read(shard: str) -> tuple[Format, Contents]:
        try:
            files[shard].head()
        except (NotFoundError, SourceChangedError):
            raise MissingShard(
                f"{index.url} names the shard {quote_list([shard])}, which is missing. Download or copy it "
                "too"
            ) from None
        found, contents = registry.read(files[shard], format, limits)
        listed = found.indexed_names(expected[shard], contents)
        held = contents.tensors.keys() | contents.skipped.keys()
        if absent := sorted(listed - held):
            raise FormatError(
                f"{index.url} puts {quote_list(absent)} in the shard {quote_list([shard])}, which lacks them"
            )
        contents.notes = []  # a shard may say that it is only a part, but here is the whole
        for name in sorted(held - listed):
            contents.tensors.pop(name, None)
            contents.skipped.pop(name, None)
            if not any(name in names for names in expected.values()):
                contents.skipped[name] = f"the shard {quote(shard)} holds it, but the index does not list it"
            elif not contents.notes:
                text = (
                    f"the shard {quote(shard)} holds a second {quote(name)}, which {index.url} puts "
                    "elsewhere. The index was followed, but transformers takes whichever it loads last"
                )
                contents.notes = [noted("ambiguous-source", text, [name], "remove one of the two")]
        return found, contents

    results = parallel_map(read, expected, HEADER_THREADS if index.remote else 1)
    return list(files.values()), results[0][0], [contents for _, contents in results]


def merge(parts: list[tuple[str, Contents]], limits: Limits) -> Contents:
    """Several files' contents, each under a prefix. The first to give a metadata key wins."""
    limits.check("max_tensors", sum(len(each.tensors) for _, each in parts), "the number of tensors")
    merged = Contents({}, Metadata({}, parts[0][1].metadata.format, {}))
    merged.notes = [note for _, each in parts for note in each.notes]
    merged.containers, listers = parts[0][1].containers, [each.checksums for _, each in parts]
    merged.checksums = lambda: [checksum for listed in listers for checksum in listed()]
    for prefix, each in parts:
        named = {prefix + name: node for name, node in each.tensors.items()} if prefix else each.tensors
        merged.tensors.update(named)
        merged.skipped.update({prefix + name: reason for name, reason in each.skipped.items()})
        for key, value in each.metadata.values.items():
            if key not in merged.metadata.values:
                merged.metadata.values[key] = value
                if key in each.metadata.types:
                    merged.metadata.types[key] = each.metadata.types[key]
    return merged
