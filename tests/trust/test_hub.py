"""A Hub of our own over TLS, with its files on a second host whose links are bound to the resolving range."""

import json
import pickle
import re
from hashlib import sha1, sha256
from urllib.parse import parse_qsl, quote, unquote, urlsplit

import pytest
from huggingface_hub import constants
from safetensors.numpy import save_file

import ckptio
from support.faults import FaultHandler, gaps, misbehaving
from support.values import assert_same, load_shards, random_arrays

pytestmark = pytest.mark.heavy

OLD, NEW, TOKEN = "a" * 40, "b" * 40, "hf_secret_token"
ARRAYS = random_arrays(4, (512, 256))
SHARDS = {f"model-{n:05d}-of-00002.safetensors": list(ARRAYS)[2 * n - 2 : 2 * n] for n in (1, 2)}


class Hub(FaultHandler):
    def answer(self):
        hub = self.server
        if self.headers["Authorization"] != hub.authorization:
            return 401, {"X-Error-Code": "RepoNotFound"}, b""
        if match := re.fullmatch(r"/api/models/owner/repo/revision/([^?]+).*", self.path):
            commit = {"main": hub.main, "refs%2Fpr%2F1": NEW}.get(match[1], match[1])
            if commit not in (OLD, NEW):
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            files = [{"rfilename": f.name, "size": f.stat().st_size} for f in (hub.root / commit).iterdir()]
            return 200, {}, json.dumps({"sha": commit, "siblings": (hub.logs + files)[:1000]}).encode()
        if match := re.fullmatch(
            r"/api/models/owner/repo/tree/(\w+)\?recursive=true(?:&cursor=(\d+))?", self.path
        ):
            files = [{"path": each["rfilename"], "type": "file", "size": 1} for each in hub.logs]
            files += [
                {"path": f.name, "type": "file", "size": f.stat().st_size}
                for f in (hub.root / match[1]).iterdir()
            ]
            files, start = [{"path": "logs", "type": "directory", "size": 0}, *files], int(match[2] or 0)
            following = hub.url(f"api/models/owner/repo/tree/{match[1]}?recursive=true&cursor={start + 1000}")
            link = f'<{following}>; rel="next"' if files[start + 1000 :] else None
            return 200, {"Link": link}, json.dumps(files[start : start + 1000]).encode()
        path = self.path.removeprefix("/owner/repo/resolve/")
        if not (hub.root / unquote(path)).is_file():
            return 404, {"X-Error-Code": "EntryNotFound"}, b""
        query = f"range={quote(self.headers.get('Range', ''))}&Signature=s%2F{hub.cdn.signature}"
        return 302, {"Location": hub.cdn.url(f"{path}?{query}")}, b""


class Cdn(FaultHandler):
    def answer(self):
        if dict(parse_qsl(urlsplit(self.path).query)).get("range") not in (None, self.headers["Range"]):
            return 403, {}, b"Auth failed: invalid range"
        signed = self.path.endswith(f"&Signature=s%2F{self.server.signature}")
        return super().answer() if signed else (403, {}, b"")


@pytest.fixture
def hub_server(tmp_path, tls):
    for commit, arrays in ((OLD, ARRAYS), (NEW, random_arrays(4, (512, 256), seed=1))):
        (folder := tmp_path / commit).mkdir()
        for file, names in SHARDS.items():
            save_file({name: arrays[name] for name in names}, folder / file)
        weight_map = {name: file for file, names in SHARDS.items() for name in names}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        (folder / "a b#c.txt").write_text(commit)
    with misbehaving(tmp_path, Hub, tls) as hub, misbehaving(tmp_path, Cdn, tls) as cdn:
        hub.main, hub.cdn, cdn.signature = OLD, cdn, 1
        hub.authorization, hub.logs = f"Bearer {TOKEN}", []
        hub.options = {"endpoint": hub.url(), "token": TOKEN, "verify": tls.bundle}
        hub.open = lambda url="hf://owner/repo": ckptio.open(url, storage_options=hub.options)
        yield hub


