"""The zip container, which `torch.save` and TorchScript write."""

from collections.abc import Iterator, Sequence

from ckptio._archives import zip_records as records
from ckptio._archives.zip_reader import Archive, Member, NoDirectory, data_offsets, refuse_unclaimed
from ckptio._archives.zip_records import LOCAL, OVERFLOW
from ckptio._core.blobs import Source
from ckptio._core.dtypes import UINT8
from ckptio._core.errors import Error, FormatError, UnsupportedError, quote_list
from ckptio._core.limits import Limits
from ckptio._core.nodes import Deferred, Node, Stored
from ckptio._core.sizes import KIB
from ckptio._formats.pickle.machine import Loaded, Machine
from ckptio._formats.pickle.stream import PickleStream
from ckptio._formats.torch.inner import defer_member
from ckptio._formats.torch.storages import Place, Saved, is_storage, sizes_by_key

_PICKLE = "data.pkl"
_SMALL_RECORDS_BYTES = 16 * KIB


def load(source: Source, limits: Limits) -> Saved:
    machine = Machine(limits, source)
    try:
        archive = Archive(source, limits)
    except NoDirectory as error:
        raise _cut_short(source, machine) or error from None
    prefix = _prefix(archive)
    loaded = _load(archive, prefix + _PICKLE, machine)
    big_endian, members = is_big_endian(archive, prefix), _storages(archive, prefix)
    places = places_of(archive, prefix, members)
    is_script = prefix + "constants.pkl" in archive.members
    constants = _load_constants(archive, prefix, machine) if is_script else None
    keys = (each.id[2] for each in loaded.references if is_storage(each.id))
    claimed = {f"{prefix}data/{key}" for key in keys if type(key) is str}
    claimed.update([prefix + _PICKLE, prefix + "constants.pkl"])
    others = sorted(archive.members.keys() - claimed)
    refuse_unclaimed(_unclaimed(archive, prefix, others, is_script))
    # A loader may take another for the main pickle: PyTorch's ignores case, and goes by the first member.
    for name in others:
        if name.lower().endswith(".pkl"):
            defer_member(source, archive.members[name])
    return Saved(loaded.value, machine, places, members, big_endian, constants, archive.checksums)


def _unclaimed(archive: Archive, prefix: str, others: list[str], is_script: bool) -> Iterator[Member]:
    """The storages that the pickle does not use, and constants whose own pickle is gone."""
    folders = (f"{prefix}data",) if is_script else (f"{prefix}data", f"{prefix}constants")
    for name in others:
        folder, _, key = name.rpartition("/")
        if folder in folders and key.isdigit():
            yield archive.members[name]


def _prefix(archive: Archive) -> str:
    """The folder that holds the members. It is named after the file that was first written."""
    found = [
        name for name in archive.members if name.endswith(_PICKLE) and f"/{name}".endswith(f"/{_PICKLE}")
    ]
    if not found:
        raise UnsupportedError(
            f"this zip is not a PyTorch checkpoint or an npz file: it has no {_PICKLE}, and holds "
            f"{quote_list(list(archive.members)) or 'nothing'}. If a checkpoint is among them, unzip it first"
        )
    depth = min(name.count("/") for name in found)
    outermost = [name for name in found if name.count("/") == depth]
    if len(outermost) > 1:
        raise UnsupportedError(
            f"this zip holds several checkpoints ({quote_list(outermost)}). Zip each on its own"
        )
    return outermost[0].removesuffix(_PICKLE)


def _load(archive: Archive, name: str, machine: Machine) -> Loaded:
    """Read the pickle in the member of this name."""
    member = archive.members[name]
    machine.limits.check("max_pickle_bytes", max(member.size, member.length), "the size of the pickle")
    if member.stop + KIB > len(archive.source.head()):
        # The records that say how to read the storages come right after the pickle.
        stop = member.header + member.length + _SMALL_RECORDS_BYTES
        archive.hold(member.header, min(stop, archive.source.size))
    return machine.load(archive.read(member))


def _load_constants(archive: Archive, prefix: str, machine: Machine) -> object:
    """Read TorchScript's second pickle. Its storages have keys of their own, so they are renamed."""
    loaded = _load(archive, prefix + "constants.pkl", machine)
    for reference in loaded.references:
        match reference.id:
            case (tag, kind, str(key), location, count) if len(key) < 100:
                reference.id = (tag, kind, f"/{key}", location, count)
    return loaded.value


