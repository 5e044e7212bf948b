"""The benchmark's small twin. It checks every report and every output by itself, and raises on a fault."""

import shutil

import pytest

from benchmarks import bulk, inventory
from support.isolation import can_isolate

pytestmark = pytest.mark.heavy


@pytest.mark.skipif(not shutil.which("minio"), reason="needs minio on PATH")
def test_a_mixed_bucket_converts_on_both_engines_with_a_worker_killed(tmp_path):
    killed = [row for row in bulk.run(tmp_path, tiny=True) if "13 bit-equal, 5 reported" in row.note]
    engines = ["local", "ray"] if can_isolate() else ["local"]
    assert [row.contender for row in killed] == [f"ckptio, {engine} engine" for engine in engines]


@pytest.mark.skipif(not shutil.which("minio"), reason="needs minio on PATH")
def test_a_mixed_bucket_is_scanned_and_found_done(tmp_path):
    assert len(inventory.run(tmp_path, tiny=True)) == 6
