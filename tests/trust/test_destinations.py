"""Nothing is lost: what a conversion refuses, replaces and leaves alone."""

import os
import shutil

import pytest
from safetensors.numpy import save, save_file

import ckptio
from support.values import assert_same, files_in, load_shards, random_arrays

ARRAYS, OTHERS = random_arrays(), random_arrays(seed=1)
SHARD = "model-00002-of-00004.safetensors"


@pytest.fixture
def source(tmp_path):
    ckptio.convert(ckptio.Checkpoint(ARRAYS), tmp_path / "src", to="torch", max_shard_size=1024)
    shutil.rmtree(tmp_path / "src/.ckptio")
    (tmp_path / "src/config.json").write_text('{"torch_dtype": "float32"}')
    return tmp_path / "src"


@pytest.fixture
def dest(tmp_path):
    (tmp_path / "out").mkdir()
    return tmp_path / "out"


def assert_refused(source, dest, folder, match="--overwrite", **options):
    before = files_in(folder)
    with pytest.raises(ckptio.PlanError, match=match):
        ckptio.convert(source, dest, **options)
    assert files_in(folder) == before


@pytest.mark.parametrize(
    "name",
    [
        "model.safetensors",
        SHARD,
        "model.safetensors.index.json",
        "pytorch_model.bin",
        "mine.gguf",
        "config.json",
    ],
)
def test_a_destination_with_other_files_is_refused(source, dest, name):
    save_file(OTHERS, dest / name)
    assert_refused(source, dest, dest)


def test_one_file_is_refused_only_by_its_own_name(source, dest):
    save_file(OTHERS, dest / "a.safetensors")
    assert_refused(source, dest / "a.safetensors", dest)
    assert [ckptio.convert(source, dest / "b.safetensors").status for _ in "12"] == ["converted", "skipped"]


@pytest.mark.parametrize(
    "old", [{}, {"max_shard_size": 1}, {"max_shard_size": 1024}, {"to": "torch"}], ids=str
)
@pytest.mark.parametrize("new", [{}, {"max_shard_size": 1}], ids=str)
def test_overwriting_leaves_nothing_stale(source, dest, tmp_path, old, new):
    ckptio.convert(ckptio.Checkpoint(OTHERS), dest, **old)
    mine = {"notes.txt": b"mine", "adapter_model.safetensors": save(OTHERS)}
    for name, data in mine.items():
        (dest / name).write_bytes(data)
    ckptio.convert(source, dest, overwrite=True, **new)
    ckptio.convert(source, tmp_path / "clean", **new)
    assert files_in(dest) == files_in(tmp_path / "clean") | mine
    assert ckptio.verify(dest, deep=True).ok
    assert ckptio.convert(source, dest, **new).status == "skipped"


def test_overwriting_on_s3_leaves_nothing_stale(source, bucket, tmp_path):
    options = {"dest_options": bucket.s3.options}
    ckptio.convert(ckptio.Checkpoint(OTHERS), bucket.url("out"), max_shard_size=1, **options)
    with pytest.raises(ckptio.PlanError, match="--overwrite"):
        ckptio.convert(source, bucket.url("out"), **options)
    ckptio.convert(source, bucket.url("out"), overwrite=True, **options)
    assert list(files_in(bucket.download("out", tmp_path / "out"))) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 100)], ids=["missing", "cut"])
def test_only_a_broken_shard_is_written_again(source, dest, damage):
    ckptio.convert(source, dest, max_shard_size=1)
    good, times = files_in(dest), {path: path.stat().st_mtime_ns for path in dest.glob("*.safetensors")}
    damage(dest / SHARD)
    ckptio.convert(source, dest, max_shard_size=1)
    assert files_in(dest) == good
    assert [path.name for path, time in times.items() if path.stat().st_mtime_ns != time] == [SHARD]


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_file_edited_since_is_kept(source, dest, name):
    ckptio.convert(source, dest)
    good = files_in(dest)
    (dest / name).write_bytes(save(OTHERS))
    assert_refused(source, dest, dest, "has changed since")
    ckptio.convert(source, dest, overwrite=True)
    assert files_in(dest) == good


