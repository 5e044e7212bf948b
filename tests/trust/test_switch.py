"""The old model stands until the new one is whole, wherever an update stops."""

import errno
import itertools
import signal
from contextlib import suppress
from unittest import mock

import fsspec
import pytest

import ckptio
from ckptio._storage.local import LocalSink
from support.forks import exit_code
from support.interruptions import at_step, conversion
from support.proxy import s3_error
from support.switches import KINDS, Update, save_version
from support.values import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def on_disk(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def in_bucket(bucket, prefix):
    return {key.removeprefix(prefix): bucket.get(key) for key in bucket.keys(prefix)}


def _fill_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


def _interrupt():
    raise KeyboardInterrupt


def stop_inside_switch(update, dest):
    """Kills the update once it has put some of the new weights in place."""
    for step in itertools.count():
        update.prepare(dest)
        assert exit_code(conversion(update.source, dest, update.options, step=step, signal_number=9)) == -9
        if any(data == update.new.get(name) for name, data in on_disk(dest).items() if "safetensors" in name):
            return


@KINDS
@pytest.mark.parametrize("trouble", ["kill", "full disk", "broken source", "ctrl-c"])
def test_on_disk(tmp_path, kind, trouble):
    update = Update(tmp_path, kind)
    for step in itertools.count():
        update.prepare(dest := tmp_path / str(step))
        if trouble == "kill":
            process = conversion(update.source, dest, update.options, step=step, signal_number=signal.SIGKILL)
            reached = exit_code(process) != 0
        else:
            action = {"full disk": _fill_disk, "ctrl-c": _interrupt}.get(trouble, update.break_source)
            stays = trouble == "full disk"
            with at_step(step, action, stays=stays) as reached, suppress(ckptio.Error, KeyboardInterrupt):
                update.run(dest)
        if not reached:
            break
        update.check(dest, lambda dest=dest: on_disk(dest))
    # Only a process that cannot go on leaves its switch half done.
    halfway = ["switching"] if trouble in ("kill", "full disk") else []
    assert list(dict.fromkeys(update.states)) == ["old", *halfway, "new"]


@KINDS
@pytest.mark.parametrize("trouble", ["cut off", "full disk", "broken source"])
def test_on_s3(tmp_path, relay, bucket, kind, trouble):
    update = Update(tmp_path, kind, dest_options=relay.options)

    def fault(call, forward):
        if trouble == "broken source":
            update.break_source()
        elif trouble == "cut off" or call.method in ("PUT", "POST"):
            return s3_error(403, "AccessDenied" if trouble == "cut off" else "QuotaExceeded")
        return forward()

    update.stop_at_each_request(relay, bucket.url, lambda prefix: in_bucket(bucket, prefix), fault)
    assert set(update.states) == {"old", "new", *(["switching"] * (trouble != "broken source"))}
    assert not bucket.open_uploads()


def test_the_switch_moves_no_weights_through_the_client(tmp_path, relay, bucket):
    update = Update(tmp_path, "sharded", dest_options=relay.options)
    update.prepare(bucket.url("out"))
    relay.log.clear()
    update.run(bucket.url("out"))
    first = next(at for at, call in enumerate(relay.log) if call.key.endswith(".switch.json") and call.sent)
    weights = [call.name for call in relay.log[first:] if call.key.endswith(".safetensors")]
    assert sorted(weights) == ["complete"] * 3 + ["delete"] * 2


def test_a_switch_of_one_file_withdraws_nothing(tmp_path, relay, bucket):
    update = Update(tmp_path, "one file", dest_options=relay.options)
    update.prepare(dest := bucket.url("out"))
    update.run(dest)
    (update.source / "tokenizer.json").write_text("[]")
    relay.log.clear()
    update.run(dest)
    changes = [call for call in relay.calls("put", "delete", "complete") if ".ckptio" not in call.key]
    assert [call.key for call in changes] == ["out/tokenizer.json"] and changes[0].name != "delete"


def test_a_switch_whose_staged_data_is_gone_is_converted_again(tmp_path):
    update = Update(tmp_path, "sharded")
    stop_inside_switch(update, dest := tmp_path / "out")
    staged = list(dest.glob(".*.safetensors.*"))
    for path in staged:
        path.unlink()
    assert staged and update.run(dest).status == "converted"
    update.check(dest, lambda: on_disk(dest))
    assert update.states == ["new"]


def test_a_dry_run_leaves_a_stopped_switch_alone(tmp_path):
    update = Update(tmp_path, "sharded")
    stop_inside_switch(update, dest := tmp_path / "out")
    before = on_disk(dest)
    assert ckptio.convert(update.source, dest, dry_run=True, **update.options).action == "update"
    assert on_disk(dest) == before and "did not finish" in ckptio.verify(dest).problems[0]


@KINDS
def test_another_filesystem_switches_by_moving(tmp_path, kind):
    update, fs, dest = Update(tmp_path, kind), fsspec.filesystem("memory"), f"memory://{tmp_path.name}/out"

    def stored():
        return {name.partition("/out/")[2]: fs.cat_file(name) for name in fs.find(dest)}

    update.prepare(dest)
    moves, move = itertools.count(), type(fs).mv

    def fail_late(self, old, new, **options):
        if ".ckptio/" not in new and next(moves):
            raise PermissionError(new)
        return move(self, old, new, **options)

    with mock.patch.object(type(fs), "mv", fail_late), pytest.raises(ckptio.StorageError):
        update.run(dest)
    update.check(dest, stored)
    assert update.states == ["switching"]


@KINDS
def test_verify_reads_the_new_files_before_any_old_one_goes_on_disk(tmp_path, kind, monkeypatch):
    update, stage = Update(tmp_path, kind, verify=True), LocalSink.stage
    update.prepare(dest := tmp_path / "out")
    before = on_disk(dest)

    def damaging(sink):
        staged = stage(sink)
        for hidden in dest.rglob(staged.name.rpartition("/")[2]):
            if ".safetensors." in hidden.name and hidden.parent.name != ".ckptio":
                hidden.write_bytes(hidden.read_bytes()[:-1] + b"\xff")
        return staged

    monkeypatch.setattr(LocalSink, "stage", damaging)
    with pytest.raises(ckptio.StorageError, match="does not read back"):
        update.run(dest)
    assert on_disk(dest) == before


def test_verify_reads_the_new_files_before_any_old_one_goes_on_s3(tmp_path, relay, bucket):
    update = Update(tmp_path, "sharded", verify=True, dest_options=relay.options)
    update.prepare(dest := bucket.url("out"))
    before = in_bucket(bucket, "out/")

    def damaging(call, forward):
        status, headers, body = forward()
        is_read = call.name == "get" and "safetensors.trial" in call.key and status < 300
        return status, headers, body[:-1] + b"\xff" if is_read else body

    with (
        mock.patch.object(relay, "intercept", damaging),
        pytest.raises(ckptio.StorageError, match="read back"),
    ):
        update.run(dest)
    assert in_bucket(bucket, "out/") == before and not bucket.open_uploads()
    update.run(dest)
    update.check(dest, lambda: in_bucket(bucket, "out/"))
    assert update.states == ["new"]


@pytest.mark.parametrize("left", ["other repos", "nothing"])
def test_a_bulk_run_finishes_the_switch_of_a_source_that_is_gone(tmp_path, left):
    update = Update(tmp_path, "sharded")
    stop_inside_switch(update, dest := tmp_path / "out/gone")
    (tmp_path / "raw").mkdir()
    if left == "other repos":
        update.source.rename(tmp_path / "raw/other")
    with suppress(ckptio.PlanError):
        ckptio.bulk(tmp_path / "raw", dest.parent, workers=1)
    assert files_in(dest) == update.new and ckptio.verify(dest, deep=True).ok


def test_without_the_right_to_delete_only_an_update_of_one_file_goes_through(tmp_path, relay, bucket):
    update = Update(tmp_path, "one file", dest_options=relay.options)
    update.prepare(dest := bucket.url("out"))
    relay.intercept = lambda call, forward: (
        s3_error(403, "AccessDenied") if call.name == "delete" else forward()
    )
    with pytest.raises(ckptio.AccessDeniedError, match="cannot delete"):
        update.run(dest)
    assert ckptio.open(dest, storage_options=relay.options).config["_version"] == 1
    (save_version(update.source, "one file", 1) / "tokenizer.json").write_text("[]")
    assert [update.run(dest).action for _ in range(2)] == ["update", "keep"]
    assert bucket.get("out/tokenizer.json") == b"[]"
