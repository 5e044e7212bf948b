"""Reading where threads cannot start, where Python exits, and where the process forks."""

import gc
import itertools
import os
import shutil
import subprocess
import sys
import threading

import pytest
from safetensors.numpy import load_file, save_file

import ckptio
from ckptio._core import threads
from ckptio._core.process import PerProcess
from ckptio._core.workers import Workers, parallel_map
from support.values import assert_same, random_arrays
from support.web import FileHandler, serving

ARRAYS = random_arrays(16, (512, 256))


@pytest.fixture
def path(tmp_path):
    save_file(ARRAYS, tmp_path / "model.safetensors")
    return tmp_path / "model.safetensors"


def python(code, *args):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


@pytest.mark.parametrize("granted", [0, 1, 3])
def test_work_goes_on_with_the_threads_that_there_are(path, tmp_path, monkeypatch, granted):
    start, asked = threading.Thread.start, itertools.count()

    def start_a_few(thread):
        if next(asked) >= granted:
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_a_few)
    monkeypatch.setattr(threads, "_idle", PerProcess(list))
    ckptio.convert(path, tmp_path / "out", max_shard_size="1MiB")
    assert_same(ckptio.open(tmp_path / "out").to_numpy(), ARRAYS)
    assert set(ckptio.diff(path, tmp_path / "out")["status"].to_pylist()) == {"equal"}
    assert next(asked) > granted


def test_threads_are_kept_between_calls_but_not_too_many(monkeypatch):
    monkeypatch.setattr(threads, "_idle", PerProcess(list))

    def used(count):
        together = threading.Barrier(count)
        return set(
            parallel_map(lambda _: (together.wait(), threading.get_native_id())[1], range(count), count)
        )

    assert used(4) == used(4)
    used(threads.MOST_IDLE + 20)
    assert threads.MOST_IDLE <= len(threads._idle()) < threads.MOST_IDLE + 20


def test_the_collector_does_not_wait_for_the_threads_of_an_abandoned_stream():
    lock, began = threading.Lock(), threading.Event()

    def stream():
        with Workers(1) as workers:
            yield workers.submit(lambda: began.set() or lock.acquire(timeout=30))

    with lock:
        cycle = [stream()]
        cycle.append(cycle)
        got_the_lock = next(cycle[0])
        began.wait()
        del cycle
        gc.collect()
    assert got_the_lock.result()


def test_an_abandoned_stream_is_stopped_and_joined_at_exit(path, tmp_path):
    released = threading.Event()

    class Silent(FileHandler):
        def serve(self):
            if int(self.headers["Range"].removeprefix("bytes=").partition("-")[0]) > 1 << 20:
                released.wait()
            super().serve()

    code = """
import atexit, sys, threading
def readers(): return sum(thread.name.startswith("ckptio_") for thread in threading.enumerate())
atexit.register(lambda: print(readers()))
import ckptio
limits = ckptio.Limits(stall_seconds=3600, retry_seconds=3600)
chunks = ckptio.open(sys.argv[1], limits=limits).chunks(chunk_size="512KiB", memory="4MiB")
next(chunks)
print(readers() > 0)
"""
    with serving(tmp_path, Silent) as web:
        try:
            done = python(code, web.url(path.name))
        finally:
            released.set()
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n0\n", "")


def test_a_call_that_cannot_be_stopped_does_not_hold_up_the_exit():
    code = """
import threading
from ckptio._core.workers import Workers
def stream():
    with Workers(1) as workers:
        workers.submit(lambda: began.set() or threading.Event().wait())
        yield began.wait()
began = threading.Event()
print(next(abandoned := stream()))
"""
    done = python(code)
    assert (done.returncode, done.stdout, done.stderr) == (0, "True\n", "")


def test_a_thread_may_read_on_after_the_main_one_has_ended(path, tmp_path):
    code = """
import sys, threading, ckptio
plan = ckptio.plan(*sys.argv[1:])
threading.Thread(target=lambda: (threading.main_thread().join(), plan.run())).start()
"""
    assert python(code, path, tmp_path / "out.safetensors").stderr == ""
    assert_same(load_file(tmp_path / "out.safetensors"), ARRAYS)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("view", ["chunks", "batches"])
@pytest.mark.parametrize("child", ["continues", "abandons"])
def test_a_forked_child_reads_for_itself_but_cannot_continue_a_stream(path, view, child):
    code = """
import os, sys, ckptio
from safetensors.numpy import load_file
path, view, child = sys.argv[1:]
checkpoint = ckptio.open(path)
stream = getattr(checkpoint, view)(memory="2MiB")
next(stream)
if not os.fork():
    if child == "continues":
        try:
            list(stream)
        except ckptio.Error as error:
            print(error)
    expected = load_file(path)
    print(all((array == expected[name]).all() for name, array in checkpoint.to_numpy().items()))
    sys.exit()
print(os.wait()[1], len(list(stream)))
"""
    done = python(code, path, view, child)
    *errors, child_read, parent = done.stdout.splitlines()
    assert (child_read, parent, done.stderr) == ("True", "0 15", "")
    assert ["before a fork" in error for error in errors] == [True] * (child == "continues")


@pytest.mark.skipif(not shutil.which("prlimit"), reason="needs prlimit")
def test_threads_leave_room_under_a_limit_on_address_space(tmp_path, web):
    ckptio.convert(ckptio.Checkpoint(random_arrays(80)), tmp_path / "model", max_shard_size=1)
    command = ["prlimit", f"--as={1000 << 20}", sys.executable, "-m", "ckptio", "verify", web.url("model/")]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stderr) == (0, "")
