"""DeepSpeed's ZeRO: what DeepSpeed really saved, its layout at other sizes, and folders that do not join."""

import json
import pickle
import re
import shutil
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file, save_file

import ckptio
from support.values import assert_same, files_in, load_shards
from support.web import serving
from support.zero_files import save_zero

MODEL, OPTIMIZER = "mp_rank_00_model_states.pt", "bf16_zero_pp_rank_{}_mp_rank_00_optim_states.pt"
STATE = {"w": torch.arange(35.0).reshape(5, 7) / 3, "v": torch.arange(24.0).reshape(6, 4), "b": torch.ones(5)}
CONFIG = {"model_type": "tiny"}


def run_of(folder, stage, world=3, state=STATE, **options):
    step = save_zero(folder, state, stage, world, **options)
    (folder / "config.json").write_text(json.dumps(CONFIG))
    (folder / "tokenizer.json").write_text("{}")
    (folder / "zero_to_fp32.py").write_text("")
    return step


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero2-aligned", "zero3", "zero3-3ranks"])
def test_samples_give_what_deepspeeds_script_gives(samples, name, tmp_path):
    run, expected = samples / name / "repo", load_file(samples / name / "expected.safetensors")
    if name == "zero1":  # The script loses the frozen parameter of stage 1.
        frozen = "model.layers.0.mlp.up_proj.weight"
        expected[frozen] = ckptio.open(run / "global_step1/mp_rank_00_model_states.pt")[f"module.{frozen}"]
    assert_same(ckptio.open(run), expected)
    assert_same(ckptio.open(run / "global_step1", format="zero"), expected)
    ckptio.convert(run, tmp_path / "out")
    assert_same(load_shards(tmp_path / "out"), expected)
    assert sorted(files_in(tmp_path / "out")) == ["config.json", "model.safetensors"]


@settings(max_examples=40)
@given(
    st.lists(st.lists(st.integers(0, 6), max_size=3), min_size=1, max_size=5),
    st.integers(1, 3),
    st.integers(1, 7),
    st.sampled_from([0, 3]),
)
def test_any_shapes_join_from_any_number_of_ranks(tmp_path_factory, shapes, stage, world, gap):
    state = {f"t{number}": torch.randn(shape) for number, shape in enumerate(shapes)}
    save_zero(run := tmp_path_factory.mktemp("run"), state, stage, world, gap=gap)
    checkpoint = ckptio.open(run)
    assert_same(checkpoint, state)
    for name, tensor in state.items():
        if tensor.ndim > 1:
            assert np.array_equal(checkpoint[name][1:, ::-2].to_numpy(), tensor.numpy()[1:, ::-2])


@pytest.mark.parametrize("stage", [1, 2, 3])
@pytest.mark.filterwarnings("ignore:dropped the tied")
def test_the_output_loads_in_transformers_with_the_same_logits(stage, tmp_path, odd_llama):
    import transformers

    model, frozen = odd_llama(tie_word_embeddings=True), "model.layers.0.mlp.up_proj.weight"
    state = model.state_dict()
    state[frozen].copy_(state[frozen].bfloat16())
    save_zero(tmp_path / "run", state, stage, 4, frozen=[frozen], buffers=["counter"])
    model.config.save_pretrained(tmp_path / "run")
    checkpoint = ckptio.open(tmp_path / "run")
    assert (checkpoint.format, list(checkpoint)) == ("zero", list(state))
    assert_same(checkpoint, state | {frozen: state[frozen].bfloat16()})
    ckptio.convert(checkpoint, tmp_path / "out", ties="drop")
    assert "lm_head.weight" not in load_shards(tmp_path / "out")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", dtype=torch.float32)
    tokens = torch.arange(9)[None]
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)


