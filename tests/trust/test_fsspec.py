"""Other fsspec filesystems: their URLs, their versions, and their use from other processes."""

import dataclasses
import json
import multiprocessing
import os
import pickle
import uuid
import zipfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from urllib.parse import unquote, urlsplit

import fsspec
import pytest
from fsspec.implementations.dirfs import DirFileSystem
from fsspec.implementations.http import HTTPFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from fsspec.implementations.zip import ZipFileSystem
from safetensors.numpy import save

import ckptio
from ckptio._addresses.redact import redact
from ckptio._bulk.jobs import vetted
from ckptio._storage.urls import locate
from support.ftp import ftp_server
from support.jobs import find
from support.records import as_first_release_wrote
from support.values import assert_same, load_shards, random_arrays
from support.web import FileHandler, serving

ARRAYS, DECOY = random_arrays(4, (256, 256)), random_arrays(4, (256, 256), seed=1)
MODEL = "raw/a/model.safetensors"


@pytest.fixture
def served(tmp_path):
    """`tmp_path`, with a model in a folder and in archives."""
    (tmp_path / MODEL).parent.mkdir(parents=True)
    (tmp_path / MODEL).write_bytes(save(ARRAYS))
    for name, method in (("stored.zip", zipfile.ZIP_STORED), ("deflated.zip", zipfile.ZIP_DEFLATED)):
        with zipfile.ZipFile(tmp_path / name, "w", method) as archive:
            archive.write(tmp_path / MODEL, MODEL)
    return tmp_path


@pytest.fixture
def ftp(served):
    with ftp_server(served) as server:
        yield server


@pytest.mark.parametrize(
    "text",
    [
        "hf://gpt2@main",
        "abfs://container@account.dfs.core.windows.net/x",
        "sftp://me@host:22/x",
        "zip://model::a@2.zip",
        "zip://m@1::sftp://me@host/a.zip",
        "https://host/a@b",
    ],
)
def test_a_name_before_an_at_sign_is_no_secret(text):
    assert redact(text) == text
    assert vetted([(text, "out")])[0].shown["source"] == text


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("sftp://me:p@ss@host/x", "sftp://host/x"),
        ("ftp://me@work:pass@host/x", "ftp://host/x"),
        ("ftp://me::pass@host/x", "ftp://host/x"),
        ("smb://:pass@host/x", "smb://host/x"),
        ("see HTTPS://token@host/x and http://token@host", "see HTTPS://host/x and http://host"),
        ("zip://m::ftp://me:pass@host/a.zip", "zip://m::ftp://host/a.zip"),
        ("abfs://box@account/x?sig=secret", "abfs://box@account/x"),
    ],
)
def test_passwords_tokens_and_queries_go(text, shown):
    assert redact(text) == shown


@pytest.mark.parametrize("name", ["1:1", "a::b", "a?lr=1", "a#b"])
@pytest.mark.parametrize("root", ["ftp://{}", "ftp://me:hunter2@{}", "simplecache::ftp://{}"])
def test_an_odd_name_is_read_and_shown_whole(ftp, served, root, name):
    (served / "raw/a").rename(served / "raw" / name)
    (served / "raw/a").mkdir()
    (served / MODEL).write_bytes(save(DECOY))
    url = f"{root.format(ftp.host)}/raw/{name}"
    assert_same(checkpoint := ckptio.open(url), ARRAYS)
    assert checkpoint.url == url.replace("me:hunter2@", "")
    jobs = ckptio.bulk(f"{root.format(ftp.host)}/raw", served / "out", only=[name], workers=1).jobs
    assert [job.error for job in jobs] == [None]
    assert_same(load_shards(served / "out" / name), ARRAYS)


# Each folder's URL, with the URL of its model.
URLS = [
    ("ftp://{host}/raw/a", "ftp://{host}/{model}"),
    ("ftp://anonymous@{host}/raw/a/", "ftp://anonymous@{host}/{model}"),
    ("simplecache::ftp://{host}/raw/a", "simplecache::ftp://{host}/{model}"),
    ("zip://raw/a::ftp://anonymous@{host}/stored.zip", "zip://{model}::ftp://anonymous@{host}/stored.zip"),
    ("simplecache::zip://raw/a::{root}/stored.zip", "simplecache::zip://{model}::{root}/stored.zip"),
    ("dir://a::ftp://{host}/raw", "dir://a/model.safetensors::ftp://{host}/raw"),
]


