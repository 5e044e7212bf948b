"""Open files, ready filesystems and options that only fsspec knows, through every function."""

import errno
import gzip
import io
import os
import pickle
import tarfile
import zipfile
from email.utils import formatdate

import fsspec
import numpy as np
import psutil
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper, HadoopFileSystem
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.registry import _registry
from safetensors.numpy import load, load_file, save

import ckptio
from ckptio._storage.generic.store import GenericStore
from ckptio._storage.urls import locate
from support.ftp import ftp_server
from support.servers import S3
from support.values import assert_same, load_shards, random_arrays
from support.web import FileHandler, serving

ARRAYS, OTHERS = random_arrays(4, (256, 256)), random_arrays(4, (256, 256), seed=1)
HASTY = ckptio.Limits(retry_seconds=1)


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "raw/a/model.safetensors").parent.mkdir(parents=True)
    path.write_bytes(save(ARRAYS))
    return path


class Trickling(io.BytesIO):
    def read(self, size):
        return super().read(min(size, 50_000))


def packed(path):
    (copy := path.with_suffix(".gz")).write_bytes(gzip.compress(path.read_bytes(), 1))
    return copy


OPENERS = {
    "builtin": lambda path, web: open(path, "rb"),  # noqa: SIM115
    "in memory": lambda path, web: io.BytesIO(path.read_bytes()),
    "short reads": lambda path, web: Trickling(path.read_bytes()),
    "fsspec local": lambda path, web: fsspec.open(path).open(),
    "fsspec http": lambda path, web: fsspec.open(web.url("raw/a/model.safetensors")).open(),
    "pyarrow": lambda path, web: pyarrow.OSFile(str(path)),
    "OpenFile": lambda path, web: fsspec.open(path),
    "OpenFile http": lambda path, web: fsspec.open(web.url("raw/a/model.safetensors")),
    "OpenFile gzip": lambda path, web: fsspec.open(packed(path), compression="infer"),
}


@pytest.mark.parametrize("kind", OPENERS)
def test_an_open_file_is_a_source(kind, path, web, tmp_path):
    file = OPENERS[kind](path, web)
    if hasattr(file, "seek"):
        file.seek(5)
    with ckptio.open(file) as checkpoint:
        assert_same(checkpoint.to_numpy(), ARRAYS)
    ckptio.convert(file, tmp_path / "out")
    assert_same(load_shards(tmp_path / "out"), ARRAYS)
    assert set(ckptio.diff(file, path)["status"].to_pylist()) == {"equal"}
    assert ckptio.verify(file, deep=True).ok
    if hasattr(file, "seek"):
        assert (file.closed, file.tell()) == (False, 5)
        file.close()


def test_other_bytes_in_memory_are_not_taken_for_done(tmp_path):
    for arrays in (ARRAYS, OTHERS):
        ckptio.convert(io.BytesIO(save(arrays)), tmp_path / "out", update=True)
        assert_same(load_shards(tmp_path / "out"), arrays)


def test_an_unusable_file_is_named(path):
    reading, writing = os.pipe()
    with (
        open(path) as text,
        open(reading, "rb") as pipe,
        open(writing, "wb") as sink,
        open(path, "rb") as shut,
    ):
        shut.close()
        causes = {text: "binary", pipe: "cannot seek", sink: "for reading", shut: "must be open"}
        for file, cause in (causes | {fsspec.open(path, "r"): "'rb'"}).items():
            with pytest.raises(ckptio.Error, match=cause):
                ckptio.open(file)


def test_an_open_file_is_pinned_protected_and_stays_in_its_process(path):
    with open(path, "rb") as file:
        checkpoint = ckptio.open(file)
        with pytest.raises(ckptio.PlanError, match="source's files"):
            ckptio.convert(file, path, cast="float16", overwrite=True)
        with pytest.raises(ckptio.UnsupportedError, match="another process"):
            pickle.dumps(checkpoint)
        path.write_bytes(save(OTHERS))
        os.utime(path, (1e9, 1e9))
        with pytest.raises(ckptio.SourceChangedError):
            checkpoint.to_numpy()


