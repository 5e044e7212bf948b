"""Lists a model split over files named `<stem>-00001-of-0000N.gguf`."""

import re

from ckptio._core.blobs import Folder
from ckptio._core.errors import FormatError, error_prefix, quote, quote_list
from ckptio._core.limits import Limits
from ckptio._formats.base import Contents, Metadata
from ckptio._formats.gguf import spec
from ckptio._formats.gguf.reader import read_file

_PART = re.compile(r"(.*)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)
_REMEDY = "Download all the parts again from one place"


def _part_names(folder: Folder) -> list[str]:
    """The names that the parts must have, if all the GGUF files in the folder belong to one set."""
    present = [name for name in folder.names or () if name.lower().endswith(".gguf") and "/" not in name]
    sets = {match.groups() if (match := _PART.fullmatch(name)) else None for name in present}
    if len(sets) != 1 or (found := sets.pop()) is None:
        return []
    stem, count, extension = found
    names = [f"{stem}-{number:05}-of-{count}{extension}" for number in range(1, int(count) + 1)]
    if missing := sorted(set(names).difference(present)):
        raise FormatError(
            f"this GGUF model has {len(names):,} parts, but the folder lacks {quote_list(missing)}. "
            "Download the rest, or name one part to open it alone"
        )
    return names


def read_split(folder: Folder, limits: Limits) -> Contents | None:
    names = _part_names(folder)
    if not names:
        return None

    def read_part(number: int) -> Contents:
        source = folder.find(names[number])
        assert source is not None  # It is in the listing.
        with error_prefix(source.url):
            part = read_file(source, limits)
            for key, expected in (spec.SPLIT_NUMBER, number), (spec.SPLIT_COUNT, len(names)):
                if part.metadata.values.get(key, expected) != expected:
                    raise FormatError(f"its {key} is not {expected}, as its name implies. {_REMEDY}")
        return part

    parts = folder.map(read_part, range(len(names)))
    total = sum(len(part.tensors) + len(part.skipped) for part in parts)
    limits.check("max_tensors", total, "the number of tensors")
    whole = Contents({}, Metadata({}, "gguf", {}))
    for name, part in zip(names, parts):
        if part.metadata.values.get(spec.SPLIT_TENSORS, total) != total:
            raise FormatError(
                f"the parts hold {total:,} tensors, but {spec.SPLIT_TENSORS} in {quote(name)} gives another "
                f"number. {_REMEDY}"
            )
        _merge(whole, part, name)
    return whole


def _merge(whole: Contents, part: Contents, file: str) -> None:
    """Add a part's tensors to the whole, with any metadata that no earlier part had."""
    for name in (*part.tensors, *part.skipped):
        if name in whole.tensors or name in whole.skipped:
            raise FormatError(f"tensor {quote(name)} is in {quote(file)} and in an earlier part. {_REMEDY}")
    whole.tensors.update(part.tensors)
    whole.skipped.update(part.skipped)
    for key, value in part.metadata.values.items():
        if key not in spec.SPLIT_KEYS and key not in whole.metadata.values:
            whole.metadata.values[key] = value
            whole.metadata.types[key] = part.metadata.types[key]
