"""A quantised checkpoint gives its weights' values, and an edit never leaves a weight with old scales."""

import json
import pickle

import gguf
import numpy as np
import pytest
import torch
from torch import nn

import ckptio
from support.models import lay_out
from support.values import assert_same, files_in, load_shards

pytestmark = pytest.mark.filterwarnings("ignore")

Q, UP, NORM = "layers.0.attn.q_proj.weight", "layers.0.mlp.up_proj.weight", "norm.weight"
ROWS, COLUMNS = 16, 64
RANDOM = np.random.default_rng(0)


def nibbles(codes):
    eights = codes.astype("uint32").reshape(*codes.shape[:-1], -1, 8)
    return (eights << np.arange(0, 32, 4, dtype="uint32")).sum(-1, dtype="uint32").view("int32")


def fp8():
    codes = torch.tensor(RANDOM.normal(0, 50, (ROWS, COLUMNS))).to(torch.float8_e4m3fn)
    scale = torch.tensor(RANDOM.uniform(1e-4, 1e-3, (ROWS, 1))).float()
    tensors = {"weight": codes, "weight_scale": scale, "input_scale": torch.ones(1)}
    return tensors, (codes.float() * scale).numpy(), {"quant_method": "fp8"}


def int4():
    codes, scale = (
        RANDOM.integers(0, 16, (ROWS, COLUMNS)),
        RANDOM.uniform(0.002, 0.01, (ROWS, 1)).astype("f4"),
    )
    tensors = {"weight_packed": nibbles(codes), "weight_scale": scale, "weight_shape": np.array(codes.shape)}
    group = {"weights": {"type": "int", "num_bits": 4, "strategy": "channel"}}
    scheme = {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": {"a": group}}
    return tensors, (codes - 8).astype("f4") * scale, scheme


def gptq():
    codes, scale = (
        RANDOM.integers(0, 16, (ROWS, COLUMNS)),
        RANDOM.uniform(0.002, 0.01, (ROWS, 1)).astype("f2"),
    )
    tensors = {"qweight": nibbles(codes).T, "qzeros": nibbles(np.full((1, ROWS), 7)), "scales": scale.T}
    return (
        tensors,
        (codes - 8).astype("f4") * scale,
        {"quant_method": "gptq", "bits": 4, "group_size": COLUMNS},
    )


def repo(folder, make):
    """Two quantised layers, a scale of the KV cache and a norm, with the values of the weights."""
    stored, values = {"layers.0.attn.k_scale": torch.ones(1), NORM: torch.ones(4)}, {NORM: np.ones(4, "f4")}
    for name in (Q, UP):
        tensors, values[name], scheme = make()
        stored |= {
            name.removesuffix("weight") + end: torch.as_tensor(t).contiguous() for end, t in tensors.items()
        }
    config = {"dtype": "float32", "quantization_config": scheme}
    files = {"model.safetensors": stored, "config.json": config, "quantization_config.json": scheme}
    return lay_out(folder, files | {"vocab.txt": "a\nb\n"}), values


def gguf_file(path, kind=gguf.GGMLQuantizationType.Q4_0):
    writer, values = gguf.GGUFWriter(path, "llama"), {NORM: np.ones(4, "f4")}
    writer.add_tensor(NORM, values[NORM])
    for name in (Q, UP):
        blocks = gguf.quants.quantize(RANDOM.normal(0, 0.02, (ROWS, COLUMNS)).astype("f4"), kind)
        writer.add_tensor(name, blocks, raw_dtype=kind)
        values[name] = gguf.quants.dequantize(blocks, kind)
    (
        writer.write_header_to_file(),
        writer.write_kv_data_to_file(),
        writer.write_tensors_to_file(),
        writer.close(),
    )
    return path, values


@pytest.fixture(params=[fp8, int4, gptq])
def scaled(request, tmp_path):
    return repo(tmp_path / "in", request.param)


@pytest.fixture(params=[fp8, int4, gptq, gguf_file])
def quantised(request, tmp_path):
    is_gguf = request.param is gguf_file
    return gguf_file(tmp_path / "in.gguf") if is_gguf else repo(tmp_path / "in", request.param)


def assert_dense(folder, values):
    assert_same(load_shards(folder), values)
    assert set(json.loads((folder / "config.json").read_text()).values()) == {"float32"}
    assert files_in(folder).keys() == {"model.safetensors", "config.json", "vocab.txt"}


def test_every_path_gives_the_values(quantised):
    source, values = quantised
    model = pickle.loads(pickle.dumps(ckptio.open(source)))
    weight, wanted = model[Q], values[Q]
    assert (weight.dtype, weight.shape, weight.nbytes) == ("float32", wanted.shape, wanted.nbytes)
    for cut in (np.s_[:4, :6], np.s_[:, 5], np.s_[2, 3], np.s_[::-3, 1::7], np.s_[[3, 1]]):
        assert np.array_equal(weight[cut].to_numpy(), wanted[cut])
    assert np.array_equal((weight * 2).T[:3], (wanted * 2).T[:3])
    assert np.max(weight) == weight.max() == wanted.max() and np.array_equal(weight.max(0), wanted.max(0))
    assert np.array_equal(weight.to_arrow().to_numpy(), wanted) and np.array_equal(
        np.from_dlpack(weight), wanted
    )
    for loaded in model, model.to_numpy(), model.to_torch(), {c.name: c.to_numpy() for c in model.chunks()}:
        assert_same(loaded, values)
    rows = model.batches(values="float32").read_all().to_pylist()
    assert {row["name"]: row["values"] for row in rows} == {n: v.ravel().tolist() for n, v in values.items()}
    assert set(ckptio.diff(model, values)["status"].to_pylist()) == {"equal"}
    assert model.nbytes == sum(model.table()["nbytes"].to_pylist()) == sum(v.nbytes for v in values.values())


def test_sizes_and_hashes_are_those_of_the_files(quantised, cli):
    model = ckptio.open(quantised[0])
    listed, stored = (json.loads(cli("ls", quantised[0], "--json", *f).stdout) for f in ([], ["--stored"]))
    assert {row["name"]: row["shape"] for row in listed["tensors"]} == {
        n: [*t.shape] for n, t in model.items()
    }
    assert [row["name"] for row in stored["tensors"]] == list(model.stored)
    assert listed["totals"]["bytes"] == stored["totals"]["bytes"] == model.stored.nbytes < model.nbytes
    own = sum(row["nbytes"] for row in stored["tensors"] if "q_proj" in row["name"])
    assert [row["nbytes"] for row in listed["tensors"] if row["name"] == Q] == [own]
    codes = max(model.stored.select("*q_proj*").values(), key=lambda tensor: tensor.nbytes)
    (row,) = model.select(Q).stats().to_pylist()
    assert row == model[Q].stats() and (row["hash"], row["max"]) == (codes.stats()["hash"], model[Q].max())


def test_a_scale_is_asked_for_in_stored(scaled):
    model = ckptio.open(scaled[0])
    for name in model.stored.keys() - model.keys():
        assert name not in model and model.get(name) is None
        with pytest.raises(KeyError, match=r"ckpt\.stored"):
            model[name]
    with pytest.raises(ckptio.Error, match=r"ckpt\.stored"):
        model.select("*scale*")
    codes = max(model.stored.values(), key=lambda tensor: tensor.nbytes)
    with pytest.raises(ckptio.PlanError, match="is codes"):
        codes[0].dequantize().to_numpy()


@pytest.mark.parametrize("make", [fp8, int4, gptq])
def test_the_names_cost_no_request(tmp_path, web, make):
    source, values = repo(tmp_path / "in", make)
    tensors = {name: each for name, each in load_shards(source).items() if "k_scale" not in name}
    lay_out(source, {"model.safetensors": tensors | {"attn.bias": torch.ones(2, 2, dtype=torch.uint8)}})
    model = ckptio.open(web.url("in"))
    before = model.traffic
    assert set(model) == {*values, "attn.bias"} and repr(model) and model[NORM].shape == (4,)
    assert list(model.select("*.mlp.*").subtree("layers")) == ["0.mlp.up_proj.weight"]
    assert len(model.stored.table()) == len(tensors) + 1 and model.traffic == before


@pytest.mark.parametrize(("hidden", "columns", "requests"), [(64, 64, 1), (61, 61, 22), (32, 64, 22)])
def test_a_listing_reads_shapes_only_where_the_config_leaves_a_doubt(
    tmp_path, web, hidden, columns, requests
):
    layer, _, scheme = int4()
    layer |= {"weight_shape": np.array([ROWS, columns])}
    # One shard for each tensor keeps the reads from merging.
    tensors = {f"{n}.{end}": np.array(each) for n in range(20) for end, each in layer.items()}
    config = {"hidden_size": hidden, "quantization_config": scheme}
    ckptio.convert(ckptio.Checkpoint(tensors, config=config), tmp_path / "in", max_shard_size=1, fsync=False)
    listed, sliced = ckptio.open(web.url("in")), ckptio.open(web.url("in"))
    before = listed.traffic.requests
    assert listed.table()["shape"].to_pylist() == [[ROWS, columns]] * 20
    assert listed.traffic.requests - before <= requests
    # The config, and this weight's shape.
    assert sliced["7.weight"].shape == (ROWS, columns) and sliced.traffic.requests - before == 2


def test_choosing_and_renaming_take_the_scales_along(scaled, tmp_path):
    source, values = scaled
    model = ckptio.open(source)
    attention = {name: tensor for name, tensor in model.stored.items() if ".attn." in name}
    assert model.select(Q).stored == attention
    assert model.select(exclude=Q).stored.keys() == model.stored.keys() - attention.keys()
    wanted = {name.replace("up_proj", "w3"): tensor for name, tensor in model.stored.items()}
    assert model.rename({UP: UP.replace("up_proj", "w3")}).stored == wanted
    ckptio.convert(source, tmp_path / "a", rename=[(r"up_proj\.weight$", "w3.weight")])
    assert_same(load_shards(tmp_path / "a"), wanted)
    ckptio.convert(source, tmp_path / "b", select="*.up_proj.weight")
    assert_same(ckptio.open(tmp_path / "b"), {UP: values[UP]})
    assert_same(model.subtree("layers.0.mlp.up_proj"), {"weight": values[UP]})


def test_a_name_that_has_no_place_for_scales_makes_the_model_dense(scaled, tmp_path):
    source, values = scaled
    ckptio.convert(ckptio.open(source).rename({Q: "wq"}), tmp_path / "out")
    assert_dense(tmp_path / "out", {"wq" if name == Q else name: each for name, each in values.items()})


EDITS = {
    "replace": lambda model: model.replace({**model, UP: model[UP] * 2}),
    "an array": lambda model: model.replace({**model, UP: model[UP].to_numpy() * 2}),
    "with its config": lambda model: model.replace({**model, UP: model[UP] * 2}, config=model.config),
    "map": lambda model: model.map(lambda t: t * 2, "*.mlp.*"),
    "anew": lambda model: ckptio.Checkpoint({**model, UP: model[UP] * 2}),
    "anew, with its config": lambda model: ckptio.Checkpoint(
        {**model, UP: model[UP] * 2}, config=model.config
    ),
    "anew, with another": lambda model: ckptio.Checkpoint(
        {**model, UP: model[UP] * 2}, config={"dtype": "float32"}
    ),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edited_weight_is_written_dense(scaled, tmp_path, edit):
    source, values = scaled
    ckptio.convert(source, tmp_path / "out", recipe=EDITS[edit])
    assert_dense(tmp_path / "out", values | {UP: values[UP] * 2})


def test_an_edited_weight_is_quantised_again_if_asked(scaled, tmp_path):
    source, values = scaled
    edited = EDITS["map"](ckptio.open(source))
    assert ckptio.plan(edited, tmp_path / "out").codes[0] == "made-dense"
    assert "made-dense" not in ckptio.convert(edited, tmp_path / "out", quantize="int8").codes
    output = ckptio.open(tmp_path / "out")
    assert output.quantization == "compressed-tensors" and "quantization_config.json" not in output.files
    assert np.allclose(output[UP], values[UP] * 2, atol=abs(values[UP]).max() / 100)


def test_editing_a_dense_tensor_keeps_the_codes(quantised, tmp_path):
    model = ckptio.open(quantised[0])
    for edited in model.map(lambda t: t + 1, NORM), model.replace({**model, NORM: np.full(4, 2, "f4")}):
        assert list(edited.stored) == list(model.stored) and edited.quantization == model.quantization
        assert_same(edited.stored, {**model.stored, NORM: np.full(4, 2, "f4")})


def test_old_scales_are_refused_beside_new_values(tmp_path):
    source, values = repo(tmp_path / "in", fp8)
    model = ckptio.open(source)
    with pytest.raises(ckptio.Error, match=r"ckpt\.stored\.replace"):
        model.replace({**model.stored, UP: values[UP]})
    with pytest.raises(ckptio.DoubtError, match="scales-without-codes"):
        ckptio.convert(model.stored.replace({**model.stored, UP: values[UP]}), tmp_path / "out")
    doubled = model.stored.map(lambda t: t * 2, f"{UP}_scale")
    ckptio.convert(doubled, tmp_path / "out")
    assert_same(doubled.dequantize(), ckptio.open(tmp_path / "out"))
    assert_same(ckptio.open(tmp_path / "out"), values | {UP: values[UP] * 2})


@pytest.mark.parametrize(
    "build", [lambda m, t: m.stored.replace(t), lambda m, t: ckptio.Checkpoint(t, config=m.config)]
)
def test_values_in_the_place_of_codes_are_a_doubt(scaled, tmp_path, build):
    model = ckptio.open(scaled[0])
    codes = max(model.stored.select("*up_proj*").items(), key=lambda item: item[1].nbytes)[0]
    with pytest.raises(ckptio.DoubtError, match="scales-without-codes"):
        ckptio.convert(build(model, {**model.stored, codes: model[UP] * 2}), tmp_path / "out")
    assert ckptio.convert(build(model, dict(model.stored)), tmp_path / "out").status == "converted"


def test_a_dense_model_does_not_take_back_its_scheme(scaled, tmp_path):
    source, values = scaled
    edited = ckptio.open(source).map(lambda t: t * 2, UP)
    edited.config.update(ckptio.open(source).config)
    ckptio.convert(edited, tmp_path / "out")
    assert_dense(tmp_path / "out", values | {UP: values[UP] * 2})


def test_codes_under_a_config_that_has_lost_its_scheme_are_a_doubt(scaled, tmp_path):
    (scaled[0] / "quantization_config.json").unlink()
    model, bare = ckptio.open(scaled[0]), ckptio.open(scaled[0])
    del bare.config["quantization_config"]
    for each in bare, model.replace(config={"dtype": "float32"}), model.dequantize().replace(model.stored):
        with pytest.raises(ckptio.DoubtError, match="codes-without-scheme"):
            ckptio.convert(each, tmp_path / "out")
    with pytest.raises(ckptio.DoubtError, match="codes-without-scheme"):
        ckptio.convert(scaled[0], tmp_path / "out", recipe=lambda m: m.dequantize().replace(m.stored))


def test_codes_do_not_move_under_another_components_scheme(tmp_path):
    values = {}
    for part, make in ("text_encoder", fp8), ("text_encoder_2", gptq):
        values |= {f"{part}.{n}": v for n, v in repo(tmp_path / "in" / part, make)[1].items()}
    index = {part: ["transformers", "Model"] for part in ("text_encoder", "text_encoder_2")}
    model = ckptio.open(lay_out(tmp_path / "in", {"model_index.json": index | {"_class_name": "P"}}))
    moved, name = f"text_encoder_2.{UP}", "text_encoder.other.weight"
    ckptio.convert(model.rename({moved: name}), tmp_path / "out")
    values[name] = values.pop(moved)
    assert_same(ckptio.open(tmp_path / "out"), values)


def test_codes_do_not_take_the_place_of_others_with_other_settings(tmp_path):
    tensors, values, scheme = int4()
    wide = {"weight_packed": np.zeros((ROWS, COLUMNS // 4), "int32")}
    scheme["config_groups"]["a"]["targets"] = ["a"]
    scheme["config_groups"]["b"] = {"targets": ["b"], "weights": {"type": "int", "num_bits": 8}}
    stored = {f"a.{n}": t for n, t in tensors.items()} | {f"b.{n}": t for n, t in (tensors | wide).items()}
    model = ckptio.Checkpoint(stored, config={"quantization_config": scheme})
    ckptio.convert(model.replace({**model, "b.weight": model["a.weight"]}), tmp_path / "out")
    assert np.array_equal(ckptio.open(tmp_path / "out")["b.weight"], values)


def test_a_weight_is_described_after_its_checkpoint_is_closed(scaled):
    with ckptio.open(scaled[0]) as model:
        weight = model[Q]
    assert (weight.dtype, weight.shape) == ("float32", (ROWS, COLUMNS)) and Q in repr(weight)


def test_names_and_shapes_build_no_values(scaled, monkeypatch):
    model = ckptio.open(scaled[0])
    monkeypatch.setattr("ckptio._quant.weights.Paired.build", None)
    assert {name: t.shape for name, t in model.items()} == {n: v.shape for n, v in scaled[1].items()}
    edited = model.replace({**model, NORM: model[NORM] * 2}).rename(lambda name: f"a.{name}")
    assert list(edited.stored) == [f"a.{name}" for name in model.stored]


def test_gguf_keeps_the_blocks_that_are_not_edited(tmp_path):
    path, values = gguf_file(tmp_path / "in.gguf")
    ckptio.convert(EDITS["replace"](ckptio.open(path)), tmp_path / "out.gguf")
    output = ckptio.open(tmp_path / "out.gguf")
    assert (output.stored[Q].dtype, output.stored[UP].dtype) == ("Q4_0", "float32")
    assert_same(output, values | {UP: values[UP] * 2})


@pytest.mark.parametrize(
    "recipe",
    [
        lambda model: ckptio.Checkpoint({name: each.dequantize() for name, each in model.items()}),
        lambda model: ckptio.Checkpoint(dict(model)).dequantize(),
        lambda model: model.cast("float32"),
        lambda model: model * 1,
    ],
)
def test_asking_for_values_gives_no_codes_back(quantised, tmp_path, recipe):
    ckptio.convert(quantised[0], tmp_path / "out", recipe=recipe)
    assert_same(load_shards(tmp_path / "out"), quantised[1])
    assert ckptio.open(tmp_path / "out").quantization is None


def test_a_stream_gives_a_dense_repo_and_the_stored_one_a_copy(scaled, tmp_path):
    source, values = scaled
    model = ckptio.open(source)
    ckptio.write(model.batches(), tmp_path / "dense", catalog=model)
    assert_dense(tmp_path / "dense", values)
    ckptio.write(model.stored.batches(), tmp_path / "copy", catalog=model.stored)
    ckptio.convert(source, tmp_path / "converted")
    assert files_in(tmp_path / "copy") == files_in(tmp_path / "converted")


def test_a_module_gets_codes_where_it_has_places_for_them(scaled):
    source, values = scaled
    layer = ckptio.open(source).subtree("layers.0.mlp.up_proj")
    layer.load_into(dense := nn.Linear(COLUMNS, ROWS, bias=False))
    assert_same(dense.state_dict(), {"weight": values[UP]})
    coded, stored = nn.Module(), layer.stored.to_torch()
    for name, each in stored.items():
        coded.register_buffer(name, torch.zeros_like(each))
    layer.load_into(coded)
    assert_same(coded.state_dict(), stored)


def test_a_module_that_is_quantised_otherwise_is_refused(scaled):
    module = nn.Module()
    module.register_buffer("weight", torch.zeros(ROWS, COLUMNS, dtype=torch.float8_e4m3fn))
    with pytest.raises(ckptio.PlanError, match="nothing was loaded"):
        ckptio.open(scaled[0]).subtree("layers.0.mlp.up_proj").load_into(module, strict=False)


def test_the_values_follow_an_edit_of_the_config(tmp_path):
    model = ckptio.open(repo(tmp_path, fp8)[0])
    assert model[Q].dtype == "float32"
    model.config["dtype"] = "float16"
    assert model[Q].dtype == model.to_numpy()[Q].dtype == "float16" and model[Q] is model[Q]