@pytest.mark.parametrize("store", ["disk", "http", pytest.param("s3", marks=pytest.mark.heavy)])
@pytest.mark.parametrize(("stage", "options"), [(2, {"prefix": ""}), (3, {}), (3, {"tag": "best"})])
def test_a_run_and_its_step_open_on_every_store(store, stage, options, tmp_path, web, request):
    run_of(tmp_path / "run", stage, state={name: -each for name, each in STATE.items()}, step=7)
    step = run_of(tmp_path / "run", stage, step=9, **options).name
    run, access = str(tmp_path / "run") if store == "disk" else web.url("run"), None
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        run, access = bucket.upload(tmp_path / "run", "run"), bucket.s3.options
    for number, (url, format) in enumerate([(run, None), (f"{run}/{step}", None), (f"{run}/{step}", "zero")]):
        checkpoint = ckptio.open(url, format=format, storage_options=access)
        assert (checkpoint.format, checkpoint.config) == ("zero", CONFIG)
        ckptio.convert(checkpoint, out := tmp_path / f"out{number}")
        assert_same(load_shards(out), STATE)
        assert sorted(files_in(out)) == ["config.json", "model.safetensors", "tokenizer.json"]
    if stage < 3:
        for path in (tmp_path / "run" / step).glob("*optim_states.pt"):
            path.unlink()
        named = "/mp_rank_00_model_states.pt" if store == "s3" else ""
        module = ckptio.open(f"{run}/{step}{named}", storage_options=access)
        assert (module.format, module.config) == ("torch", None)
        assert_same(module.subtree("module"), {name: each.bfloat16() for name, each in STATE.items()})


def test_a_stored_plan_and_a_pickle_give_the_same_tensors(tmp_path):
    run_of(tmp_path / "run", 3)
    assert_same(pickle.loads(pickle.dumps(ckptio.open(tmp_path / "run"))), STATE)
    ckptio.Plan.from_json(ckptio.plan(tmp_path / "run", tmp_path / "out").to_json()).run()
    assert_same(load_shards(tmp_path / "out"), STATE)


@pytest.mark.parametrize("name", ["model.safetensors", "final.safetensors"])
def test_a_model_in_the_runs_folder_comes_first(name, tmp_path):
    step = run_of(tmp_path, 3)
    save_file({"own": torch.ones(1)}, tmp_path / name)
    assert list(ckptio.open(tmp_path)) == ["own"]
    assert_same(ckptio.open(tmp_path, format="zero"), STATE)
    alone = ckptio.open(step / f"zero_pp_rank_1_{MODEL}")
    assert (alone.format, alone["module.w"].shape) == ("torch", (0,))
    with pytest.raises(ckptio.FormatError, match="a zero checkpoint is a folder"):
        ckptio.open(step / f"zero_pp_rank_1_{MODEL}", format="zero")


def test_other_weights_in_the_step_are_a_doubt(tmp_path):
    step = run_of(tmp_path / "run", 3)
    torch.save({"v_head.weight": torch.ones(1, 6)}, step / "value_head.pt")
    for source in (tmp_path / "run", step):
        (doubt,) = ckptio.plan(source, tmp_path / "out").doubts
        assert "'value_head.pt' lie beside the ranks" in doubt


def test_other_steps_are_not_carried_even_if_unfinished(tmp_path):
    run_of(tmp_path / "run", 2, tag="old")
    (run_of(tmp_path / "run", 3, tag="broken") / OPTIMIZER.format(1)).unlink()
    run_of(tmp_path / "run", 3, tag="new")
    report = ckptio.convert(tmp_path / "run", tmp_path / "out", strict=True)
    assert sorted(files_in(tmp_path / "out")) == ["config.json", "model.safetensors", "tokenizer.json"]
    assert {"old/", "broken/"} < set(report.left_out)


def test_a_save_without_its_frozen_parameters_is_in_doubt(tmp_path):
    run_of(tmp_path / "run", 3, extra={"frozen_param_shapes": None})
    with pytest.raises(ckptio.PlanError, match="exclude_frozen_parameters"):
        ckptio.convert(tmp_path / "run", tmp_path / "out")


