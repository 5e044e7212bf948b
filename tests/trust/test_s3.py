"""Signing, uploads and server-side copies, on a real S3 server behind a relay."""

import re
import threading
from collections import Counter

import fsspec
import numpy as np
import pytest
from safetensors.numpy import load, save

import ckptio
from ckptio._storage.upload import part_size
from support.proxy import s3_error
from support.values import assert_same, files_in, random_arrays

MIB = 1 << 20
SMALL = random_arrays(2, (256, 256))
HASTY = ckptio.Limits(retry_seconds=0.2)


def weights(*mebibytes, seed=0):
    random = np.random.default_rng(seed)
    sizes = [int(size * MIB) for size in mebibytes]
    return {f"t{n}": np.frombuffer(random.bytes(size), np.uint8) for n, size in enumerate(sizes)}


@pytest.fixture(scope="module")
def medium():
    """Three parts when streamed; one streamed and one copied otherwise."""
    return weights(0.001, 17)


def put_model(bucket, arrays):
    return bucket.put("src.safetensors", save(arrays))


def plan(relay, bucket, source=None, dest="out.safetensors", **options):
    source = bucket.url("src.safetensors") if source is None else ckptio.Checkpoint(source)
    options = {"source_options": relay.options, "dest_options": relay.options} | options
    return ckptio.plan(source, bucket.url(dest), **options)


def refusing(name, answer):
    return lambda call, forward: answer if call.name == name else forward()


def test_a_file_is_signed_once_for_many_reads(relay, bucket):
    checkpoint = ckptio.open(put_model(bucket, SMALL), storage_options=relay.options)
    list(checkpoint.chunks(chunk_size="64KiB"))
    assert len({call.headers["amz-sdk-invocation-id"] for call in relay.log}) == 1 < len(relay.log)
    assert relay.log[0].headers["Authorization"].startswith("AWS4-HMAC-SHA256")


def test_a_policy_against_signed_urls_is_met(relay, bucket, medium):
    put_model(bucket, medium)
    relay.intercept = lambda call, forward: (
        s3_error(403, "AccessDenied") if "X-Amz-Signature" in call.query else forward()
    )
    plan(relay, bucket, server_copy=False).run()
    assert_same(load(bucket.get("out.safetensors")), medium)


def test_settings_for_every_request_are_sent(relay, bucket, medium):
    options = relay.options | {
        "s3_additional_kwargs": {"Metadata": {"team": "vision"}},
        "requester_pays": True,
    }
    for arrays, key in ((SMALL, "small.safetensors"), (medium, "large.safetensors")):
        plan(relay, bucket, arrays, key, dest_options=options).run()
        assert_same(ckptio.open(bucket.url(key), storage_options=options), arrays)
        metadata = bucket.s3.client.head_object(Bucket=bucket.name, Key=key)["Metadata"]
        assert bool(metadata.pop("ckptio-upload", None)) == (arrays is medium)
        assert metadata == {"team": "vision"}
    assert {call.headers["x-amz-request-payer"] for call in relay.log} == {"requester"}


@pytest.mark.parametrize("status", [301, 400])
def test_a_bucket_in_another_region_is_signed_for(relay, bucket, status):
    url = put_model(bucket, SMALL)

    def in_its_region(call, forward):
        if "/us-east-1/" in call.headers["Authorization"]:
            return forward()
        return s3_error(status, "PermanentRedirect", **{"x-amz-bucket-region": "us-east-1"})

    relay.intercept = in_its_region
    options = relay.options | {"client_kwargs": {"region_name": "eu-west-1"}}
    assert_same(ckptio.open(url, storage_options=options), SMALL)


def test_a_presigned_url_converts_and_verifies(bucket, tmp_path):
    put_model(bucket, SMALL)
    url = bucket.s3.client.generate_presigned_url(
        "get_object", {"Bucket": bucket.name, "Key": "src.safetensors"}
    )
    ckptio.convert(url, tmp_path, cast="float32")
    assert_same(ckptio.open(tmp_path), SMALL)
    assert ckptio.verify(url, deep=True).ok


def test_a_filesystem_that_is_passed_does_the_reading(relay, bucket):
    checkpoint = ckptio.open(put_model(bucket, SMALL), filesystem=fsspec.filesystem("s3", **relay.options))
    assert_same(checkpoint, SMALL)
    assert all("aiobotocore" in call.headers["User-Agent"] for call in relay.log)


def test_a_model_verifies_without_the_right_to_list(relay, bucket):
    plan(relay, bucket, SMALL, "out", max_shard_size=1).run()
    relay.intercept = refusing("list", s3_error(403, "AccessDenied"))
    result = ckptio.verify(
        bucket.url("out/model.safetensors.index.json"), deep=True, storage_options=relay.options
    )
    assert result.ok and not result.unchecked


