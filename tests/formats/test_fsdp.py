"""FSDP's file for each rank, as four processes really saved them, and folders that do not join."""

import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptio
from seeds.fsdp import dtensor, save_ranks, sharded
from support.values import assert_same, files_in, load_shards

WHOLE = torch.arange(15.0).reshape(3, 5)
REPO = ["config.json", "model.safetensors", "tokenizer.json"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory, odd_llama):
    from support import fsdp_ranks

    folder = tmp_path_factory.mktemp("fsdp")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    subprocess.run([sys.executable, "-P", fsdp_ranks.__file__, folder], env=loopback, check=True)
    return folder


@pytest.fixture
def actor(saved, tmp_path):
    return shutil.copytree(saved / "dtensor", tmp_path / "actor")


@pytest.mark.parametrize("name", ["fsdp1-sharded-tensor", "fsdp2-dtensor", "fsdp2-hybrid"])
def test_samples_give_what_torch_gathers(samples, name):
    checkpoint = ckptio.open(samples / name / "repo")
    assert_same(checkpoint, load_file(samples / name / "expected.safetensors"))
    assert (checkpoint.format, checkpoint.config["model_type"]) == ("fsdp", "llama")


@pytest.mark.parametrize("kind", ["dtensor", "hybrid", "sharded"])
@pytest.mark.filterwarnings("ignore:dropped the tied")
def test_the_output_loads_in_transformers_with_the_same_logits(saved, kind, tmp_path, odd_llama):
    import transformers

    model, checkpoint = odd_llama(tie_word_embeddings=kind == "hybrid"), ckptio.open(saved / kind)
    assert_same(checkpoint, model.state_dict())
    assert ckptio.verify(saved / kind, deep=True).ok
    ckptio.convert(checkpoint, tmp_path, ties="drop")
    assert sorted(files_in(tmp_path)) == REPO
    assert ("lm_head.weight" in load_shards(tmp_path)) == (kind != "hybrid")
    tokens = torch.arange(9)[None]
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


def test_any_axis_of_the_tensor_and_of_the_mesh_joins(saved):
    from support.fsdp_ranks import cube

    checkpoint = ckptio.open(saved / "axes")
    assert_same(checkpoint, dict.fromkeys(["columns", "last", "outer", "replicated"], cube()))
    assert np.array_equal(checkpoint["columns"][1:, ::-2].to_numpy(), cube().numpy()[1:, ::-2])


@pytest.mark.parametrize("has_settings", [True, False])
@pytest.mark.parametrize("store", ["http", "s3"])
def test_the_folder_opens_on_every_store(store, has_settings, actor, tmp_path, web, request, odd_llama):
    if not has_settings:
        (actor / "fsdp_config.json").unlink()
    url, access = web.url("actor"), None
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        url, access = bucket.upload(actor, "actor"), bucket.s3.options
    checkpoint = ckptio.open(url, storage_options=access)
    assert checkpoint.config["hidden_size"] == 6
    ckptio.convert(checkpoint, tmp_path / "out", cast="bfloat16")
    assert_same(load_shards(tmp_path / "out"), odd_llama().bfloat16().state_dict())
    assert sorted(files_in(tmp_path / "out")) == REPO
    assert ckptio.open(tmp_path / "out").config["dtype"] == "bfloat16"
    assert not [each for each in web.log if "optim_world" in each.path or "extra_state" in each.path]


@pytest.mark.parametrize("home", ["huggingface", "."])
def test_only_the_small_files_are_carried(home, actor, tmp_path, odd_llama):
    save_file({"stale": torch.ones(1)}, actor / "huggingface/model.safetensors")
    if home == ".":
        for name in ("config.json", "tokenizer.json"):
            (actor / "huggingface" / name).rename(actor / name)
        shutil.rmtree(actor / "huggingface")
    ckptio.convert(actor, tmp_path / "out", strict=True)
    assert sorted(files_in(tmp_path / "out")) == REPO
    assert_same(load_shards(tmp_path / "out"), odd_llama().state_dict())


def test_other_weights_beside_the_ranks_are_a_doubt_or_are_carried(actor, tmp_path):
    for folder in ("lora_adapter", "logs"):
        (actor / folder).mkdir()
    torch.save({"v_head.weight": torch.ones(1, 6)}, actor / "value_head.pt")
    save_file({"q.lora_A.weight": torch.ones(2, 6)}, actor / "lora_adapter/adapter_model.safetensors")
    (doubt,) = ckptio.plan(actor, tmp_path / "out").doubts
    assert "in 'lora_adapter/', 'value_head.pt' lie beside the ranks" in doubt
    (actor / "huggingface/config.json").rename(actor / "config.json")
    with pytest.warns(UserWarning, match="pickle"):
        report = ckptio.convert(actor, tmp_path / "out", strict=True)
    assert {"value_head.pt", "lora_adapter/adapter_model.safetensors"} < set(report.copied)