def test_a_failed_run_gives_no_right_to_later_files(source, dest):
    with pytest.raises(ZeroDivisionError):
        ckptio.convert(source, dest, progress=lambda done, total: 1 / 0)
    save_file(OTHERS, dest / "model.safetensors")
    assert_refused(source, dest, dest)


def test_a_copied_destination_is_still_done(source, dest, tmp_path):
    ckptio.convert(source, dest, max_shard_size=1)
    shutil.copytree(dest, tmp_path / "copy", copy_function=shutil.copyfile)
    assert ckptio.convert(source, tmp_path / "copy", max_shard_size=1).status == "skipped"


def test_torn_records_cost_no_shard(source, dest):
    ckptio.convert(source, dest)
    (dest / ".ckptio/model.safetensors.run.json").write_text('{"vers')
    assert ckptio.convert(source, dest).bytes == 0


def test_a_new_source_or_new_options_are_not_taken_for_done(dest, tmp_path):
    save_file(ARRAYS, source := tmp_path / "m.safetensors")
    ckptio.convert(source, dest)
    assert_refused(source, dest, dest, cast="float16")
    save_file(OTHERS, source)
    os.utime(source, (1, 1))
    assert_refused(source, dest, dest)
    ckptio.convert(source, dest, overwrite=True)
    assert_same(load_shards(dest), OTHERS)


def test_a_source_with_no_version_is_never_taken_for_done(server, dest):
    def unversioned(handler):
        status, headers, body = handler.answer()
        handler.reply(status, headers | {"ETag": None}, body)

    server.fail(unversioned)
    for arrays in (ARRAYS, OTHERS):
        save_file(arrays, server.root / "m.safetensors")
        ckptio.convert(server.url("m.safetensors"), dest)
        assert_same(load_shards(dest), arrays)


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("size", [1, "1GB"])
def test_writing_beside_the_source_is_allowed(source, size, overwrite):
    before = files_in(source)
    statuses = [ckptio.convert(source, source, max_shard_size=size, overwrite=overwrite).status for _ in "12"]
    assert statuses == ["converted", "skipped"]
    assert before.items() < files_in(source).items()
    assert_same(load_shards(source), ARRAYS)


@pytest.mark.parametrize(
    "options", [{"to": "torch"}, {"to": "torch", "max_shard_size": 1024}, {"cast": "float16"}], ids=str
)
@pytest.mark.parametrize("by_link", [False, True])
def test_changing_a_source_file_is_refused_at_planning(source, tmp_path, options, by_link):
    (tmp_path / "link").symlink_to(source)
    with pytest.raises(ckptio.PlanError, match="one of the source's files"):
        ckptio.plan(source, tmp_path / "link" if by_link else source, **options)


@pytest.mark.parametrize("spelling", ["{}", "file://{}", "simplecache::file://{}", "{}.link"])
def test_a_file_is_never_converted_onto_itself(dest, spelling):
    save_file(ARRAYS, path := dest / "m.safetensors")
    (dest / "m.safetensors.link").symlink_to(path)
    assert_refused(spelling.format(path), path, dest, "source's files", overwrite=True)


def test_an_object_is_never_converted_onto_itself(bucket):
    url, options = bucket.put("m.safetensors", save(ARRAYS)), bucket.s3.options
    for source, source_options in ((url, options), (f"simplecache::{url}", {"s3": options})):
        with pytest.raises(ckptio.PlanError, match="source's files"):
            ckptio.plan(source, url, source_options=source_options, dest_options=options)


def test_a_source_of_links_is_not_deleted_as_stale(source, tmp_path):
    (links := tmp_path / "links").mkdir()
    for path in source.iterdir():
        (links / path.name).symlink_to(path)
    (links / "config.json").unlink()
    assert_refused(links, source, source, "source's files", overwrite=True)


def test_a_hard_link_to_the_source_is_replaced_and_not_written_through(dest, tmp_path):
    save_file(ARRAYS, source := tmp_path / "m.safetensors")
    os.link(source, dest / "m.safetensors")
    ckptio.convert(source, dest / "m.safetensors", cast="float16", overwrite=True)
    assert source.read_bytes() == save(ARRAYS)