@pytest.mark.parametrize("urls", URLS, ids=lambda urls: urls[0])
def test_a_url_keeps_its_host(ftp, served, urls):
    folder, model = (url.format(host=ftp.host, root=served, model=MODEL) for url in urls)
    text = ckptio.plan(folder, served / "out").to_json()
    assert [blob["url"] for blob in json.loads(text)["blobs"]] == [model]
    report = ckptio.Plan.from_json(text).run()
    assert report.source == folder.rstrip("/")
    assert_same(load_shards(served / "out"), ARRAYS)
    # The first release's records have another fingerprint, and the bytes then show that all is done.
    as_first_release_wrote(served / "out")
    assert ckptio.convert(folder, served / "out").status == "skipped"


@pytest.mark.parametrize(
    "url", ["ftp://{host}", "zip://::{root}/top.zip", "zip::{root}/top.zip", "simplecache::{root}"]
)
def test_a_model_at_the_root_travels_in_a_plan(ftp, served, tmp_path_factory, url):
    (served / "model.safetensors").write_bytes(save(DECOY))
    with zipfile.ZipFile(served / "top.zip", "w") as archive:
        archive.writestr("model.safetensors", save(DECOY))
    out = tmp_path_factory.mktemp("out")
    ckptio.Plan.from_json(ckptio.plan(url.format(host=ftp.host, root=served), out).to_json()).run()
    assert_same(load_shards(out), DECOY)


@pytest.mark.heavy
def test_an_azure_url_keeps_its_account(deaf):
    pytest.importorskip("adlfs")
    options = {"abfs": {"connection_string": f"BlobEndpoint={deaf}account;", "anon": True}}
    url = "simplecache::abfs://box@account.dfs.core.windows.net/a"
    folder = locate(url, options)
    assert (folder.url, (folder / "b").url, folder.store.portable) == (url, f"{url}/b", True)


@pytest.mark.parametrize("form", ["ftp://{}/raw", "zip://raw::ftp://{}/stored.zip"])
@pytest.mark.parametrize("login", ["", "me:hunter2@"])
def test_bulk_jobs_keep_the_host_and_show_no_password(ftp, served, form, login):
    [job] = vetted(find(form.format(login + ftp.host), served / "out").jobs)
    assert job.shown["source"] == form.format(ftp.host).replace("raw", "raw/a")
    assert ckptio.convert(job.source, job.dest).source == job.shown["source"]


@pytest.mark.parametrize("name", ["m.safetensors", "m::1.safetensors"])
def test_a_password_stays_out_of_plans(ftp, served, name):
    (served / name).write_bytes(save(ARRAYS))
    plan = ckptio.plan(f"ftp://me:hunter2@{ftp.host}/{name}", served / "out")
    assert plan.source == f"ftp://{ftp.host}/{name}"
    with pytest.raises(ckptio.PlanError, match="another process"):
        plan.to_json()


def test_a_plan_of_the_first_release_runs_with_the_host_in_its_options(ftp, served):
    url = f"ftp://{ftp.host}/{MODEL}"
    document = json.loads(ckptio.plan(url, served / "out").to_json())
    document["blobs"][0] |= {"url": f"ftp:///{MODEL}", "version": ""}
    options = {"host": "127.0.0.1", "port": ftp.address[1]}
    ckptio.Plan.from_json(json.dumps(document), source_options=options).run()
    assert_same(load_shards(served / "out"), ARRAYS)


def test_a_conversion_to_ftp_is_skipped_the_second_time(ftp, served):
    dest = f"ftp://me:hunter2@{ftp.host}/out"
    assert [ckptio.convert(served / "raw/a", dest).status for _ in range(2)] == ["converted", "skipped"]
    assert_same(load_shards(served / "out"), ARRAYS)


def test_one_path_on_two_hosts_is_two_files():
    class Remote(MemoryFileSystem):
        def __init__(self, host, port=None):
            super().__init__()
            self.host = host

    def names(**options):
        return locate("/m", filesystem=Remote(**options)).identities()

    assert names(host="a") == names(host="a", port=22)
    assert names(host="a").isdisjoint(names(host="b") | names(host="a", port=2222))


def test_a_file_under_a_folder_prefix_is_known_by_its_own_path(served):
    prefixed = locate(MODEL, filesystem=DirFileSystem(str(served), fsspec.filesystem("file")))
    assert prefixed.identities() == locate(served / MODEL).identities()


class Forgetful(fsspec.AbstractFileSystem):
    """Like adlfs, it answers `info` from the parent's listing, which `invalidate_cache(path)` leaves."""

    cachable = False

    def __init__(self):
        super().__init__()
        self.data, self.generation, self.edits, self.listings = save(ARRAYS), 1, 0, 0

    def _details(self):
        versions = {"generation": self.generation, "etag": f"{self.generation}.{self.edits}"}
        return {"name": "box/model.safetensors", "type": "file", "size": len(self.data)} | versions

    def ls(self, path, detail=True):
        self.listings += 1
        return self.dircache.setdefault(path, [self._details()])

    def info(self, path):
        if path != "box/model.safetensors":
            raise FileNotFoundError(path)
        return self.dircache.get("box", [self._details()])[0]

    def invalidate_cache(self, path=None):
        self.dircache.pop(path, None)

    def cat_file(self, path, start=None, end=None):
        return self.data[start:end]


