"""What can be seen of Windows from elsewhere: Python without its POSIX names, and Windows's path rules."""

import ntpath
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file, save_file

import ckptio
from ckptio._storage import local, urls
from support.values import assert_same, random_arrays

# The libraries are imported first, since they choose their calls by the platform's name.
WITHOUT_POSIX = """
import asyncio, os, signal, subprocess, sys, concurrent.futures.thread, multiprocessing.connection
import fsspec, numpy, pyarrow, typer
for name in '''preadv pread pwrite O_NONBLOCK O_CLOEXEC O_DIRECTORY register_at_fork fork sched_getaffinity
        posix_fadvise posix_fallocate sysconf getuid'''.split():
    vars(os).pop(name, None)
del signal.pthread_sigmask, signal.SIGKILL, signal.SIGPIPE
sys.modules["fcntl"] = sys.modules["resource"] = None
from ckptio._cli.main import main
main()
"""


def run(*args):
    command = [sys.executable, "-c", WITHOUT_POSIX, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def test_reading_and_converting_need_no_posix_call(tmp_path):
    arrays = random_arrays(3, (4096, 1024))
    save_file(arrays, tmp_path / "in.safetensors")
    for command in (
        ["convert", tmp_path / "in.safetensors", tmp_path / "middle.pt"],
        ["convert", tmp_path / "middle.pt", tmp_path / "out"],
        ["verify", tmp_path / "out", "--deep"],
        ["diff", tmp_path / "out", tmp_path / "in.safetensors"],
    ):
        done = run(*command)
        assert (done.returncode, done.stderr) == (0, "")
    assert_same(load_file(tmp_path / "out/model.safetensors"), arrays)


def test_bulk_says_that_it_cannot_run(tmp_path):
    done = run("bulk", tmp_path, tmp_path / "out")
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "Windows" in done.stderr


def test_threads_share_a_descriptor_without_preadv(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "preadv", raising=False)
    data = os.urandom(1 << 20)
    (tmp_path / "data").write_bytes(data)

    def read(offset):
        buffers = [memoryview(bytearray(length)) for length in (0, 7, 0, 1000, 3089)]
        return local.read_exactly(file.fileno(), offset, buffers, 4096) and b"".join(buffers)

    offsets = range(0, len(data) - 4096, 311)
    with open(tmp_path / "data", "rb") as file, ThreadPoolExecutor(8) as pool:
        assert list(pool.map(read, offsets)) == [data[at : at + 4096] for at in offsets]
        assert read(len(data) - 4095) is False


def test_files_open_as_binary_and_folders_are_not_forbidden(tmp_path, monkeypatch):
    binary, real_open = 1 << 30, os.open

    def open_as_windows_does(path, flags):
        if os.path.isdir(path):
            raise PermissionError(13, "Permission denied")
        assert flags & binary
        return real_open(path, flags ^ binary)

    save_file(random_arrays(), tmp_path / "model.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr(os, "O_BINARY", binary, raising=False)
        patch.setattr(os, "open", open_as_windows_does)
        assert_same(ckptio.open(tmp_path).to_numpy(), random_arrays())
        assert urls.locate(tmp_path).stat() is None


@pytest.mark.parametrize(
    ("typed", "folder"),
    [
        (r"C:\models\a\m.pt", "C:/models/a"),
        (r"C:\models/b\..\a/m.pt", "C:/models/a"),
        (r"C:\m.pt", "C:/"),
        ("C://models/m.pt", "C:/models"),
        ("file:///C:/my%20models/m.pt", "C:/my models"),
        (r"\\server\share\models\m.pt", "//server/share/models"),
    ],
)
def test_drives_and_backslashes(monkeypatch, typed, folder):
    windows = SimpleNamespace(name="nt", sep="\\", path=ntpath, fspath=os.fspath)
    monkeypatch.setattr(urls, "os", windows)
    monkeypatch.setattr(local, "os", windows)
    location = urls.locate(typed)
    assert (location.parent.path, location.name) == (folder, "m.pt")
    assert location.parent / "m.pt" == location