def test_a_file_reads_without_the_right_to_list(relay, bucket):
    relay.intercept = refusing("list", s3_error(403, "AccessDenied"))
    assert_same(ckptio.open(bucket.put("weights", save(SMALL)), storage_options=relay.options), SMALL)


@pytest.mark.parametrize("key", ["src.safetensors", "folder"])
def test_wrong_or_missing_credentials_are_named(bucket, key):
    if not bucket.s3.is_minio:
        pytest.skip("moto checks no signature")
    put_model(bucket, SMALL)
    for options in ({"secret": "wrong"}, {"anon": True}):
        with pytest.raises(ckptio.StorageError, match="access denied"):
            ckptio.open(bucket.url(key), storage_options=bucket.s3.options | options)


def test_a_missing_bucket_is_named(s3):
    with pytest.raises(ckptio.StorageError, match="NoSuchBucket"):
        ckptio.convert(ckptio.Checkpoint(SMALL), "s3://no-such-bucket/out", dest_options=s3.options)


def test_a_small_repo_takes_few_requests(relay, bucket):
    bucket.put("src/model.safetensors", save(SMALL))
    bucket.put("src/config.json", b"{}")
    options = {"source_options": relay.options, "dest_options": relay.options}
    ckptio.convert(bucket.url("src"), bucket.url("out"), **options)
    counts = Counter(call.name for call in relay.log)
    assert counts["put"] == 5 and counts.total() <= 14
    relay.log.clear()
    assert ckptio.convert(bucket.url("src"), bucket.url("out"), **options).status == "skipped"
    assert {call.method for call in relay.log} == {"GET"}


def test_streamed_parts_are_equal(relay, bucket):
    arrays = weights(0.01, 9, 0.001, 3, 7.5, 0.02, 6)
    plan(relay, bucket, arrays, memory="16MiB").run()
    *parts, last = (c.sent for c in sorted(relay.calls("part"), key=lambda c: int(c.query["partNumber"])))
    assert parts == [8 * MIB] * 3 and last < 8 * MIB
    assert_same(load(bucket.get("out.safetensors")), arrays)


def test_a_shard_among_many_goes_in_one_request(relay, bucket, medium):
    put_model(bucket, medium)
    planned = plan(relay, bucket, server_copy=False)
    planned._planned.ledger.folder.store.shares_worker = True
    planned.run()
    assert not relay.calls("part")
    assert_same(load(bucket.get("out.safetensors")), medium)


@pytest.mark.parametrize("size", [0, 10**9, 72_000 * MIB, 80_000 * MIB + 1, 10**12, 5 << 40, 40 * 10**12])
def test_any_shard_fits_in_ten_thousand_parts(size):
    assert 5 * MIB <= part_size(size) <= 5 << 30
    assert size <= 10_000 * part_size(size)


@pytest.mark.parametrize("fault", ["busy", "lost request", "lost reply"])
def test_every_request_of_a_write_is_retried(relay, bucket, medium, fault):
    seen = set()

    def once_each(call, forward):
        # An upload whose name we never heard stays until the next run.
        exempt = fault == "lost reply" and call.name == "create"
        if exempt or (mark := (call.name, call.key, call.query.get("partNumber"))) in seen:
            return forward()
        seen.add(mark)
        if fault == "lost reply":
            forward()
        return s3_error(503, "SlowDown") if fault == "busy" else None

    put_model(bucket, medium)
    relay.intercept = once_each
    plan(relay, bucket).run()
    assert_same(load(bucket.get("out.safetensors")), medium)
    assert {"part", "copy_part", "put"} <= {name for name, *_ in seen} and not bucket.open_uploads()


def test_a_completed_upload_is_known_without_reading_it_back(relay, bucket, medium):
    def lose_the_first(call, forward):
        answer = forward()
        return None if call.name == "complete" and len(relay.calls("complete")) == 1 else answer

    relay.intercept = lose_the_first
    plan(relay, bucket, medium).run()
    assert_same(load(bucket.get("out.safetensors")), medium)
    assert sum(call.received for call in relay.log) < MIB


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("part", s3_error(503, "SlowDown"), "503"),
        ("part", s3_error(507, "XMinioStorageFull"), "StorageFull"),
        ("part", (200, {"Content-Type": "text/html"}, b"<html>Sign in</html>"), "login page"),
        ("complete", s3_error(200, "InternalError"), "500"),
    ],
)
def test_a_lasting_fault_in_an_upload_leaves_nothing(relay, bucket, medium, name, answer, cause):
    relay.intercept = refusing(name, answer)
    with pytest.raises(ckptio.StorageError, match=cause):
        plan(relay, bucket, medium, limits=HASTY).run()
    assert not bucket.keys("out") and not bucket.open_uploads()


