"""Checking a source's own CRCs as its bytes pass, so that a conversion does not hide its damage."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from ckptio._core.blobs import Source
from ckptio._core.errors import crc_failure, quote_list
from ckptio._core.nodes import Stored, byte_range, leaves, source_of
from ckptio._core.notes import Note, noted
from ckptio._core.sizes import MIB, format_size
from ckptio._core.workers import HEADER_THREADS, parallel_map
from ckptio._records import checksums
from ckptio._records.records import Receipt
from ckptio._records.spec import Crc, Spec, Task
from ckptio._stream.crcs import CrcRun, Crcs

# A slice of a tensor leaves the rest of its bytes unread. Reading more gaps than this costs too many
# requests.
_MOST_GAPS = 64


def crcs_by_shard(tasks: Sequence[Task]) -> dict[str, tuple[Crc, ...]]:
    wanted: defaultdict[tuple[str, Source], list[Stored]] = defaultdict(list)
    for task in tasks:
        for entry in task.entries:
            for leaf in [entry.node] if type(entry.node) is Stored else leaves(entry.node):
                source = source_of(leaf)
                if source and source.checksums_of and isinstance(leaf, Stored) and leaf.count:
                    wanted[task.file, source].append(leaf)
    threads = HEADER_THREADS if any(source.remote for _, source in wanted) else 1
    found = parallel_map(lambda key: key[1].checksums_of(wanted[key]), wanted, threads)  # type: ignore[misc]
    users = Counter(each.node for listed in found for each in listed) if len(tasks) > 1 else Counter()
    crcs: defaultdict[str, list[Crc]] = defaultdict(list)
    for (file, _), listed in zip(wanted, found):
        crcs[file] += (Crc(label, node, crc, users[node] > 1, kind) for label, node, crc, kind in listed)
    return {file: tuple(each) for file, each in crcs.items() if each}


def watching(crcs: Sequence[Crc]) -> Crcs | None:
    return Crcs([(crc.node, crc.algorithm) for crc in crcs]) if crcs else None


def _gaps(node: Stored, runs: Sequence[CrcRun], seen: int) -> list[Stored]:
    """What is left to read, unless that is more than what has been read."""
    starts, stops = [0, *(run[1] for run in runs)], [*(run[0] for run in runs), node.nbytes]
    gaps = [byte_range(node.blob, node.offset + a, b - a) for a, b in zip(starts, stops) if a < b]
    if not runs or node.nbytes - seen > max(MIB, seen):
        return []
    return gaps if len(gaps) <= _MOST_GAPS else [node]


def _is_checked(crc: Crc, runs: Sequence[CrcRun]) -> bool:
    if len(runs) != 1 or runs[0][:2] != (0, crc.node.shape[0]):
        return False
    if runs[0][2] != crc.crc32:
        source = source_of(crc.node)
        raise crc_failure(source.url if source else "the source", crc.label)
    return True


def check(crcs: Sequence[Crc], seen: Crcs | None, memory: int) -> dict[int, list[CrcRun]]:
    """Raises if a CRC fails. Returns what was seen of the bytes that other shards have the rest of."""
    if seen is None:
        return {}
    left = {n: runs for n, crc in enumerate(crcs) if not _is_checked(crc, runs := seen.runs(n))}
    own = [number for number in left if not crcs[number].is_shared]
    if gaps := [gap for number in own for gap in _gaps(crcs[number].node, left[number], seen.nbytes[number])]:
        for _ in checksums.data_of(gaps, memory, seen):
            pass
        for number in own:
            _is_checked(crcs[number], seen.runs(number))
    return {n: runs for n, runs in left.items() if crcs[n].is_shared and 0 < len(runs) <= _MOST_GAPS}


def check_shared(spec: Spec, receipts: Mapping[str, Receipt], memory: int) -> None:
    """Put together what the shards saw, where several read from one storage."""
    runs: defaultdict[Crc, list[CrcRun]] = defaultdict(list)
    for file, receipt in receipts.items():
        crcs = spec.crcs.get(file, ())
        for number, seen in receipt.source_crcs.items():
            if number < len(crcs):
                runs[replace(crcs[number], is_shared=False)] += seen
    if together := watching(list(runs)):
        for number, seen in enumerate(runs.values()):
            for run in sorted(seen):
                together.add(number, run)
        check(list(runs), together, memory)


def unchecked_copies(spec: Spec, receipts: Mapping[str, Receipt]) -> Iterator[Note]:
    copies = [copy for file, receipt in receipts.items() if file in spec.crcs for copy in receipt.copied]
    checked = {
        source.url for file in spec.crcs if copies for c in spec.crcs[file] if (source := source_of(c.node))
    }
    if copies := [copy for copy in copies if copy.source in checked]:
        size, urls = sum(copy.length for copy in copies), sorted({copy.source for copy in copies})
        text = (
            f"the store copied {format_size(size)} of {quote_list(urls, 2)} by itself, so that was not "
            "checked against the source's CRCs"
        )
        yield noted("crcs-unchecked", text, urls, "--no-server-copy checks them")
