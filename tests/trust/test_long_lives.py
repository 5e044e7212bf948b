"""A process that lives for weeks: credentials that change, and what is kept between calls."""

import gc
import json
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.numpy import save

import ckptio
from ckptio._storage.urls import locate
from ckptio._storage.web import connections
from support.proxy import s3_error
from support.servers import REGION, S3
from support.values import assert_same, random_arrays

ARRAYS = random_arrays(4, (256, 256))
URL = "s3://bucket/m.safetensors"


@pytest.fixture
def model(server):
    (server.root / "bucket").mkdir(exist_ok=True)
    (server.root / "bucket/m.safetensors").write_bytes(save(ARRAYS))
    return server.url("bucket/m.safetensors")


@pytest.fixture
def options(server, model):
    """For S3, with no keys."""
    return {"endpoint_url": server.url(), "client_kwargs": {"region_name": REGION}}


def test_renewed_keys_reach_new_and_open_checkpoints(server, options, tmp_path, monkeypatch):
    def log_in(key):
        file.write_text(f"[default]\naws_access_key_id={key}\naws_secret_access_key=dummy\n")
        is_valid = lambda it: f"Credential={key}/" in it.headers["Authorization"]  # noqa: E731
        server.fail(lambda it: it.reply(*it.answer() if is_valid(it) else s3_error(400, "ExpiredToken")))

    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(file := tmp_path / "credentials"))
    with pytest.raises(ckptio.AccessDeniedError, match="no S3 credentials"):
        ckptio.open(URL, storage_options=options)
    log_in("first")
    early = ckptio.open(URL, storage_options=options)
    log_in("renewed")
    server.log.clear()
    assert_same(ckptio.open(URL, storage_options=options), ARRAYS)
    assert "first" not in repr(server.log)
    assert_same(early, ARRAYS)


def test_a_containers_token_service_may_fail_for_a_while(server, options, monkeypatch):
    keys = {"AccessKeyId": "a", "SecretAccessKey": "b", "Token": "c", "Expiration": "2099-01-01T00:00:00Z"}
    replies = [(200, {}, json.dumps(keys).encode()), *[(503,)] * 4]
    server.fail(lambda it: it.reply(*replies.pop() if it.path == "/keys" else it.answer()))
    monkeypatch.setattr("botocore.utils.ContainerMetadataFetcher.SLEEP_TIME", 0)
    monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", server.url("keys"))
    assert_same(ckptio.open(URL, storage_options=options), ARRAYS)
    assert not replies


def test_old_tokens_are_let_go(deaf):
    def account(number):
        return locate(URL, S3(deaf).options | {"token": str(number)}).store.account()

    accounts = [weakref.ref(account(number)) for number in range(24)]
    gc.collect()
    assert sum(each() is not None for each in accounts) <= 16
    assert account(0).client._loader is account(1).client._loader


def test_connections_are_bounded_and_freed(server, model, monkeypatch):
    monkeypatch.setattr(connections, "_most_handles", lambda: 5)
    monkeypatch.setattr(connections.pool(), "_most", 5)
    ports, together = set(), threading.Barrier(5, timeout=20)

    def slowly(handler):
        ports.add(handler.client_address)
        together.wait()
        handler.reply(*handler.answer())

    with ckptio.open(model) as checkpoint, ThreadPoolExecutor(20) as threads:
        file = checkpoint._model.source.files[0]
        server.fail(slowly)
        assert len(set(threads.map(lambda _: file.read(500_000, 8), range(20)))) == 1
        assert len(ports) == len(connections.pool()._idle) == 5
    assert len(connections.pool()._idle) == 2


def test_the_switch_interval_comes_back_after_an_interrupt_on_any_line(model):
    file, usual = locate(model).file(), sys.getswitchinterval()
    file.head()

    def interrupt(frame, event, arg):
        nonlocal left
        if event == "line" and (left := left - 1) < 0:
            raise KeyboardInterrupt
        return interrupt

    # A signal is never handled between a `with` block's last line and its exit, where a tracer can raise.
    names = ("_take", "_give_back", "perform")
    for moment in range(200):
        left = moment
        sys.settrace(lambda frame, *_: interrupt if frame.f_code.co_name in names else None)
        try:
            file.read(500_000, 8)
        except KeyboardInterrupt:
            assert sys.getswitchinterval() == pytest.approx(usual) and not connections.pool()._busy
        else:
            break
        finally:
            sys.settrace(None)
            connections.pool()._changed = threading.Condition()
    assert 20 < moment < 199


def test_the_collector_runs_while_a_parse_waits(server):
    many = {
        f"a.long.name.of.a.tensor.{n}": array
        for n in range(6000)
        for array in random_arrays(1, (1,)).values()
    }
    (server.root / "many.safetensors").write_bytes(save(many))
    states = []
    server.fail(lambda it: (states.append(gc.isenabled()), it.reply(*it.answer())))
    assert len(ckptio.open(server.url("many.safetensors"))) == 6000
    assert states == [True, True] and gc.isenabled()
