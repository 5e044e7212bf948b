"""Bytes are right, or the call fails: every fault against HTTP and S3 reading."""

import os
import re
import sys
import threading
from dataclasses import dataclass
from email.utils import formatdate
from http.server import SimpleHTTPRequestHandler

import pytest
from safetensors.numpy import save_file

import ckptio
from support.faults import PAGE, gaps
from support.servers import S3
from support.values import assert_same, files_in, random_arrays
from support.web import FileHandler, serving

ARRAYS = random_arrays(3, (256, 128))
OTHERS = random_arrays(3, (256, 128), seed=1)
PATIENT = ckptio.Limits(retry_seconds=60, stall_seconds=1)
HASTY = ckptio.Limits(retry_seconds=0.3, stall_seconds=0.3)
FEW_RETRIES = ckptio.Limits(retry_seconds=0.3)

HARMLESS = ["shortened_range", "no_length", "chunked", "redirect"]
# Each with what the error must say if the fault lasts.
HARMFUL = {
    "wrong_range": "wrong range",
    "one_byte_ranges": "only a few bytes",
    "short_body": "disagrees",
    "long_body": "more bytes",
    "no_content_range": "Content-Range",
    "cut": "broke off",
    "reset": "connection",
    "no_length_cut": "broke off",
    "hang_up": "connection",
    "garbage": "connection",
    "silence": "stalled",
    "stall": "stalled",
    "drip": "stalled",
    "drip_headers": "stalled",
    "busy_429": "429",
    "busy_503": "503",
    "error_500": "500",
    "denied": "access denied",
    "gzip": "gzip",
    "gzip_transfer": "gzip",
    "login_page": "HTML",
    "redirect_loop": "loop",
}


class Closing(FileHandler):
    protocol_version = "HTTP/1.0"


@dataclass
class Served:
    url: str
    options: dict
    path: object

    def open(self, limits=None):
        return ckptio.open(self.url, storage_options=self.options, limits=limits)

    def replace(self, arrays):
        before = self.path.stat().st_mtime_ns
        save_file(arrays, self.path)
        os.utime(self.path, ns=(before + 10**10, before + 10**10))


@pytest.fixture(params=["http", "s3", pytest.param("s3 with local_expiry_check", marks=pytest.mark.heavy)])
def served(request, server):
    path = server.root / "bucket/model.safetensors"
    path.parent.mkdir(exist_ok=True)
    save_file(ARRAYS, path)
    if request.param == "http":
        return Served(server.url("bucket/model.safetensors"), {}, path)
    options = S3(server.url()).options | {"local_expiry_check": request.param != "s3"}
    return Served("s3://bucket/model.safetensors", options, path)


@pytest.mark.parametrize("fault", HARMLESS)
def test_a_harmless_habit_gives_the_right_bytes(served, server, fault):
    server.fail(fault)
    assert_same(served.open().to_numpy(), ARRAYS)


@pytest.mark.parametrize("fault", [*HARMFUL, "range_ignored"])
def test_a_passing_fault_is_survived(served, server, fault):
    checkpoint = served.open(PATIENT)
    server.fail(fault, 1)
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert server.times == 0


@pytest.mark.parametrize("fault", HARMFUL)
def test_a_lasting_fault_is_named(served, server, fault):
    checkpoint = served.open()
    # Only now, and only for a stall, or a loaded machine could make any reply count as one.
    checkpoint._model.stores[0].limits = HASTY if HARMFUL[fault] == "stalled" else FEW_RETRIES
    server.fail(fault)
    with pytest.raises(ckptio.StorageError, match=f"model.safetensors.*{HARMFUL[fault]}") as caught:
        checkpoint.to_numpy()
    assert not isinstance(caught.value, ckptio.SourceChangedError)


@pytest.mark.parametrize("fault", ["wrong_range", "cut", "busy_503", "denied", "gzip", "login_page"])
def test_a_fault_from_the_start_is_never_a_missing_file(served, server, fault):
    server.fail(fault)
    with pytest.raises(ckptio.Error, match=HARMFUL[fault]) as caught:
        served.open(FEW_RETRIES).to_numpy()
    assert "not found" not in str(caught.value).lower()


def test_a_missing_file_is_not_found(served):
    served.path.unlink()
    with pytest.raises(ckptio.StorageError, match=r"(?i)not found"):
        served.open()


