"""`update` replaces what ckptio wrote, and nothing else."""

import itertools
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save, save_file

import ckptio
from ckptio._bulk.jobs import vetted
from ckptio._convert.planner import plan
from ckptio._core.options import Options
from ckptio._storage.local import LocalSink
from support.values import files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.fixture
def source(tmp_path):
    (source := tmp_path / "in").mkdir()
    save_file(random_arrays(), source / "model.safetensors")
    for name in ("config.json", "README.md", "chat_template.jinja"):
        (source / name).write_text("{}")
    return source


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def retrain(source, seed=1):
    save_file(random_arrays(seed=seed), source / "model.safetensors")
    os.utime(source / "model.safetensors", (seed, seed))


def assert_as_new(source, out, extra=None, **options):
    ckptio.convert(source, out.with_name("clean"), overwrite=True, **options)
    assert files_in(out) == files_in(out.with_name("clean")) | (extra or {})
    assert ckptio.verify(out, deep=True).ok
    assert ckptio.convert(source, out, **options).status == "skipped"


def test_only_what_differs_is_written(source, out):
    ckptio.convert(source, out, max_shard_size=1024)
    (source / "README.md").write_text("newer")
    with pytest.raises(ckptio.PlanError, match=r"the source changed.*'README.md'.*--update"):
        ckptio.convert(source, out, max_shard_size=1024)
    report = ckptio.convert(source, out, max_shard_size=1024, update=True)
    assert (report.status, report.action, report.bytes) == ("converted", "update", 5)
    assert_as_new(source, out, max_shard_size=1024)


OPTIONS = [{}, {"max_shard_size": 1024}, {"to": "torch", "max_shard_size": 1}, {"cast": "float16"}]


@pytest.mark.parametrize("old", OPTIONS, ids=str)
@pytest.mark.parametrize("new", OPTIONS[:3], ids=str)
def test_new_options_leave_nothing_old_and_spare_what_others_added(source, out, old, new):
    ckptio.convert(source, out, **old)
    (out / "notes.txt").write_text("mine")
    (source / "chat_template.jinja").unlink()
    retrain(source)
    ckptio.convert(source, out, update=True, **new)
    assert_as_new(source, out, {"notes.txt": b"mine"}, **new)


@pytest.mark.parametrize("name", ["model.safetensors", "README.md", "pytorch_model.bin", "vocab.txt"])
def test_somebody_elses_file_is_never_touched(source, out, name):
    ckptio.convert(source, out)
    (out / name).write_bytes(save(random_arrays(seed=5)))
    (source / "vocab.txt").write_text("new")
    retrain(source)
    before = files_in(out)
    with pytest.raises(ckptio.PlanError, match=rf"{name}.*--overwrite"):
        ckptio.convert(source, out, update=True)
    assert files_in(out) == before


def test_an_adapter_beside_the_output_and_an_edited_leftover_stay(source, out):
    ckptio.convert(source, out)
    theirs = {"adapter_model.safetensors": save(random_arrays()), "chat_template.jinja": b"edited"}
    for name, data in theirs.items():
        (out / name).write_bytes(data)
    (source / "chat_template.jinja").unlink()
    retrain(source)
    (warning,) = ckptio.convert(source, out, update=True).warnings
    assert "kept 'chat_template.jinja'" in warning
    assert_as_new(source, out, theirs)


KINDS = {
    "model": ["model.safetensors", "config.json"],
    "variant": ["model.fp32.safetensors", "config.json"],
    "adapter": ["adapter_model.safetensors", "adapter_config.json"],
    "pipeline": ["unet/diffusion_pytorch_model.safetensors", "unet/config.json", "model_index.json"],
}


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(KINDS, 2)))
def test_a_source_that_changes_its_kind_leaves_nothing_old(source, out, old, new):
    for seed, kind in enumerate([old, new, old]):
        shutil.rmtree(source)
        (source / KINDS[kind][0]).parent.mkdir(parents=True)
        save_file(random_arrays(seed=seed), source / KINDS[kind][0])
        for name in KINDS[kind][1:]:
            (source / name).write_text('{"unet": ["diffusers", "X"]}')
        (source / "README.md").write_text(kind)
        allow = [f"source-lost-{what}" for what in ("config", "module", "weights")]
        assert ckptio.convert(source, out, update=True, allow=allow).action == ("update" if seed else "write")
        shutil.rmtree(out.with_name("clean"), ignore_errors=True)
        assert_as_new(source, out)


