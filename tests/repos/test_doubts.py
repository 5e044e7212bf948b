"""No part passes for a whole model, and no output misleads its loader, without a doubt or a refusal."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import ckptio
from released.work import DATA
from support.models import lay_out, loaded, saved, tiny
from support.values import assert_same, files_in, load_shards

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = {"a.weight": torch.arange(12.0).reshape(3, 4), "b.weight": torch.linspace(-1, 1, 8)}
OTHER = {"codec.weight": torch.ones(2)}
REPO = {"config.json": {}, "model.safetensors": WEIGHTS}
MOMENTS = {"state": {0: {"exp_avg": torch.ones(2)}}}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def repo(tmp_path):
    return lambda files: lay_out(tmp_path / "in", files)


DOUBTFUL = {
    "a shard": ({"model-00001-of-00002.safetensors": WEIGHTS}, True, "one shard of a set"),
    "a rank": ({"consolidated.00.pth": WEIGHTS, "consolidated.01.pth": WEIGHTS}, True, "consolidated.01"),
    "a rank's folder": ({"mp_rank_01/m.pt": WEIGHTS, "mp_rank_00/m.pt": WEIGHTS}, True, "mp_rank_00"),
    "versions": ({"model.v1.safetensors": WEIGHTS, "model.v2.safetensors": WEIGHTS}, False, "not 'model.v2"),
    "a layer": ({f"model.layers.{n}.safetensors": WEIGHTS for n in range(2)}, True, "layers.1"),
    "a stray shard": (REPO | {"model-00002-of-00002.safetensors": OTHER}, False, "no index names"),
    "ZeRO-3": ({"pytorch_model.bin": WEIGHTS | {"c.weight": torch.empty(0)}}, False, "no values .*ZeRO-3"),
}


@pytest.mark.parametrize("case", DOUBTFUL)
def test_a_doubt_is_listed_and_stops_the_run_unless_it_is_allowed(repo, out, case):
    files, is_named, message = DOUBTFUL[case]
    source = repo(files) / (next(iter(files)) if is_named else "")
    with pytest.raises(ckptio.DoubtError, match=message) as stopped:
        ckptio.convert(source, out)
    (doubt,) = stopped.value.notes
    assert str(doubt) == f"{doubt.text}: {doubt.remedy}"
    assert re.search(f"{re.escape(str(doubt))}.* --allow {doubt.code}$", str(stopped.value))
    assert not out.exists()
    plan = ckptio.Plan.from_json(ckptio.plan(source, out).to_json())
    assert ckptio.plan(ckptio.open(source), out).doubts == plan.doubts
    report, checked = plan.run(allow=doubt.code), ckptio.verify(source)
    assert report.doubts == plan.doubts == report.warnings[-1:]
    assert re.search(message, report.doubts[0])
    assert (checked.problems if case == "ZeRO-3" else checked.doubts) == report.doubts


@pytest.mark.parametrize("name", ["consolidated.00.pth", "lora_rank16.safetensors", "m-00001-of-00001.pt"])
def test_a_number_in_a_name_is_no_doubt(repo, out, name):
    assert not ckptio.plan(repo({name: WEIGHTS}) / name, out).doubts


@pytest.mark.parametrize(
    "files",
    [
        {f"model.layers.{n}.safetensors": {f"layers.{n}.weight": torch.ones(2)} for n in range(3)},
        {f"pytorch_model.rank{n}.bin": WEIGHTS for n in range(2)},
    ],
)
def test_parts_are_not_taken_for_variants(repo, out, files):
    source, second = repo(files), list(files)[1]
    with pytest.raises(ckptio.PlanError, match=f"split over .*{second}"):
        ckptio.convert(source, out)
    assert second in ckptio.verify(source).problems[0]


def test_doubts_are_printed_last(repo, out, cli):
    source = repo({"m/config.json": {}, "m/pytorch_model.bin": {"model": WEIGHTS, "critic": OTHER}})
    for command in [("convert", source / "m", out / "a"), ("bulk", source, out / "b")]:
        for flags in [("--dry-run",), ()]:
            done = cli(*command, "--subtree", "auto", "--allow", "subtree-unsure", *flags)
            assert done.returncode == 0
            assert re.search(r"chose 'model'.*\n\nckptio: warning: in doubt: .*'critic'.*\n$", done.stderr)
    done = cli("bulk", source, out / "c", "--subtree", "auto", "--json")
    assert done.returncode == 1 and "'critic'" in json.loads(done.stdout)["jobs"][0]["error"]


@pytest.mark.parametrize("size", ["5GB", 4])
def test_an_overflow_leaves_nothing_that_looks_finished(repo, out, size):
    source = repo({"model.safetensors": WEIGHTS | {"large": torch.tensor([1e6, 1.0])}})
    options = {"cast": "float16", "max_shard_size": size}
    with pytest.raises(ckptio.PlanError, match="'large' has finite values that overflowed"):
        ckptio.convert(source, out, **options)
    assert not {"model.safetensors", "model.safetensors.index.json"} & set(files_in(out))
    assert "'large'" in ckptio.convert(source, out, allow="cast-overflow", **options).doubts[0]
    with pytest.raises(ckptio.PlanError, match="overflowed"):
        ckptio.convert(source, out, **options)


SIDE = {
    "spk_dict.pt": {"Ada": torch.ones(1)},
    "voices.bin": "raw",
    "model.mtp.safetensors": OTHER,
    "codec/config.json": {},
    "codec/model.safetensors": OTHER,
}
COPIES = {
    "best.pt": {"state_dict": {f"module.{name}": value for name, value in WEIGHTS.items()}},
    "consolidated.safetensors": OTHER,
    "model.fp16.safetensors": "x",
    "q4.gguf": "x",
    "original/w.pth": OTHER,
    "epoch3/model.safetensors": WEIGHTS,
}


def test_weights_that_the_model_needs_are_carried_and_copies_are_not(repo, out):
    source = repo(REPO | SIDE | COPIES)
    report = ckptio.convert(source, out, cast="bfloat16", strict=True)
    assert set(report.copied) == {*SIDE, "config.json"}
    assert all(files_in(out)[name] == files_in(source)[name] for name in SIDE)
    assert {name.partition("/")[0] for name in report.left_out} == {name.partition("/")[0] for name in COPIES}
    assert ckptio.verify(out).ok and ckptio.convert(source, out, cast="bfloat16").status == "skipped"


def test_one_file_cannot_hold_the_weights_beside_the_model(repo, tmp_path):
    assert "'spk_dict.pt'" in ckptio.plan(repo(REPO | SIDE), tmp_path / "m.safetensors").doubts[0]


@pytest.mark.parametrize("order", [["", "codec"], ["codec", ""], "bulk"])
def test_a_folder_that_another_job_converts_is_left_to_it(repo, out, order):
    source = repo(REPO | {"codec/config.json": {}, "codec/pytorch_model.bin": OTHER})
    for _ in range(2):
        if order == "bulk":
            jobs = [(source / each, out / each) for each in ("", "codec")]
            assert not [
                each.error for each in ckptio.convert_many(jobs, workers=1, cast="float16") if each.error
            ]
        for each in order if order != "bulk" else ():
            ckptio.convert(source / each, out / each, cast="float16")
        assert sorted(files_in(out / "codec")) == ["config.json", "model.safetensors"]
        assert load_shards(out / "codec")["codec.weight"].dtype == torch.float16


@pytest.mark.heavy
@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_subtree_auto_keeps_a_head_beside_the_trunk(tmp_path, out, model_type):
    model = tiny(model_type)
    model.config.save_pretrained(tmp_path / "in")
    optimizer = {"state": MOMENTS["state"], "param_groups": [{"lr": 0.1}]}
    dcp.save({**model.state_dict(), "optimizer": optimizer}, checkpoint_id=tmp_path / "in")
    report = ckptio.convert(tmp_path / "in", out, subtree="auto", strict=True)
    assert report.warnings == ["subtree auto left out 1 tensor of 'optimizer'"]
    assert_same(loaded(out).state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "saved",
    [
        {"params_ema": WEIGHTS},
        {"generator": WEIGHTS, "epoch": 3},
        {"app": {"model": WEIGHTS, "optim": MOMENTS}},
        {
            "model": WEIGHTS,
            "teacher": WEIGHTS,
            "optimizer": MOMENTS,
            "loss": torch.ones(1),
            "x": torch.tensor(2),
        },
        {
            "state_dict": WEIGHTS,
            "callbacks": {"best": torch.ones(3)},
            "lr_schedulers": [{"a": torch.ones(2)}],
        },
    ],
)
def test_an_ordinary_training_checkpoint_has_no_doubt(repo, out, saved):
    ckptio.convert(repo({"last.pt": saved}), out, subtree="auto", strict=True)
    assert_same(load_shards(out), WEIGHTS)


@pytest.mark.heavy
@pytest.mark.parametrize("size", ["5GB", "10kB"])
@pytest.mark.parametrize("decoy", [False, True])
def test_transformers_weights_is_followed_and_kept_true(tmp_path, out, size, decoy):
    model, source = tiny(), saved(tiny(seed=1), tmp_path / "in")
    save_file(model.state_dict(), source / "own.safetensors")
    if not decoy:
        (source / "model.safetensors").unlink()
    lay_out(source, {"config.json": model.config.to_dict() | {"transformers_weights": "own.safetensors"}})
    ckptio.convert(source, out, max_shard_size=size, strict=True)
    assert_same(loaded(out).state_dict(), model.state_dict())
    shutil.copy(source / "config.json", out)
    assert any("transformers_weights" in problem for problem in ckptio.verify(out).problems)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("consolidated.safetensors", {}, "consolidated.safetensors"),
        ("consolidated.00.pth", {}, "consolidated.safetensors"),
        ("consolidated.safetensors", {"rename": [("^", "model.")]}, "model.safetensors"),
        ("pytorch_lora_weights.bin", {"max_shard_size": 1}, "pytorch_lora_weights.safetensors"),
    ],
)
def test_a_name_that_tells_the_loader_something_is_kept(repo, out, name, options, expected):
    ckptio.convert(repo({name: WEIGHTS}), out, **options)
    assert list(files_in(out)) == [expected]


def test_verify_doubts_a_variant_that_does_not_fit_its_name(repo):
    source = repo({"model.fp16.safetensors": {"w": torch.ones(2).bfloat16()}})
    assert "'fp16', but hold bfloat16" in ckptio.verify(source).doubts[0]


@pytest.mark.parametrize("options", [{}, {"cast": "float16"}, {"exclude": "a.*"}])
def test_hashes_of_the_data_go_when_it_changes(tmp_path, options):
    hashes, others = (
        {"sshs_model_hash": "1", "modelspec.hash_sha256": "2"},
        {"ss_sd_model_hash": "3", "format": "pt"},
    )
    save_file(WEIGHTS, tmp_path / "a.safetensors", hashes | others)
    ckptio.convert(tmp_path / "a.safetensors", tmp_path / "b.safetensors", **options)
    with safe_open(tmp_path / "b.safetensors", "pt") as file:
        assert file.metadata() == (others if options else hashes | others)


def test_a_repo_from_onnx_is_a_doubt(tmp_path, out):
    import onnx

    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(np.ones(2), "w")])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "m.onnx")
    assert "ONNX exporters rename" in ckptio.plan(tmp_path / "m.onnx", out).doubts[0]
    assert not ckptio.plan(tmp_path / "m.onnx", tmp_path / "m.safetensors").doubts


@pytest.mark.heavy
@pytest.mark.parametrize("shards_remain", [False, True])
def test_a_stale_index_opens_as_transformers_opens_it(tmp_path, web, out, shards_remain):
    source, model = saved(tiny(seed=1), tmp_path / "in", max_shard_size="10kB"), tiny()
    if shards_remain:
        save_file(model.state_dict(), source / "model.safetensors")
    else:
        model.save_pretrained(source)
    assert (source / "model.safetensors.index.json").exists()
    for url in source, web.url("in"):
        assert_same(ckptio.open(url), loaded(source).state_dict())
    assert len(ckptio.convert(source, out, strict=False).doubts) == shards_remain
    assert_same(loaded(out).state_dict(), model.state_dict())


@pytest.mark.heavy
def test_what_the_index_does_not_list_is_skipped(tmp_path, out):
    model = tiny()
    source = saved(model, tmp_path / "in", max_shard_size="10kB")
    shard = min(source.glob("model-*"))
    save_file({k: v.clone() for k, v in load_file(shard).items()} | {"mtp.weight": torch.ones(2)}, shard)
    assert list(ckptio.open(source).skipped) == ["mtp.weight"]
    assert "'mtp.weight'" in ckptio.plan(source, out, allow_skipped=True).warnings[0]
    ckptio.convert(source, out, exclude="mtp.*", strict=True)
    assert_same(loaded(out).state_dict(), model.state_dict())


def test_a_refusal_says_that_a_correction_may_be_the_cause(repo, out):
    shutil.copytree(DATA / "repo", out)
    with pytest.raises(ckptio.PlanError, match=r"has corrected.*--update"):
        ckptio.convert(repo(REPO), out)


def test_a_config_may_hold_nan(tmp_path, out, cli):
    text = '{"model_type": "own", "loss": NaN, "loss": NaN, "limits": [NaN, Infinity]}'
    source = lay_out(tmp_path / "in", REPO | {"config.json": text})
    assert ckptio.convert(source, out, cast="bfloat16").codes == []
    written = json.loads((out / "config.json").read_text(), parse_constant=str)
    assert (written["loss"], written["limits"], written["dtype"]) == ("NaN", ["NaN", "Infinity"], "bfloat16")
    assert ckptio.convert(source, out, cast="bfloat16").action == "keep"
    assert cli("verify", out).returncode == 0