def test_a_ranks_file_opens_alone_and_a_model_beside_the_ranks_comes_first(actor, tmp_path, odd_llama):
    alone = ckptio.open(actor / "model_world_size_4_rank_3.pt")
    assert (alone.format, alone["lm_head.weight._local_tensor"].shape) == ("torch", (7, 6))
    save_file({"own": torch.ones(1)}, actor / "model.safetensors")
    assert list(ckptio.open(actor)) == ["own"]
    assert_same(ckptio.open(actor, format="fsdp"), odd_llama().state_dict())
    ckptio.convert(actor, tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.pt"))


@pytest.mark.parametrize(("lost", "first"), [("0", 0), ("3", 3), ("[123]", 1)])
def test_a_missing_rank_is_named(lost, first, actor, web):
    for path in actor.glob(f"model_*_rank_{lost}.pt"):
        path.unlink()
    for url in actor, web.url("actor"):
        with pytest.raises(ckptio.FormatError, match=f"rank {first} is missing.*size_4_rank_{first}.pt"):
            ckptio.open(url)


@pytest.mark.parametrize(
    ("kind", "source", "target", "message"),
    [
        ("hybrid", "4_rank_1", "4_rank_1", "differ in the shape, dtype or placement of 'model.embed_tokens"),
        ("axes", "4_rank_1", "4_rank_1", "only one of 'model_world_size_4_rank_0.pt' and"),
        ("dtensor", "4_rank_0", "4_rank_1", "have the same place in the mesh"),
        ("dtensor", "4_rank_0", "2_rank_0", "differ in the number of ranks"),
        ("dtensor", "4_rank_0", "4_rank_4", "mixes the ranks of different runs: 'model_world_size_4_rank_4"),
    ],
)
def test_ranks_of_different_runs_are_refused(kind, source, target, message, saved, actor):
    shutil.copy(saved / kind / f"model_world_size_{source}.pt", actor / f"model_world_size_{target}.pt")
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(actor)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        ("tensor", "used tensor parallelism .'w' is placed as 'Shard' on 'tp'"),
        ("twice", "used tensor parallelism .'w' is split along 2 dimensions"),
        ("expert", "used expert parallelism"),
        ("submesh", "tensor, pipeline or expert parallelism"),
        ("pipeline", "'layers.1.w': they are from different runs, or from one with pipeline"),
        ("partial", "'w' is placed as 'Partial'"),
    ],
)
def test_other_kinds_of_parallelism_are_refused(kind, message, saved):
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(saved / kind)


@pytest.mark.parametrize(
    ("states", "message"),
    [
        ([{"w": dtensor(WHOLE + n // 2, n % 2, n // 2)} for n in range(4)], "different values for the same"),
        ([{"w": sharded(WHOLE + n // 2, n % 2)} for n in range(4)], "different values for the same"),
        ([{"fc.weight": WHOLE + n} for n in range(2)], "different values for the same part of 'fc.weight'"),
        ([{"w": sharded(WHOLE, 0)}] * 2, "overlap or leave a gap"),
        ([{"w": dtensor(WHOLE, n, n)} for n in range(2)], "do not fill the mesh"),
        ([{"w": dtensor(WHOLE, 0, n)} for n in range(2)], r"its place in the mesh needs \(3, 5\)"),
        ([{"_flat_param": sharded(WHOLE, n)} for n in range(2)], "SHARDED_STATE_DICT"),
        ([[WHOLE]] * 2, "not a state dict"),
    ],
)
def test_pieces_that_do_not_make_one_tensor_are_refused(states, message, tmp_path):
    save_ranks(tmp_path, states)
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(tmp_path)


@pytest.mark.parametrize(("name", "is_zip"), [("experts", True), ("fc.weight", False)])
def test_plain_matrices_that_may_differ_are_in_doubt(name, is_zip, tmp_path):
    save_ranks(tmp_path, [{name: WHOLE + n} for n in range(2)], _use_new_zipfile_serialization=is_zip)
    with pytest.raises(ckptio.PlanError, match=f"may hold different values for '{name}'"):
        ckptio.convert(tmp_path, tmp_path / "out")


@pytest.mark.parametrize("is_zip", [True, False])
def test_copies_come_from_the_first_rank_that_has_them(is_zip, tmp_path):
    states = [{"w": sharded(WHOLE, n % 2), "running_mean": torch.ones(2) + n, "step": 3} for n in range(4)]
    save_ranks(tmp_path, states, _use_new_zipfile_serialization=is_zip)
    checkpoint = ckptio.open(tmp_path)
    assert_same(checkpoint, {"w": WHOLE, "running_mean": torch.ones(2)})
    assert checkpoint.metadata == {"step": 3}


@pytest.mark.parametrize(
    "limit", [{"max_tensors": 50}, {"max_file_tensors": 5}, {"max_rank": 1}, {"max_name_bytes": 20}]
)
def test_limits(limit, saved):
    with pytest.raises(ckptio.LimitError, match=next(iter(limit))):
        ckptio.open(saved / "dtensor", limits=ckptio.Limits(**limit))
