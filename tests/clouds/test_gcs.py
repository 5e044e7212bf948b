"""What is GCS's alone: generations, transcoding, composition and Google's credentials."""

import gzip
import json
import logging
import os
from types import SimpleNamespace

import pytest
from google.oauth2.credentials import Credentials
from safetensors.numpy import save

import ckptio
from ckptio._storage.store import Conflict, Expected
from ckptio._storage.urls import locate
from support.values import assert_same, random_arrays

pytestmark = pytest.mark.heavy

ARRAYS = random_arrays(2, (512, 256))
SECRET = "dummy-secret-value"


@pytest.fixture
def url(gcs):
    return gcs.put("m.safetensors", save(ARRAYS))


def test_new_metadata_is_not_a_new_file(gcs, url):
    checkpoint = ckptio.open(url, storage_options=gcs.options)
    blob = gcs.client.blob("m.safetensors")
    blob.metadata = {"owner": "us"}
    blob.patch()
    assert_same(checkpoint, ARRAYS)


def test_files_with_gzip_encoding_are_carried_over_unpacked(gcs, tmp_path):
    text = json.dumps({"vocab": list(range(200_000))}).encode()
    gcs.put("m/model.safetensors", save(ARRAYS))
    gcs.put("m/tokenizer.json", gzip.compress(text), content_encoding="gzip")
    ckptio.convert(gcs.url("m"), tmp_path / "out", source_options=gcs.options)
    assert (tmp_path / "out/tokenizer.json").read_bytes() == text


def test_listings_are_paged(gcs):
    for key in ("a", "b/1", "b/2", "c", "d"):
        gcs.put(key, b"x")
    gcs.server.page_size = 2
    root = locate(gcs.url(), gcs.options)
    assert (list(root.list().files), root.list().folders) == (["a", "c", "d"], ["b"])
    assert [name for name, _ in root.store.walk(root.path)] == gcs.names()


def test_parts_are_deleted_where_the_store_keeps_them(gcs, small_parts):
    gcs.server.deletes_sources = False
    locate(gcs.url("out"), gcs.options).put(data := os.urandom(40_000))
    assert (gcs.names(), gcs.get("out")) == (["out"], data)


def test_parts_outlast_another_writer(gcs, small_parts):
    location = locate(gcs.url("out"), gcs.options)
    sink = location.store.create(location.path, size=3500, memory=0, fsync=False)
    sink.write(data := os.urandom(3500))
    theirs = location.put(b"theirs")
    with pytest.raises(Conflict):
        sink.commit(Expected(None))
    sink.commit(Expected(theirs))
    assert gcs.get("out") == data


def test_the_emulator_variable_and_the_other_scheme(gcs, url, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", gcs.endpoint.removeprefix("http://"))
    location = locate(url.replace("gs:", "gcs:"), {"token": "anon"})
    assert location.store.account().endpoint == gcs.endpoint
    assert (location.url, location.stat().size) == (url, len(save(ARRAYS)))


@pytest.mark.parametrize(("setting", "payer"), [(True, "dummy"), ("payer", "payer"), (False, None)])
def test_requester_pays(gcs, url, setting, payer):
    options = gcs.options | {"requester_pays": setting}
    ckptio.convert(url, gcs.url("out"), source_options=options, dest_options=options)
    assert {call.query.get("userProject") for call in gcs.relay.log} == {payer}


def renewable(gcs):
    settings = {"client_id": "dummy", "client_secret": SECRET, "token_uri": f"{gcs.endpoint}/oauth/token"}
    return gcs.options | {"token": Credentials(None, refresh_token=SECRET, **settings)}


def test_a_token_is_renewed_before_it_expires(gcs, url):
    grants = [{"access_token": "lasting", "expires_in": 3600}, {"access_token": "brief", "expires_in": 60}]
    gcs.relay.intercept = lambda call, forward: (
        (200, {}, json.dumps(grants.pop()).encode()) if call.key == "token" else forward()
    )
    assert_same(ckptio.open(url, storage_options=renewable(gcs)), ARRAYS)
    sent = [call.headers["Authorization"] for call in gcs.relay.log if call.key != "token"]
    assert (sent[0], set(sent[1:])) == ("Bearer brief", {"Bearer lasting"})


def test_expired_credentials_are_named_and_not_shown(gcs, url, caplog):
    caplog.set_level(logging.INFO, "ckptio")
    gcs.relay.intercept = lambda call, forward: (
        (400, {}, b'{"error": "invalid_grant"}') if call.key == "token" else (401, {}, b"Invalid Credentials")
    )
    for options in (renewable(gcs), gcs.options | {"token": Credentials(SECRET)}):
        with pytest.raises(ckptio.StorageError, match="have expired") as caught:
            ckptio.open(url, storage_options=options)
        assert SECRET not in str(caught.value) + caplog.text
    with pytest.raises(ckptio.StorageError, match="No credentials were sent"):
        ckptio.open(url, storage_options=gcs.options)


def test_settings_for_gcsfs_s_own_client_are_left_to_it(gcs, url):
    options = gcs.options | {"session_kwargs": {"headers": {"X-Team": "ours"}}}
    assert_same(ckptio.open(url, storage_options=options), ARRAYS)
    assert {call.headers["X-Team"] for call in gcs.relay.log} == {"ours"}


@pytest.mark.parametrize("fault", ["token refused early", "busy", "hangs up"])
def test_a_passing_fault_around_a_token_is_retried(gcs, url, fault, monkeypatch):
    monkeypatch.setattr("google.auth._exponential_backoff.time", SimpleNamespace(sleep=id))
    faults = {"busy": [(503, {}, b'{"error": "temporarily_unavailable"}')] * 5, "hangs up": [None] * 5}
    grants = [(200, {}, json.dumps({"access_token": each, "expires_in": 3600}).encode()) for each in "ba"]
    grants += faults.get(fault, [])

    def answer(call, forward):
        if call.key == "token":
            return grants.pop()
        is_revoked = fault == "token refused early" and call.headers["Authorization"] == "Bearer a"
        return (401, {}, b"Invalid Credentials") if is_revoked else forward()

    gcs.relay.intercept = answer
    assert_same(ckptio.open(url, storage_options=renewable(gcs)), ARRAYS)
    assert len(grants) == (fault in faults)
