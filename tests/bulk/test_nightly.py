"""A bucket that stays in step, on both engines. nightly.py has the story and its checks."""

import pytest

from support.isolation import can_isolate, run_isolated
from tests.bulk.nightly import live


def test_on_local_processes(s3):
    live(s3, "--workers", "1")


@pytest.mark.heavy
def test_on_ray(tmp_path):
    if not can_isolate():
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    done = run_isolated("-m", "tests.bulk.nightly", tmp_path, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr[-5000:]
