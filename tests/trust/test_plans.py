"""Plans and records as JSON: they round-trip, old ones still read, and damaged ones are refused."""

import json
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio
from support.values import assert_same, files_in, load_shards, random_arrays

VERSION_1 = Path(__file__).with_name("version_1")
ARRAYS = random_arrays(2, (4, 8))


@pytest.fixture
def edited(tmp_path):
    """Nodes of every common kind, over a plain and a deflated file."""
    save_file(ARRAYS, tmp_path / "m.safetensors", {"note": "é"})
    np.savez_compressed(tmp_path / "m.npz", **ARRAYS)
    a, b = (ckptio.open(tmp_path / name)["layers.0.weight"] for name in ("m.safetensors", "m.npz"))
    joined = ckptio.concat([a[::-1], b], axis=1)
    return ckptio.Checkpoint({"joined": joined, "cast": a.T.cast("float16"), "view": joined.reshape(-1)[3:9]})


@pytest.mark.parametrize("to", ["safetensors", "torch", "gguf", "npz", "parquet"])
def test_a_plan_round_trips(edited, tmp_path, to):
    plan = ckptio.plan(edited, tmp_path / "out", to=to, max_shard_size=100, limits=ckptio.Limits(max_rank=9))
    loaded = ckptio.Plan.from_json(json.dumps(json.loads(plan.to_json()), indent=1))
    assert loaded.to_json() == plan.to_json() and loaded.estimate == plan.estimate
    loaded.run()
    assert_same(ckptio.open(tmp_path / "out"), edited)
    assert plan.run().status == "skipped"


def test_plans_of_the_corpus_round_trip(corpus, tmp_path):
    names = json.loads((corpus / "expected.json").read_text())
    assert len(names) > 10
    for name in names:
        if ckptio.open(corpus / name):
            text = ckptio.plan(corpus / name, tmp_path, to="arrow", allow_skipped=True).to_json()
            assert ckptio.Plan.from_json(text).to_json() == text, name
        else:
            with pytest.raises(ckptio.PlanError, match="no tensors"):
                ckptio.plan(corpus / name, tmp_path, allow_skipped=True)


def test_a_plan_is_pinned_to_its_source(edited, tmp_path):
    text = ckptio.plan(edited, tmp_path / "out").to_json()
    save_file(random_arrays(3), tmp_path / "m.safetensors")
    with pytest.raises(ckptio.SourceChangedError):
        ckptio.Plan.from_json(text).run()


def test_arrays_in_memory_cannot_leave_the_process(tmp_path):
    with pytest.raises(ckptio.PlanError, match="arrays in memory"):
        ckptio.plan(ckptio.Checkpoint(ARRAYS), tmp_path).to_json()


@pytest.mark.parametrize("text", ["", "[]", "{}", '{"ckptio_plan": 1}', b"\xff", "[" * 100_000], ids=len)
def test_other_text_is_not_a_plan(text):
    with pytest.raises(ckptio.PlanError, match="not a ckptio plan"):
        ckptio.Plan.from_json(text)


def test_newer_versions_ask_for_an_upgrade(tmp_path):
    with pytest.raises(ckptio.PlanError, match=r"version 5.*upgrade"):
        ckptio.Plan.from_json('{"ckptio_plan": 5, "anything": []}')
    ckptio.convert(ckptio.Checkpoint(ARRAYS), tmp_path)
    (tmp_path / ".ckptio/model.safetensors.run.json").write_text('{"version": 3}')
    with pytest.raises(ckptio.UnsupportedError, match="upgrade"):
        ckptio.convert(ckptio.Checkpoint(ARRAYS), tmp_path)


@pytest.mark.parametrize("name", ["../escaped.safetensors", "{}/escaped.safetensors", "a/../../escaped"])
def test_a_plan_cannot_write_outside_its_folder(edited, tmp_path, name):
    document = json.loads(ckptio.plan(edited, tmp_path / "out/m.safetensors").to_json())
    document["body"]["tasks"][0]["file"] = name.format(tmp_path)
    with pytest.raises(ckptio.Error, match="inside its own folder"):
        ckptio.Plan.from_json(json.dumps(document))


def test_a_plan_cannot_overwrite_what_it_reads(edited, tmp_path):
    document = json.loads(ckptio.plan(edited, tmp_path / "out.safetensors").to_json())
    document["body"]["tasks"][0]["file"] = "m.safetensors"
    with pytest.raises(ckptio.PlanError, match="source's files"):
        ckptio.Plan.from_json(json.dumps(document)).run(overwrite=True)


def test_a_plan_cannot_leave_part_of_a_tensor_unwritten(edited, tmp_path):
    document = json.loads(ckptio.plan(edited, tmp_path / "out").to_json())
    tiles = document["body"]["tasks"][0]["entries"][0][1]["tiles"]
    tiles[1][0] = [0, 4]
    with pytest.raises(ckptio.PlanError, match="gap"):
        ckptio.Plan.from_json(json.dumps(document))


def _twice(value):
    return value * 2 if isinstance(value, list) else None


def _mutations(value):
    """Changes one place at a time, in place, and yields."""
    for key in list(value) if isinstance(value, dict) else range(len(value)):
        old = value[key]
        if key in ("url", "folder", "limits"):
            continue
        if isinstance(old, dict | list):
            yield from _mutations(old)
        others = {int: [-1, 0, 3, 1 << 62], str: ["", "x", "int8", "Q4_0"], list: [[], _twice(old)]}
        for value[key] in others.get(type(old), [None]):
            yield
        value[key] = old


@pytest.mark.filterwarnings("ignore:.*overflowed")
def test_any_damaged_plan_runs_or_raises_our_own_error(edited, tmp_path):
    document = json.loads(ckptio.plan(edited, tmp_path / "out", max_shard_size=300, fsync=False).to_json())
    outcomes = []
    for _ in _mutations(document):
        outcomes.append(None)
        with suppress(ckptio.Error):
            outcomes[-1] = ckptio.Plan.from_json(json.dumps(document)).run(overwrite=True)
    assert outcomes.count(None) > 300 and any(outcomes)


def test_a_version_1_plan_still_runs(tmp_path):
    source = shutil.copy(VERSION_1 / "out/model-00001-of-00002.safetensors", tmp_path / "source.safetensors")
    text = (VERSION_1 / "plan.json").read_text().replace("FOLDER", str(tmp_path))
    ckptio.Plan.from_json(text.replace("MTIME", str(source.stat().st_mtime_ns))).run()
    weight = np.arange(6, dtype=np.float32).reshape(2, 3)
    expected = {"turned": weight.T.astype(np.float16), "doubled": np.concatenate([weight, weight])}
    assert_same(load_shards(tmp_path / "out"), expected)


def test_version_1_records_still_verify_and_resume(tmp_path):
    shutil.copytree(VERSION_1 / "out", out := tmp_path / "out")
    source = ckptio.Checkpoint(
        {"a": np.arange(6, dtype=np.float32).reshape(2, 3), "b": np.arange(3, dtype=np.int8)}
    )
    for url in (out, *out.glob("*.safetensors")):
        result = ckptio.verify(url, deep=True)
        assert result.ok and not result.unchecked
    assert ckptio.convert(source, out, max_shard_size=1).status == "skipped"
    assert files_in(out) == files_in(VERSION_1 / "out")