@pytest.fixture(params=["fsspec", "pyarrow", "wrapped"])
def rooted(request, path, tmp_path):
    """A filesystem whose paths start at `tmp_path`."""
    if request.param == "fsspec":
        return DirFileSystem(str(tmp_path), LocalFileSystem())
    arrow = pyarrow.fs.SubTreeFileSystem(str(tmp_path), pyarrow.fs.LocalFileSystem())
    return arrow if request.param == "pyarrow" else ArrowFSWrapper(arrow)


def test_every_function_takes_a_filesystem(rooted, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(here := tmp_path_factory.mktemp("here"))
    both = {"source_filesystem": rooted, "dest_filesystem": rooted}
    checkpoint = ckptio.open("raw/a", filesystem=rooted)
    ckptio.convert("raw/a", "converted", **both)
    ckptio.plan("raw/a", "planned", **both).run()
    ckptio.write(checkpoint.batches(), "written", catalog=checkpoint, dest_filesystem=rooted)
    jobs = [*ckptio.bulk("raw", "bulk", workers=1, report="bulk.jsonl", **both).jobs]
    jobs += ckptio.convert_many([("raw/a", "many")], workers=1, **both)
    assert [job.error for job in jobs] == [None] * 2
    for folder in ("converted", "planned", "written", "bulk/a", "many"):
        assert_same(load_shards(tmp_path / folder), ARRAYS)
    assert ckptio.verify("bulk", deep=True, filesystem=rooted).ok
    assert ckptio.scan("raw", filesystem=rooted, report="scan.jsonl")["tensors"].to_pylist() == [4]
    assert sorted(os.listdir(here)) == ["bulk.jsonl", "scan.jsonl"]


def test_other_inputs_are_on_the_sources_filesystem(rooted, tmp_path):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    (tmp_path / "base/model.safetensors").write_bytes(save(OTHERS))
    ckptio.convert("raw/a", tmp_path / "one", source_filesystem=rooted, files_from="base")
    ckptio.bulk("raw", tmp_path / "all", source_filesystem=rooted, files_from="base", workers=1)
    assert (tmp_path / "one/config.json").exists() and (tmp_path / "all/a/config.json").exists()


def test_a_scheme_that_wraps_pyarrow_as_hdfs_does(path, tmp_path, monkeypatch):
    class Hadoop(HadoopFileSystem):
        def __init__(self, **options):
            ArrowFSWrapper.__init__(self, pyarrow.fs.LocalFileSystem())

    monkeypatch.setitem(_registry, "hdfs", Hadoop)
    top = f"hdfs://127.0.0.1:8020{tmp_path}"
    assert [ckptio.convert(f"{top}/raw/a", f"{top}/out").status for _ in "12"] == ["converted", "skipped"]
    assert_same(checkpoint := ckptio.open(f"{top}/out"), ARRAYS)
    assert checkpoint.url == f"{top}/out"


def test_a_source_is_protected_however_it_is_reached(rooted, path):
    with pytest.raises(ckptio.PlanError, match="source's files"):
        ckptio.convert("raw/a", path, source_filesystem=rooted, cast="float16", overwrite=True)


def test_a_place_on_another_store_is_not_sought_on_the_filesystem(rooted, tmp_path, web):
    (tmp_path / "base").mkdir()
    (tmp_path / "base/config.json").write_text("{}")
    (tmp_path / "base/model.safetensors").write_bytes(save(OTHERS))
    ckptio.convert("raw/a", tmp_path / "out", source_filesystem=rooted, files_from=web.url("base"))
    assert web.log and (tmp_path / "out/config.json").exists()


def test_a_filesystem_that_cannot_reach_the_workers_says_so(tmp_path):
    zipfile.ZipFile(tmp_path / "a.zip", "w").close()
    with open(tmp_path / "a.zip", "rb") as file:
        for fs in (DirFileSystem("/a", MemoryFileSystem()), fsspec.filesystem("zip", fo=file)):
            with pytest.raises(ckptio.UnsupportedError, match="cannot go to another process"):
                ckptio.bulk("raw", tmp_path / "out", source_filesystem=fs)


def test_what_is_no_filesystem_is_refused(path):
    with pytest.raises(ckptio.Error, match="not a str"):
        ckptio.open(path, filesystem="s3")
    with pytest.raises(ckptio.Error, match="not both"):
        ckptio.convert(path, "out", source_filesystem=LocalFileSystem(), source_options={"a": 1})


class Counting(MemoryFileSystem):
    """It counts its calls, and fails those in `faults` once."""

    cachable = False

    def __init__(self, faults=()):
        super().__init__()
        self.store, self.pseudo_dirs, self.calls, self.faults = {}, [""], [], [*faults]

    def _call(self, name, *args, **kwargs):
        self.calls.append(name)
        if name in self.faults:
            self.faults.remove(name)
            raise ConnectionResetError("reset by peer")
        return getattr(super(), name)(*args, **kwargs)


for _name in ("cat_file", "info", "ls", "mv", "open"):
    setattr(Counting, _name, lambda self, *args, _name=_name, **kwargs: self._call(_name, *args, **kwargs))


@pytest.mark.parametrize("call", ["cat_file", "info", "ls", "mv", "open"])
def test_a_reset_connection_is_not_fatal(call):
    (fs := Counting()).pipe_file("/raw/model.safetensors", save(ARRAYS))
    fs.faults = [call] * 2
    ckptio.convert("/raw", "/out", source_filesystem=fs, dest_filesystem=fs)
    assert not fs.faults
    assert_same(load(fs.cat_file("/out/model.safetensors")), ARRAYS)


@pytest.mark.parametrize("command", ["RETR", "MLSD", "STOR"])
def test_ftp_connects_again(path, tmp_path, command):
    with ftp_server(tmp_path) as server:
        server.drops.append(command)
        ckptio.convert(f"ftp://me:hunter2@{server.host}/raw/a", f"ftp://me:hunter2@{server.host}/out")
        assert not server.drops
    assert_same(load_shards(tmp_path / "out"), ARRAYS)


def test_many_reads_share_a_check_and_traffic_counts_every_call():
    arrays = {f"t{n}": np.full(300_000, n, "float32") for n in range(40)}
    (fs := Counting()).pipe_file("/m.safetensors", save(arrays))
    fs.calls.clear()
    checkpoint = ckptio.open("/m.safetensors", filesystem=fs)
    opening, wanted = fs.calls.count("info"), sorted(arrays)[::2]
    assert_same(checkpoint.select(*wanted).to_numpy(), {name: arrays[name] for name in wanted})
    assert fs.calls.count("cat_file") > 20 and fs.calls.count("info") - opening == 1
    assert checkpoint.traffic.requests == len(fs.calls)


@pytest.mark.parametrize("fault", ["range_ignored", "short_body", "cut", "reset", "busy_503", "hang_up"])
def test_fsspecs_http_is_checked_and_retried(server, fault):
    (server.root / "m.safetensors").write_bytes(save(ARRAYS))
    url, fs = server.url("m.safetensors"), HTTPFileSystem()
    first, second = (ckptio.open(url, filesystem=fs, limits=HASTY) for _ in range(2))
    server.fail(lambda handler: getattr(handler, fault)(*handler.answer()), 1)
    assert_same(first.to_numpy(), ARRAYS)
    server.fail(
        lambda it: getattr(it, fault)(*it.answer()) if it.headers["Range"] else it.reply(*it.answer())
    )
    with pytest.raises(ckptio.StorageError):
        second.to_numpy()


@pytest.mark.parametrize("scheme", ["s3", "http", "hf", "gs", "file"])
def test_a_registered_class_is_used(scheme, monkeypatch):
    class Own(Counting):
        protocol = scheme

        @classmethod
        def _strip_protocol(cls, path):
            return "/" + path.rpartition("/")[2]

        def __init__(self, **options):
            super().__init__()
            self.pipe_file("/m.safetensors", save(ARRAYS))

    monkeypatch.setitem(_registry, scheme, Own)
    assert_same(ckptio.open(f"{scheme}://127.0.0.1/m.safetensors"), ARRAYS)


@pytest.mark.parametrize(
    ("options", "is_ours"),
    [
        ({"anon": False, "version_aware": False, "use_listings_cache": False, "token": None}, True),
        ({"config_kwargs": {"s3": {"addressing_style": "path"}}}, True),
        ({"version_aware": True}, False),
        ({"default_block_size": 1 << 20}, False),
        ({"config_kwargs": {"read_timeout": 5}}, False),
        ({"config_kwargs": {"retries": {"max_attempts": 1}}}, False),
    ],
)
def test_an_option_that_we_would_not_obey_leads_to_fsspec(options, is_ours, deaf):
    store = locate("s3://bucket/key", S3(deaf).options | options).store
    assert isinstance(store, GenericStore) != is_ours
    assert is_ours or store.fs.storage_options.items() >= options.items()


def test_fsspecs_http_gets_its_own_options(path, web):
    url = web.url("raw/a/model.safetensors")
    assert_same(ckptio.open(url, storage_options={"cookies": {"user": "me"}}).to_numpy(), ARRAYS)
    assert all(request.headers["Cookie"] == "user=me" for request in web.log)
    with pytest.raises(ckptio.Error, match="heders") as caught:
        ckptio.open(url, storage_options={"heders": {}})
    assert not isinstance(caught.value, ckptio.NotFoundError)
    with pytest.raises(ckptio.Error, match="'verify' none of fsspec's"):
        ckptio.open(url, storage_options={"cookies": {}, "verify": "roots.pem"})


def test_yesterdays_version_is_compared_with_todays(bucket, tmp_path):
    import s3fs

    client, options = bucket.s3.client, bucket.s3.options
    client.put_bucket_versioning(Bucket=bucket.name, VersioningConfiguration={"Status": "Enabled"})

    def put(key, data):
        version = client.put_object(Bucket=bucket.name, Key=key, Body=data)["VersionId"]
        return f"{bucket.url(key)}?versionId={version}"

    old, aware = put("m.safetensors", save(ARRAYS)), options | {"version_aware": True}
    put("m.safetensors", save(OTHERS))
    sides = [ckptio.open(url, storage_options=aware) for url in (old, bucket.url("m.safetensors"))]
    assert set(ckptio.diff(*sides)["status"].to_pylist()) == {"changed"}
    text = ckptio.plan(old, tmp_path / "old.safetensors", source_options=aware).to_json()
    ckptio.Plan.from_json(text, source_options=aware).run()
    assert_same(load_file(tmp_path / "old.safetensors"), ARRAYS)
    for unaware in ({"storage_options": options}, {"filesystem": s3fs.S3FileSystem(**options)}):
        with pytest.raises(ckptio.Error, match="version_aware"):
            ckptio.open(old, **unaware)
    index = put("model.safetensors.index.json", b'{"weight_map": {"t0": "m.safetensors"}}')
    with pytest.raises(ckptio.UnsupportedError, match="which versions"):
        ckptio.open(index, storage_options=aware)


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_zip_may_have_any_usual_compression(tmp_path, method):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", method) as archive:
        archive.writestr("m.safetensors", save(arrays := random_arrays(2)))
    assert_same(ckptio.open(f"zip://::{tmp_path}/a.zip"), arrays)


@pytest.mark.parametrize("compression", ["gz", "bz2", "xz"])
def test_a_tar_of_the_current_folder_reads(path, tmp_path, compression):
    with tarfile.open(tmp_path / f"a.t{compression}", f"w:{compression}") as archive:
        archive.add(path.parent, ".")
    assert_same(ckptio.open(f"tar://::{tmp_path}/a.t{compression}"), ARRAYS)


def test_a_mount_with_no_rename_is_refused_with_the_cause(path, tmp_path, monkeypatch):
    def refuse(*paths):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr(os, "replace", refuse)
    with pytest.raises(ckptio.StorageError, match=r"cannot rename files.*the bucket's URL"):
        ckptio.convert(path, tmp_path / "out")
    assert not [each for each in (tmp_path / "out").rglob("*") if each.is_file()]


def test_a_zip_with_a_preamble_and_twin_members_reads(tmp_path):
    with (
        zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive,
        pytest.warns(UserWarning, match="Duplicate"),
    ):
        for name in ("README", "README", "a/m.safetensors", "b/m.safetensors", "b/m.safetensors"):
            archive.writestr(name, save(ARRAYS))
    (tmp_path / "a.zip").write_bytes(b"#!/bin/sh\n" + buffer.getvalue())
    assert_same(ckptio.open(f"zip://a::{tmp_path}/a.zip"), ARRAYS)
    with pytest.raises(ckptio.Error, match="two members"):
        ckptio.open(f"zip://b::{tmp_path}/a.zip")


class Dating(FileHandler):
    """It gives a date in place of an ETag."""

    def answer(self):
        status, _, body = answer = super().answer()
        date = formatdate(self.file().stat().st_mtime, usegmt=True) if status < 300 else None
        return status, answer[1] | {"ETag": None, "Last-Modified": date}, body


@pytest.mark.parametrize("handler", [FileHandler, Dating])
@pytest.mark.parametrize("way", ["open file", "filesystem", "filecache"])
def test_a_change_on_a_web_server_is_noticed_through_fsspec(path, handler, way):
    with serving(path.parent, handler) as server:
        url = server.url(path.name)
        source = {"open file": fsspec.open(url).open(), "filecache": f"filecache::{url}"}.get(way, url)
        checkpoint = ckptio.open(source, filesystem=HTTPFileSystem() if way == "filesystem" else None)
        path.write_bytes(save(OTHERS))
        os.utime(path, (1e9, 1e9))
        with pytest.raises(ckptio.SourceChangedError):
            checkpoint.to_numpy()


@pytest.mark.parametrize("way", ["open file", "fsspec", "pyarrow"])
def test_a_model_of_the_same_name_size_and_time_is_not_taken_for_done(tmp_path, way):
    for folder, arrays in (("one", ARRAYS), ("two", OTHERS)):
        (root := tmp_path / folder).mkdir()
        (path := root / "model.safetensors").write_bytes(save(arrays))
        os.utime(path, (1, 1))
        rooted = {
            "fsspec": DirFileSystem(str(root), LocalFileSystem()),
            "pyarrow": pyarrow.fs.SubTreeFileSystem(str(root), pyarrow.fs.LocalFileSystem()),
        }.get(way)
        with open(path, "rb") as file:
            source = path.name if rooted else file
            ckptio.convert(
                source, tmp_path / "out", source_filesystem=rooted, update=True, allow="other-source"
            )
        assert_same(load_shards(tmp_path / "out"), arrays)


@pytest.mark.parametrize(
    ("url", "options"),
    [
        ("ftp://{}/m", {"tsl": True}),
        ("s3://bucket/m", {"s3_additional_kwargs": {"ServerSideEncription": "AES256"}}),
        pytest.param("gs://bucket/m", {"requester_pay": True}, marks=pytest.mark.heavy),
        pytest.param("az://box/m", {"sas_tokn": "t"}, marks=pytest.mark.heavy),
        pytest.param("hf://owner/repo", {"revison": "v2"}, marks=pytest.mark.heavy),
    ],
)
def test_a_mistyped_option_is_refused(url, options, deaf):
    own = {
        "s3": S3(deaf).options,
        "gs": {"token": "anon", "project": "p", "endpoint_url": deaf},
        "az": {"connection_string": f"BlobEndpoint={deaf}account;", "anon": True},
        "hf": {"endpoint": deaf},
    }.get(url[:2], {})
    with pytest.raises(ckptio.PlanError, match=r"tsl|Encription|requester_pay'|tokn|revison"):
        ckptio.open(url.format(deaf.split("/")[2]), storage_options=own | options)


def test_a_lost_reply_to_a_move_is_no_failure():
    class Forgetting(Counting):
        def mv(self, *paths):
            super().mv(*paths)
            raise ConnectionResetError

    checkpoint = ckptio.Checkpoint(ARRAYS)
    ckptio.write(checkpoint.batches(), "/out", catalog=checkpoint, dest_filesystem=(fs := Forgetting()))
    assert ckptio.verify("/out", deep=True, filesystem=fs).ok


def test_what_we_opened_ourselves_is_closed(path):
    with ckptio.open(fsspec.open(copy := packed(path), compression="gzip")) as checkpoint:
        assert_same(checkpoint, ARRAYS)
    assert str(copy) not in [file.path for file in psutil.Process().open_files()]


def test_a_packed_config_is_not_carried_over_packed(path, rooted):
    (path.parent / "config.json").write_bytes(gzip.compress(b"{}"))
    with pytest.raises(ckptio.StorageError, match="gzip encoding"):
        ckptio.convert("raw/a", path.parent.parent / "out", source_filesystem=rooted)
