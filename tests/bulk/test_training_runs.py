"""The jobs that the folders of training runs make."""

import os

import pytest
import torch

import ckptio
from seeds.fsdp import dtensor, save_ranks
from support.jobs import find
from support.values import assert_same, files_in, load_shards
from support.zero_files import save_zero

WHOLE = "mp_rank_00_model_states"
STAGE_2 = [f"{WHOLE}.pt", "zero_pp_rank_0_mp_rank_00_optim_states.pt"]
STAGE_3 = [f"zero_pp_rank_{n}_mp_rank_00_{kind}_states.pt" for n in "01" for kind in ("model", "optim")]
FSDP = [f"{kind}_world_size_2_rank_{n}.pt" for n in "01" for kind in ("model", "optim", "extra_state")]


def under(folder, names):
    return [f"{folder}/{name}" for name in names]


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        (["latest", "config.json", *under("global_step1", STAGE_3), *under("best", STAGE_3)], {".": "."}),
        ([*under("global_step1", STAGE_3), *under("b", STAGE_3)], {"global_step1": "global_step1", "b": "b"}),
        (STAGE_3, {".": "."}),
        (["latest", *under("global_step1", STAGE_2)], {".": "."}),
        (under("global_step1", STAGE_2), {"global_step1": "global_step1"}),
        (["latest", f"global_step1/{WHOLE}.pt"], {f"global_step1/{WHOLE}.pt": f"global_step1/{WHOLE}"}),
        (["latest", "config.json", "model.safetensors", *under("global_step1", STAGE_3)], {".": "."}),
        (["latest", "final.pt", *under("last", STAGE_3)], {"final.pt": "final", "last": "last"}),
        (["latest", "config.json", "ema/x.pt", *under("last", STAGE_3)], {".": "."}),
        (under("actor", [*FSDP, "huggingface/config.json"]), {"actor": "actor"}),
        ([*FSDP, "config.json", "head.pt"], {".": "."}),
        ([*FSDP, "head.pt"], {".": ".", "head.pt": "head"}),
        (
            [*FSDP, "huggingface/config.json", "huggingface/model.safetensors"],
            {".": ".", "huggingface": "huggingface"},
        ),
        (
            ["model_world_size_1_rank_0.pt"],
            {".": "."},
        ),
    ],
)
def test_ranks_make_one_job_and_whole_models_keep_theirs(files, jobs, tmp_path):
    source, dest = tmp_path / "in", tmp_path / "out"
    for file in files:
        (source / file).parent.mkdir(parents=True, exist_ok=True)
        (source / file).write_bytes(b"x")
    found = find(source, dest)
    pairs = [(os.path.relpath(job[0], source), os.path.relpath(job[1], dest)) for job in found.jobs]
    assert (sorted(pairs), found.notes) == (sorted(jobs.items()), [])


def test_runs_convert_in_bulk_and_a_second_time_are_kept(tmp_path):
    state, source = {"w": torch.arange(15.0).reshape(3, 5)}, tmp_path / "in"
    save_zero(source / "a", state, 3, 2)
    save_ranks(source / "b", [{"w": dtensor(state["w"], rank)} for rank in range(2)])
    for home in (source / "a", source / "b/huggingface"):
        home.mkdir(exist_ok=True)
        (home / "config.json").write_text("{}")
    jobs = find(source, tmp_path / "out").jobs
    for status in ("converted", "skipped"):
        assert [report.status for report in ckptio.convert_many(jobs, workers=1)] == [status] * 2
    for name in "ab":
        assert_same(load_shards(tmp_path / "out" / name), state)
        assert sorted(files_in(tmp_path / "out" / name)) == ["config.json", "model.safetensors"]
