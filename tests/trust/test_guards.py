"""Under `update`, a source that has got worse does not replace a good output. No run changes an input."""

import json
import os
import shutil

import pytest
from safetensors.numpy import save_file

import ckptio
from support.switches import save_version
from support.values import files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def _swap_weights_for(name, count=1):
    def swap(source):
        (source / "model.safetensors").unlink()
        save_file(random_arrays(count, seed=5), source / name)

    return swap


def _break_link(source):
    (source / "tokenizer.json").unlink()
    (source / "tokenizer.json").symlink_to("absent")


def _drop_vae(source):
    shutil.rmtree(source / "vae")
    (source / "model_index.json").write_text('{"unet": ["diffusers", "UNet2DModel"]}')


WORSE = {
    "no config": ("one file", lambda source: (source / "config.json").unlink(), "source-lost-config"),
    "no tokenizer": ("sharded", lambda source: (source / "tokenizer.json").unlink(), "source-lost-tokenizer"),
    "only a head": ("one file", _swap_weights_for("value_head.safetensors"), "source-lost-weights"),
    "only an adapter": ("one file", _swap_weights_for("adapter_model.safetensors"), "source-lost-weights"),
    "no component": ("pipeline", _drop_vae, "source-lost-module"),
    "cut tokenizer": (
        "one file",
        lambda source: os.truncate(source / "tokenizer.json", 5),
        "source-broken-config",
    ),
    "broken link": ("one file", _break_link, "source-unreadable"),
}


@pytest.mark.parametrize("name", WORSE)
def test_a_worse_source_is_a_doubt_that_only_its_code_allows(tmp_path, name):
    (kind, worsen, code), out = WORSE[name], tmp_path / "out"
    source = save_version(tmp_path / "in", kind, 1)
    ckptio.convert(source, out)
    before = files_in(out)
    worsen(save_version(source, kind, 2))
    for dry_run in (True, False):
        with pytest.raises(ckptio.DoubtError) as caught:
            ckptio.convert(source, out, update=True, strict=False, dry_run=dry_run)
        assert code in [note.code for note in caught.value.notes]
    assert files_in(out) == before and ckptio.verify(out, deep=True).ok
    codes = [note.code for note in caught.value.notes]
    assert code in ckptio.convert(source, out, update=True, strict=False, allow=codes).codes
    assert files_in(out) != before


def test_the_same_model_in_another_format_is_no_worse(tmp_path):
    source, out = save_version(tmp_path / "in", "one file", 1), tmp_path / "out"
    ckptio.convert(source, out)
    (source / "model.safetensors").unlink()
    ckptio.convert(ckptio.Checkpoint(random_arrays(2, seed=7)), source / "pytorch_model.bin", to="torch")
    assert ckptio.convert(source, out, update=True).codes == []


@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
def test_an_upload_in_progress_is_judged_by_times(tmp_path, request, store):
    """The first shard is frozen, so writing it again changes its time and not its ETag."""
    bucket, out = request.getfixturevalue("bucket") if store == "s3" else None, tmp_path / "out"
    source = bucket.url("in") if bucket else tmp_path / "in"
    options = {"update": True, "source_options": bucket.s3.options if bucket else None}
    for seed in (1, 2):
        arrays = random_arrays(2, seed=seed) | random_arrays(1)
        ckptio.convert(ckptio.Checkpoint(arrays), tmp_path / f"v{seed}", max_shard_size=1)

    def upload(seed, *patterns):
        for file in (file for pattern in patterns for file in (tmp_path / f"v{seed}").glob(pattern)):
            if bucket:
                bucket.upload(file, f"in/{file.name}")
            else:
                source.mkdir(exist_ok=True)
                os.utime(shutil.copy(file, source), (seed, seed))

    upload(1, "model*")
    ckptio.convert(source, out, **options)
    before = files_in(out)
    upload(2, "model-00002*")
    with pytest.raises(ckptio.DoubtError, match=r"00002-of.* changed since .*00001-of.*upload-in-progress"):
        ckptio.convert(source, out, **options)
    assert files_in(out) == before
    upload(2, "model-00001*")
    assert ckptio.convert(source, out, **options).action == "update"


