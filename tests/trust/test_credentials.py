"""Storage options go to one store and host, and each call signs with its own."""

import json
import pickle

import numpy as np
import pytest
from fsspec import register_implementation
from fsspec.implementations.memory import MemoryFileSystem
from safetensors.numpy import save, save_file

import ckptio
from ckptio._addresses.owners import assign
from ckptio._storage.accounts import Account, connect
from support.servers import S3, SECRET
from support.values import random_arrays
from support.web import serving

ARRAYS = random_arrays(2, (4, 4))
HEADERS = {"headers": {"X-Api-Key": SECRET}}
KEYS, TOKEN = {"key": "k", "secret": "s", "token": "t"}, {"token": "t"}
A, B = "https://a.example/m", "https://b.example/m"
RAW, SERVED = (f"abfs://box@{name}.dfs.core.windows.net/m" for name in ("raw", "served"))


@pytest.mark.parametrize(
    ("options", "source", "other", "owners"),
    [
        (KEYS, "s3://a/m", "hf://o/r", "source"),
        (KEYS, "s3://a/m", "gs://b/m", "source"),
        (KEYS, "s3://a/m", "ftp://host/m", "source"),
        (KEYS, "s3://a/m", "s3://b/m", "source other"),
        (KEYS, "hf://o/r", "s3://b/m", "other"),
        (TOKEN, "s3://a/m", "hf://o/r", "source"),
        (TOKEN, "gs://a/m", "https://huggingface.co/o/r", "source"),
        (TOKEN, "hf://o/r", "https://huggingface.co/o/base", "source other"),
        (TOKEN, A, "hf://o/r", "source"),
        (TOKEN, "local", "hf://o/r", "other"),
        (HEADERS, A, B, "source"),
        (HEADERS, A, "hf://o/r", "source"),
        (HEADERS, A, "http://a.example/m", "source"),
        (HEADERS, A, "https://a.example:8443/m", "source"),
        (HEADERS, A, "https://A.example:443/base", "source other"),
        ({"https": HEADERS}, f"simplecache::{A}", f"zip://m::{B}", "source"),
        ({"hf": TOKEN}, "gs://a/m", "hf://o/r", "other"),
        ({"sas_token": "t"}, RAW, SERVED, "source"),
        ({"sas_token": "t"}, RAW, RAW.replace("windows", "usgovcloudapi"), "source"),
        ({"account_name": "served", "sas_token": "t"}, RAW, SERVED, "other"),
        ({"password": "p"}, "ftp://one/m", "ftp://two/m", "source"),
    ],
)
def test_a_sources_options_have_one_owner(options, source, other, owners):
    assigned = pickle.loads(pickle.dumps(assign(options, [source], [other])))
    expected = [options if name in owners else {} for name in ("source", "other")]
    assert [assigned.of(source), assigned.of(other)] == expected


def test_each_store_gets_what_is_under_its_scheme():
    assigned = assign(KEYS | {"hf": {"token": "hub"}}, ["s3://a/m"], ["hf://o/r"])
    assert (assigned.of("s3://a/m"), assigned.of("hf://o/r")) == (KEYS, {"hf": {"token": "hub"}})


@pytest.fixture
def hosts(tmp_path):
    """Two servers with the same repo, adapter and file, where "bucket" is a bucket too."""
    for folder in ("bucket", "lora"):
        (tmp_path / folder).mkdir()
    save_file({"fc.weight": np.ones((4, 4), "float32")}, tmp_path / "bucket/model.safetensors")
    (tmp_path / "bucket/config.json").write_text("{}")
    factors = {"A": np.ones((1, 4), "float32"), "B": np.ones((4, 1), "float32")}
    factors = {f"base_model.model.fc.lora_{name}.weight": each for name, each in factors.items()}
    save_file(factors, tmp_path / "lora/adapter_model.safetensors")
    (tmp_path / "lora/adapter_config.json").write_text('{"peft_type": "LORA", "r": 1, "lora_alpha": 1}')
    with serving(tmp_path) as own, serving(tmp_path) as other:
        yield own, other


def who_saw_it(*servers):
    assert all(server.log for server in servers)
    return [SECRET in repr(server.log) for server in servers]