def _small_record(archive: Archive, name: str, default: bytes) -> bytes:
    """A member's short text: `default` if it is missing, and empty if it is too long."""
    member = archive.members.get(name)
    if member is None:
        return default
    return archive.read(member).strip() if max(member.size, member.length) <= 64 else b""


def is_big_endian(archive: Archive, prefix: str) -> bool:
    order = _small_record(archive, prefix + "byteorder", b"little")
    if order not in (b"little", b"big"):
        raise FormatError(f"the zip is damaged: it gives its byte order as {order!r}")
    return order == b"big"


def _storages(archive: Archive, prefix: str) -> dict[str, Member]:
    """The members that hold storages, by key."""
    data, constants = prefix + "data/", prefix + "constants/"
    members = {name[len(data) :]: member for name, member in archive.members.items() if name.startswith(data)}
    if prefix + "constants.pkl" in archive.members:
        for name, member in archive.members.items():
            if name.startswith(constants):
                members[name[len(constants) - 1 :]] = member
    return members


def places_of(archive: Archive, prefix: str, members: dict[str, Member]) -> dict[str, Place]:
    """Where the bytes of each of these members are, under the same keys."""
    source = archive.source
    if (places := _computed_places(archive, prefix, members)) is not None:
        return places
    if source.remote and source.size > len(source.head()):
        return {key: (_deferred(source, member), 0, member.size) for key, member in members.items()}
    offsets = data_offsets(source, list(members.values()))
    return {
        key: (*member.place(source, offset), member.size)
        for (key, member), offset in zip(members.items(), offsets)
    }


def _computed_places(archive: Archive, prefix: str, members: dict[str, Member]) -> dict[str, Place] | None:
    """The storages of a zip that PyTorch laid out, found with no request; None for any other zip.

    An offset follows both from the member's own header, by PyTorch's padding rule, and from the start
    of the next member. One member can agree with itself by chance, so all must, and the padding must show.
    """
    source = archive.source
    head = source.head()
    extra = head[LOCAL.size + len(records.local_name(head)) : records.data_start(head)]
    if not extra.startswith(records.PADDING_MAGIC):
        return None
    setting = _small_record(archive, prefix + ".storage_alignment", b"%d" % records.ALIGNMENT)
    if not setting.isdigit() or not int(setting):
        return None
    alignment, fixed = int(setting), LOCAL.size + 4
    places: dict[str, Place] = {}
    for key, member in members.items():
        size, start, descriptor = member.size, member.header + fixed + member.name_length, 16
        if size >= OVERFLOW or member.header >= OVERFLOW:
            start, descriptor = start + 4 + 8 * len(records.wide_fields(size, member.header)), 24
        start += -start % alignment
        if (
            member.method
            or start + size + (descriptor if member.flags & records.HAS_DESCRIPTOR else 0) != member.stop
        ):
            return None
        places[key] = source, start, size
    return places


def _deferred(source: Source, member: Member) -> Deferred:
    args = (member.name, member.header, member.stop, member.length, member.size, member.method)
    return Deferred(UINT8, (member.size,), "torch", source, args)


def locate(nodes: Sequence[Deferred]) -> list[Node]:
    """Find the storages of a zip that another program wrote, from their local headers."""
    source = nodes[0].source
    members = [Member(str(node.args[0]), *map(int, node.args[1:])) for node in nodes]
    return [
        Stored(node.dtype, node.shape, *member.place(source, offset))
        for node, member, offset in zip(nodes, members, data_offsets(source, members))
    ]


def _cut_short(source: Source, machine: Machine) -> FormatError | None:
    """The error for a zip with no end, with the size that its pickle, which comes first, calls for."""
    head = source.head()
    start = records.data_start(head)
    if start is None or not records.local_name(head).endswith(_PICKLE.encode()):
        return None
    stream = PickleStream(source, machine, start)
    try:
        sizes = sizes_by_key([reference.id for reference in stream.pickle().references])
    except Error:
        return None
    least = stream.position + sum(sizes.values()) + len(sizes) * records.ALIGNMENT
    if least <= source.size:
        return None
    return FormatError(
        f"the file is cut short: its header describes over {least:,} bytes but it has {source.size:,}. "
        "Download or copy it again"
    )