def test_in_a_mirror_a_place_belongs_to_the_source_that_came_first(tmp_path):
    raw, out = tmp_path / "raw", tmp_path / "out"
    save_version(raw / "x", "one file", 1)
    ckptio.bulk(raw, out, workers=1)
    before = files_in(out)
    shutil.rmtree(raw / "x")
    save_file(random_arrays(), raw / "x.safetensors")
    (job,) = ckptio.bulk(raw, out, workers=1, update=True, strict=False).failed
    assert "other-source" in job.codes and files_in(out) == before


def test_an_equal_file_that_was_there_before_is_never_deleted_or_replaced(tmp_path):
    source, out = save_version(tmp_path / "in", "one file", 1), tmp_path / "out"
    out.mkdir()
    theirs = shutil.copy(source / "notes-1.json", out)
    ckptio.convert(source, out)
    (source / "notes-1.json").write_text("[]")
    with pytest.raises(ckptio.PlanError, match=r"notes-1\.json"):
        ckptio.convert(source, out, update=True)
    ckptio.convert(save_version(source, "one file", 2), out, update=True)
    assert json.loads(files_in(out)[os.path.basename(theirs)]) == {"_version": 1}


def test_overwrite_leaves_nothing_of_the_old_tokenizer(tmp_path):
    source, out = save_version(tmp_path / "in", "one file", 1), save_version(tmp_path / "out", "one file", 2)
    for name in ("tokenizer.model", "chat_template.jinja", "added_tokens.json"):
        (out / name).write_text("old")
    ckptio.convert(source, out, overwrite=True)
    assert files_in(out).keys() - files_in(source).keys() == {"notes-2.json"}


@pytest.mark.parametrize(
    ("read", "written"),
    [
        ("b/model.safetensors", "b"),
        ("pipe", "pipe/unet"),
        ("pipe", "pipe/vae/diffusion_pytorch_model.safetensors"),
        ("pipe/unet", "pipe"),
    ],
)
def test_a_job_spares_the_source_of_another(tmp_path, read, written):
    kind = "pipeline" if written == "pipe" else "one file"
    source = save_version(tmp_path / "a", kind, 2)
    save_version(tmp_path / "b", "one file", 1), save_version(tmp_path / "pipe", "pipeline", 1)
    before = files_in(top := tmp_path / read.partition("/")[0])
    jobs = [(source, tmp_path / written), (tmp_path / read, tmp_path / "c")]
    (failed,) = ckptio.bulk(jobs=jobs, workers=1, overwrite=True, strict=False).failed
    assert "one of the source's files" in failed.error and files_in(top) == before


def test_a_job_spares_a_skipped_source_and_another_jobs_borrowed_files(tmp_path):
    before = files_in(save_version(repo := tmp_path / "raw/x", "one file", 1))
    save_file(random_arrays(), loose := tmp_path / "raw/x.safetensors")
    (failed,) = ckptio.bulk(repo.parent, repo.parent, skip="x", workers=1, overwrite=True).failed
    assert "the source of another job" in failed.error
    jobs = [{"source": loose, "dest": tmp_path / "c", "files_from": str(repo)}, (loose, repo)]
    (failed,) = ckptio.bulk(jobs=jobs, workers=1, overwrite=True, strict=False).failed
    assert "the source of another job" in failed.error and files_in(repo) == before


def test_an_average_spares_all_its_sources(tmp_path):
    first, second = (save_version(tmp_path / name, "one file", 1) for name in "ab")
    (second / "tokenizer.json").write_text("[]")
    (second / "model.safetensors").rename(second / "tuned.safetensors")
    before = files_in(second)
    with pytest.raises(ckptio.PlanError, match="one of the source's files"):
        ckptio.convert(ckptio.average([first, second]), second, overwrite=True, strict=False)
    assert files_in(second) == before