@pytest.mark.parametrize("flag", ["--source-option", "-o"])
@pytest.mark.parametrize(("option", "folder"), [("--files-from", "bucket"), ("--adapter", "lora")])
def test_headers_do_not_follow_to_another_host(hosts, cli, tmp_path, flag, option, folder):
    own, other = hosts
    source = own.url("bucket/model.safetensors")
    done = cli("convert", source, tmp_path / "out", option, other.url(folder), flag, f"headers.Key={SECRET}")
    assert done.returncode == 0, done.stderr
    assert who_saw_it(own, other) == [True, False]


def test_a_stored_plan_keeps_them_apart(hosts, tmp_path):
    own, other = hosts
    text = ckptio.plan(own.url("bucket"), tmp_path / "out", adapter=other.url("lora")).to_json()
    ckptio.Plan.from_json(text, source_options=HEADERS).run()
    assert who_saw_it(own, other) == [True, False]


def test_they_do_not_follow_a_jobs_own_places(hosts, tmp_path):
    own, other = hosts
    job = {"source": own.url("bucket"), "dest": str(tmp_path / "out"), "adapter": other.url("lora")}
    assert [each.error for each in ckptio.convert_many([job], workers=1, source_options=HEADERS)] == [None]
    assert who_saw_it(own, other) == [True, False]


def test_they_do_not_follow_a_job_to_another_store(hosts, tmp_path):
    own, other = hosts
    sources = ["s3://bucket/model.safetensors", other.url("bucket/model.safetensors")]
    jobs = [(source, tmp_path / f"{number}.safetensors") for number, source in enumerate(sources)]
    options = S3(own.url()).options | {"token": SECRET}
    assert [each.error for each in ckptio.convert_many(jobs, workers=1, source_options=options)] == [None] * 2
    assert who_saw_it(own, other) == [True, False]


def test_they_do_not_follow_a_list_of_jobs_to_its_sources(hosts, tmp_path):
    own, other = hosts
    (tmp_path / "jobs").write_text(json.dumps({"source": other.url("bucket"), "dest": str(tmp_path / "out")}))
    result = ckptio.bulk(jobs=own.url("jobs"), workers=1, source_options=HEADERS)
    assert [job.error for job in result.jobs] == [None]
    assert who_saw_it(own, other) == [True, False]


def test_options_that_fit_two_hosts_go_to_neither(hosts, tmp_path):
    jobs = [(host.url("bucket"), tmp_path / f"out{number}") for number, host in enumerate(hosts)]
    with pytest.raises(ckptio.Error, match="could be for"):
        ckptio.convert_many(jobs, workers=1, source_options=HEADERS)
    assert not any(host.log for host in hosts)


@pytest.mark.parametrize("command", ["convert", "diff"])
def test_a_token_for_a_whole_command_goes_to_neither_of_two_stores(web, cli, command):
    env = {"HF_ENDPOINT": web.url(), "STORAGE_EMULATOR_HOST": web.url(), "NO_GCE_CHECK": "true"}
    done = cli(command, "hf://owner/repo", "gs://bucket/m", "-o", f"token={SECRET}", env=env)
    assert done.returncode == 2 and "could be for" in done.stderr and not web.log


class Secret:
    def __init__(self, value):
        self.value = value

    def __repr__(self):
        return "Secret(***)"


def test_only_equal_settings_share_a_client():
    class Numbered(Account):
        variables = ()

        def __init__(self, options):
            self.number = options["a"][0].value

    secret = Secret(0)
    assert connect(Numbered, {"a": [secret]}) is connect(Numbered, {"a": [secret]})
    # Each of these is dropped at once, so that Python may give its address to the next.
    assert [connect(Numbered, {"a": [Secret(n)]}).number for n in range(200)] == [*range(200)]


def test_another_filesystem_gets_each_callers_credential():
    seen = []

    class Signing(MemoryFileSystem):
        protocol = "signing"

        def cat_file(self, path, start=None, end=None):
            seen.append(self.storage_options["credential"].value)
            return super().cat_file(path, start=start, end=end)

    register_implementation("signing", Signing, clobber=True)
    Signing().pipe_file("signing://m.safetensors", save(ARRAYS))
    for caller in "ab":
        seen.clear()
        ckptio.open("signing://m.safetensors", storage_options={"credential": Secret(caller)})
        assert set(seen) == {caller}
