"""Arithmetic on checkpoints, `map`, a repo's other files, and writing a repo from a stream."""

import json
import pickle

import duckdb
import numpy as np
import pyarrow as pa
import pytest
import torch

import ckptio
from ckptio._core import names
from support.models import lay_out, loaded, saved, tiny
from support.values import assert_same, files_in, load_shards

pytestmark = pytest.mark.filterwarnings("ignore")

MLP, STEPS = "layers.0.mlp.weight", torch.arange(6).reshape(2, 3)


def repo(folder, seed=0, **others):
    random = torch.Generator().manual_seed(seed)
    tensors = {name: torch.randn(8, 16, generator=random).bfloat16() for name in (MLP, "embed.weight")}
    tensors |= {"steps": STEPS} | others
    files = {
        "config.json": {"dtype": "bfloat16"},
        "README.md": f"seed {seed}",
        "sub/notes.txt": "n",
        ".env": "A=1",
    }
    return ckptio.open(lay_out(folder, files | {"model.safetensors": tensors})), tensors


def floats(function, *states):
    first = states[0]
    return {n: function(*(s[n].float() for s in states)) if n != "steps" else first[n] for n in first}


@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: a + 0.5 * (b - a),
        lambda a, b: np.float32(0.25) * a - b / 4,
        lambda a, b: 1 - abs(-a) * b**2,
        lambda a, b: sum([a, b]) / b,
    ],
)
def test_arithmetic_equals_torchs_and_reads_no_float(tmp_path, function):
    (a, ours), (b, theirs) = repo(tmp_path / "a"), repo(tmp_path / "b", 1)
    result = pickle.loads(pickle.dumps(function(a, b)))
    assert_same(result, floats(function, ours, theirs))
    before = a.traffic.bytes
    function(a, b)
    assert a.traffic.bytes - before <= 2 * STEPS.nbytes


def test_a_merge_has_the_left_ones_files_and_resumes(tmp_path):
    (base, ours), (tuned, theirs) = repo(tmp_path / "a"), repo(tmp_path / "b", 1)
    merged = (base + 0.5 * (tuned - base)).cast("float16")
    ckptio.convert(merged, out := tmp_path / "out", memory="64KiB")
    assert_same(load_shards(out), floats(lambda a, b: (a + 0.5 * (b - a)).half(), ours, theirs))
    assert dict(merged.files) == {name: data for name, data in files_in(out).items() if "model" not in name}
    assert (
        merged.files["README.md"] == b"seed 0"
        and json.loads(merged.files["config.json"])["dtype"] == "float16"
    )
    assert ckptio.Plan.from_json(ckptio.plan(merged, out).to_json()).run().status == "skipped"
    with pytest.raises(ckptio.Error):
        ckptio.convert(merged, tmp_path / "b", overwrite=True)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ({"extra": torch.ones(1)}, "adds 'extra'"),
        ({MLP: torch.ones(1, 16)}, r"mlp\.weight' is float32 \[1, 16\]"),
        ({"steps": STEPS + 1}, "'steps' differ"),
        ({"steps": STEPS.float()}, "'steps' is float32"),
    ],
)
def test_names_shapes_and_integers_must_agree(tmp_path, other, message):
    with pytest.raises(ckptio.PlanError, match=message):
        repo(tmp_path / "a")[0] - repo(tmp_path / "b", **other)[0]


@pytest.mark.parametrize("other", ["1", None, [1], np.ones(16), {}])
def test_only_numbers_and_checkpoints_are_operands(tmp_path, other):
    with pytest.raises(TypeError):
        repo(tmp_path)[0] * other


def test_models_of_other_settings_are_a_doubt(tmp_path):
    a, b = (ckptio.Checkpoint({"w": np.ones(2)}, config={"model_type": "x", "rope_theta": n}) for n in (1, 2))
    with pytest.raises(ckptio.DoubtError, match="rope_theta"):
        ckptio.convert(a + 0.5 * (b - a), tmp_path)


def test_checkpoints_are_equal_if_they_describe_the_same_tensors(tmp_path):
    model = repo(tmp_path)[0]
    assert model == model.select("*") == dict(model) and model != model * 2 and model != model.select(MLP)


def test_map_changes_only_what_matches(tmp_path):
    model, tensors = repo(tmp_path / "in")
    before = model.traffic
    pruned = model.map(lambda t: ckptio.where(abs(t) < 0.5, 0, t), "*.weight", exclude="embed.*")
    assert model.traffic == before and list(pruned) == list(model)
    ckptio.convert(pruned, tmp_path / "out")
    assert_same(
        load_shards(tmp_path / "out"), tensors | {MLP: torch.where(tensors[MLP].abs() < 0.5, 0, tensors[MLP])}
    )
    assert files_in(tmp_path / "out").keys() == {"model.safetensors", *model.files}


