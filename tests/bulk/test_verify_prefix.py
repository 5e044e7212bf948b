"""`verify` on every repo under a prefix."""

import json
import os

import pytest
from safetensors.numpy import save_file

import ckptio
from support.proxy import relayed, s3_error
from support.values import random_arrays

NAMES = ["a", "a/inner", "team/b", "team/x"]


@pytest.fixture
def out(tmp_path):
    """The outputs of a repo, of one inside it, of one in a folder, and of a loose file."""
    for name in NAMES[:3]:
        (tmp_path / "in" / name).mkdir(parents=True)
        (tmp_path / "in" / name / "config.json").write_text('{"model_type": "toy"}')
        save_file(random_arrays(), tmp_path / "in" / name / "model.safetensors")
    save_file(random_arrays(), tmp_path / "in/team/x.safetensors")
    assert ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1, max_shard_size="1KiB").ok
    return tmp_path / "out"


def failed(result):
    return [os.path.relpath(repo.url, result.url) for repo in result.repos if not repo.ok]


def empty(folder):
    for file in filter(os.path.isfile, folder.iterdir()):
        file.unlink()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "model-00001-of-00002.safetensors", 100),
        lambda folder: (folder / "model.safetensors.index.json").unlink(),
        empty,
    ],
)
def test_each_repo_is_checked_whatever_is_left_of_it(out, name, damage):
    whole = ckptio.verify(out, deep=True)
    assert whole.ok and [repo.url for repo in whole.repos] == [str(out / name) for name in NAMES]
    damage(out / name)
    result = ckptio.verify(out)
    assert (result.ok, failed(result), len(result.repos)) == (False, [name], 4)
    assert all(str(out / name) in problem for problem in result.problems)


def test_a_prefix_needs_no_records_and_one_repo_is_no_prefix(out, tmp_path):
    (tmp_path / "in/team/b/model.safetensors").unlink()
    assert failed(ckptio.verify(tmp_path / "in")) == ["team/b"]
    one = ckptio.verify(out / "team/b")
    assert (one.ok, one.repos) == (True, [])
    (tmp_path / "nothing/here").mkdir(parents=True)
    assert not ckptio.verify(tmp_path / "nothing").ok


def test_the_command_names_the_repos_that_fail(out, cli):
    assert f"ok: {out}, 4 repos, 0 failed" in cli("verify", out).stdout
    shard = out / "team/b/model-00002-of-00002.safetensors"
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    done = cli("verify", out, "--deep")
    assert (done.returncode, f"failed: {out}/team/b\n" in done.stdout) == (1, True)
    printed = json.loads(cli("verify", out, "--deep", "--json").stdout)
    assert (printed["ok"], [repo["ok"] for repo in printed["repos"]]) == (False, [True, True, False, True])


def test_a_repo_that_cannot_be_read_is_an_error_and_hides_no_other(out, bucket):
    url = bucket.upload(out, "out")
    with relayed(bucket.s3) as relay:
        relay.intercept = lambda call, forward: (
            s3_error(403, "AccessDenied") if "team/b/model" in call.key else forward()
        )
        result = ckptio.verify(url, storage_options=relay.options)
    assert (failed(result), len(result.repos), result.problems) == (["team/b"], 4, [])
    assert "access denied" in result.errors[0]