@pytest.mark.parametrize("fault", ["cut", "stall", "no_length_cut"])
def test_a_read_resumes_where_the_body_broke_off(served, server, fault):
    checkpoint = served.open(PATIENT)
    server.log.clear()
    server.fail(fault, 1)
    checkpoint.to_numpy()
    (first, last), resumed = (
        tuple(map(int, request.headers["Range"].removeprefix("bytes=").split("-")))
        for request in server.log[:2]
    )
    assert resumed == (first + (last + 1 - first) // 2, last)


@pytest.mark.heavy
def test_a_slow_but_healthy_link_outlasts_every_limit(served, server):
    checkpoint = served.open(ckptio.Limits(retry_seconds=0, stall_seconds=1.5))
    server.fail("slow")  # for about two seconds
    assert_same(checkpoint.to_numpy(), ARRAYS)


@pytest.mark.parametrize("status", [429, 503])
def test_retry_after_is_obeyed(served, server, status):
    server.fail(lambda handler: handler.reply(status, {"Retry-After": 1}), 1)
    assert_same(served.open().to_numpy(), ARRAYS)
    assert gaps(server)[0] >= 1


def test_a_wait_beyond_the_deadline_fails_at_once(served, server):
    server.fail(lambda handler: handler.reply(503, {"Retry-After": formatdate(2**32, usegmt=True)}))
    with pytest.raises(ckptio.StorageError, match=r"asks us to wait.*retry_seconds"):
        served.open()
    assert len(server.log) == 1


def test_retries_back_off(served, server):
    server.fail("error_500", 5)
    served.open()
    assert gaps(server)[4] >= 0.4


def test_earlier_overload_does_not_count_against_a_refusal(served, server):
    checkpoint = served.open()
    statuses = iter([503, 503, 503, 403])
    server.fail(lambda handler: handler.reply(next(statuses)), 4)
    assert_same(checkpoint.to_numpy(), ARRAYS)


def _ignoring_conditions(handler):
    del handler.headers["If-Match"]
    handler.reply(*handler.answer())


def _with_validator(name, spell):
    def serve(handler):
        del handler.headers["If-Match"]
        status, headers, body = handler.answer()
        handler.reply(status, headers | {"ETag": None} | {name: spell(handler.file().stat().st_mtime)}, body)

    return serve


@pytest.mark.parametrize(
    "habit",
    [
        None,
        _ignoring_conditions,
        _with_validator("ETag", lambda time: f'W/"{time}"'),
        _with_validator("ETag", str),
        _with_validator("Last-Modified", lambda time: formatdate(time, usegmt=True)),
    ],
    ids=["If-Match", "If-Match ignored", "weak ETag", "bare ETag", "only a date"],
)
def test_an_object_replaced_by_one_of_the_same_size_is_noticed(served, server, habit):
    server.fail(habit)
    checkpoint = served.open()
    assert_same(checkpoint.to_numpy(), ARRAYS)
    served.replace(OTHERS)
    with pytest.raises(ckptio.SourceChangedError, match="replaced"):
        checkpoint.to_numpy()


def test_an_object_replaced_between_the_halves_of_a_read_is_noticed(served, server):
    checkpoint = served.open()

    def cut_and_replace(handler):
        answer = handler.answer()
        served.replace(OTHERS)
        handler.cut(*answer)

    server.fail(cut_and_replace, 1)
    with pytest.raises(ckptio.SourceChangedError):
        checkpoint.to_numpy()


def test_a_deleted_object_is_a_changed_one(served):
    checkpoint = served.open()
    served.path.unlink()
    with pytest.raises(ckptio.SourceChangedError, match="deleted"):
        checkpoint.to_numpy()


def test_a_server_that_ignores_ranges_is_downloaded_once(served, server):
    server.fail("range_ignored")
    with pytest.warns(UserWarning, match="ignores ranges"):
        checkpoint = served.open()
    assert_same(checkpoint.to_numpy(), ARRAYS)
    assert len(server.log) == 1


def test_a_download_that_breaks_off_is_not_kept(served, server):
    def whole(handler):
        (handler.reply if len(server.log) > 1 else handler.cut)(200, {}, served.path.read_bytes())

    server.fail(whole)
    with pytest.warns(UserWarning, match="ignores ranges"):
        assert_same(served.open().to_numpy(), ARRAYS)


def test_pythons_own_server_works(tmp_path):
    (tmp_path / "model").mkdir()
    save_file(ARRAYS, tmp_path / "model/model.safetensors")
    (tmp_path / "model/config.json").write_text("{}")
    ckptio.convert(tmp_path / "model", tmp_path / "expected")
    with (
        serving(None, lambda *args: SimpleHTTPRequestHandler(*args, directory=tmp_path)) as plain,
        pytest.warns(UserWarning, match="ignores ranges"),
    ):
        ckptio.convert(plain.url("model"), tmp_path / "out")
    assert files_in(tmp_path / "out") == files_in(tmp_path / "expected")


@pytest.mark.parametrize(
    "expired",
    [(403, {}, b""), (404, {}, b""), (200, {"Content-Type": "text/html"}, PAGE)],
    ids=lambda e: e[0],
)
def test_a_link_that_expires_is_found_again(served, server, expired):
    valid = 1

    def by_link(handler):
        if "link=" not in handler.path:
            handler.reply(302, {"Location": f"/bucket/model.safetensors?link={valid}"})
        else:
            handler.reply(*(handler.answer() if handler.path.endswith(f"link={valid}") else expired))

    server.fail(by_link)
    checkpoint = served.open()
    valid = 2
    assert_same(checkpoint.to_numpy(), ARRAYS)


def test_closing_ends_a_stalled_read(served, server):
    checkpoint = served.open(ckptio.Limits(retry_seconds=3600, stall_seconds=3600))

    def close_and_stall(handler):
        threading.Thread(target=checkpoint.close).start()
        handler.stall(*handler.answer())

    server.fail(close_and_stall)
    with pytest.raises(ckptio.StorageError, match="closed"):
        checkpoint.to_numpy()


@pytest.mark.heavy
@pytest.mark.parametrize("fault", ["busy_503", "silence", "drip_headers", "hang_up", "login_page", "denied"])
def test_a_listing_that_fails_is_not_an_empty_folder(server, fault):
    server.fail(fault)
    with pytest.raises(ckptio.StorageError, match=r"cannot list s3://bucket/folder") as caught:
        ckptio.open("s3://bucket/folder", storage_options=S3(server.url()).options, limits=HASTY)
    assert "not found" not in str(caught.value)


def test_a_host_that_never_answered_fails_without_the_long_wait(deaf):
    for url, options in ((f"{deaf}m.bin", {}), ("s3://bucket/folder", S3(deaf).options)):
        with pytest.raises(ckptio.StorageError, match=r"no connection.*tries: 3"):
            ckptio.open(url, storage_options=options)


def test_a_host_that_has_answered_is_waited_for_by_every_later_checkpoint(tmp_path):
    save_file(ARRAYS, tmp_path / "m.safetensors")
    with serving(tmp_path, Closing) as server:
        ckptio.open(url := server.url("m.safetensors"))
    with pytest.raises(ckptio.StorageError, match=r"no connection.*wait longer"):
        ckptio.open(url, limits=ckptio.Limits(retry_seconds=1))


def test_a_redirect_cannot_leave_http(server, tmp_path):
    save_file(ARRAYS, tmp_path / "m.safetensors")
    server.fail(lambda handler: handler.reply(302, {"Location": (tmp_path / "m.safetensors").as_uri()}))
    with pytest.raises(ckptio.StorageError, match="not a valid HTTP URL"):
        ckptio.open(server.url("m.safetensors"))


def test_a_link_signed_for_one_range_costs_no_read(served, server):
    def by_link(handler):
        if "range=" not in handler.path:
            handler.reply(302, {"Location": f"/bucket/model.safetensors?range={handler.headers['Range']}"})
        else:
            handler.reply(*(handler.answer() if handler.path.endswith(handler.headers["Range"]) else (403,)))

    server.fail(by_link)
    chunks = served.open().chunks(chunk_size="4KiB")
    assert b"".join(chunk.data for chunk in chunks) == b"".join(ARRAYS.values())


def test_retries_are_logged(served, server, caplog):
    server.fail("busy_503", 1)
    with caplog.at_level("INFO", "ckptio"):
        served.open()
    assert re.search(r"model.safetensors.*503.*trying again", caplog.text)


def test_the_switch_interval_is_put_back(served):
    before = sys.getswitchinterval()
    for _ in range(3):
        served.open().to_numpy()
    assert sys.getswitchinterval() == before


@pytest.mark.parametrize("option", ["headers", "verify", "client_kwargs"])
def test_an_odd_option_is_named(server, option):
    for url in (server.url("m.bin"), "s3://bucket/m.bin"):
        with pytest.raises(ckptio.Error, match=option):
            ckptio.open(url, storage_options=(S3(server.url()).options if "s3:" in url else {}) | {option: 7})
