"""No partial output looks finished: each step of a write is broken in turn, and the same call resumes."""

import errno
import itertools
import os
import shutil
import signal
import threading

import pytest

import ckptio
from support.forks import exit_code
from support.interruptions import FAILED, INTERRUPTED, at_step, conversion
from support.proxy import behave, s3_error
from support.values import describe, files_in, random_arrays

NEW, OLD = random_arrays(2), random_arrays(3, seed=1)
# What the destination holds before, and the options of the conversion.
SCENES = {
    "shards": (None, {"max_shard_size": 1}),
    "one file": (None, {}),
    "over as many shards": (dict(list(OLD.items())[:2]), {"max_shard_size": 1, "overwrite": True}),
    "over more shards": (OLD, {"overwrite": True}),
}
CODES = {signal.SIGINT: INTERRUPTED, signal.SIGKILL: -signal.SIGKILL}


def make_repo(folder, arrays, config, **options):
    ckptio.convert(ckptio.Checkpoint(arrays), folder, **options)
    shutil.rmtree(folder / ".ckptio")
    (folder / "config.json").write_text(config)
    return folder


def contents(arrays):
    return {name: describe(array) for name, array in arrays.items()}


def what_opens(url, options=None):
    try:
        with ckptio.open(url, storage_options=options) as checkpoint:
            return contents(checkpoint), checkpoint.config
    except ckptio.Error:
        return None


def stamps(folder):
    return {
        path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def _raise(error):
    raise error


@pytest.mark.filterwarnings("ignore:.*does not cover")
@pytest.mark.parametrize("trouble", ["full disk", "exception", *CODES], ids=lambda t: getattr(t, "name", t))
@pytest.mark.parametrize(
    "scene", [pytest.param(name, marks=pytest.mark.heavy) if "over" in name else name for name in SCENES]
)
def test_a_local_write_survives(tmp_path, scene, trouble):
    old, options = SCENES[scene]
    options = options | {"fsync": False}
    source, clean = make_repo(tmp_path / "src", NEW, '{"new": 1}'), tmp_path / "clean"
    ckptio.convert(source, clean, **options)
    before = make_repo(tmp_path / "old", old, '{"old": 1}', max_shard_size=1) if old else None
    whole = [None, what_opens(clean), *([what_opens(before)] if old else [])]
    for step in itertools.count():
        dest = tmp_path / str(step)
        if before:
            shutil.copytree(before, dest)
        if trouble in CODES:
            code = exit_code(conversion(source, dest, options, step=step, signal_number=trouble))
            if code == 0:
                break
            assert code == CODES[trouble]
        else:
            error = OSError(errno.ENOSPC, "No space left") if trouble == "full disk" else RuntimeError("bug")
            with at_step(step, lambda error=error: _raise(error)) as reached:
                try:
                    ckptio.convert(source, dest, **options)
                except (ckptio.StorageError, RuntimeError) as caught:
                    assert "No space left" in str(caught) or caught is error
                else:
                    assert not reached
                    break
            assert list(dest.glob(".ckptio/*.switch.json")) or not list(dest.rglob("*.ckptio-partial"))
        assert what_opens(dest) in whole, step
        receipted = [dest / path.name.removesuffix(".receipt.json") for path in dest.glob("*/*.receipt.json")]
        kept = {path: stamp for path, stamp in stamps(dest).items() if path in receipted}
        ckptio.convert(source, dest, **options)
        assert files_in(dest) == files_in(clean), step
        assert not list(dest.rglob("*.ckptio-partial"))
        finished = stamps(dest)
        assert kept.items() <= finished.items()
        assert ckptio.verify(dest, deep=True).ok
        assert ckptio.convert(source, dest, **options).status == "skipped" and stamps(dest) == finished
    assert step > 10


def test_a_write_that_the_system_cuts_off_leaves_no_shard(tmp_path):
    arrays = random_arrays(2, (512, 512))
    source, dest = make_repo(tmp_path / "src", arrays, "{}"), tmp_path / "out"
    assert exit_code(conversion(source, dest, {}, most_bytes=1_500_000)) == FAILED
    assert list(files_in(dest)) == ["config.json"] and not ckptio.verify(dest).ok
    ckptio.convert(source, dest)
    assert files_in(dest) == files_in(source)


def test_data_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch):
    synced, renamed, fsync, replace = set(), {}, os.fsync, os.replace

    def note_rename(old, new):
        renamed[os.path.basename(new)] = os.stat(old).st_ino in synced
        replace(old, new)

    monkeypatch.setattr(os, "fsync", lambda fd: synced.add(os.fstat(fd).st_ino) or fsync(fd))
    monkeypatch.setattr(os, "replace", note_rename)
    ckptio.convert(ckptio.Checkpoint(NEW), tmp_path / "a", max_shard_size=1, fsync=False)
    assert not synced
    ckptio.convert(ckptio.Checkpoint(NEW), tmp_path / "b", max_shard_size=1)
    assert [renamed[name] for name in files_in(tmp_path / "b")] == [True] * 3


