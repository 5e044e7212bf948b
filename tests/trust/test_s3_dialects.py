"""S3 and its imitations, as each is documented to behave."""

import gzip
import json
import re
import sys
import threading
import time
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from safetensors.numpy import load, save

import ckptio
from ckptio._storage.urls import locate
from support.proxy import relayed, s3_error
from support.servers import KEY, REGION, S3, SECRET, free_port, s3_server
from support.values import assert_same, load_shards, random_arrays
from support.web import FileHandler, serving

SMALL, LARGE = random_arrays(2, (256, 256)), random_arrays(2, (2200, 1024))
HASTY = ckptio.Limits(retry_seconds=1)


@pytest.fixture
def store(s3):
    """A new endpoint, of which the process has learnt nothing."""
    with relayed(s3) as relay:
        # An earlier relay may have had this port, and so these options.
        relay.options["config_kwargs"] = {"user_agent_extra": str(time.time_ns())}
        yield relay


@pytest.fixture
def checking(s3):
    if not s3.is_minio:
        pytest.skip("moto checks no checksum")


def convert(store, bucket, arrays, dest="out", **options):
    options = {"dest_options": store.options, "limits": HASTY} | options
    return ckptio.convert(ckptio.Checkpoint(arrays), bucket.url(dest), **options)


def stored(bucket, dest="out"):
    return load(bucket.get(f"{dest}/model.safetensors"))


def rejecting(header, status, code):
    return lambda call, forward: s3_error(status, code) if header in call.headers else forward()


@pytest.mark.parametrize("arrays", [SMALL, LARGE], ids=["one request", "parts"])
@pytest.mark.parametrize("checksum", ["when_supported", "when_required"])
def test_a_flipped_bit_is_caught_by_the_store(checking, store, bucket, arrays, checksum):
    flips = []

    def flip(call, forward):
        if call.method == "PUT" and call.key == "out/model.safetensors" and len(flips) < most:
            flips.append(call)
            call.body = call.body[:-1] + bytes([call.body[-1] ^ 1])
        return forward()

    store.intercept, most = flip, 100
    store.options["config_kwargs"]["request_checksum_calculation"] = checksum
    with pytest.raises(ckptio.StorageError, match="damaged on their way"):
        convert(store, bucket, arrays)
    assert not bucket.keys("out/model") and not bucket.open_uploads()
    most = len(flips) + 1
    convert(store, bucket, arrays)
    assert_same(stored(bucket), arrays)
    assert len(flips) == most


def hiding_crc32(call, forward):
    status, headers, body = forward()
    return status, {name: value for name, value in headers.items() if "checksum" not in name.lower()}, body


@pytest.mark.parametrize(
    "habit",
    [
        rejecting("x-amz-checksum-crc32", 501, "NotImplemented"),
        rejecting("x-amz-checksum-crc32", 400, "InvalidArgument"),
        rejecting("x-amz-checksum-crc32", 403, "SignatureDoesNotMatch"),
        hiding_crc32,
    ],
)
def test_a_store_without_crc32_gets_md5_from_then_on(store, bucket, habit):
    store.intercept = habit
    for dest in "ab":
        convert(store, bucket, LARGE, dest)
        assert_same(stored(bucket, dest), LARGE)
    first, *rest = store.calls("put", "part")
    assert "x-amz-checksum-crc32" in first.headers and all("Content-MD5" in call.headers for call in rest)


def wanting_no_quotes(call, forward):
    is_quoted = call.method != "GET" and call.headers.get("If-Match", "").startswith('"')
    return s3_error(412, "PreconditionFailed") if is_quoted else forward()


@pytest.mark.parametrize(
    "habit",
    [
        rejecting("If-None-Match", 501, "NotImplemented"),
        wanting_no_quotes,
    ],
    ids=["rejects", "wants no quotes"],
)
def test_a_store_without_conditional_writes_is_written_to(store, bucket, habit):
    store.intercept = habit
    convert(store, bucket, SMALL)
    convert(store, bucket, LARGE, overwrite=True)
    assert_same(stored(bucket), LARGE)
    assert ckptio.verify(bucket.url("out"), deep=True, storage_options=store.options).ok


