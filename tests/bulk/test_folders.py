"""`convert`, `bulk` and `scan` take a folder alike, and `ckptio.bulk` reports what it found."""

import json
import shutil

import pytest
from safetensors.numpy import save

import ckptio
from ckptio._repo.steps import steps_among
from support.values import files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

REPOS = {
    "mistral": {"consolidated.safetensors": 1, "params.json": {"dim": 2}, "tekken.json": {}},
    "named": {
        "tuned.safetensors": 1,
        "base.safetensors": 2,
        "config.json": {"model_type": "custom", "transformers_weights": "tuned.safetensors"},
    },
    "tokenizer": {"weights.safetensors": 1, "tokenizer.model": {}},
    "card": {"style.safetensors": 1, "README.md": {}},
    "timm": {"open_clip_model.safetensors": 1, "open_clip_config.json": {}, "logs/a.txt": {}},
    "embedder": {
        "modules.json": [{"path": "0_Transformer"}, {"path": "1_Pooling"}],
        "0_Transformer/model.safetensors": 1,
        "0_Transformer/config.json": {},
        "1_Pooling/config.json": {},
    },
}


def make(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        is_weights = isinstance(content, int)
        (folder / name).write_bytes(
            save(random_arrays(seed=content)) if is_weights else json.dumps(content).encode()
        )
    return folder


def test_each_repo_is_the_same_to_all_three(tmp_path):
    raw = tmp_path / "raw"
    for name, files in REPOS.items():
        ckptio.convert(make(raw / name, files), tmp_path / "alone" / name)
        assert {path for path, content in files.items() if not isinstance(content, int)} < {
            *files_in(tmp_path / "alone" / name)
        }
    result = ckptio.bulk(raw, tmp_path / "mirrored", workers=1)
    assert result.ok and files_in(tmp_path / "mirrored") == files_in(tmp_path / "alone")
    scanned = ckptio.scan(raw).select(["source", "status"]).to_pylist()
    assert scanned == [{"source": str(raw / name), "status": "ok"} for name in sorted(REPOS)]


def test_an_ambiguous_folder_is_refused_by_all(tmp_path):
    folder = make(tmp_path / "raw/a", {"x.safetensors": 1, "y.safetensors": 2, "config.json": {}})
    with pytest.raises(ckptio.FormatError, match="several checkpoints") as refused:
        ckptio.convert(folder, tmp_path / "alone")
    (job,) = ckptio.bulk(folder.parent, tmp_path / "out", workers=1).jobs
    errors = [job.error, *ckptio.scan(folder.parent)["error"].to_pylist(), *ckptio.verify(folder).problems]
    assert errors == [str(refused.value)] * 3 and not (tmp_path / "out").exists()


def test_the_lists_of_a_run(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    make(raw, {f"{name}/model.safetensors": 1 for name in ("kept", "gone", "run/checkpoint-4")})
    make(raw, {"broken/model.safetensors": "text", "notes/config.json": {"lr": 1}})
    seen = []
    result = ckptio.bulk(raw, out, latest=True, workers=1, on_change=lambda run: seen.append(len(run.jobs)))
    assert seen == [0, 1, 2, 3, 4] and (result.ok, result.errors, result.orphans) == (False, [], [])
    assert [(job.source, job.error_type) for job in result.failed] == [(str(raw / "broken"), "FormatError")]
    assert result.passed_over == [str(raw / "notes")]
    shutil.rmtree(raw / "gone")
    make(raw, {"run/model.safetensors": 2, "run/config.json": {}})
    result = ckptio.bulk(raw, out, latest=True, skip="broken", report=tmp_path / "r.jsonl", workers=1)
    assert result.ok and result.orphans == [str(out / "gone")]
    assert list(map(json.loads, (tmp_path / "r.jsonl").read_text().splitlines())) == result.rows


def test_an_output_of_the_old_layout_is_an_orphan(tmp_path):
    raw, out = make(tmp_path / "raw/m", REPOS["mistral"]).parent, tmp_path / "out"
    ckptio.convert(raw / "m/consolidated.safetensors", out / "m/consolidated")
    result = ckptio.bulk(raw, out, workers=1)
    assert result.ok and result.orphans == [str(out / "m/consolidated")]


@pytest.mark.parametrize(
    "names",
    [
        "checkpoint-500 checkpoint-1000",
        "global_step9 global_step10",
        "0000270 0001000",
        "iter_0000500 iter_0001000",
        "ep0-ba900-rank0 ep1-ba1400-rank0",
        "epoch=2-val_loss=0.91 epoch=10-val_loss=0.35",
        "500 1000 1337",
        "model_900 model_1000",
    ],
)
def test_steps_are_ordered_by_their_numbers(names):
    steps = steps_among(reversed(names.split()))
    assert (
        sorted(steps, key=steps.get) == names.split() and len({step.series for step in steps.values()}) == 1
    )


@pytest.mark.parametrize(
    "names",
    ["7 8 9", "llama-7 llama-13", "v1 v2", "resnet50 resnet101", "2024-01-05 2024-02-01", "seed0 seed1"],
)
def test_numbered_models_and_runs_are_no_steps(names):
    assert not steps_among(names.split())