def test_an_adapter_from_another_source_does_not_replace_the_model(source, out, tmp_path):
    (lora := tmp_path / "lora").mkdir()
    save_file(random_arrays(), lora / "adapter_model.safetensors")
    ckptio.convert(source, out)
    with pytest.raises(ckptio.PlanError, match="other weights"):
        ckptio.convert(lora, out, update=True)
    ckptio.convert(lora, out, overwrite=True)
    retrain(source)
    ckptio.convert(source, out, update=True)
    assert {"model.safetensors", "adapter_model.safetensors"} <= files_in(out).keys()


def test_a_file_converted_into_the_same_folder_is_not_taken_for_a_leftover(source, out):
    ckptio.convert(source, out)
    ckptio.convert(source, out / "extra.safetensors")
    retrain(source)
    ckptio.convert(source, out, update=True)
    assert (out / "extra.safetensors").exists()


@pytest.mark.parametrize("flag", ["update", "overwrite"])
def test_a_lost_file_is_remembered_through_a_plain_run(source, out, flag):
    ckptio.convert(source, out)
    (source / "chat_template.jinja").unlink()
    for _ in "12":
        assert "the source no longer has" in ckptio.convert(source, out).warnings[0]
    ckptio.convert(source, out, **{flag: True})
    assert_as_new(source, out)


def test_lost_weights_and_folders_that_were_carried_over_go(source, out):
    (source / "extras").mkdir()
    for path in ("extras/head.safetensors", "projector.safetensors"):
        save_file({"other": random_arrays()["layers.0.weight"]}, source / path)
    assert len(ckptio.convert(source, out).copied) == 5
    shutil.rmtree(source / "extras")
    (source / "projector.safetensors").unlink()
    with pytest.raises(ckptio.DoubtError) as caught:
        ckptio.convert(source, out, update=True)
    lost = {note.code: note.subjects for note in caught.value.notes}
    assert lost == {
        "source-lost-module": ("extras/head.safetensors",),
        "source-lost-weights": ("projector.safetensors",),
    }
    ckptio.convert(source, out, update=True, allow=list(lost))
    assert_as_new(source, out)


@pytest.mark.parametrize("changes_again", [False, True])
def test_an_interrupted_update_goes_on(source, out, changes_again):
    options = {"max_shard_size": 1, "memory": "1MiB"}
    ckptio.convert(source, out, **options)
    before = files_in(out)
    retrain(source)
    (source / "README.md").write_text("newer")
    (source / "chat_template.jinja").unlink()

    def stop(done, total):
        if done > total // 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ckptio.convert(source, out, update=True, progress=stop, **options)
    assert files_in(out) == before and ckptio.verify(out, deep=True).ok
    if changes_again:
        retrain(source, 2)
    ckptio.convert(source, out, update=True, **options)
    assert_as_new(source, out, **options)


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
@pytest.mark.parametrize("name", ["model.safetensors", "README.md", "chat_template.jinja", "vocab.txt"])
def test_an_edit_made_during_an_update_is_spared(source, out, request, store, name):
    bucket = request.getfixturevalue("bucket") if store == "s3" else None
    dest, options = (bucket.url("out"), bucket.s3.options) if bucket else (out, None)
    ckptio.convert(source, dest, dest_options=options)
    retrain(source)
    (source / "README.md").write_text("newer")
    (source / "vocab.txt").write_text("new")
    (source / "chat_template.jinja").unlink()
    edits = [b"[]"]

    def edit(done, total):
        while done and edits:
            bucket.put(f"out/{name}", edits.pop()) if bucket else (out / name).write_bytes(edits.pop())

    with pytest.raises(ckptio.PlanError, match=rf"{name}.*--overwrite"):
        ckptio.convert(source, dest, dest_options=options, update=True, progress=edit)
    assert (bucket.get(f"out/{name}") if bucket else (out / name).read_bytes()) == b"[]"


