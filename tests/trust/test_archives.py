"""Members of zip and tar archives are read once, and a changed or damaged archive is noticed."""

import io
import multiprocessing
import os
import pickle
import tarfile
import tempfile
import tracemalloc
import zipfile

import pytest
from safetensors.numpy import save

import ckptio
from ckptio._core.workers import Cancelled
from ckptio._storage.local import LocalFile
from ckptio._storage.temporary import Spool
from support.values import assert_same, load_shards, random_arrays

ARRAYS = random_arrays(8, (1024, 1024))
SMALL, DECOY = random_arrays(2, (512, 512)), random_arrays(2, (512, 512), seed=1)
KINDS = ["stored.zip", "deflated.zip", "tar", "tar.gz"]


def pack(path, members):
    """The URL of the folder `model` in a new archive, of the kind that its name says."""
    if path.suffix == ".zip":
        method = zipfile.ZIP_DEFLATED if "deflated" in path.name else zipfile.ZIP_STORED
        with zipfile.ZipFile(path, "w", method, compresslevel=0) as archive:
            for name, data in members.items():
                archive.writestr(f"model/{name}", data)
        return f"zip://model::{path}"
    options = {"mode": "w:gz", "compresslevel": 0} if path.suffix == ".gz" else {"mode": "w"}
    with tarfile.open(path, **options) as archive:
        for name, data in members.items():
            entry = tarfile.TarInfo(f"model/{name}")
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return f"tar://model::{path}"


