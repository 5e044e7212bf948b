"""No HDF5 file reaches outside itself, passes a limit, or harms the process that opens it."""

import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest

import ckptio
from ckptio._formats.hdf5 import child
from ckptio._storage.store import File


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.h5"


@pytest.fixture
def sound(tmp_path):
    with h5py.File(tmp_path / "sound.h5", "w") as file:
        file.attrs["name"] = "a model"
        file["w"] = np.arange(4.0)
    return tmp_path / "sound.h5"


def assert_opens(sound):
    assert ckptio.open(sound)["w"].to_numpy().tolist() == [0, 1, 2, 3]


def damage(sound, path, mark, distance, new):
    data = bytearray(sound.read_bytes())
    at = data.index(mark) + distance
    data[at : at + len(new)] = new
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("way", ["external storage", "virtual", "external link"])
def test_what_leads_to_another_file_is_refused(path, sound, way):
    with h5py.File(path, "w") as file:
        if way == "external storage":
            file.create_dataset("a/w", (4,), "S2", external=str(sound))
        elif way == "virtual":
            layout = h5py.VirtualLayout((4,), "f8")
            layout[:] = h5py.VirtualSource(str(sound), "w", (4,))
            file.create_virtual_dataset("a/w", layout)
        else:
            file["a/other"], file["A"] = h5py.ExternalLink(str(sound), "/"), h5py.SoftLink("/a/other/w")
    with pytest.raises(ckptio.UnsupportedError, match=f"'a.*{way}"):
        ckptio.open(path)


@pytest.mark.parametrize("chunks", [None, (2, 2)])
def test_terabytes_that_were_never_written_are_listed_but_not_read(path, tmp_path, chunks):
    with h5py.File(path, "w") as file:
        dataset = file.create_dataset("w", (1 << 20, 1 << 20), "f4", chunks=chunks, fillvalue=2)
        if chunks:
            dataset[5, 5] = 1
    tensor = ckptio.open(path)["w"]
    assert tensor[5, 4:7].to_numpy().tolist() == [2, 1 if chunks else 2, 2]
    for read in (tensor.to_numpy, lambda: ckptio.convert(path, tmp_path / "out.safetensors")):
        with pytest.raises(ckptio.LimitError, match="max_expanded_tensor_bytes"):
            read()


@pytest.mark.parametrize(
    "limit",
    [
        {"max_file_tensors": 40},
        {"max_depth": 2},
        {"max_rank": 1},
        {"max_name_bytes": 4},
        {"max_header_bytes": 3000},
        {"max_array_items": 4},
    ],
    ids=str,
)
def test_limits(path, limit):
    with h5py.File(path, "w") as file:
        file.create_dataset("a/b/c/w", data=np.ones((7, 7)), chunks=(1, 1)).attrs["five"] = [0] * 5
    assert len(ckptio.open(path)) == 1
    with pytest.raises(ckptio.LimitError, match=next(iter(limit))):
        ckptio.open(path, limits=ckptio.Limits(**limit))


def test_links_that_double_at_each_level_are_counted_as_paths(path):
    with h5py.File(path, "w") as file:
        group = file
        for _ in range(60):
            group["b"] = group.create_group("a")
            group = group["a"]
    with pytest.raises(ckptio.LimitError, match="number of paths"):
        ckptio.open(path, limits=ckptio.Limits(max_file_tensors=2000))


def test_chunks_may_not_share_their_bytes(path, tmp_path):
    with h5py.File(tmp_path / "whole.h5", "w") as file:
        dataset = file.create_dataset("w", data=np.ones(30_000), chunks=(10_000,))
        first, *others = (dataset.id.get_chunk_info(number).byte_offset for number in range(3))
    whole = (tmp_path / "whole.h5").read_bytes()
    data = whole[: others[0]]
    for old, new in ((len(whole), len(data)), *((other, first) for other in others)):
        data = data.replace(old.to_bytes(8, "little"), new.to_bytes(8, "little"))
    path.write_bytes(data)
    with pytest.raises(ckptio.FormatError, match="overlap"):
        ckptio.open(path)


