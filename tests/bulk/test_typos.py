"""A typo that ckptio has noticed fails the run."""

import pytest

import ckptio
from support.switches import save_version

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def job(tmp_path):
    return {"source": save_version(tmp_path / "in/a", "one file", 1), "dest": tmp_path / "out"}


@pytest.mark.parametrize("key", ["casts", "Cast", "--cast", "max-shard-size", "dequantise", "exlcude"])
def test_a_misspelt_key_stops_the_run_before_it_starts(job, key):
    with pytest.raises(ckptio.PlanError, match=f"'{key}' is not an option: write '"):
        ckptio.bulk(jobs=[job | {key: "float16"}], workers=1)
    assert not job["dest"].exists()


def test_the_users_own_keys_are_only_noted(job):
    own = dict.fromkeys(["ticket", "name", "id", "owner", "date", "comment", "priority", "team"], "x")
    assert ckptio.bulk(jobs=[job | own], workers=1).jobs[0].codes == ["unknown-key"]


@pytest.mark.parametrize("globs", [{"only": ["a", "bb"]}, {"cast": "float16", "keep": "*.nrom.*"}], ids=str)
def test_a_glob_that_matches_nowhere_fails_the_run(job, globs):
    result = ckptio.bulk(job["source"].parent, job["dest"], workers=1, **globs)
    assert not result.ok and "--allow glob-unmatched" in result.errors[0]
    assert ckptio.bulk(job["source"].parent, job["dest"], workers=1, allow="glob-unmatched", **globs).ok


def test_a_jobs_own_glob_must_match_its_repo(job):
    (failed,) = ckptio.bulk(jobs=[job | {"cast": "float16", "keep": "*.nrom.*"}], workers=1).failed
    assert "nrom" in failed.error and not job["dest"].exists()
