"""What every store must do. With CKPTIO_TEST_URL set, it is also asked of that prefix."""

import json
import os
import random
import uuid
import zipfile
from dataclasses import dataclass, field

import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

import ckptio
from ckptio._storage.store import Conflict, Expected
from ckptio._storage.urls import locate
from support.ftp import ftp_server
from support.values import assert_same, random_arrays

DATA = random.Random(0).randbytes(600_000)
FILES = {"a.bin": DATA, "empty": b"", "b/c [1]#é.bin": b"c", "b/d/e": b"ee"}


@dataclass
class Place:
    url: str
    options: dict = field(default_factory=dict)
    filesystem: object = None

    def __truediv__(self, path):
        """In a new store, which has seen nothing."""
        return locate(self.url, self.options, filesystem=self.filesystem) / path

    def convert(self, arrays, **options):
        there = {"dest_options": self.options, "dest_filesystem": self.filesystem, "max_shard_size": 1}
        return ckptio.convert(ckptio.Checkpoint(arrays), f"{self.url}/model", **there, **options)

    def reach(self, function, **more):
        return function(f"{self.url}/model", storage_options=self.options, filesystem=self.filesystem, **more)


def heavy(*names):
    return [pytest.param(name, marks=pytest.mark.heavy) for name in names]


WRITABLE = ["local", "memory", "pyarrow", "wrapped pyarrow", "ftp"]
WRITABLE += heavy("s3", "s3fs", "pyarrow s3", "gcs", "azure")
WRITABLE += ["CKPTIO_TEST_URL"] if os.environ.get("CKPTIO_TEST_URL") else []


def writable(request, tmp_path):
    kind, get = request.param, request.getfixturevalue
    if kind == "ftp":
        with ftp_server(tmp_path) as server:
            yield Place(f"ftp://me:hunter2@{server.host}/top")
    elif kind == "CKPTIO_TEST_URL":
        get("own_credentials")
        options = json.loads(os.environ.get("CKPTIO_TEST_OPTIONS", "{}"))
        yield (place := Place(f"{os.environ[kind].rstrip('/')}/ckptio-test-{uuid.uuid4().hex}", options))
        top = place / ""
        for path, _ in list(top.store.walk(top.path)):
            top.store.delete((top / path).path)
    elif kind in ("gcs", "azure"):
        yield Place(get(kind).url("top"), get(kind).options)
    elif kind in ("s3", "s3fs"):
        yield Place(
            get("bucket").url("top"), get("s3").options | ({"max_concurrency": 4} if kind == "s3fs" else {})
        )
    elif kind == "pyarrow s3":
        yield Place(f"{get('bucket').name}/top", filesystem=get("s3").arrow)
    elif kind == "memory":
        yield Place(f"memory://{uuid.uuid4()}")
    elif kind == "pyarrow":
        yield Place(
            "top", filesystem=pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
        )
    else:
        wrapped = ArrowFSWrapper(pyarrow.fs.LocalFileSystem())
        yield Place(str(tmp_path / "top"), filesystem=None if kind == "local" else wrapped)


@pytest.fixture(params=WRITABLE)
def empty(request, tmp_path):
    yield from writable(request, tmp_path)


@pytest.fixture(params=[*WRITABLE, "zip", "http"])
def filled(request, tmp_path):
    if request.param == "zip":
        with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
            for name, data in FILES.items():
                archive.writestr(f"top/{name}", data)
        yield Place(f"zip://top::{tmp_path}/a.zip")
        return
    is_web = request.param == "http"
    for place in [Place(str(tmp_path / "top"))] if is_web else writable(request, tmp_path):
        for name, data in FILES.items():
            (place / name).put(data)
        yield Place(request.getfixturevalue("web").url("top")) if is_web else place


def test_reading(filled):
    assert {name: (file := (filled / name).file()).read(0, file.size) for name in FILES} == FILES
    file, draw = (filled / "a.bin").file(), random.Random(1).randrange
    ranges = [(0, 0), (len(DATA), 0), (len(DATA) - 1, 1), *((draw(500_000), draw(99_999)) for _ in range(6))]
    assert file.read_many(ranges) == [DATA[at : at + length] for at, length in ranges]
    file.read_into(0, buffers := [memoryview(bytearray(n)) for n in (3, 0, 300_000)])
    assert b"".join(buffers) == DATA[:300_003]
    with pytest.raises(ckptio.FormatError, match="cut short"):
        file.read(len(DATA), 1)
    assert [(filled / name).stat() for name in ("missing", "b", "b/missing/x")] == [None] * 3


def test_listing(filled):
    top = filled / ""
    if (listing := top.list()) is None:
        assert filled.url.startswith("http")
        return
    assert ({name: each.size for name, each in listing.files.items()}, listing.folders) == (
        {"a.bin": len(DATA), "empty": 0},
        ["b"],
    )
    assert listing.files["a.bin"] == (filled / "a.bin").stat()
    assert sorted(name for name, _ in top.store.walk(top.path)) == sorted(FILES)
    assert not any(vars((filled / "missing").list()).values())


def test_a_file_appears_only_at_its_commit(empty):
    place, data = empty / "x/new.bin", DATA * 16
    for ending in ("abort", "commit"):
        sink = place.store.create(place.path, size=len(data), memory=0, fsync=False)
        sink.write(data)
        staged = sink.stage()
        assert place.stat() is None
        if ending == "abort":
            sink.abort()
            assert not (empty / "x").list().files
    later = empty / "x/new.bin"
    assert later.store.resume(later.path, staged, fsync=False).commit(Expected(None)) == place.stat()
    assert place.current().read(0, len(data)) == data
    assert list((empty / "x").list().files) == ["new.bin"]


def test_a_commit_keeps_to_its_condition(empty):
    first = (place := empty / "f").put(b"1", expected=Expected(None))
    place.put(b"22", expected=Expected(first))
    for stale in (None, first):
        with pytest.raises(Conflict):
            place.put(b"333", expected=Expected(stale))
    assert place.current().head() == b"22"


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_a_change_is_noticed(empty, change):
    (place := empty / "a.bin").put(DATA)
    (file := (empty / "a.bin").file()).head()
    if change == "replaced":
        place.put(DATA[::-1] + b"!")
    for _ in range(2 * (change == "deleted")):
        place.store.delete(place.path)
    with pytest.raises(ckptio.SourceChangedError):
        file.read(400_000, 10)


def test_an_update_switches_to_the_new_model(empty):
    old, new = random_arrays(3), random_arrays(2, seed=1)
    assert [empty.convert(old).status for _ in range(2)] == ["converted", "skipped"]
    empty.convert(new, update=True)
    assert_same(empty.reach(ckptio.open), new)
    assert empty.reach(ckptio.verify, deep=True).ok
    assert len((empty / "model").list().files) == 3