@pytest.mark.parametrize("times", [2, 1000], ids=["passing", "lasting"])
@pytest.mark.parametrize(
    ("status", "code"),
    [
        *((400, code) for code in ("ThrottlingException", "RequestLimitExceeded", "InvalidRequest", "Busy")),
        (403, "SignatureDoesNotMatch"),
        (412, "PreconditionFailed"),
        (503, "SlowDown"),
    ],
)
def test_no_other_refusal_drops_a_condition(store, bucket, status, code, times):
    faults = [s3_error(status, code, **{"Retry-After": 0})] * times
    store.intercept = lambda call, forward: faults.pop() if faults and call.name == "put" else forward()
    with suppress(ckptio.StorageError):
        convert(store, bucket, SMALL, "a", limits=ckptio.Limits(retry_seconds=0.1))
    faults.clear()
    convert(store, bucket, SMALL, "b")
    claim = store.calls("put")[0].key
    guarded = [call for call in store.calls("put") if call.key in (claim, "b/model.safetensors")]
    assert all("If-None-Match" in call.headers or "If-Match" in call.headers for call in guarded)
    assert guarded[-1].key == "b/model.safetensors"


@pytest.mark.parametrize("algorithm", ["SHA256", "CRC32", "SHA1"])
def test_the_users_checksum_algorithm_is_used(secure_s3, algorithm):
    bucket = secure_s3.new_bucket()
    options = secure_s3.options | {"s3_additional_kwargs": {"ChecksumAlgorithm": algorithm}}
    ckptio.convert(ckptio.Checkpoint(LARGE), bucket.url("a"), dest_options=options)
    ckptio.convert(bucket.url("a"), bucket.url("b"), source_options=options, dest_options=options)
    for dest in "ab":
        assert_same(stored(bucket, dest), LARGE)
    about = secure_s3.client.head_object(
        Bucket=bucket.name, Key="a/model.safetensors", ChecksumMode="ENABLED"
    )
    assert f"Checksum{algorithm}" in about


def test_a_customers_key_encrypts(secure_s3):
    bucket, key = secure_s3.new_bucket(), {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
    options = secure_s3.options | {"s3_additional_kwargs": key}
    ckptio.convert(ckptio.Checkpoint(LARGE), bucket.url("a"), dest_options=options)
    reply = secure_s3.client.get_object(Bucket=bucket.name, Key="a/model.safetensors", **key)
    assert_same(load(reply["Body"].read()), LARGE)
    assert ckptio.verify(bucket.url("a"), deep=True, storage_options=options).ok


def test_a_lost_upload_is_not_mistaken_for_the_old_file(store, bucket):
    convert(store, bucket, old := random_arrays(2, (2200, 1024), seed=1))
    store.intercept = lambda call, forward: (
        s3_error(404, "NoSuchUpload") if call.name == "complete" else forward()
    )
    with pytest.raises(ckptio.StorageError, match="NoSuchUpload"):
        convert(store, bucket, LARGE, overwrite=True)
    assert_same(stored(bucket), old)


def test_deleting_a_missing_key_may_be_an_error(store, bucket, tmp_path):
    store.intercept = lambda call, forward: (
        s3_error(404, "NoSuchKey") if call.name == "delete" and not bucket.keys(call.key) else forward()
    )
    convert(store, bucket, random_arrays(2, seed=1), max_shard_size=1)
    convert(store, bucket, SMALL, max_shard_size=1, overwrite=True)
    assert_same(load_shards(bucket.download("out", tmp_path)), SMALL)


def test_local_expiry_check_sends_no_if_match(store, bucket):
    store.intercept = rejecting("If-Match", 501, "NotImplemented")
    options = store.options | {"local_expiry_check": True}
    convert(store, bucket, SMALL, dest_options=options)
    assert_same(ckptio.open(bucket.url("out"), storage_options=options), SMALL)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (s3_error(403, "InvalidObjectState"), r"archived.*Restore it first$"),
        (s3_error(400, "ExpiredToken"), "have expired"),
    ],
)
def test_a_refusal_is_named(store, bucket, answer, cause):
    checkpoint = ckptio.open(bucket.put("m.safetensors", save(SMALL)), storage_options=store.options)
    store.intercept = lambda call, forward: answer
    with pytest.raises(ckptio.StorageError, match=cause):
        checkpoint.to_numpy()


