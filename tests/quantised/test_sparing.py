"""What `--quantize` chooses: the group size, the weights to spare, and the layout of experts."""

import json

import numpy as np
import pytest

import ckptio

pytestmark = pytest.mark.filterwarnings("ignore")

AT = "model.layers.0."
ATTENTION = {f"{AT}self_attn.{part}_proj.weight": (128, 128) for part in "qkvo"}


def model(shapes, model_type=None):
    random = np.random.default_rng(0)
    tensors = {name: random.normal(0, 0.02, shape).astype("f2") for name, shape in shapes.items()}
    return ckptio.Checkpoint(tensors).replace(config={"model_type": model_type} if model_type else {})


def with_codes(output):
    return {name.rpartition(".")[0].removeprefix(AT) for name in output.stored if "weight_scale" in name}


def group_size(output):
    return output.config["quantization_config"]["config_groups"]["group_0"]["weights"]["group_size"]


@pytest.mark.parametrize(
    ("columns", "keep", "size"),
    [(256, (), 128), (576, (), 64), (96, (), 32), (144, (), 128), (96, "*down*", 128)],
)
def test_the_default_group_is_the_largest_that_fits(columns, keep, size):
    source = model(ATTENTION | {f"{AT}mlp.down_proj.weight": (128, columns)})
    output = source.quantize("int4", keep=keep)
    assert group_size(output) == size
    assert output.stored[f"{AT}self_attn.q_proj.weight_scale"].shape == (128, 128 // size)
    assert ("mlp.down_proj" in with_codes(output)) == (columns % size == 0)


def test_the_group_size_is_a_flag_and_a_key_of_a_job(cli, tmp_path):
    ckptio.convert(model(ATTENTION | {"model.embed_tokens.weight": (128, 128)}), source := tmp_path / "in")
    done = cli("convert", source, tmp_path / "out", "--quantize", "int4", "--group-size", "32")
    assert "quantised: 80.0% of" in done.stdout and "groups of 32 quantises 80.0%" in done.stderr
    assert group_size(ckptio.open(tmp_path / "out")) == 32
    job = {"source": str(source), "dest": str(tmp_path / "job"), "quantize": "int4", "group_size": 64}
    (tmp_path / "jobs.jsonl").write_text(json.dumps(job))
    cli("bulk", "--jobs", tmp_path / "jobs.jsonl", "--workers", "1")
    assert group_size(ckptio.open(tmp_path / "job")) == 64


@pytest.mark.parametrize(("scheme", "size"), [("int4", 0), ("int4", 48), ("int4", 64.5), ("int8", 64)])
def test_other_group_sizes_are_refused(tmp_path, scheme, size):
    with pytest.raises(ckptio.PlanError, match=r"group.size"):
        ckptio.plan(model(ATTENTION), tmp_path, quantize=scheme, group_size=size)
    with pytest.raises(ckptio.PlanError, match=r"group.size"):
        model(ATTENTION).quantize(scheme, group_size=size)


def test_every_report_has_the_share(tmp_path):
    ckptio.convert(model(ATTENTION), tmp_path / "in")
    options = {"quantize": "fp8", "keep": "*.o_proj.*"}
    stored = ckptio.plan(tmp_path / "in", tmp_path / "one", **options).to_json()
    assert ckptio.Plan.from_json(stored).run().quantized_share == 0.75
    for status in ("converted", "skipped"):
        (report,) = ckptio.convert_many([(tmp_path / "in", tmp_path / "out")], workers=1, **options)
        assert (report.status, report.quantized_share) == (status, 0.75)
    assert ckptio.convert(tmp_path / "out", tmp_path / "copy").quantized_share is None


@pytest.mark.parametrize(
    "layers",
    ["gate_proj up_proj", "w1 w3", "wq wk wv", "q_a_proj kv_a_proj_with_mqa", "experts.0.w2 experts.1.w2"],
)
def test_joined_layers_are_spared_together(layers):
    first, *others = (f"{AT}block.{layer}.weight" for layer in layers.split())
    whole = model(ATTENTION | dict.fromkeys([first, *others], (128, 128)))
    assert len(with_codes(whole.quantize("fp8-block"))) == 5 + len(others)
    assert len(with_codes(whole.quantize("fp8-block", keep=first))) == 4
    ragged = model(ATTENTION | dict.fromkeys(others, (128, 128)) | {first: (576, 128)})
    assert len(with_codes(ragged.quantize("fp8-block"))) == 4


@pytest.mark.parametrize(
    ("model_type", "stacks", "last"),
    [
        (None, {"gate_up_proj": (2, 64, 128), "down_proj": (2, 128, 32)}, "mlp.experts.1.up_proj"),
        (
            "mixtral",
            {"gate_up_proj": (2, 64, 128), "down_proj": (2, 128, 32)},
            "block_sparse_moe.experts.1.w3",
        ),
        ("llama4_text", {"gate_up_proj": (2, 128, 64), "down_proj": (2, 32, 128)}, "mlp.experts.1.up_proj"),
    ],
)
def test_a_stack_is_split_under_the_models_own_names(model_type, stacks, last):
    source = model({f"{AT}mlp.experts.{name}": shape for name, shape in stacks.items()}, model_type)
    expert = source[f"{AT}mlp.experts.gate_up_proj"][1].to_numpy()
    expected = expert[:, 32:].T if model_type == "llama4_text" else expert[32:]
    actual = source.quantize("fp8")[f"{AT}{last}.weight"].dequantize().to_numpy()
    np.testing.assert_allclose(actual, expected, rtol=0.07, atol=1e-5)


@pytest.mark.parametrize("model_type", ["qwen3_vl_moe", "one_with_its_own_code"])
def test_a_stack_stays_whole_unless_transformers_takes_it_split(model_type):
    stacks = {f"{AT}mlp.experts.gate_up_proj": (2, 64, 128), f"{AT}mlp.experts.down_proj": (2, 128, 32)}
    output = model(ATTENTION | stacks, model_type).quantize("fp8-block")
    assert stacks.keys() <= output.keys()
    assert f"{AT}mlp.experts" in output.config["quantization_config"]["ignored_layers"]


@pytest.mark.parametrize(
    ("count", "width", "problem"), [(10**9, 0, "cannot tell"), (5000, 1, "has 5,000 experts")]
)
def test_too_many_experts_are_refused_at_once(count, width, problem):
    shapes = {"gate_up_proj": (count, 2 * width, 1), "down_proj": (count, 1, width)}
    stacks = {f"{AT}mlp.experts.{n}": np.broadcast_to(np.float16(1), shape) for n, shape in shapes.items()}
    with pytest.raises(ckptio.PlanError, match=problem):
        ckptio.Checkpoint(stacks).quantize("fp8")