def test_a_shape_that_map_changes_must_fit_the_config(tmp_path):
    config = {"model_type": "new", "hidden_size": 4, "vocab_size": 8, "tie_word_embeddings": True}
    model = ckptio.Checkpoint({"model.embed_tokens.weight": np.ones((8, 4), "f4")}, config=config)
    assert not ckptio.plan(model.map(abs), tmp_path).doubts
    assert "config-mismatch" in ckptio.plan(model.map(lambda t: t[:5]), tmp_path).codes


@pytest.mark.parametrize(
    "function",
    [lambda t: t - t.mean(0), lambda t: t.map_rows(lambda rows: rows * 2), lambda t: t.to_numpy() * 2],
)
def test_map_keeps_ties(function):
    embed = ckptio.Checkpoint({"w": np.arange(6, dtype="f4").reshape(2, 3)})["w"]
    model = ckptio.Checkpoint({"embed": embed, "head": embed})
    assert model.map(function).table()["alias_of"].to_pylist() == [None, "embed"]
    assert model.map(function, "head").table()["alias_of"].to_pylist() == [None, None]
    assert ("head", embed) in model.items() and ("head", embed * 2) not in model.items()


def test_map_names_its_mistakes(tmp_path):
    model = repo(tmp_path)[0]
    with pytest.raises(ckptio.Error, match="no tensor matches"):
        model.map(abs, "*.attn.*")
    with pytest.raises(TypeError, match="function of a tensor first"):
        model.map("*.mlp.*", abs)
    with pytest.raises(TypeError, match=r"mlp\.weight' is a NoneType"):
        model.map(lambda t: None, MLP)


@pytest.mark.parametrize("revision", [None, 1])
def test_a_function_counts_as_finished_only_with_a_revision(tmp_path, revision):
    (model, tensors), factor = repo(tmp_path / "in"), [2]
    edited = model.map(
        lambda t: t.map_rows(lambda rows: rows * factor[0], dtype="float32", revision=revision), MLP
    )
    with pytest.raises(ckptio.PlanError, match="function"):
        ckptio.plan(edited, tmp_path / "out").to_json()
    ckptio.convert(edited, tmp_path / "out")
    factor[0] = 3
    assert (ckptio.convert(edited, tmp_path / "out").status == "skipped") == bool(revision)
    assert torch.equal(load_shards(tmp_path / "out")[MLP], tensors[MLP].float() * (2 if revision else 3))


def test_files_are_those_that_a_conversion_carries(tmp_path, web):
    model = repo(tmp_path / "in")[0]
    assert list(model.files) == ["README.md", "config.json", "sub/notes.txt"] and ".env" not in model.files
    assert model.files["config.json"] == (tmp_path / "in/config.json").read_bytes()
    assert ckptio.open(web.url("in")).files["README.md"] == b"seed 0"
    assert not ckptio.open(tmp_path / "in/model.safetensors").files
    assert json.loads(ckptio.Checkpoint({}, config={"a": 1}).files["config.json"]) == {"a": 1}
    (tmp_path / "in/large.txt").write_bytes(data := np.random.default_rng(0).bytes(20_000_000))
    assert ckptio.open(tmp_path / "in").files["large.txt"] == data


@pytest.mark.parametrize(
    ("weights", "config"),
    [("model.safetensors", "config.json"), ("adapter_model.safetensors", "adapter_config.json")],
)
def test_write_gives_the_repo_that_convert_does(tmp_path, weights, config):
    settings = {"peft_type": "LORA"} if "adapter" in config else {}
    files = {
        weights: {"q.lora_A.weight": torch.ones(4, 8)},
        config: settings,
        "vocab.txt": "a",
        ".env": "A=1",
    }
    model = ckptio.open(lay_out(tmp_path / "in", files))
    report = ckptio.write(model.batches(), tmp_path / "written", catalog=model)
    ckptio.convert(model, tmp_path / "converted")
    assert files_in(tmp_path / "written") == files_in(tmp_path / "converted") and ".env" in report.left_out
    assert (tmp_path / "written" / weights).exists()


def queried(model, expression, values="float32"):
    chunks = model.batches(values=values, batch_size=128)  # noqa: F841
    computed = f'list_transform("values", lambda x: {expression})'
    column = f"""CASE WHEN name = 'steps' THEN "values" ELSE {computed} END"""
    return duckdb.sql(f'SELECT * REPLACE ({column} AS "values") FROM chunks')