def test_a_failed_conversion_is_updated_with_other_options(source, out):
    save_file({"w": np.full(4, 1e9, "f4")}, source / "model.safetensors")
    (source / "config.json").write_text('{"torch_dtype": "float32"}')
    with pytest.raises(ckptio.DoubtError, match="overflowed"):
        ckptio.convert(source, out, cast="float16", strict=True)
    (source / "chat_template.jinja").unlink()
    with pytest.raises(ckptio.PlanError, match=r"config.json.*--update"):
        ckptio.convert(source, out, cast="bfloat16")
    ckptio.convert(source, out, cast="bfloat16", update=True)
    assert_as_new(source, out, cast="bfloat16")


@pytest.mark.parametrize("size", [5, 300_000])
def test_an_update_killed_after_a_small_file_follows_the_next_change(source, out, monkeypatch, size):
    ckptio.convert(source, out)
    commit = LocalSink.commit

    def die(*given):
        info = commit(*given)
        if (out / "README.md").read_text() != "{}":
            raise KeyboardInterrupt
        return info

    (source / "README.md").write_text("x" * size)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LocalSink, "commit", die)
        ckptio.convert(source, out, update=True)
    (source / "README.md").write_text("the newest")
    ckptio.convert(source, out, update=True)
    assert_as_new(source, out)


def test_a_carried_folder_that_becomes_a_job_is_handed_over_and_never_deleted(source, out):
    (source / "ema").mkdir()
    for name in ("config.json", "README.md"):
        (source / "ema" / name).write_text("{}")
    ckptio.convert(source, out)
    (source / "ema/README.md").write_text("newer")
    retrain(source / "ema")
    # The outer job goes first, which in a bulk run is a matter of chance.
    for job in vetted([(source, out), (source / "ema", out / "ema")]):
        ckptio.Plan(plan([job.source], job.dest, Options(), nested=job.nested)).run(update=True)
    assert (out / "ema/README.md").read_text() == "newer"
    orphan = files_in(out / "ema")
    shutil.rmtree(source / "ema")
    ckptio.convert(source, out, update=True)
    assert files_in(out / "ema") == orphan


def test_a_copy_of_an_output_is_known_by_its_checksums(source, out, tmp_path):
    ckptio.convert(source, tmp_path / "first")
    shutil.copytree(tmp_path / "first", out, copy_function=shutil.copyfile)
    retrain(source)
    ckptio.convert(source, out, update=True)
    assert_as_new(source, out)


def test_one_file_is_updated_from_the_command_line(source, tmp_path, cli):
    ckptio.convert(source, dest := tmp_path / "m.safetensors")
    assert cli("convert", source, dest, "--cast", "float16", "--update").returncode == 0
    statuses = [cli("diff", source, dest, "--cast", dtype).returncode for dtype in ("float16", "bfloat16")]
    assert statuses == [0, 1]


def test_an_average_follows_a_change_in_any_source(source, out, tmp_path, cli):
    shutil.copytree(source, other := tmp_path / "other")
    assert cli("average", source, other, out).returncode == 0
    retrain(other)
    assert "--update" in cli("average", source, other, out).stderr
    assert cli("average", source, other, out, "--update").returncode == 0
    assert set(ckptio.diff(out, ckptio.average([source, other]))["status"].to_pylist()) == {"equal"}
    assert "changed" in ckptio.diff(out, source)["status"].to_pylist()


def test_pickles_and_secrets_that_are_carried_over_get_a_warning(source, out):
    files = {
        ".env": b"KEY=1",
        ".env.example": b"",
        "labels.pkl": b".",
        "a.bin": b"\x80\x04.",
        "b.bin": b"raw",
    }
    for name, data in files.items():
        (source / name).write_bytes(data)
    *_, pickles, secrets = ckptio.plan(source, out, include_files=".env*").warnings
    assert pickles.startswith("carried over 'a.bin', 'labels.pkl' unconverted")
    assert secrets.startswith("carried over '.env', which may hold secrets")