def test_a_file_that_is_cut_short(path, sound):
    path.write_bytes(sound.read_bytes()[:-1])
    with pytest.raises(ckptio.FormatError, match="cut short"):
        ckptio.open(path)


def test_a_heap_on_which_libhdf5_loops_for_ever(path, sound):
    with pytest.raises(ckptio.FormatError, match="damaged"):
        ckptio.open(damage(sound, path, b"GCOL", 16, bytes(16)))
    assert_opens(sound)


def test_a_chunk_with_no_address_is_not_taken_for_one_that_was_never_written(path):
    with h5py.File(path, "w") as file:
        offset = file.create_dataset("w", data=np.ones(4), chunks=(2,)).id.get_chunk_info(0).byte_offset
    with pytest.raises(ckptio.FormatError, match="no place"):
        ckptio.open(damage(path, path, offset.to_bytes(8, "little"), 0, b"\xff" * 8))


def test_a_crash_is_an_error(sound, monkeypatch):
    ask = child._ListerProcess.ask

    def ask_and_crash(self, message):
        reply = ask(self, message)
        self.process.kill()
        return reply

    with monkeypatch.context() as patch, pytest.raises(ckptio.FormatError, match="crashes"):
        patch.setattr(child._ListerProcess, "ask", ask_and_crash)
        ckptio.open(sound)
    assert_opens(sound)


@pytest.mark.parametrize("error", [ckptio.AccessDeniedError("no"), KeyboardInterrupt()], ids=repr)
def test_a_failure_while_reading_comes_out_as_itself(sound, monkeypatch, error):
    def fail(self, ranges):
        raise error

    with monkeypatch.context() as patch, pytest.raises(type(error)) as caught:
        patch.setattr(File, "read_many", fail)
        ckptio.open(sound)
    assert caught.value is error
    assert_opens(sound)


def test_a_child_that_dies_under_a_sound_file_is_replaced(sound, monkeypatch):
    assert_opens(sound)
    process, read_many = child._pool().idle[-1].process, File.read_many
    monkeypatch.setattr(File, "read_many", lambda *given: process.kill() or read_many(*given))
    assert_opens(sound)
    assert process.returncode


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_stalled_listing_holds_up_neither_a_thread_nor_a_fork(sound, monkeypatch):
    stalled, go_on, read_many = threading.Event(), threading.Event(), File.read_many

    def stall_once(*given):
        if not stalled.is_set():
            stalled.set()
            assert go_on.wait(60)
        return read_many(*given)

    monkeypatch.setattr(File, "read_many", stall_once)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(assert_opens, sound)
        assert stalled.wait(60)
        assert_opens(sound)
        if not (fork := os.fork()):
            try:
                assert_opens(sound)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(fork, 0)[1] == 0
        go_on.set()
        waiting.result()


def test_without_h5py_only_hdf5_is_refused(sound, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    np.save(tmp_path / "w.npy", np.ones(2))
    assert len(ckptio.open(tmp_path / "w.npy")) == 1
    with pytest.raises(ckptio.UnsupportedError, match=r"ckptio\[hdf5\]"):
        ckptio.open(sound)


def test_an_h5py_that_does_not_import_is_not_blamed_on_the_file(sound, tmp_path, monkeypatch):
    (tmp_path / "h5py.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    child.end_idle()
    with pytest.raises(ckptio.UnsupportedError, match="can import h5py"):
        ckptio.open(sound)


def test_listing_imports_neither_h5py_nor_numpy_and_leaves_nothing_to_warn_of(sound):
    code = "import sys, ckptio; print(len(ckptio.open(sys.argv[1])), {'h5py', 'numpy'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-X", "dev", "-c", code, sound], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("1 set()\n", "")