@pytest.mark.parametrize("expression", ["x * 2", "x::DOUBLE * 2"])
def test_sql_computes_weights(tmp_path, expression):
    model, tensors = repo(tmp_path / "in")
    ckptio.write(queried(model, expression), tmp_path / "out", catalog=model)
    assert_same(load_shards(tmp_path / "out"), floats(lambda t: (t * 2).bfloat16(), tensors))


def test_what_sql_streamed_never_passes_for_a_conversion(tmp_path):
    model = repo(tmp_path / "in")[0]
    ckptio.write(queried(model, "x * 2"), tmp_path / "out", catalog=model)
    with pytest.raises(ckptio.Error):
        ckptio.convert(model, tmp_path / "out")


@pytest.mark.parametrize(
    ("expression", "code"), [("x::DOUBLE * 1e40", "cast-overflow"), ("x::DOUBLE * 1e-60", "all-zero")]
)
def test_values_that_the_dtype_spoils_are_a_doubt(tmp_path, expression, code):
    model = repo(tmp_path / "in")[0]
    with pytest.raises(ckptio.DoubtError, match=code):
        ckptio.write(queried(model, expression), tmp_path / "out", catalog=model)
    assert not list((tmp_path / "out").glob("*.safetensors"))
    assert code in ckptio.write(queried(model, expression), tmp_path / "out", catalog=model, allow=code).codes


@pytest.mark.parametrize(
    ("dtype", "values", "message"),
    [
        ("float32", [1.0], "do not fit"),
        ("float32", [1.0, None], "nulls"),
        ("float32", ["a", "b"], "lists of numbers"),
        ("float32", 1.0, "lists of numbers"),
        ("int64", [1.0, 2.5], "not exactly"),
        ("int64", [1.0, 2.0**53], "not exactly"),
        ("uint8", [1, 256], "not exactly"),
        ("bool", [0, 2], "not exactly"),
    ],
)
def test_values_that_do_not_suit_the_tensor_are_refused(tmp_path, dtype, values, message):
    row = {"name": "w", "dtype": dtype, "shape": [2], "offset": 0, "count": 2, "values": values}
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.write(table := pa.Table.from_pylist([row]), tmp_path / "out", catalog=table)


@pytest.mark.heavy
def test_transformers_loads_what_is_computed(tmp_path):
    models = [tiny(dtype=torch.bfloat16, seed=seed, tie_word_embeddings=True) for seed in (0, 1)]
    base, tuned = (ckptio.open(saved(each, tmp_path / str(at))) for at, each in enumerate(models))
    states, name = [each.state_dict() for each in models], "model.layers.0.mlp.up_proj.weight"
    ckptio.convert((base + 0.5 * (tuned - base)).cast("bfloat16"), tmp_path / "merged")
    assert_same(
        loaded(tmp_path / "merged").state_dict(), floats(lambda a, b: (a + 0.5 * (b - a)).bfloat16(), *states)
    )
    ckptio.convert(base.map(lambda t: ckptio.where(abs(t) < 0.01, 0, t), "*.mlp.*"), tmp_path / "pruned")
    weight = states[0][name]
    assert torch.equal(
        loaded(tmp_path / "pruned").state_dict()[name], weight * (weight.float().abs() >= 0.01)
    )
    ckptio.write(queried(base, "x * 2"), tmp_path / "queried", catalog=base, max_shard_size="20kB")
    assert torch.equal(loaded(tmp_path / "queried").state_dict()[name], weight * 2)


def test_near_names_are_ranked_only_for_a_message_that_is_shown(monkeypatch):
    model, calls = ckptio.Checkpoint({"layer.weight": np.ones(1)}), []
    monkeypatch.setattr(names, "nearest", lambda *_: calls.append(1) or "; near")
    with pytest.raises(KeyError) as caught:
        model["layer.wieght"]
    assert not calls
    assert "'layer.wieght'; near" in str(caught.value) and "near" in caught.value.args[0] and calls == [1]
    assert pickle.loads(pickle.dumps(caught.value)).args == ("there is no tensor 'layer.wieght'; near",)


def test_a_subtree_looks_only_at_its_own_names():
    looked = []

    class Name(str):
        def startswith(self, start):
            looked.append(self)
            return super().startswith(start)

        def __getitem__(self, key):
            looked.append(self)
            return super().__getitem__(key)

    model = ckptio.Checkpoint({Name(f"experts.{n}.{end}"): np.ones(1) for n in range(200) for end in "ba"})
    assert all(list(model.subtree(f"experts.{n}")) == ["b", "a"] for n in range(200))
    assert len(looked) < 200 * 25  # two searches, and its own names