def resolved(hub):
    return sorted(request.path.rpartition("/")[2] for request in hub.log if "/resolve/" in request.path)


def test_the_commit_is_pinned_at_open(hub_server):
    checkpoint = hub_server.open()
    hub_server.main, hub_server.cdn.signature = NEW, 2
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert checkpoint.url == f"hf://owner/repo@{OLD}"


def test_a_plan_keeps_its_commit(hub_server, tmp_path):
    text = ckptio.plan("hf://owner/repo", tmp_path / "out", source_options=hub_server.options).to_json()
    assert TOKEN not in text and "Signature" not in text
    hub_server.main = NEW
    ckptio.Plan.from_json(text, source_options=hub_server.options).run()
    assert_same(load_shards(tmp_path / "out"), ARRAYS)
    assert (tmp_path / "out/a b#c.txt").read_text() == OLD


def test_each_file_is_resolved_once(hub_server):
    list(hub_server.open().chunks(chunk_size="64KiB"))
    assert resolved(hub_server) == [*SHARDS, "model.safetensors.index.json"]
    assert len(hub_server.log) == 4 < len(hub_server.cdn.log)


def test_an_expired_link_is_renewed(hub_server):
    checkpoint = hub_server.open()
    hub_server.log.clear()
    hub_server.cdn.signature = 2
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert set(resolved(hub_server)) == set(SHARDS)


def test_links_that_never_work_are_renewed_only_a_few_times(hub_server):
    hub_server.cdn.fail("denied")
    with pytest.raises(ckptio.StorageError, match="access denied"):
        hub_server.open()
    assert len(resolved(hub_server)) == 4


def test_the_token_stays_with_the_hub(hub_server):
    hub_server.open().to_numpy()
    assert hub_server.cdn.log and TOKEN not in repr(hub_server.cdn.log)