def test_a_stranger_in_the_folder_above_is_not_the_config(tmp_path):
    step = run_of(tmp_path, 3, tag="saved")
    (tmp_path / "latest").unlink()
    assert ckptio.open(step).config is None


@pytest.mark.parametrize("stage", [2, 3])
def test_the_adam_state_is_not_read(stage, tmp_path, web):
    state = {f"w{number}": torch.randn(1024, 1024) for number in range(4)}
    step = run_of(tmp_path / "run", stage, 2, state)
    checkpoint = ckptio.open(web.url("run"))
    ckptio.convert(checkpoint, tmp_path / "out")
    assert checkpoint.nbytes < checkpoint.traffic.bytes < 1.15 * checkpoint.nbytes
    with zipfile.ZipFile(path := step / OPTIMIZER.format(1)) as archive:
        moment, _, weights = (each for each in archive.infolist() if each.file_size > 1 << 20)
    for member, is_sound in (moment, True), (weights, False):
        with path.open("r+b") as file:
            file.seek(member.header_offset + 1000)
            file.write(b"damage")
        assert ckptio.verify(tmp_path / "run", deep=True).ok == is_sound
    with pytest.raises(ckptio.FormatError, match="CRC"):
        ckptio.convert(tmp_path / "run", tmp_path / "damaged", max_shard_size="5MB")


def test_older_releases_and_containers_join(tmp_path):
    state = STATE | {"head": STATE["w"]}
    for path in run_of(tmp_path, 1, state=state, extra={"shared_params": None}).iterdir():
        torch.save(torch.load(path), path, _use_new_zipfile_serialization=False)
    assert_same(ckptio.open(tmp_path), state)


def test_a_parameter_with_no_values_anywhere_is_skipped(tmp_path):
    run_of(tmp_path / "run", 3, state=STATE | {"head": STATE["w"]}, extra={"shared_params": {}})
    assert list(ckptio.open(tmp_path / "run").skipped) == ["head"]
    with pytest.raises(ckptio.PlanError, match="'head' cannot be read"):
        ckptio.convert(tmp_path / "run", tmp_path / "out")


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize(
    ("stage", "lost", "message"),
    [
        (2, OPTIMIZER.format(2), f"rank 2 is missing: the folder has no '{OPTIMIZER.format(2)}'"),
        (3, OPTIMIZER.format(0), f"rank 0 is missing: the folder has no '{OPTIMIZER.format(0)}'"),
        (3, "zero_pp_rank_[12]_*", f"rank 1 is missing: the folder has no 'zero_pp_rank_1_{MODEL}'"),
        (1, "*_optim_states.pt", f"or open '{MODEL}' by its name for the 16-bit ones"),
        (3, "*", "latest names the step 'global_step1', which is missing"),
    ],
)
def test_a_missing_rank_is_named(stage, lost, message, over_http, tmp_path):
    for path in run_of(tmp_path, stage).glob(lost):
        path.unlink()
    with serving(tmp_path) as web, pytest.raises(ckptio.Error, match=re.escape(message)):
        ckptio.open(web.url() if over_http else tmp_path)


WIDER = STATE | {"w": torch.ones(9, 7)}


