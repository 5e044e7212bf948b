"""What a conversion does with a repo's files, names, ties and dtypes."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

import ckptio
from support.models import lay_out
from support.values import assert_same, files_in, load_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = {"a.weight": torch.arange(12.0).reshape(3, 4), "b.weight": torch.linspace(-1, 1, 8)}


@pytest.fixture
def convert(tmp_path):
    """From a repo of these files to the folder `out`."""

    def run(files, **options):
        return ckptio.convert(lay_out(tmp_path / "in", files), tmp_path / "out", **options)

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def test_small_files_are_carried_and_the_rest_reported(convert, out):
    carried = {"config.json": "{}", "tokenizer.model": "\0", "__init__.py": "", "assets/é card.md": "x"}
    left = dict.fromkeys(["tf_model.h5", "optimizer.pt", "training_args.bin", "model.fp16.safetensors"], "x")
    below = ["checkpoint-5/pytorch_model.bin", "onnx/model.onnx", "onnx/config.json", ".git/HEAD"]
    report = convert({"pytorch_model.bin": WEIGHTS, **carried, **left, **dict.fromkeys(below, "x")})
    written = files_in(out)
    assert written.pop("model.safetensors")
    assert written == {name: text.encode() for name, text in carried.items()}
    assert set(report.copied) == set(carried)
    assert set(report.left_out) == {*left, "checkpoint-5/", "onnx/", ".git/"}
    assert report.left_out["optimizer.pt"] == "left over from training"


def test_a_file_named_alone_brings_no_neighbours(tmp_path, out):
    repo = lay_out(tmp_path / "in", {"pytorch_model.bin": WEIGHTS, "notes.txt": "private"})
    ckptio.convert(repo / "pytorch_model.bin", out)
    assert list(files_in(out)) == ["model.safetensors"]


def test_a_repo_over_http_brings_the_usual_files(tmp_path, web, out):
    lay_out(tmp_path / "in", {"pytorch_model.bin": WEIGHTS, "config.json": {}, "vocab.txt": "a"})
    ckptio.convert(web.url("in"), out)
    assert list(files_in(out)) == ["config.json", "model.safetensors", "vocab.txt"]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("adapter_model.bin", "adapter_model.safetensors"),
        ("diffusion_pytorch_model.bin", "diffusion_pytorch_model.safetensors"),
        ("diffusion_pytorch_model.fp16.bin", "diffusion_pytorch_model.fp16.safetensors"),
        ("pytorch_model.fp16.bin", "model.fp16.safetensors"),
        ("v1.5-final.pt", "model.safetensors"),
    ],
)
def test_conventional_names_are_kept(convert, out, name, expected):
    convert({name: WEIGHTS})
    assert list(files_in(out)) == [expected]


def test_weights_that_add_to_the_model_go_with_it(convert, out):
    parts = {"adapter_model.bin": "adapter", "2_Dense/pytorch_model.bin": "dense"}
    modules = [{"path": ""}, {"path": "2_Dense"}]
    convert({"pytorch_model.bin": WEIGHTS, "adapter_config.json": {}, "modules.json": modules, **parts})
    assert {name: (out / name).read_text() for name in parts} == parts


def test_a_second_copy_of_an_adapter_is_left_out(convert):
    report = convert({"adapter_model.safetensors": WEIGHTS, "adapter_model.bin": WEIGHTS})
    assert list(report.left_out) == ["adapter_model.bin"]


PIPELINE = {
    "model_index.json": {
        "unet": ["diffusers", "U"],
        "text_encoder": ["transformers", "T"],
        "x": [None, None],
    },
    "unet/config.json": {"_class_name": "U"},
    "unet/diffusion_pytorch_model.bin": WEIGHTS,
    "text_encoder/config.json": {"torch_dtype": "float32"},
    "text_encoder/pytorch_model.bin": WEIGHTS,
    "whole.ckpt": "x",
}


def test_a_pipeline_is_cast_component_by_component(convert, out):
    assert list(convert(PIPELINE, cast="float16", keep="unet.b.*").left_out) == ["whole.ckpt"]
    assert json.loads((out / "unet/config.json").read_text()) == {"_class_name": "U"}
    assert json.loads((out / "text_encoder/config.json").read_text())["torch_dtype"] == "float16"
    halved = {name: value.half() for name, value in WEIGHTS.items()}
    assert_same(load_file(out / "text_encoder/model.safetensors"), halved)
    assert_same(load_shards(out / "unet"), halved | {"b.weight": WEIGHTS["b.weight"]})


def test_one_component_of_a_pipeline_becomes_a_repo(convert, out):
    convert(PIPELINE, subtree="unet")
    assert list(files_in(out)) == ["config.json", "diffusion_pytorch_model.safetensors"]
    assert_same(load_shards(out), WEIGHTS)


TIED = {"shared.weight": WEIGHTS["a.weight"], "head.weight": WEIGHTS["a.weight"]}


@pytest.mark.parametrize(
    ("ties", "config", "names"),
    [
        ("copy", {}, list(TIED)),
        ("drop", {}, ["shared.weight"]),
        ("drop", {"tie_word_embeddings": False}, list(TIED)),
    ],
)
@pytest.mark.parametrize("cast", [None, "bfloat16"])
def test_ties(convert, out, ties, config, names, cast):
    report = convert({"pytorch_model.bin": TIED, "config.json": config}, ties=ties, cast=cast)
    assert_same(load_shards(out), {name: TIED[name].to(getattr(torch, cast or "float32")) for name in names})
    assert any("'head.weight'" in warning for warning in report.warnings) == (ties == "drop")
    with safe_open(out / "model.safetensors", "pt") as file:
        assert file.metadata().get("head.weight") == (None if len(names) == 2 else "shared.weight")


def test_a_cast_touches_floats_alone_and_updates_the_config(convert, out):
    untouched = {"ids": torch.arange(300), "mask": torch.ones(3, dtype=torch.bool), "norm": torch.rand(4)}
    config = {"torch_dtype": "float32", "text_config": {"dtype": "float32"}, "name": "é", "x": {"dtype": "f"}}
    convert({"pytorch_model.bin": WEIGHTS | untouched, "config.json": config}, cast="bf16", keep=["nor*"])
    assert_same(load_shards(out), {name: value.bfloat16() for name, value in WEIGHTS.items()} | untouched)
    both = {"dtype": "bfloat16", "torch_dtype": "bfloat16"}
    assert json.loads((out / "config.json").read_text()) == config | both | {"text_config": both}


@pytest.mark.parametrize(
    ("names", "cast", "kept"),
    [
        (["l.mlp.gate.weight", "l.mlp.gate.e_score_correction_bias"], "bfloat16", True),
        (["l.mlp.gate.weight"], "bfloat16", False),
        (["l.DenseReluDense.wo.weight"], "float16", True),
        (["l.DenseReluDense.wo.weight"], "bfloat16", False),
    ],
)
def test_some_tensors_stay_in_float32(convert, out, names, cast, kept):
    convert({"pytorch_model.bin": {name: torch.rand(2) for name in names}}, cast=cast)
    assert {value.dtype for value in load_shards(out).values()} == {
        getattr(torch, "float32" if kept else cast)
    }


def test_an_overflow_is_reported_every_time(convert, tmp_path, out):
    tensors = {"large": torch.tensor([1.0, 1e6]), "infinite": torch.tensor([-torch.inf, torch.nan, 6e4])}
    first = convert({"pytorch_model.bin": tensors}, cast="float16", strict=False)
    again = ckptio.convert(tmp_path / "in", out, cast="float16", strict=False)
    assert again.status == "skipped"
    assert first.warnings == again.warnings
    (warning,) = first.warnings
    assert "'large'" in warning


def test_a_quantised_repo_converts_but_is_not_cast(convert, out):
    files = {"pytorch_model.bin": WEIGHTS, "config.json": {"quantization_config": {"quant_method": "awq"}}}
    with pytest.raises(ckptio.PlanError, match="quantised with 'awq'"):
        convert(files, cast="bfloat16")
    assert not out.exists()
    assert convert(files).status == "converted"


def test_a_cast_in_place_leaves_the_source_config_alone(tmp_path):
    repo = lay_out(tmp_path, {"pytorch_model.bin": WEIGHTS, "config.json": {"torch_dtype": "float32"}})
    before = files_in(repo)
    with pytest.raises(ckptio.PlanError, match=r"config\.json"):
        ckptio.convert(repo, repo, cast="float16")
    assert files_in(repo) == before


def under(prefix, tensors=WEIGHTS):
    return {prefix + name: value for name, value in tensors.items()}


MOMENTS = {"state": {0: {"exp_avg": torch.ones(2)}}}


@pytest.mark.parametrize(
    ("saved", "said"),
    [
        ({"state_dict": WEIGHTS, "optimizer_states": [MOMENTS], "epoch": 3}, "'state_dict'.*1 tensor of"),
        ({"model": under("module."), "ema": WEIGHTS, "rng": torch.ones(1)}, "'model.module'.*'ema', 'rng'"),
        ({"module": WEIGHTS, "step": 1}, "chose 'module'$"),
        ({"model_state_dict": under("_orig_mod.")}, "'model_state_dict._orig_mod'"),
        ({"state": {"model": WEIGHTS, "optimizers": MOMENTS}}, "'state.model'"),
        (under("model.") | under("optimizer."), "chose 'model'"),
        (under("module."), "chose 'module'"),
        ({name.replace(".", "._orig_mod."): value for name, value in WEIGHTS.items()}, "removed wrappers"),
    ],
)
def test_subtree_auto_finds_the_model(convert, out, saved, said):
    (warning,) = convert({"last.ckpt": saved}, subtree="auto").warnings
    assert re.search(said, warning)
    assert_same(load_shards(out), WEIGHTS)


@pytest.mark.parametrize(
    "saved",
    [WEIGHTS, under("model."), under("model.") | under("lm_head."), under("model.") | under("optimal_head.")],
)
def test_subtree_auto_leaves_a_state_dict_alone(convert, out, saved):
    assert convert({"last.ckpt": saved}, subtree="auto").warnings == []
    assert_same(load_shards(out), saved)


def test_what_would_not_load_is_warned_of(tmp_path, out):
    lay_out(tmp_path, {"gan.pt": {"G": WEIGHTS, "optimizer_G": MOMENTS}, "ddp.pt": under("module.")})
    assert "cannot tell which of 'G'" in ckptio.plan(tmp_path / "gan.pt", out, subtree="auto").warnings[0]
    assert "--subtree auto" in ckptio.plan(tmp_path / "ddp.pt", out).warnings[0]


def test_a_recipe_from_the_current_folder_sees_the_config(tmp_path, out, cli, monkeypatch):
    recipe = """import ckptio