class NeverForgets(Forgetful):
    invalidate_cache = fsspec.AbstractFileSystem.invalidate_cache


@pytest.mark.parametrize("kind", [Forgetful, NeverForgets])
def test_the_version_check_asks_the_store_without_listing(kind):
    checkpoint = ckptio.open("box", filesystem=(fs := kind()))
    fs.edits += 1
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert fs.listings == 1
    fs.ls("box")
    fs.data, fs.generation = save(DECOY), 2
    with pytest.raises(ckptio.SourceChangedError):
        checkpoint.to_numpy()


def test_a_refusal_in_the_words_of_gcsfs_is_access_denied():
    class Locked(Forgetful):
        def ls(self, path, detail=True):
            raise OSError("Forbidden: b/box/o")

    with pytest.raises(ckptio.StorageError, match="access denied"):
        ckptio.open("box", filesystem=Locked())


def test_the_first_releases_pin_is_known_and_honoured():
    place = locate("box/model.safetensors", filesystem=(fs := Forgetful()))
    assert place.stat().version == "1"
    assert place.current(dataclasses.replace(place.stat(), version="1.0")).read(0, 8) == fs.data[:8]


@pytest.mark.parametrize("change", ["replaced", "deleted"])
def test_ftp_notices_a_change_without_listing_for_each_range(ftp, served, change):
    checkpoint = ckptio.open(f"ftp://{ftp.host}/raw/a")
    ftp.commands.clear()
    assert_same({name: tensor.to_numpy() for name, tensor in checkpoint.items()}, ARRAYS)
    assert "MLSD" not in ftp.commands
    (served / MODEL).write_bytes(save(DECOY))
    os.utime(served / MODEL, (1e9, 1e9))
    if change == "deleted":
        (served / MODEL).unlink()
    with pytest.raises(ckptio.SourceChangedError, match=change):
        checkpoint.to_numpy()


@pytest.mark.heavy
def test_gcsfs_is_pinned_by_generation_without_listing_for_each_range(served, monkeypatch):
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # that client ignores the endpoint
    core = pytest.importorskip("gcsfs.core")
    about = {"name": MODEL, "size": len(save(ARRAYS)), "generation": "1", "etag": "a"}
    listings = []

    class Gcs(FileHandler):
        def file(self):
            return served / MODEL

        def serve(self):
            name = unquote(urlsplit(self.path).path.partition("/o/")[2])
            if "alt=media" in self.path:
                return super().serve()
            listings.extend([] if name else [self.path])
            body = about if name else {"kind": "storage#objects"}
            return self.reply(200, {"Content-Type": "application/json"}, json.dumps(body).encode())

    with serving(served, Gcs) as server:
        subclass = type("Own", (core.GCSFileSystem,), {})  # the stock class gets a store of its own
        fs = subclass(token="anon", project="none", endpoint_url=server.url().rstrip("/"))
        checkpoint = ckptio.open(f"bucket/{MODEL}", filesystem=fs)
        listings.clear()
        about["etag"] = "b"
        assert_same({name: tensor.to_numpy() for name, tensor in checkpoint.items()}, ARRAYS)
        assert not listings
        about["generation"] = "2"
        with pytest.raises(ckptio.SourceChangedError):
            checkpoint.to_numpy()


def test_checkpoints_that_share_a_connection_take_turns(ftp):
    fs = fsspec.filesystem("ftp", host="127.0.0.1", port=ftp.address[1])
    with ThreadPoolExecutor(4) as pool:
        for arrays in pool.map(lambda _: ckptio.open(f"/{MODEL}", filesystem=fs).to_numpy(), range(8)):
            assert_same(arrays, ARRAYS)


class OwnHttp(HTTPFileSystem):
    pass


WAYS = [
    "ftp",
    "stored",
    "deflated",
    "zip object",
    "cached http",
    pytest.param("zip on s3", marks=pytest.mark.heavy),
    "subclass",
    "prefix",
]


