"""Tokens and signed queries never reach another host, a message, a repr, a plan or a report."""

import traceback
from dataclasses import asdict

import pytest
from safetensors.numpy import save_file

import ckptio
from support.servers import KEY, S3, SECRET
from support.values import assert_same, random_arrays

ARRAYS = random_arrays(2, (256, 256))
HASTY = ckptio.Limits(retry_seconds=0.1)
WAYS = ["query", "password", "header", "cached query", "s3", "s3 headers"]


def reach(way, root):
    """The URL and options of one file, with the secret in the given place."""
    url = f"{root}bucket/model.safetensors"
    s3 = S3(root).options | {"token": SECRET}
    return {
        "query": (f"{url}?X-Amz-Signature={SECRET}", {}),
        "password": (url.replace("://", f"://me:{SECRET}@"), {}),
        "header": (url, {"headers": {"X-Api-Key": SECRET}}),
        "cached query": (f"simplecache::{url}?X-Amz-Signature={SECRET}", {}),
        "s3": ("s3://bucket/model.safetensors", s3),
        "s3 headers": ("s3://bucket/model.safetensors", s3 | {"requester_pays": True}),
    }[way]


def assert_clean(*things):
    for secret in (SECRET, KEY, "Signature"):
        assert secret not in " ".join(map(str, things))


@pytest.fixture(autouse=True)
def _model(server):
    (server.root / "bucket").mkdir(exist_ok=True)
    save_file(ARRAYS, server.root / "bucket/model.safetensors")


@pytest.mark.parametrize("way", WAYS)
def test_nothing_that_we_show_or_store_has_them(server, tmp_path, way):
    url, options = reach(way, server.url())
    checkpoint = ckptio.open(url, storage_options=options)
    assert_clean(
        checkpoint.url, repr(checkpoint), *map(repr, checkpoint.values()), checkpoint.table().to_pylist()
    )
    plan = ckptio.plan(url, tmp_path, source_options=options)
    report = plan.run()
    assert_clean(repr(plan), plan.tasks, repr(report), asdict(report))
    assert_clean(*(path.read_text() for path in (tmp_path / ".ckptio").iterdir()))
    assert_clean(ckptio.verify(url, deep=True, storage_options=options))
    if options:
        assert_clean(plan.to_json())
    else:
        with pytest.raises(ckptio.PlanError, match="signed URL"):
            plan.to_json()


def _echo(handler):
    handler.reply(400, {}, f"<Error><Code>No</Code><Message>{handler.path}</Message></Error>".encode())


def _bad_redirect(handler):
    handler.reply(302, {"Location": f"http://127.0.0.1:no-port{handler.path}"})


@pytest.mark.parametrize("fault", ["denied", "busy_503", "hang_up", "redirect_loop", _echo, _bad_redirect])
@pytest.mark.parametrize("way", WAYS)
def test_no_error_or_log_has_them(server, way, fault, caplog):
    caplog.set_level("DEBUG", "ckptio")
    url, options = reach(way, server.url())
    server.fail(fault)
    with pytest.raises(ckptio.Error) as caught:
        ckptio.open(url, storage_options=options, limits=HASTY)
    assert_clean(caplog.text, repr(caught.value), *traceback.format_exception(caught.value))


@pytest.mark.parametrize("way", WAYS[:4])
def test_no_failure_to_connect_has_them(way, deaf):
    url, options = reach(way, deaf)
    with pytest.raises(ckptio.StorageError) as caught:
        ckptio.open(url, storage_options=options)
    assert_clean(*traceback.format_exception(caught.value))


def test_a_malformed_token_is_not_quoted(server):
    url, options = reach("header", server.url())[0], {"headers": {"X-Api-Key": SECRET + "\n\n"}}
    with pytest.raises(ckptio.StorageError, match="header") as caught:
        ckptio.open(url, storage_options=options)
    assert_clean(*traceback.format_exception(caught.value))


@pytest.mark.parametrize("way", [way for way in WAYS if way != "cached query"])
def test_a_redirect_to_another_host_carries_none(server, web, tmp_path, way):
    save_file(ARRAYS, tmp_path / "elsewhere")
    server.fail(lambda handler: handler.reply(307, {"Location": web.url("elsewhere")}))
    url, options = reach(way, server.url())
    assert_same(ckptio.open(url, storage_options=options).to_numpy(), ARRAYS)
    assert_clean(web.log)
    assert "authorization" not in repr(web.log).lower()
    assert SECRET in repr(server.log) or "authorization" in repr(server.log).lower()


def test_a_signed_query_is_sent_as_it_is(server):
    query = "?a=b%2Fc%3Ad+e&f=%7E~"
    ckptio.open(server.url(f"bucket/model.safetensors{query}"))
    assert server.log[0].path.endswith(query)