def test_credentials_are_renewed_until_they_cannot_be(store, bucket, tmp_path, monkeypatch):
    def hand_out(key, expiry):
        about = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": SECRET}
        about["Expiration"] = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(time.time() + expiry))
        (tmp_path / "credentials").write_text(json.dumps(about))

    def answer(call, forward):
        return reply if f"Credential={valid}/" in call.headers["Authorization"] else expired

    command = f"{sys.executable} -c \"print(open('{tmp_path}/credentials').read())\""
    (tmp_path / "config").write_text(f"[profile lab]\nregion = {REGION}\ncredential_process = {command}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    data, expired = save({"w": np.arange(4.0)}), s3_error(400, "ExpiredToken")
    reply = (206, {"Content-Range": f"bytes 0-{len(data) - 1}/{len(data)}"}, data)
    store.intercept, options = answer, {"endpoint_url": store.url(), "profile": "lab"}
    for valid in ("first", "second"):
        hand_out(valid, 60)
        assert list(ckptio.open(bucket.url("m.safetensors"), storage_options=options)) == ["w"]
    hand_out(valid := "third", -60)
    with pytest.raises(ckptio.StorageError, match="credentials have expired"):
        ckptio.open(bucket.url("m.safetensors"), storage_options=options)


def test_an_aiobotocore_session_gives_the_credentials(bucket):
    from aiobotocore.session import AioSession

    session = AioSession()
    session.set_credentials(KEY, SECRET)
    session.set_config_variable("region", REGION)
    options = {"session": session, "endpoint_url": bucket.s3.endpoint}
    assert_same(ckptio.open(bucket.put("m.safetensors", save(SMALL)), storage_options=options), SMALL)


class DirectoryBucket(FileHandler):
    """It wants a session, and lists in no order."""

    def answer(self):
        query = urlsplit(self.path).query
        if query.startswith("session"):
            fields = "<SessionToken>t</SessionToken><SecretAccessKey>s</SecretAccessKey>"
            fields += "<AccessKeyId>a</AccessKeyId>"
            credentials = f"<Credentials>{fields}<Expiration>2099-01-01T00:00:00Z</Expiration></Credentials>"
            return 200, {}, f"<CreateSessionResult>{credentials}</CreateSessionResult>".encode()
        signed = re.search(r"Credential=a/.*/s3express/aws4_request", self.headers["Authorization"])
        if not signed or self.headers["x-amz-s3session-token"] != "t":
            return s3_error(403, "AccessDenied")
        if "list-type" in query:
            keys = "".join(
                f"<Contents><Key>{key}</Key><Size>1</Size></Contents>" for key in ("b/1", "a/1", "b/2")
            )
            return 200, {}, f"<ListBucketResult>{keys}</ListBucketResult>".encode()
        return super().answer()


def test_a_directory_bucket_is_read_in_a_session(tmp_path):
    (folder := tmp_path / "models--use1-az4--x-s3").mkdir()
    (folder / "m.safetensors").write_bytes(save(SMALL))
    with serving(tmp_path, DirectoryBucket) as server:
        options = S3(server.url()).options
        assert_same(ckptio.open(f"s3://{folder.name}/m.safetensors", storage_options=options), SMALL)
        root = locate(f"s3://{folder.name}", options)
        assert [name for name, _ in root.store.walk(root.path)] == ["a/1", "b/1", "b/2"]


def test_an_access_point_is_a_bucket(web, tmp_path):
    """Its requests go to a host of its own, so they are sent to our server as to a proxy."""
    (tmp_path / "a").mkdir()
    (tmp_path / "a/m.safetensors").write_bytes(save(SMALL))
    options = S3("http://localhost:1").options | {"config_kwargs": {"proxies": {"http": web.url()}}}
    url = "s3://arn:aws:s3:us-east-1:123456789012:accesspoint/models/a/m.safetensors"
    plan = ckptio.plan(url, tmp_path / "out", source_options=options)
    ckptio.Plan.from_json(plan.to_json(), source_options=options).run()
    assert_same(load_shards(tmp_path / "out"), SMALL)
    assert web.log[0].path == "http://models-123456789012.localhost:1/a/m.safetensors"


def test_a_bulk_run_outlasts_an_outage(s3, tmp_path):
    if not s3.is_minio:
        pytest.skip("moto forgets its objects when it stops")
    port, folder = free_port(), tmp_path / "data"
    with s3_server(folder, port=port) as server:
        bucket = server.new_bucket()
        jobs = [(bucket.put(f"{n}.safetensors", save(SMALL)), bucket.url(f"out/{n}")) for n in range(3)]
        ckptio.open(jobs[0][0], storage_options=server.options)
    reports, options = [], {"source_options": server.options, "dest_options": server.options}
    run = threading.Thread(target=lambda: reports.extend(ckptio.convert_many(jobs, workers=1, **options)))
    run.start()
    run.join(4)  # the worker starts, and finds the store down
    with s3_server(folder, port=port):
        run.join()
    assert [report.error for report in reports] == [None] * 3


@pytest.mark.parametrize("code", ["RequestTimeout", "Throttling", "RequestThrottledException"])
@pytest.mark.parametrize("name", ["list", "get", "part"])
def test_a_throttling_400_passes(store, bucket, code, name):
    faults = [s3_error(400, code)] * 3
    store.intercept = lambda call, forward: faults.pop() if faults and call.name == name else forward()
    convert(store, bucket, LARGE, limits=ckptio.Limits())
    assert_same(ckptio.open(bucket.url("out"), storage_options=store.options), LARGE)
    assert not faults


def test_a_conflict_on_completing_starts_a_new_upload(store, bucket):
    def refuse_the_first(call, forward):
        is_first = call.name == "complete" and call.query == store.calls("complete")[0].query
        return s3_error(409, "ConditionalRequestConflict") if is_first else forward()

    store.intercept = refuse_the_first
    convert(store, bucket, LARGE)
    assert_same(stored(bucket), LARGE)
    assert len(store.calls("create")) == len(store.calls("complete")) == 2 and not bucket.open_uploads()


@pytest.mark.parametrize("habit", ["overlooks", "refuses"])
def test_a_store_with_only_version_1_of_listing(habit):
    keys = ["a", "b/1", "b/2", "b/3", "c", "d/1", "e"]

    class Old(FileHandler):
        def answer(self):
            query = dict(parse_qsl(urlsplit(self.path).query))
            if habit == "refuses" and "list-type" in query:
                return s3_error(501, "NotImplemented")
            names = sorted({re.sub("/.*", "/", key) for key in keys}) if "delimiter" in query else keys
            left = [name for name in names if name > query.get("marker", "")]
            forms = (
                "<Contents><Key>{}</Key><Size>1</Size></Contents>",
                "<CommonPrefixes><Prefix>{}</Prefix></CommonPrefixes>",
            )
            rows = "".join(forms[name.endswith("/")].format(name) for name in left[:2])
            more = f"<IsTruncated>{str(len(left) > 2).lower()}</IsTruncated>"
            return 200, {}, f"<ListBucketResult>{more}{rows}</ListBucketResult>".encode()

    with serving(None, Old) as server:
        root = locate("s3://bucket", S3(server.url()).options)
        assert (list(root.list().files), root.list().folders) == (["a", "c", "e"], ["b", "d"])
        assert [name for name, _ in root.store.walk(root.path)] == keys


def test_files_with_gzip_encoding_are_read_unpacked(bucket):
    files = {"config.json": b'{"a": 1}', "tokenizer.json": json.dumps([*range(200_000)]).encode()}
    for name, data in (files | {"model.safetensors": save(LARGE)}).items():
        packed = gzip.compress(data, 1)
        bucket.s3.client.put_object(Bucket=bucket.name, Key=f"m/{name}", Body=packed, ContentEncoding="gzip")
    options = {"source_options": bucket.s3.options, "dest_options": bucket.s3.options}
    reports = [*ckptio.convert_many([(bucket.url("m"), bucket.url("out"))], workers=1, **options)]
    assert [report.error for report in reports] == [None]
    assert {name: bucket.get(f"out/{name}") for name in files} == files
    assert_same(stored(bucket), LARGE)


def test_a_large_file_with_gzip_encoding_is_refused(bucket):
    packed = gzip.compress(save({"w": np.zeros(65 << 20, "uint8")}), 1)
    bucket.s3.client.put_object(Bucket=bucket.name, Key="m.safetensors", Body=packed, ContentEncoding="gzip")
    with pytest.raises(ckptio.StorageError, match="more than 64 MiB"):
        ckptio.open(bucket.url("m.safetensors"), storage_options=bucket.s3.options)


def test_only_a_buckets_first_request_takes_the_clients_whole_call(store, bucket):
    top, calls = locate(bucket.url("a b+é"), store.options), []
    top.store.account().client.meta.events.register(
        "before-call.s3", lambda model, **_: calls.append(model.name)
    )
    names = ["%2F", "=&?#", "a+b c", "é\t~"]
    for name in names:
        (top / name).put(name.encode())
    assert list(top.list().files) == [key.removeprefix("a b+é/") for key in bucket.keys("a")] == names
    assert [(top / name).file().head().decode() for name in names] == names
    assert calls == ["PutObject"]
    faults = [s3_error(301, "PermanentRedirect")]
    store.intercept = lambda call, forward: faults.pop() if faults else forward()
    assert len(top.list().files) == 4 and calls == ["PutObject", "ListObjectsV2"]