def first_rows(model):
    return ckptio.Checkpoint({"w": model["a.weight"][: model.config["rows"]].T})
"""
    files = {"in/pytorch_model.bin": WEIGHTS, "in/config.json": {"rows": 2}, "mine/recipes.py": recipe}
    monkeypatch.chdir(lay_out(tmp_path, files))
    done = cli("convert", "in", "out", "--recipe", "mine.recipes:first_rows", "--cast", "float16")
    assert done.returncode == 0, done.stderr
    assert_same(load_shards(out), {"w": WEIGHTS["a.weight"][:2].T.half()})
    assert json.loads((out / "config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "llama"}, "'llama' is not a recipe"),
        ({"recipe": "no_such_module:f"}, "No module named"),
        ({"recipe": lambda model: model["c.weight"]}, "failed: KeyError.*a.weight"),
        ({"recipe": lambda model: None}, "returned a NoneType"),
        ({"rename": [("(", "x")]}, "cannot rename"),
        ({"rename": [("a", r"\2")]}, "cannot rename"),
        ({"rename": "ab"}, "a renaming is REGEX=NEW"),
        ({"keep": "a.*"}, "give --cast too"),
        ({"cast": "int8"}, "floating-point"),
        ({"ties": "share"}, "'copy' or 'drop'"),
    ],
)
def test_bad_edits_are_named(convert, out, options, message):
    with pytest.raises(ckptio.PlanError, match=message):
        convert({"pytorch_model.bin": WEIGHTS}, **options)
    assert not out.exists()


def example(heading):
    page = (Path(__file__).parents[2] / "docs/repos.md").read_text()
    return re.search(rf"# {heading}\n.*?```python\n(.*?)```", page, re.S)[1]


def test_the_tensor_parallel_examples_in_the_docs(tmp_path, monkeypatch):
    shapes = {
        "embed_tokens": (16, 8),
        "l.q_proj": (8, 8),
        "l.o_proj": (8, 8),
        "l.down_proj": (8, 12),
        "norm": (8,),
    }
    random = np.random.default_rng(0)
    whole = {f"{name}.weight": torch.tensor(random.standard_normal(shape)) for name, shape in shapes.items()}
    axes = {"embed_tokens.weight": 0, "l.q_proj.weight": 0, "l.o_proj.weight": 1, "l.down_proj.weight": 1}

    def share(rank, ranks):
        return {n: t.chunk(ranks, axes[n])[rank].clone() if n in axes else t for n, t in whole.items()}

    monkeypatch.chdir(lay_out(tmp_path, {f"run/rank{rank}.pt": share(rank, 2) for rank in range(2)}))
    exec(example("Merging tensor-parallel ranks"), names := {})
    assert_same(load_shards(tmp_path / "merged"), whole)
    exec(example("Splitting for N ranks"), names)
    for rank in range(4):
        assert_same(load_file(tmp_path / f"split/rank{rank}.safetensors"), share(rank, 4))


def test_the_recipe_in_the_docs(convert, out):
    parts = {f"model.layers.0.self_attn.{part}_proj.weight": torch.rand(2, 4) for part in "qkv"}
    exec(example("Recipes"), names := {})
    files = {"pytorch_model.bin": parts | WEIGHTS, "config.json": {"num_hidden_layers": 1}}
    assert convert(files, recipe=names["fuse_qkv"]).copied == ["config.json"]
    fused = {"model.layers.0.self_attn.qkv_proj.weight": torch.cat(list(parts.values()))}
    assert_same(load_shards(out), fused | WEIGHTS)
