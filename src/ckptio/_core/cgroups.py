"""The cores and the memory that this process may use. In a container, they are less than the host's."""

import math
import mmap
import os
import re
from collections.abc import Iterator
from contextlib import suppress


def _read(*path: str) -> str:
    try:
        with open(os.path.join(*path), "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _unescaped(path: str) -> str:
    """Decode a mount's path, in which the kernel writes a space as its octal code."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), path)


def _cgroups(controller: str, proc: str) -> Iterator[str]:
    """The folders of this process's cgroup and of each visible ancestor, in versions 1 and 2."""
    own = {}
    for controllers, path in re.findall(r"^\d+:([^:\n]*):(.*)$", _read(proc, "cgroup"), re.MULTILINE):
        if not controllers or controller in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = path
    for line in _read(proc, "mountinfo").splitlines():
        mount, _, filesystem = line.partition(" - ")
        kind, options = filesystem.partition(" ")[0], filesystem.rpartition(" ")[2].split(",")
        if kind not in own or (kind == "cgroup" and controller not in options):
            continue
        root, folder = map(_unescaped, mount.split(" ")[3:5])
        yield folder
        # A container often mounts only its own part of the tree, and the path still starts at the host's.
        below = os.path.relpath(own[kind], root).split("/")
        for name in () if below[0] in (".", "..") else below:
            folder = os.path.join(folder, name)
            yield folder


def cores(proc: str = "/proc/self") -> int:
    """How many cores we may use. A quota of one and a half counts as two."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    for folder in _cgroups("cpu", proc):
        text = _read(folder, "cpu.max") or "".join(
            _read(folder, name) for name in ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        )
        # Without a limit, the quota is "max" or -1.
        if match := re.fullmatch(r"([1-9]\d*)\s+([1-9]\d*)\s*", text):
            counts.append(math.ceil(int(match[1]) / int(match[2])))
    return min(counts)


def memory(proc: str = "/proc/self") -> int | None:
    """How many bytes of memory we may use; None where the system does not say."""
    sizes = []
    with suppress(AttributeError, ValueError, OSError):
        sizes.append(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"))
    for folder in _cgroups("memory", proc):
        texts = [_read(folder, name) for name in ("memory.max", "memory.high", "memory.limit_in_bytes")]
        # Version 1 also tells the limit of ancestors that the container cannot see.
        texts += re.findall(r"hierarchical_memory_limit (\d+)", _read(folder, "memory.stat"))
        sizes += [int(text) for text in texts if text.strip().isdecimal()]
    return min((size for size in sizes if size > 0), default=None)


def check_address_space() -> None:
    """Raise `OSError` where `ulimit -v` leaves no room for another thread.

    A thread reserves about 70 MB for its stack and heap. Were we to start threads until one fails, nothing
    would be left for the work, and Python cannot even report an error then.
    """
    if hasattr(mmap, "MAP_PRIVATE"):
        mmap.mmap(-1, 512 << 20, mmap.MAP_PRIVATE, prot=0).close()
