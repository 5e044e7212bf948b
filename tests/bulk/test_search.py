"""Which jobs a prefix holds, and which lists of jobs are refused."""

import os
import threading

import pytest

import ckptio
from ckptio._bulk.job_lines import read_jobs
from ckptio._bulk.jobs import vetted
from support.jobs import find

# Each source, with its destination and its files.
LAYOUT = {
    "plain": ("plain", "config.json pytorch_model.bin model.safetensors extra.pt optimizer.pt"),
    "plain/nested": ("plain/nested", "config.json model.safetensors"),
    "a/b/sharded": ("a/b/sharded", "pytorch_model.bin.index.json pytorch_model-00001-of-00002.bin"),
    "own-name": ("own-name", "config.json weights.pt"),
    "adapter": ("adapter", "adapter_config.json adapter_model.bin"),
    "pipeline": ("pipeline", "model_index.json unet/config.json unet/diffusion_pytorch_model.bin all.ckpt"),
    "embedder": ("embedder", "config.json modules.json model.safetensors 2_Dense/pytorch_model.bin"),
    "distributed": ("distributed", ".metadata __0_0.distcp common.pt"),
    "unfinished": ("unfinished", "m-00001-of-00002.safetensors"),
    "keras": ("keras", "config.json tf_model.h5"),
    "run/checkpoint-5": ("run/checkpoint-5", "config.json model.safetensors"),
    "llama-3.bin": ("llama-3.bin/", "pytorch_model.bin"),
    "lone/x.pt": ("lone/x", ""),
    "lone/y v1.5.ckpt": ("lone/y v1.5/", ""),
    "lone/z.pth.tar": ("lone/z", ""),
    "lone/set.safetensors.index.json": ("lone/set", ""),
    "top.npz": ("top", ""),
}
NOT_JOBS = """plain/checkpoint-9/model.safetensors plain/original/consolidated.00.pth plain/onnx/model.onnx
    plain/onnx/config.json lone/set-00001-of-00002.safetensors lone/optimizer.pt lone/README.md .git/x.pt
    out/old/model.safetensors data/train.parquet only/config.json""".split()  # noqa: SIM905