@pytest.fixture(scope="module", params=KINDS)
def sharded(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("archive")
    ckptio.convert(ckptio.Checkpoint(ARRAYS), folder / "model", max_shard_size="17MiB", fsync=False)
    members = {path.name: path.read_bytes() for path in (folder / "model").glob("model*")}
    return pack(path := folder / f"a.{request.param}", members), path


@pytest.fixture
def passes(monkeypatch):
    """Says how many times over a local file has been read."""
    reads, fill = [], LocalFile._fill

    def counted(self, offset, buffers, length):
        reads.append((self.path, length))
        fill(self, offset, buffers, length)

    monkeypatch.setattr(LocalFile, "_fill", counted)
    return lambda path: sum(length for name, length in reads if name == str(path)) / path.stat().st_size


@pytest.mark.parametrize("job", ["load", "backwards", "convert"])
def test_an_archive_is_read_once(sharded, passes, tmp_path, job):
    url, path = sharded
    if job == "convert":
        ckptio.convert(url, tmp_path, max_shard_size="9MiB", fsync=False)
        arrays = load_shards(tmp_path)
    elif job == "load":
        arrays = ckptio.open(url).to_numpy()
    else:
        arrays = {name: tensor.to_numpy() for name, tensor in reversed(list(ckptio.open(url).items()))}
    assert_same({name: arrays[name] for name in ARRAYS}, ARRAYS)
    assert 0.99 < passes(path) < 1.2


def test_a_stream_reads_once_in_bounded_memory(sharded, passes):
    url, path = sharded
    tracemalloc.start()
    try:
        count = sum(1 for _ in ckptio.open(url).chunks(chunk_size="1MiB", memory="4MiB"))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count >= 32
    assert peak < 24 << 20
    assert 0.99 < passes(path) < 1.2


def test_the_shards_of_a_stored_plan_share_one_pass(sharded, passes, tmp_path):
    url, path = sharded
    text = ckptio.plan(url, tmp_path, fsync=False).to_json()
    before = passes(path)
    ckptio.Plan.from_json(text).run()
    assert 0.99 < passes(path) - before < 1.2


def test_a_remote_archive_is_fetched_once(sharded, web, tmp_path):
    url, path = sharded
    os.link(path, tmp_path / path.name)
    checkpoint = ckptio.open(url.replace(str(path), web.url(path.name)))
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert 0.99 < checkpoint._model.stores[0].archive.store.bytes / path.stat().st_size < 1.2


@pytest.mark.parametrize("kind", KINDS)
def test_other_processes_read_an_archive(tmp_path, kind):
    checkpoint = ckptio.open(pack(tmp_path / f"a.{kind}", {"model.safetensors": save(SMALL)}))
    child = multiprocessing.get_context("fork").Process(
        target=lambda: assert_same(checkpoint.to_numpy(), SMALL), daemon=True
    )
    child.start()
    assert_same(checkpoint.to_numpy(), SMALL)
    child.join(60)
    assert child.exitcode == 0
    assert_same(pickle.loads(pickle.dumps(checkpoint)).to_numpy(), SMALL)


@pytest.mark.parametrize("kind", KINDS[:3])
def test_an_archive_that_is_overwritten_is_noticed(tmp_path, kind):
    checkpoint = ckptio.open(pack(path := tmp_path / f"a.{kind}", {"model.safetensors": save(SMALL)}))
    pack(path, {"model.safetensors": save(DECOY)})
    os.utime(path, (1e9, 1e9))
    with pytest.raises(ckptio.SourceChangedError):
        checkpoint.to_numpy()


def test_a_stored_plan_notices_another_member(tmp_path):
    url = pack(tmp_path / "a.zip", {"model.safetensors": save(SMALL)})
    text = ckptio.plan(url, tmp_path / "out").to_json()
    pack(tmp_path / "a.zip", {"model.safetensors": save(DECOY)})
    with pytest.raises(ckptio.SourceChangedError):
        ckptio.Plan.from_json(text).run()


def test_a_flipped_bit_in_a_deflated_member_fails_every_time(tmp_path):
    url = pack(path := tmp_path / "deflated.zip", {"model.safetensors": save(SMALL)})
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    checkpoint = ckptio.open(url)
    for _ in range(2):
        with pytest.raises(ckptio.StorageError, match="CRC"):
            checkpoint.to_numpy()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("keep", [0, 10, 500_000, None])
def test_a_missing_or_cut_archive_is_named(tmp_path, kind, keep):
    url = pack(path := tmp_path / f"a.{kind}", {"model.safetensors": save(SMALL)})
    path.unlink() if keep is None else os.truncate(path, keep)
    with pytest.raises(ckptio.StorageError, match=path.name):
        ckptio.open(url).to_numpy()


def test_a_link_in_a_tar_reads(tmp_path):
    url = pack(tmp_path / "a.tar", {"blob": save(SMALL)})
    with tarfile.open(tmp_path / "a.tar", "a") as archive:
        link = tarfile.TarInfo("model/model.safetensors")
        link.type, link.linkname = tarfile.SYMTYPE, "blob"
        archive.addfile(link)
    assert_same(ckptio.open(url).to_numpy(), SMALL)


def test_an_archive_in_an_archive_reads(tmp_path):
    pack(tmp_path / "a.tar.gz", {"model.safetensors": save(SMALL)})
    pack(tmp_path / "deflated.zip", {"inner": (tmp_path / "a.tar.gz").read_bytes()})
    url = f"tar://model::zip://model/inner::{tmp_path}/deflated.zip"
    assert_same(ckptio.open(url, storage_options={"tar": {"compression": "gzip"}}).to_numpy(), SMALL)


def test_no_room_to_unpack_says_what_to_set(tmp_path, monkeypatch):
    url = pack(tmp_path / "a.tar.gz", {"model.safetensors": save(SMALL)})
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ckptio.StorageError, match="TMPDIR"):
        ckptio.open(url)


def test_a_spool_resumes_after_a_read_that_broke_off():
    faults = [None, Cancelled]

    class Stream(io.BytesIO):
        def read(self, count):
            data = super().read(count)
            if faults and faults.pop(0):
                raise Cancelled
            return data

    spool = Spool(lambda: Stream(b"abcdefgh"), "a")
    assert spool.read(0, 3) == b"abc"
    with pytest.raises(Cancelled):
        spool.read(3, 3)
    assert (spool.read(3, 3), spool.read(6, 3)) == (b"def", b"gh")
