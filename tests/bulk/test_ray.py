"""The Ray engine, for real."""

import json

import pytest
from safetensors.numpy import load_file

from support.isolation import can_isolate, run_isolated
from support.values import assert_same, random_arrays

pytestmark = pytest.mark.heavy


def test_a_cluster_finishes_after_losing_one_of_its_two_nodes(tmp_path):
    if not can_isolate():
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    done = run_isolated("-m", "tests.bulk.two_nodes", tmp_path, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
    outcome = json.loads((tmp_path / "outcome.json").read_text())
    assert (outcome["status"], outcome["summary"]["converted"], outcome["summary"]["failed"]) == (1, 8, 1)
    for number in range(8):
        first, second = map(load_file, (tmp_path / f"out/r{number}").glob("*.safetensors"))
        assert_same(first | second, random_arrays(seed=number))
    for (status, message), cause in zip(
        outcome["refusals"], ["lower --memory", "cannot reach the Ray cluster"]
    ):
        assert status == 2
        assert cause in message


def test_a_run_ends_as_a_local_one_does_whatever_befalls_it(tmp_path):
    if not can_isolate():
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    done = run_isolated("-m", "tests.bulk.mishaps", tmp_path, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
    for number in range(4):
        assert_same(load_file(tmp_path / f"d/r{number}/model.safetensors"), random_arrays(seed=number))