@pytest.mark.parametrize(
    ("stage", "other", "file", "message"),
    [
        (3, {"step": 2}, OPTIMIZER.format(1), "differ in the optimizer's step"),
        (2, {"step": 2}, OPTIMIZER.format(0), "differ in the optimizer's step"),
        (3, {"step": 2}, f"zero_pp_rank_2_{MODEL}", "differ in global_steps"),
        (2, {"lr": 0.5}, OPTIMIZER.format(1), "differ in the learning rate"),
        (3, {"world": 4}, OPTIMIZER.format(1), "differ in the number of ranks"),
        (3, {"world": 4}, OPTIMIZER.format(3), "mixes the ranks of different runs: 'bf16_zero_pp_rank_3"),
        (3, {"prefix": ""}, OPTIMIZER.format(1)[5:], "mixes the ranks of different runs"),
        (3, {"stage": 2}, OPTIMIZER.format(1), "differ in the stage"),
        (3, {"stage": 2}, MODEL, "mixes the ranks of different runs"),
        (3, {"state": WIDER}, f"zero_pp_rank_1_{MODEL}", "differ in the parameters' names or shapes"),
        (3, {"state": WIDER}, OPTIMIZER.format(1), "rank_1_mp_rank_00_optim_states.pt' holds 31 values"),
        (2, {"state": WIDER}, MODEL, "the ranks hold 59 values, where the shapes in the model file need 87"),
    ],
)
def test_ranks_of_different_runs_are_refused(stage, other, file, message, tmp_path):
    shutil.copy(
        run_of(tmp_path / "other", **{"stage": stage} | other) / file, run_of(tmp_path / "run", stage)
    )
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(tmp_path / "run")


def test_a_short_rank_in_the_middle_is_refused(tmp_path):
    middle, last = (
        run_of(tmp_path, 2) / OPTIMIZER.format(1),
        tmp_path / "global_step1" / OPTIMIZER.format(2),
    )
    contents = middle.read_bytes(), last.read_bytes()
    last.write_bytes(contents[0])
    middle.write_bytes(contents[1])
    with pytest.raises(ckptio.FormatError, match="after a rank with only 19"):
        ckptio.open(tmp_path)


@pytest.mark.parametrize(
    ("kind", "extra", "file"),
    [
        ("tensor", {"mp_world_size": 2}, None),
        ("tensor", {"ds_config": {"tensor_parallel": {"autotp_size": 2}}}, None),
        ("tensor", {}, "mp_rank_01_model_states.pt"),
        ("pipeline", {"checkpoint_parallel_dimensions": {"pp_degree": 2}, "mp_world_size": 2}, None),
        ("pipeline", {"module": None}, None),
        ("pipeline", {}, "layer_03-model_00-model_states.pt"),
        ("expert", {"num_experts": [8]}, None),
        ("expert", {"ds_autoep_layers": [{}]}, None),
        ("expert", {}, "layer_0_expert_1_mp_rank_00_model_states.pt"),
    ],
)
def test_other_kinds_of_parallelism_are_refused(kind, extra, file, tmp_path):
    step = run_of(tmp_path, 2, extra=extra)
    if file:
        shutil.copy(step / MODEL, step / file)
    with pytest.raises(ckptio.UnsupportedError, match=f"used {kind} parallelism"):
        ckptio.open(step if file else tmp_path)


@pytest.mark.parametrize("text", [b"../other/global_step1", b"/etc", b"", b"\xff\0", b"x" * 5000])
def test_latest_leads_nowhere_but_into_its_own_folder(text, tmp_path):
    run_of(tmp_path / "other", 3)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/latest").write_bytes(text)
    with pytest.raises(ckptio.FormatError, match="a folder with no weights"):
        ckptio.open(tmp_path / "run")


@pytest.mark.parametrize(
    "limit", [{"max_tensors": 14}, {"max_file_tensors": 2}, {"max_rank": 1}, {"max_pickle_bytes": 99}]
)
def test_limits(limit, tmp_path):
    run_of(tmp_path, 3)
    with pytest.raises(ckptio.LimitError, match=next(iter(limit))):
        ckptio.open(tmp_path, limits=ckptio.Limits(**limit))


@pytest.mark.parametrize(("world", "message"), [(10**5, "rank 3 is missing"), (1 << 60, "max_tensors")])
def test_a_vast_claim_of_ranks_ends_at_once(world, message, tmp_path):
    for path in run_of(tmp_path, 3).glob("*_optim_states.pt"):
        saved = torch.load(path)
        saved["optimizer_state_dict"]["partition_count"] = world
        torch.save(saved, path)
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(tmp_path)