def touch(root, paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(b"x")
    return root


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
def test_every_repo_and_lone_checkpoint_is_found_once(store, tmp_path, request):
    for source, (_, files) in LAYOUT.items():
        touch(tmp_path, [f"{source}/{name}" for name in files.split()] or [source])
    root, options = str(touch(tmp_path, NOT_JOBS)), None
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        root, options = bucket.upload(tmp_path, "models"), bucket.s3.options
        bucket.put("models-2/other.pt", b"x")
    found = find(f"{root}/", f"{root}/out", options)
    jobs, (note,), passed_over = found.jobs, found.notes, found.passed_over
    assert sorted(jobs) == sorted((f"{root}/{s}", f"{root}/out/{dest}") for s, (dest, _) in LAYOUT.items())
    assert "passed over 'data/train.parquet', 'only/config.json':" in note
    assert passed_over == [f"{root}/only"]


def test_the_prefix_may_itself_be_a_repo(tmp_path):
    touch(tmp_path, ["in/config.json", "in/pytorch_model.bin"])
    assert find(tmp_path / "in", tmp_path / "out").jobs == [(f"{tmp_path}/in", f"{tmp_path}/out")]


def test_a_stray_model_hides_nothing_around_it(tmp_path):
    touch(tmp_path, ["in/model.bin", "in/x.pt", "in/a/y.pt"])
    sources = [os.path.relpath(source, tmp_path) for source, _ in find(tmp_path / "in", tmp_path / "o").jobs]
    assert sources == ["in", "in/x.pt", "in/a/y.pt"]


def test_nothing_inside_a_steps_optimizer_folder_is_a_job(tmp_path):
    models = ["optimizers/adam/x.pt", "run/step_1/model/x.pt"]
    touch(tmp_path / "in", [*models, "run/step_1/optim/rank_0.tensors/tensor_0.pt"])
    found = find(tmp_path / "in", tmp_path / "out")
    assert [os.path.relpath(source, tmp_path / "in") for source, _ in found.jobs] == models
    assert "run/step_1/optim/rank_0.tensors/" in found.notes[0]


def test_each_split_gguf_model_is_one_job(tmp_path):
    touch(tmp_path, [f"in/{name}-0000{part}-of-00002.gguf" for name in ("q4", "q8") for part in (1, 2)])
    jobs = [(f"{tmp_path}/in/{name}.gguf", f"{tmp_path}/out/{name}") for name in ("q4", "q8")]
    assert find(tmp_path / "in", tmp_path / "out").jobs == jobs


def test_in_place_an_earlier_output_is_not_a_job(tmp_path):
    touch(tmp_path, ["x.pt", "x/model.safetensors", "x/.ckptio/model.safetensors.run.json"])
    assert find(tmp_path, tmp_path).jobs == [(f"{tmp_path}/x.pt", f"{tmp_path}/x")]


def test_a_prefix_with_nothing_is_an_error(tmp_path, web):
    with pytest.raises(ckptio.PlanError, match="found no repo or checkpoint under"):
        find(tmp_path / "mistyped", tmp_path / "out")
    with pytest.raises(ckptio.UnsupportedError, match="--jobs"):
        find(web.url(), tmp_path / "out")


def test_jobs_that_would_collide_all_fail(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    jobs = [(tmp_path / "x.pt", tmp_path / "x"), (tmp_path / "x.bin", f"{tmp_path}/link/x/")]
    jobs += [("s3://b/1", "s3://b/2"), ("s3a://b/2/", "s3://b/1")]
    reports = list(ckptio.convert_many(jobs))
    assert [report.status for report in reports] == ["failed"] * 4
    assert f"also the destination of {tmp_path}/x.bin" in reports[0].error
    assert "the source of another job" in reports[2].error
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("jobs", "options", "message"),
    [
        (["ab"], {}, "job 1 is not a"),
        ([("a", "b"), ("a", None)], {}, "job 2 is not a"),
        ([("memory://a", "b")], {}, "workers cannot reach"),
        ([], {"workers": 0}, "1 or more"),
        ([], {"engine": "dask"}, "'local' or 'ray'"),
        ([], {"address": "head:6379"}, "--engine ray"),
        ([], {"cast": "float17"}, "float17"),
        ([], {"to": "keras"}, "not a format"),
        ([], {"max_shard_size": "big"}, "not a size"),
        ([], {"recipe": "absent:f"}, "cannot load the recipe"),
        ([], {"source_options": {"lock": threading.Lock()}}, "cannot be sent"),
    ],
)
def test_a_mistake_that_would_fail_every_job_is_raised_at_once(jobs, options, message):
    with pytest.raises(ckptio.Error, match=message):
        ckptio.convert_many(jobs, **options)


def test_a_row_keeps_all_of_a_key_and_none_of_a_signature():
    (job,) = vetted([("https://host/m.pt?sig=hush", "s3://bucket/lr?=3")])
    assert job.shown == {"source": "https://host/m.pt", "dest": "s3://bucket/lr?=3"}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_jobs_file_as_windows_saves_it(tmp_path, encoding):
    text = '{"source": "é\u2028.pt", "dest": "a", "status": "failed"}\r\n\r\n {"dest": "b", "source": "c"}'
    (tmp_path / "jobs").write_bytes(text.encode(encoding))
    assert read_jobs(str(tmp_path / "jobs"), {}) == [
        {"source": "é\u2028.pt", "dest": "a"},
        {"source": "c", "dest": "b"},
    ]


@pytest.mark.parametrize("line", ["a,b", '{"source": "a"}', '["a", "b"]', '{"source": 1, "dest": "b"}'])
def test_a_bad_line_of_a_jobs_file_is_named(tmp_path, line):
    (tmp_path / "jobs").write_text(f'{{"source": "a", "dest": "b"}}\n\n{line}\n')
    with pytest.raises(ckptio.PlanError, match=r"line 3 of .*jobs"):
        read_jobs(str(tmp_path / "jobs"), {})