def test_an_upload_that_gets_no_answer_is_sent_again(relay, bucket):
    again = threading.Event()

    def ignore_the_first(call, forward):
        if call.key != "out.safetensors" or call.method != "PUT":
            return forward()
        if not any(each.key == call.key and each is not call for each in relay.calls("put")):
            again.wait(60)
            return None
        again.set()
        return forward()

    relay.intercept = ignore_the_first
    plan(relay, bucket, SMALL, limits=ckptio.Limits(stall_seconds=0.5)).run()
    assert again.is_set()
    assert_same(load(bucket.get("out.safetensors")), SMALL)


def test_large_tensors_are_copied_by_the_server(relay, bucket, tmp_path):
    import torch

    arrays = weights(*[0.004, 32] * 4)
    torch.save({name: torch.from_numpy(array.copy()) for name, array in arrays.items()}, tmp_path / "m.bin")
    source = bucket.upload(tmp_path / "m.bin", "m.bin")
    ckptio.convert(tmp_path / "m.bin", tmp_path / "local")
    copying = ckptio.plan(source, bucket.url("out"), source_options=relay.options, dest_options=relay.options)
    copying.run()
    assert files_in(bucket.download("out", tmp_path / "out")) == files_in(tmp_path / "local")
    estimate = copying.estimate
    assert sum(call.sent + call.received for call in relay.log) < 0.1 * estimate.write_bytes
    ranges = [
        re.findall(r"\d+", call.headers["x-amz-copy-source-range"]) for call in relay.calls("copy_part")
    ]
    assert sum(int(last) + 1 - int(first) for first, last in ranges) == estimate.copy_bytes
    assert [int(last) + 1 - int(first) for first, last in ranges].count(32 * MIB) == 3
    etag = bucket.s3.client.head_object(Bucket=bucket.name, Key="m.bin")["ETag"]
    assert {call.headers["x-amz-copy-source-if-match"] for call in relay.calls("copy_part")} == {etag}


def test_only_unchanged_bytes_on_one_endpoint_are_copied(relay, bucket):
    put_model(bucket, {"w": np.zeros(5 * MIB, np.float32)})
    assert plan(relay, bucket).estimate.copy_bytes
    for options in ({"server_copy": False}, {"cast": "float16"}, {"source_options": bucket.s3.options}):
        assert not plan(relay, bucket, **options).estimate.copy_bytes


def _equal_parts_only():
    copied = set()

    def store(call, forward):
        if call.name == "copy_part":
            copied.add(call.query["uploadId"])
        refused = call.name == "complete" and call.query["uploadId"] in copied
        return s3_error(400, "InvalidPart") if refused else forward()

    return store


def _copies_another_size(call, forward):
    status, headers, body = forward()
    return status, headers, body.replace(b"<Size>", b"<Size>1") if call.name == "list_parts" else body


@pytest.mark.parametrize(
    "store",
    [
        refusing("copy_part", s3_error(501, "NotImplemented")),
        refusing("copy_part", s3_error(403, "AccessDenied")),
        refusing("copy_part", (200, {"ETag": '"empty"'}, b"")),
        _equal_parts_only(),
        _copies_another_size,
    ],
    ids=["no copies", "denied", "taken for an upload", "equal parts only", "range ignored"],
)
def test_a_refused_copy_is_streamed(relay, bucket, medium, tmp_path, store):
    (tmp_path / "src.safetensors").write_bytes(save(medium))
    ckptio.convert(tmp_path / "src.safetensors", tmp_path / "out.safetensors")
    put_model(bucket, medium)
    relay.intercept, progress = store, []
    plan(relay, bucket, limits=HASTY).run(progress=lambda *state: progress.append(state))
    assert bucket.get("out.safetensors") == (tmp_path / "out.safetensors").read_bytes()
    assert relay.calls("copy_part") and len(relay.calls("create")) == 2 and not bucket.open_uploads()
    assert progress[-1][0] == progress[-1][1]


def test_a_source_replaced_during_a_copy_is_noticed(relay, bucket, medium):
    def replace_first(call, forward):
        if call.name == "copy_part":
            put_model(bucket, weights(0.001, 17, seed=1))
        return forward()

    put_model(bucket, medium)
    relay.intercept = replace_first
    with pytest.raises(ckptio.SourceChangedError):
        plan(relay, bucket).run()
    assert not bucket.keys("out") and not bucket.open_uploads()


def test_copied_bytes_are_verified_against_their_source(relay, bucket, medium):
    def verify():
        return ckptio.verify(bucket.url("out.safetensors"), deep=True, storage_options=relay.options)

    put_model(bucket, medium)
    plan(relay, bucket).run()
    assert (verify().problems, verify().unchecked) == ([], [])
    good = bucket.get("out.safetensors")
    bucket.put("out.safetensors", good[:-1] + bytes([good[-1] ^ 1]))
    assert "from which they were copied" in verify().problems[0]
    with pytest.raises(ckptio.PlanError, match="--overwrite"):
        plan(relay, bucket).run()
    put_model(bucket, SMALL)
    assert verify().ok and "copied by the store" in verify().unchecked[0]