class _Stop:
    """Lets so many writing requests through, and then stops the writer before it hears the reply."""

    def __init__(self, count, action):
        self._left, self._action, self._lock, self.reached = count, action, threading.Lock(), False

    def __call__(self, call, forward):
        if call.method == "GET":
            return forward()
        with self._lock:
            if self._left == 0 and self._action is None and call.name != "abort":
                self.reached = True
                return s3_error(403, "AccessDenied")
            answer = forward()
            if self._left == 0 and self._action and not self.reached:
                self.reached = True
                self._action()
            self._left = max(0, self._left - 1)
            return answer

    def settle(self):
        with self._lock:
            self._left, self._action = float("inf"), None


@pytest.mark.parametrize("trouble", ["refusal", *CODES], ids=lambda t: getattr(t, "name", t))
def test_an_s3_write_survives(relay, bucket, tmp_path, trouble):
    arrays = {"small": NEW["layers.0.weight"], "large": random_arrays(1, (2100, 1024))["layers.0.weight"]}
    source, clean = make_repo(tmp_path / "src", arrays, "{}"), tmp_path / "clean"
    ckptio.convert(source, clean, max_shard_size=1)
    options = {"max_shard_size": 1, "dest_options": relay.options}
    orphaned = False
    for step in itertools.count():
        dest = bucket.url(str(step))
        if trouble in CODES:
            process = conversion(source, dest, options)
            relay.intercept = stop = _Stop(step, lambda process=process: os.kill(process.pid, trouble))
            assert exit_code(process) == (CODES[trouble] if stop.reached else 0)
        else:
            relay.intercept = stop = _Stop(step, None)
            try:
                ckptio.convert(source, dest, **options)
            except ckptio.StorageError as error:
                assert "access denied" in str(error)
            else:
                assert not stop.reached
        stop.settle()
        relay.intercept = behave
        if not stop.reached:
            break
        orphaned |= bool(bucket.open_uploads())
        assert what_opens(dest, relay.options) in (None, what_opens(clean))
        receipted = {
            key.replace(".ckptio/", "").removesuffix(".receipt.json")
            for key in bucket.keys(f"{step}/.ckptio/")
        }
        relay.log.clear()
        ckptio.convert(source, dest, **options)
        assert not receipted & {call.key for call in relay.log if call.method != "GET"}
        assert files_in(bucket.download(str(step), tmp_path / str(step))) == files_in(clean)
        assert not bucket.open_uploads()
    assert step > 8 and (orphaned or trouble != signal.SIGKILL)


def test_a_resume_leaves_the_uploads_and_temporary_files_of_others(bucket, tmp_path):
    def fail(done, total):
        raise RuntimeError

    theirs = "out/model.safetensors.bak"
    bucket.s3.client.create_multipart_upload(Bucket=bucket.name, Key=theirs)
    (tmp_path / ".other.safetensors.00000000.00000000.ckptio-partial").touch()
    for dest, options in ((bucket.url("out"), bucket.s3.options), (tmp_path, None)):
        plan = ckptio.plan(ckptio.Checkpoint(NEW), dest, dest_options=options)
        with pytest.raises(RuntimeError):
            plan.run(progress=fail)
        assert [plan.run().status, plan.run().status] == ["converted", "skipped"]
    assert bucket.open_uploads() == [theirs] and list(tmp_path.glob(".other*"))