def test_the_token_comes_from_the_environment(hub_server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    del hub_server.options["token"]
    assert len(hub_server.open()) == len(ARRAYS)


def test_the_rate_limit_is_obeyed(hub_server):
    hub_server.fail(lambda handler: handler.reply(429, {"RateLimit": '"resolvers";r=0;t=1'}), 1)
    hub_server.open()
    assert gaps(hub_server)[0] >= 1


def test_a_rate_limit_is_sat_out_beyond_the_deadline(hub_server, monkeypatch):
    waits = []
    monkeypatch.setattr("ckptio._storage.retry.pause", lambda seconds, check: waits.append(seconds))
    hub_server.fail(lambda handler: handler.reply(429, {"RateLimit": '"api";r=0;t=290'}), 1)
    with pytest.warns(UserWarning, match="rate limit"):
        hub_server.open()
    assert waits[0] >= 290


@pytest.mark.parametrize("page", ["", "/tree/main", "/blob/main/model.safetensors.index.json"])
def test_a_page_address_opens(hub_server, page):
    assert hub_server.open(hub_server.url(f"owner/repo{page}")).url.startswith(f"hf://owner/repo@{OLD}")


def test_a_revision_may_have_slashes(hub_server):
    assert hub_server.open("hf://owner/repo@refs/pr/1").url == f"hf://owner/repo@{NEW}"


def test_refusals_are_told_apart(hub_server):
    with pytest.raises(ckptio.StorageError, match="no such revision"):
        hub_server.open("hf://owner/repo@typo")
    with pytest.raises(ckptio.StorageError, match="404"):
        hub_server.open("hf://owner/repo/typo.safetensors")
    hub_server.options["token"] = False
    with pytest.raises(ckptio.StorageError, match=r"access denied.*HF_TOKEN"):
        hub_server.open()
    hub_server.fail(lambda handler: handler.reply(403, {"X-Error-Code": "GatedRepo"}))
    with pytest.raises(ckptio.StorageError, match="gated"):
        hub_server.open()
    hub_server.fail("login_page")
    with pytest.raises(ckptio.StorageError, match="login page"):
        hub_server.open()


def test_a_large_conversion_resolves_without_a_range(hub_server, tmp_path, cli, tls):
    arrays = random_arrays(6, (2048, 1024))
    save_file(arrays, tmp_path / OLD / "model.safetensors")
    env = {"HF_ENDPOINT": hub_server.url(), "HF_TOKEN": TOKEN, "REQUESTS_CA_BUNDLE": tls.bundle}
    source = "hf://owner/repo/model.safetensors"
    done = cli("convert", source, tmp_path / "out", "--cast", "bfloat16", "--max-shard-size", "20MB", env=env)
    assert done.returncode == 0, done.stderr
    assert_same(load_shards(tmp_path / "out"), ckptio.Checkpoint(arrays).cast("bfloat16"))
    assert not any("Range" in request.headers for request in hub_server.log)
    assert resolved(hub_server).count("model.safetensors") == 1


def test_a_long_list_of_files_is_paged(hub_server):
    hub_server.logs = [{"rfilename": f"logs/{number}.txt", "size": 1} for number in range(2100)]
    assert_same(hub_server.open(), ARRAYS)
    assert sum("/tree/" in request.path for request in hub_server.log) == 3


def test_offline_mode_sends_nothing(hub_server, monkeypatch):
    checkpoint = hub_server.open()
    asked = len(hub_server.log + hub_server.cdn.log)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    for read in (hub_server.open, checkpoint.to_numpy):
        with pytest.raises(ckptio.StorageError, match="HF_HUB_OFFLINE"):
            read()
    assert len(hub_server.log + hub_server.cdn.log) == asked


def test_an_implicit_token_can_be_disabled(hub_server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    hub_server.options["token"] = True
    hub_server.open()
    hub_server.options["token"] = hub_server.authorization = None
    assert_same(hub_server.open(), ARRAYS)


def test_a_renewed_token_is_used(hub_server, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    del hub_server.options["token"]
    checkpoint = hub_server.open()
    monkeypatch.setenv("HF_TOKEN", "hf_renewed")
    hub_server.authorization, hub_server.cdn.signature = "Bearer hf_renewed", 2
    assert_same(checkpoint.to_numpy(), ARRAYS)


@pytest.mark.parametrize("status", [400, 401, 403, 404])
def test_the_hubs_own_reason_is_given(hub_server, status):
    hub_server.fail(lambda handler: handler.reply(status, {"X-Error-Message": "This is disabled\x1b[2J"}))
    with pytest.raises(ckptio.StorageError, match=r"The Hub says: This is disabled\\x1b"):
        hub_server.open()


def test_a_bucket_is_not_taken_for_a_model(hub_server):
    with pytest.raises(ckptio.UnsupportedError, match="not its buckets"):
        hub_server.open("hf://buckets/owner/name/model.safetensors")
    assert not hub_server.log


def test_a_pickle_keeps_its_commit(hub_server):
    pickled = pickle.dumps(hub_server.open())
    hub_server.main = NEW
    assert_same(pickle.loads(pickled), ARRAYS)
    assert b"Signature" not in pickled


@pytest.fixture
def downloaded(hub_server, tmp_path_factory, monkeypatch):
    """The old commit in the Hugging Face cache, as links to blobs."""
    root = tmp_path_factory.mktemp("downloads")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(root))
    monkeypatch.setattr(constants, "ENDPOINT", hub_server.url().rstrip("/"))
    repo = root / "models--owner--repo"
    for folder in ("blobs", "refs", f"snapshots/{OLD}"):
        (repo / folder).mkdir(parents=True)
    (repo / "refs/main").write_text(OLD)
    for file in (hub_server.root / OLD).iterdir():
        data = file.read_bytes()
        blob = (sha256(data) if file.name in SHARDS else sha1(b"blob %d\0%s" % (len(data), data))).hexdigest()
        (repo / "blobs" / blob).write_bytes(data)
        (repo / "snapshots" / OLD / file.name).symlink_to(f"../../blobs/{blob}")
    return repo / "snapshots" / OLD


def test_downloaded_files_are_read_from_disk_only_at_their_commit(hub_server, downloaded):
    assert_same(hub_server.open().to_numpy(), ARRAYS)
    assert not resolved(hub_server)
    hub_server.main = NEW
    assert_same(hub_server.open().to_numpy(), random_arrays(4, (512, 256), seed=1))


def test_a_download_that_is_cut_short_or_removed_is_passed_over(hub_server, downloaded):
    first, second = (downloaded / name for name in SHARDS)
    first.write_bytes(first.read_bytes()[:-9])
    checkpoint = hub_server.open()
    second.resolve().unlink()
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert resolved(hub_server) == list(SHARDS)


def test_verify_and_cache_false_read_the_hub_itself(hub_server, downloaded):
    ckptio.open("hf://owner/repo", storage_options=hub_server.options, cache=False)
    assert ckptio.verify("hf://owner/repo", storage_options=hub_server.options)
    assert [resolved(hub_server).count(name) for name in SHARDS] == [2, 2]


@pytest.mark.parametrize("revision", ["", f"@{OLD}"])
def test_downloaded_files_open_offline(hub_server, downloaded, monkeypatch, revision):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert_same(hub_server.open(f"hf://owner/repo{revision}").to_numpy(), ARRAYS)
    with pytest.raises(ckptio.StorageError, match="HF_HUB_OFFLINE"):
        hub_server.open(f"hf://owner/repo@{NEW}")
    assert not hub_server.log


@pytest.mark.parametrize("revision", ["", f"@{OLD}"])
@pytest.mark.parametrize("fault", ["error_500", "busy_503", "hang_up", "login_page", "denied"])
def test_downloaded_files_do_not_stand_in_for_a_hub_that_fails(hub_server, downloaded, fault, revision):
    hub_server.fail(fault)
    limits = ckptio.Limits(retry_seconds=0)
    with pytest.raises(ckptio.StorageError, match="hf://owner/repo"):
        ckptio.open(f"hf://owner/repo{revision}", storage_options=hub_server.options, limits=limits)


def damage(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


@pytest.mark.parametrize("is_offline", [False, True])
def test_a_damaged_download_is_not_read_whole(hub_server, downloaded, tmp_path, monkeypatch, is_offline):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", is_offline)
    assert_same(hub_server.open().to_numpy(), ARRAYS)
    damage(downloaded / min(SHARDS))
    options = {"source_options": hub_server.options}
    for read in (
        lambda: hub_server.open().to_numpy(),
        lambda: list(hub_server.open().chunks(chunk_size="64KiB")),
        # Such a task may be all that a worker reads of the file.
        lambda: ckptio.convert("hf://owner/repo", tmp_path / "out", select=min(ARRAYS), **options),
    ):
        with pytest.raises(ckptio.StorageError, match=r"damaged.*Delete .*/blobs/"):
            read()
    assert not list(tmp_path.glob("out/*.safetensors"))


def test_a_small_damaged_download_is_fetched_again(hub_server, downloaded, tmp_path):
    damage(downloaded / "a b#c.txt")
    ckptio.convert("hf://owner/repo", tmp_path / "out", source_options=hub_server.options)
    assert (tmp_path / "out/a b#c.txt").read_text() == OLD
    assert resolved(hub_server) == [quote("a b#c.txt")]


def test_the_disk_cache_needs_only_the_revision(hub_server, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cache")
    for _ in range(2):
        checkpoint = ckptio.open("hf://owner/repo", storage_options=hub_server.options, cache=folder)
        assert_same(checkpoint.to_numpy(), ARRAYS)
    assert checkpoint.traffic.requests == 1
