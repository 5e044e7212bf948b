"""`to_ray` and `write` of a dataset, on a real Ray."""

import json

import pytest
import torch
from safetensors.torch import load_file

from support.isolation import can_isolate, run_isolated
from support.models import lay_out

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    if not can_isolate():
        pytest.skip("Ray runs only in a network namespace, and none can be made here")
    folder = tmp_path_factory.mktemp("ray")
    torch.manual_seed(0)
    shapes = {"embed.weight": (9000, 1024), "norm.weight": (1024,)}
    shapes |= {
        f"layers.{n}.{module}.weight": (2048, 1024) for n in range(3) for module in ("attention", "mlp")
    }
    tensors = {name: torch.randn(shape).bfloat16() for name, shape in shapes.items()}
    files = {"config.json": {"dtype": "bfloat16"}, "tokenizer.json": {"version": "1.0"}}
    lay_out(folder / "in", files | {"model.safetensors": tensors})
    done = run_isolated("-m", "tests.integrations.ray_pipeline", folder, capture_output=True, timeout=400)
    assert done.returncode == 0, done.stderr[-5000:]
    return folder


@pytest.fixture(scope="module")
def outcome(folder):
    return json.loads((folder / "outcome.json").read_text())


def test_a_mapped_dataset_becomes_a_whole_repo(folder):
    source, out = (load_file(folder / name / "model.safetensors") for name in ("in", "out"))
    torch.testing.assert_close(out, {name: 2 * each.float() for name, each in source.items()}, rtol=0, atol=0)
    assert json.loads((folder / "out/config.json").read_text())["dtype"] == "float32"
    assert (folder / "out/tokenizer.json").read_bytes() == (folder / "in/tokenizer.json").read_bytes()


def test_batches_survive_rays_numpy_format(folder):
    source, out = (load_file(folder / name / "model.safetensors") for name in ("in", "numpy"))
    torch.testing.assert_close(out, source, rtol=0, atol=0)


def test_the_workers_read_and_each_is_sent_only_its_own_tensors(outcome):
    assert outcome["read_by_driver"] < 1000
    assert outcome["tasks"] == [1, 1, 2]


@pytest.mark.parametrize(("mishap", "cause"), [("lost", "batches end before"), ("repeated", "of 'embed")])
def test_a_lost_or_repeated_chunk_fails_and_leaves_nothing_that_loads(outcome, mishap, cause):
    writing, opening = outcome[mishap]
    assert cause in writing
    assert opening is not None


def test_a_filter_on_names_reads_only_the_matching_bytes(outcome):
    found, fetched = outcome["mlp"]
    assert found == 3 * 2048 * 1024 * 2
    assert found <= fetched <= 1.05 * found
    assert outcome["none"] == [[], 0]


def test_a_query_without_the_data_reads_none(outcome):
    assert outcome["count"] == [9, 0]
    names, fetched = outcome["names"]
    assert (len(names), names[0], fetched) == (9, "embed.weight", 0)


def test_a_filter_on_the_data_is_left_to_ray(outcome):
    assert outcome["on_data"][0] == 9


def test_the_docstrings_example_runs(outcome):
    assert outcome["example"] == [0, 1]
