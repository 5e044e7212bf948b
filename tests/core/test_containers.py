"""Cores, memory and the default count of workers, from cgroup trees laid out as the kernel shows them."""

import os

import pytest

from ckptio._bulk import engine
from ckptio._bulk.batch import engine_named
from ckptio._core import cgroups
from ckptio._core.sizes import GIB, MIB

V2 = "30 20 0:26 {root} {top} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1 = (
    "31 20 0:27 {root} {top}/set rw - cgroup cgroup rw,cpuset\n"
    "32 20 0:28 {root} {top}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 20 0:29 {root} {top}/memory rw - cgroup cgroup rw,memory\n"
)
IN_V1 = "5:memory:/pod/box\n4:cpu,cpuacct:/pod/box\n3:cpuset:/\n0::/\n"


def quota(folder, microseconds):
    return {f"cpu/{folder}cpu.cfs_quota_us": microseconds, f"cpu/{folder}cpu.cfs_period_us": 100000}


CASES = {
    "a namespace": (V2, "/", "0::/\n", {"cpu.max": "150000 100000", "memory.max": GIB}, (2, GIB)),
    "no limit": (V2, "/", "0::/\n", {"cpu.max": "max 100000", "memory.max": "max"}, (64, 256 * GIB)),
    "more than the host": (
        *(V2, "/", "0::/\n"),
        {"cpu.max": "9900000 100000", "memory.max": 1 << 50},
        (64, 256 * GIB),
    ),
    "a tighter ancestor": (
        *(V2, "/", "0::/pod/box\n"),
        {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "800000 100000", "other/cpu.max": "1 100000"}
        | {"pod/memory.max": GIB, "pod/box/memory.max": 2 * GIB},
        (3, GIB),
    ),
    "a tighter leaf": (
        *(V2, "/", "0::/pod/box\n"),
        {"pod/cpu.max": "300000 100000", "pod/box/cpu.max": "1000 100000", "pod/box/memory.high": GIB},
        (1, GIB),
    ),
    "version 1": (
        *(V1 + V2, "/", IN_V1),
        quota("", -1)
        | quota("pod/", 400000)
        | quota("pod/box/", -1)
        | {"memory/memory.limit_in_bytes": 9223372036854771712, "memory/pod/box/memory.limit_in_bytes": GIB},
        (4, GIB),
    ),
    "only its own part mounted": (
        *(V1, "/pod/box", IN_V1),
        quota("", 200000) | {"memory/memory.stat": f"rss 5\nhierarchical_memory_limit {GIB}"},
        (2, GIB),
    ),
    "no cgroups": ("", "/", "", {}, (64, 256 * GIB)),
    "nonsense": (V2 + "junk\n", "/", "0::/\njunk\n", {"cpu.max": "5 0", "memory.max": "x"}, (64, 256 * GIB)),
}


@pytest.mark.parametrize(("mounts", "root", "own", "files", "expected"), CASES.values(), ids=CASES)
def test_the_tightest_limit_wins(tmp_path, monkeypatch, mounts, root, own, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64), raising=False)
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": 64 * MIB, "SC_PAGE_SIZE": 4096}.get)
    top = tmp_path / "control groups"
    for name, content in files.items():
        (top / name).parent.mkdir(parents=True, exist_ok=True)
        (top / name).write_text(f"{content}\n")
    (tmp_path / "mountinfo").write_text(mounts.format(root=root, top=str(top).replace(" ", r"\040")))
    (tmp_path / "cgroup").write_text(own)
    assert (cgroups.cores(str(tmp_path)), cgroups.memory(str(tmp_path))) == expected


@pytest.mark.parametrize(
    ("limit", "workers", "expected"),
    [(None, None, 16), (256 * GIB, None, 16), (4 * GIB, None, 5), (100 * MIB, None, 1), (GIB, 40, 40)],
)
def test_the_default_workers_fit_in_memory_and_a_given_count_stands(monkeypatch, limit, workers, expected):
    monkeypatch.setattr(engine, "CORES", 16)
    monkeypatch.setattr(cgroups, "memory", lambda: limit)
    assert engine_named("local", workers, 512 * MIB, None)().width() == expected
