"""An address loses its secrets and nothing else, and a place is known by its account and cloud."""

import json
import zipfile

import pytest
from safetensors.numpy import save, save_file

import ckptio
from ckptio._addresses.endpoints import endpoint_name
from ckptio._addresses.redact import redact, shown
from ckptio._core.errors import ArgumentError
from support.values import assert_same, load_shards, random_arrays

ARRAYS = random_arrays(2, (4, 4))
SECRET = "dummySecret123"
# Each with what is shown of it.
REFUSED = {
    f"az://box/m.bin?sv=2021-08-06&se=2099-01-01T00:00:00Z&sig={SECRET}": "az://box/m.bin",
    f"abfss://box@me.dfs.core.windows.net/m?sig={SECRET}": "abfss://box@me.dfs.core.windows.net/m",
    f"s3://KEY:{SECRET}@bucket/m.bin": "s3://bucket/m.bin",
    f"s3://KEY:a/{SECRET}+b@bucket/m.bin": "s3://bucket/m.bin",
    f"s3://bucket/m.bin?X-Amz-Credential={SECRET}&X-Amz-Signature=1": "s3://bucket/m.bin",
    f"gs://bucket/m.bin?X-Goog-Signature={SECRET}": "gs://bucket/m.bin",
    f"hf://me:{SECRET}@owner/repo": "hf://owner/repo",
    f"hf://hf_{SECRET * 3}@owner/repo": "hf://owner/repo",
    f"http://me:x/{SECRET}@127.0.0.1:1/m.bin": "http://127.0.0.1:1/m.bin",
    f"http://me:12/{SECRET}@127.0.0.1:1/m.bin": "http://127.0.0.1:1/m.bin",
    f"http://me:{SECRET}#x@127.0.0.1:1/m.bin": "http://127.0.0.1:1/m.bin",
    f"ftp://me:{SECRET}?x@127.0.0.1:1/m.bin": "ftp://127.0.0.1:1/m.bin",
    f"http:/me:{SECRET}@127.0.0.1:1/m.bin": "http:/127.0.0.1:1/m.bin",
    f" http://me:{SECRET}@127.0.0.1:1/m.bin": " http://127.0.0.1:1/m.bin",
    f"simplecahce::http://127.0.0.1:1/m.bin?key={SECRET}": "simplecahce::http://127.0.0.1:1/m.bin",
    f"zip://m::s3://KEY:{SECRET}@bucket/a.zip": "zip://m::s3://bucket/a.zip",
}
NAMES = ["1:1-merge", "team/llama::sft", "run?lr=1e-4", "a:b@c", "zip::best"]


@pytest.mark.parametrize("url", REFUSED)
def test_a_misplaced_secret_is_refused_and_not_shown(url):
    assert shown(url) == REFUSED[url]
    with pytest.raises(ArgumentError) as caught:
        ckptio.open(url)
    assert SECRET not in str(caught.value)


def test_no_report_or_log_of_a_bulk_run_has_a_misplaced_secret(cli, tmp_path):
    save_file(ARRAYS, model := str(tmp_path / "m.safetensors"))
    jobs = [{"source": url, "dest": f"{tmp_path}/a{n}"} for n, url in enumerate(REFUSED)]
    jobs += [{"source": model, "dest": url} for url in REFUSED]
    for key in ("adapter", "files_from"):
        jobs += [{"source": model, "dest": f"{tmp_path}/{key}{n}", key: url} for n, url in enumerate(REFUSED)]
    (tmp_path / "jobs").write_text("\n".join(map(json.dumps, jobs)))
    done = cli("bulk", "--jobs", tmp_path / "jobs", "--report", tmp_path / "r.jsonl", "--workers", 1, "-v")
    report = (tmp_path / "r.jsonl").read_text()
    rows = [json.loads(line) for line in report.splitlines()]
    assert [row["status"] for row in rows] == ["failed"] * len(jobs)
    assert {row["source"] for row in rows} == {model, *REFUSED.values()}
    assert SECRET not in done.stdout + done.stderr + report


@pytest.mark.parametrize("word", [f"http://me:{SECRET}@127.0.0.1:1/m", f"secret={SECRET}"])
def test_a_usage_error_quotes_no_secret(cli, word):
    done = cli("verify", "model", word)
    assert done.returncode == 2 and "extra argument" in done.stderr and SECRET not in done.stderr


def test_a_library_quotes_no_secret():
    message = f"404, url=URL('http://me:{SECRET}@host/a?k=a'{SECRET}'), at /b?sv=1&sig={SECRET} in a?b=c"
    assert redact(message) == "404, url=URL('http://host/a'), at /b in a?b=c"


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "root",
    [
        *("/data", "memory://top", "s3://bucket", "gs://bucket", "az://box", "hf://owner/repo@main"),
        *("abfs://box@me.dfs.core.windows.net", "ftp://me@host:21", "simplecache::s3://bucket"),
    ],
)
def test_a_name_is_shown_whole(root, name):
    assert shown(f"{root}/{name}/model.safetensors") == f"{root}/{name}/model.safetensors"


@pytest.mark.parametrize("store", ["local", pytest.param("s3", marks=pytest.mark.heavy)])
def test_bulk_converts_and_names_each_odd_repo(store, request, tmp_path):
    for name in NAMES:
        (tmp_path / "raw" / name).mkdir(parents=True)
        save_file(ARRAYS, tmp_path / "raw" / name / "model.safetensors")
    source, options = f"{tmp_path}/raw", {}
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        source, options = bucket.url("raw"), bucket.s3.options
        for name in NAMES:
            bucket.put(f"raw/{name}/model.safetensors", save(ARRAYS))
    for status in ("converted", "skipped"):
        jobs = ckptio.bulk(source, tmp_path / "out", source_options=options, workers=1).jobs
        assert {job.source: job.status for job in jobs} == {f"{source}/{name}": status for name in NAMES}
    for name in NAMES:
        assert_same(load_shards(tmp_path / "out" / name), ARRAYS)


@pytest.mark.parametrize("name", NAMES)
def test_an_archive_and_its_member_may_have_odd_names(tmp_path, name):
    path = tmp_path / f"{name.replace('/', '-')}.zip"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"top/{name}/model.safetensors", save(ARRAYS))
    assert_same(ckptio.open(f"zip://top/{name}::{path}"), ARRAYS)


def test_each_cloud_has_one_name_for_all_its_regions():
    clouds = [
        ("s3.amazonaws.com", "s3.eu-west-1.amazonaws.com:443"),
        ("s3.us-gov-west-1.amazonaws.com", "s3-fips.us-gov-east-1.amazonaws.com"),
        ("s3.cn-north-1.amazonaws.com.cn", "s3.cn-northwest-1.amazonaws.com.cn"),
        ("localhost:9000", "127.0.0.1:9000"),
    ]
    names = [{endpoint_name(f"https://{host}") for host in hosts} for hosts in clouds]
    assert names == [{"aws"}, {"aws-us-gov"}, {"aws-cn"}, {"127.0.0.1:9000"}]
