"""Bytes are right, or the call fails: every fault against HTTP and S3 reading."""

import os
import shutil
import ssl
import subprocess
import threading
from dataclasses import dataclass
from email.utils import formatdate
from http.server import SimpleHTTPRequestHandler

import pytest
from safetensors.numpy import save_file

import ckptio
from support.faults import PAGE, gaps, misbehaving
from support.servers import S3
from support.values import assert_same, files_in, random_arrays
from support.web import serving

ARRAYS = random_arrays(3, (256, 128))
OTHERS = random_arrays(3, (256, 128), seed=1)
PATIENT = ckptio.Limits(retry_seconds=60, stall_seconds=1)
HASTY = ckptio.Limits(retry_seconds=0.3, stall_seconds=0.3)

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


@pytest.fixture(params=["http", "s3", "s3 with local_expiry_check"])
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
    checkpoint._origin.location.store.limits = HASTY  # only now, or a loaded machine could fail the opening
    server.fail(fault)
    # On a loaded machine, any reply can be late enough to count as a stall.
    with pytest.raises(ckptio.StorageError, match=f"model.safetensors.*({HARMFUL[fault]}|stalled)") as caught:
        checkpoint.to_numpy()
    assert not isinstance(caught.value, ckptio.SourceChangedError)


@pytest.mark.parametrize("fault", ["wrong_range", "cut", "busy_503", "denied", "gzip", "login_page"])
def test_a_fault_from_the_start_is_never_a_missing_file(served, server, fault):
    server.fail(fault)
    with pytest.raises(ckptio.Error, match=f"{HARMFUL[fault]}|stalled") as caught:
        served.open(HASTY).to_numpy()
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


def test_a_proxy_is_used(web, tmp_path, deaf, monkeypatch):
    save_file(ARRAYS, tmp_path / "m.safetensors")
    monkeypatch.setenv("http_proxy", web.url())
    monkeypatch.setenv("no_proxy", "")
    assert_same(ckptio.open(f"{deaf}m.safetensors"), ARRAYS)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl to make a certificate")
def test_tls_is_verified_and_its_stalls_are_broken(tmp_path):
    key, certificate = str(tmp_path / "key.pem"), str(tmp_path / "certificate.pem")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key)
    (tmp_path / "bucket").mkdir()
    save_file(ARRAYS, tmp_path / "bucket/m.safetensors")
    with misbehaving(tmp_path) as server:
        accept = server.socket.accept
        server.get_request = lambda: (context.wrap_socket(accept()[0], server_side=True), None)
        root = server.url().replace("http", "https")
        with pytest.raises(ckptio.StorageError, match="TLS failed"):
            ckptio.open(f"{root}bucket/m.safetensors")
        s3 = S3(root).options
        s3["client_kwargs"]["verify"] = certificate
        for url, options in ((root, {"verify": certificate}), ("s3://", s3)):
            server.fail("stall", 1)
            assert_same(
                ckptio.open(f"{url}bucket/m.safetensors", storage_options=options, limits=PATIENT), ARRAYS
            )