@pytest.fixture
def checkpoint(request, served):
    way, get = request.param, request.getfixturevalue
    if way == "ftp":
        options = {"username": "me", "password": "hunter2"}
        return ckptio.open(f"ftp://{get('ftp').host}/raw/a", storage_options=options)
    if way in ("stored", "deflated"):
        return ckptio.open(f"zip://raw/a::{served}/{way}.zip")
    if way == "zip object":
        return ckptio.open("raw/a", filesystem=ZipFileSystem(str(served / "stored.zip")))
    if way == "cached http":
        return ckptio.open(f"simplecache::{get('web').url(MODEL)}")
    if way == "zip on s3":
        url = get("bucket").upload(served / "deflated.zip", "a.zip")
        return ckptio.open(f"zip://raw/a::{url}", storage_options={"s3": get("s3").options})
    if way == "subclass":
        return ckptio.open(get("web").url(MODEL), filesystem=OwnHttp())
    if way == "prefix":
        return ckptio.open(MODEL, filesystem=DirFileSystem(get("web").url().rstrip("/"), OwnHttp()))
    fs = MemoryFileSystem(global_store=way == "memory", skip_instance_cache=True)
    fs.pipe_file(url := f"memory://{uuid.uuid4()}.safetensors", save(ARRAYS))
    return ckptio.open(url) if way == "memory" else ckptio.open(url, filesystem=fs)


def in_forks(function, count=1, meanwhile=lambda: None):
    children = [multiprocessing.get_context("fork").Process(target=function) for _ in range(count)]
    for child in children:
        child.start()
    try:
        meanwhile()
        for child in children:
            child.join(60)
        return [child.exitcode for child in children]
    finally:
        for child in children:
            child.kill()


@pytest.mark.parametrize("checkpoint", [*WAYS, "memory", "own memory"], indirect=True)
def test_forked_children_read_beside_their_parent(checkpoint):
    def read():
        for _ in range(3):
            assert_same({name: tensor.to_numpy() for name, tensor in checkpoint.items()}, ARRAYS)

    assert in_forks(read, 3, meanwhile=read) == [0] * 3
    read()


def test_a_forked_child_uses_what_its_parent_has_cached(served, web):
    checkpoint = ckptio.open(f"simplecache::{web.url(MODEL)}")
    status = (served / MODEL).stat()
    (served / MODEL).write_bytes(save(DECOY))
    os.utime(served / MODEL, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert in_forks(lambda: assert_same(checkpoint.to_numpy(), ARRAYS)) == [0]


@pytest.mark.parametrize("checkpoint", ["ftp", "deflated", "cached http"], indirect=True)
def test_a_lock_held_during_the_fork_does_not_block_the_child(checkpoint):
    turn = checkpoint._model.stores[0].turn
    with ThreadPoolExecutor(1) as other:
        other.submit(turn.acquire).result()
        assert in_forks(lambda: assert_same(checkpoint.to_numpy(), ARRAYS)) == [0]
        other.submit(turn.release).result()


def test_a_filesystem_over_an_open_file_says_that_it_cannot_travel(served):
    def refused(action):
        with pytest.raises(ckptio.UnsupportedError, match="open the checkpoint in the process"):
            action()

    with open(served / "stored.zip", "rb") as file:
        checkpoint = ckptio.open("raw/a", filesystem=ZipFileSystem(file))
        refused(lambda: pickle.dumps(checkpoint))
        assert in_forks(lambda: refused(checkpoint.to_numpy)) == [0]
        assert_same(checkpoint.to_numpy(), ARRAYS)


@pytest.fixture(scope="module")
def spawned():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda method: pool.submit(method).result(120)


@pytest.mark.parametrize("checkpoint", WAYS, indirect=True)
def test_a_spawned_process_reads_what_was_pickled(checkpoint, spawned, served):
    name = next(iter(ARRAYS))
    assert_same(spawned(checkpoint.to_numpy), ARRAYS)
    assert_same({name: spawned(checkpoint[name].to_numpy)}, {name: ARRAYS[name]})
    assert spawned(ckptio.plan(checkpoint, served / "out").run).status == "converted"
    assert_same(load_shards(served / "out"), ARRAYS)


@pytest.mark.parametrize("checkpoint", ["ftp", "stored"], indirect=True)
def test_a_pickle_keeps_its_pins(checkpoint, spawned, served):
    (served / MODEL).write_bytes(save(DECOY))
    os.utime(served / MODEL, (1e9, 1e9))
    with zipfile.ZipFile(served / "stored.zip", "w") as archive:
        archive.write(served / MODEL, MODEL)
    with pytest.raises(ckptio.SourceChangedError):
        spawned(checkpoint.to_numpy)


@pytest.mark.parametrize("checkpoint", ["ftp"], indirect=True)
def test_unpickling_makes_no_connection(checkpoint, ftp):
    ftp.commands.clear()
    copy = pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(checkpoint))))
    assert not ftp.commands
    assert_same(copy.to_numpy(), ARRAYS)


@pytest.mark.parametrize("checkpoint", ["memory"], indirect=True)
def test_a_spawned_process_is_told_that_memory_stays_behind(checkpoint, spawned):
    with pytest.raises(ckptio.StorageError, match="memory of another process"):
        spawned(checkpoint.to_numpy)
