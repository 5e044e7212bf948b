"""Keeping each output file within what its format allows, and what `open` accepts under the same limits."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import msgspec

from ckptio._core.errors import Error, LimitError, PlanError
from ckptio._core.limits import DEFAULT_LIMITS, Limits
from ckptio._formats.base import Entry, HeaderTooLarge, Metadata, Shard, Writer

# A header that is estimated below this passes every default limit, so it need not be built to be measured.
_SURELY_FITS = 64_000_000


def _generous_size(shard: Shard) -> int:
    """More than the header takes in any format. JSON may spell one character in twelve bytes."""
    size = 8 * len(msgspec.json.encode(shard.metadata))
    for entry in shard.entries:
        name_size = len(entry.name) * (6 if entry.name.isascii() else 12)
        # A table's footer also describes each group of rows, and so grows with the data.
        size += 128 + name_size + 32 * len(entry.node.shape) + entry.node.nbytes // 256
    return size


def _check(writer: Writer, shard: Shard, limits: Limits) -> None:
    limits.check("max_file_tensors", len(shard.entries), "the number of tensors")
    if limits != DEFAULT_LIMITS or _generous_size(shard) > _SURELY_FITS:
        writer.check_header(shard, limits)


def _refusal(error: Error, writer: Writer, shard: Shard) -> Error:
    message = f"the output could not be opened again: {error}"
    if writer.sharded and len(shard.entries) > 1:
        message += ". Or write to a folder, where it is cut into shards"
    return LimitError(message) if isinstance(error, LimitError) else PlanError(message)


def _halved_to_fit(writer: Writer, shard: Shard, limits: Limits, may_cut: bool) -> Iterator[Sequence[Entry]]:
    # A raised limit must not change where shards are cut, or it would make finished outputs stale.
    usual = Limits(**{name: min(value, getattr(Limits, name)) for name, value in vars(limits).items()})
    try:
        _check(writer, shard, usual if may_cut and len(shard.entries) > 1 else limits)
    except (LimitError, HeaderTooLarge) as error:
        middle = len(shard.entries) // 2
        if not may_cut or not middle:
            raise _refusal(error, writer, shard) from None
        first = replace(shard, entries=shard.entries[:middle], count=shard.count + 1)
        second = replace(first, entries=shard.entries[middle:], number=shard.number + 1)
        for half in first, second:
            yield from _halved_to_fit(writer, half, limits, may_cut)
    else:
        yield shard.entries


def fit_headers(
    writer: Writer, shards: Sequence[Sequence[Entry]], metadata: Metadata, limits: Limits, *, may_cut: bool
) -> list[tuple[Entry, ...]]:
    """The same shards, except that each whose header is too large is cut further, or refused."""
    total = sum(map(len, shards))
    fitted: list[tuple[Entry, ...]] = []
    for number, entries in enumerate(shards, 1):
        shard = Shard(entries, metadata, number, len(shards), total)
        fitted += map(tuple, _halved_to_fit(writer, shard, limits, may_cut))
    if len(fitted) > 1:
        limits.check("max_tensors", total, "the number of tensors in the output")
    return fitted
