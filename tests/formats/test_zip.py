"""The zip container: what listing costs, offsets past 4 GiB, checksums and damaged directories."""

import io
import os
import struct
import zipfile

import numpy as np
import pytest
import torch
from torch.utils.serialization import config

import ckptio
from seeds.torch_zip import rezip
from support.torch_samples import assert_holds


@pytest.fixture
def state():
    return {f"layer.{n}.weight": torch.randn(n + 1, 100) for n in range(200)}


def test_listing_takes_two_requests(tmp_path, web, state):
    torch.save(state, tmp_path / "model.bin")
    checkpoint = ckptio.open(web.url("model.bin"))
    assert len(web.log) == 2
    assert checkpoint.traffic.bytes < 1_000_000
    checkpoint["layer.150.weight"].to_numpy()
    assert len(web.log) == 3
    assert_holds(web.url("model.bin"), state)


def test_a_long_pickle_and_directory_take_one_more_request_each(tmp_path, web):
    torch.save({f"layer.{n}.weight": torch.full((64,), n) for n in range(6000)}, tmp_path / "model.bin")
    checkpoint = ckptio.open(web.url("model.bin"))
    assert len(web.log) == 4
    assert checkpoint["layer.5432.weight"].to_numpy().tolist() == [5432] * 64


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_another_programs_zip_is_located_only_where_it_is_read(tmp_path, web, state, compression):
    state["view"] = state["layer.99.weight"].T[3:]
    torch.save(state, tmp_path / "first.bin")
    rezip(tmp_path / "first.bin", tmp_path / "model.bin", compression)
    checkpoint = ckptio.open(web.url("model.bin"))
    assert len(web.log) == 2
    assert np.array_equal(checkpoint["view"].to_numpy(), state["view"])
    assert len(web.log) == 4
    assert_holds(web.url("model.bin"), state)


def test_offsets_are_not_guessed_where_one_agrees_by_chance(tmp_path):
    """A streamed zip64 member has a longer descriptor than PyTorch's, and one name length hides that."""

    class Unseekable(io.BytesIO):
        def seek(self, *args):
            raise OSError

    state = {"w": torch.arange(64.0)}
    torch.save(state, tmp_path / "first.pt")
    with zipfile.ZipFile(tmp_path / "first.pt") as first:
        members = {name: first.read(f"first/{name}") for name in ("data/0", "data.pkl")}
    for length in range(1, 65):
        with zipfile.ZipFile(stream := Unseekable(), "w") as archive:
            for name, data in members.items():
                with archive.open(f"{'a' * length}/{name}", "w", force_zip64=True) as member:
                    member.write(data)
        (tmp_path / "streamed.pt").write_bytes(stream.getvalue())
        assert_holds(tmp_path / "streamed.pt", state)


@pytest.mark.parametrize("alignment", [8, 4096])
def test_other_alignments(tmp_path, web, state, alignment):
    with config.patch("save.storage_alignment", alignment):
        torch.save(state, tmp_path / "model.bin")
    ckptio.open(web.url("model.bin"))["layer.150.weight"].to_numpy()
    assert len(web.log) == 3
    assert_holds(tmp_path / "model.bin", state)


def test_a_file_over_4_gib(tmp_path, web):
    """PyTorch leaves holes for the data, so the file takes no disk. Its own offsets say where to put some."""
    path = tmp_path / "large.pt"
    with torch._subclasses.FakeTensorMode():
        state = {
            "large": torch.empty((4 << 30) + 5, dtype=torch.uint8),
            "after": torch.empty(4, dtype=torch.uint8),
        }
    with torch.serialization.skip_data(materialize_fake_tensors=True):
        torch.save(state, path)
    offset = torch._C.PyTorchFileReader(str(path)).get_record_offset
    with path.open("r+b") as file:
        os.pwrite(file.fileno(), b"last", offset("data/0") + (4 << 30) + 1)
        os.pwrite(file.fileno(), b"next", offset("data/1"))
    checkpoint = ckptio.open(web.url("large.pt"))
    assert len(web.log) == 2
    assert checkpoint["large"][-5:].to_numpy().tobytes() == b"\0last"
    assert checkpoint["after"].to_numpy().tobytes() == b"next"


@pytest.mark.parametrize("kind", ["torch", "torch with no CRCs", "npz"])
def test_a_deep_verify_checks_recorded_crcs(tmp_path, kind):
    path, data = tmp_path / "model.npz", np.frombuffer(b"some weights", np.uint8).copy()
    with config.patch("save.compute_crc32", kind == "torch"):
        np.savez(path, w=data) if kind == "npz" else torch.save({"w": torch.from_numpy(data)}, path)
    assert ckptio.verify(path, deep=True).ok
    path.write_bytes(path.read_bytes().replace(b"some weights", b"some Weights"))
    assert ckptio.verify(path).ok
    assert ckptio.verify(path, deep=True).ok == (kind == "torch with no CRCs")


def damaged(tmp_path, changes, compression=zipfile.ZIP_STORED):
    """A checkpoint in which these bytes, by offset, replace those of the directory entry for data/1."""
    torch.save({"a": torch.ones(8), "b": torch.ones(8)}, tmp_path / "m.pt")
    path = rezip(tmp_path / "m.pt", tmp_path / "damaged.pt", compression)
    data = bytearray(path.read_bytes())
    entry = data.rindex(b"m/data/1") - 46
    for at, change in changes.items():
        new = change(data) if callable(change) else change
        data[entry + at : entry + at + len(new)] = new
    path.write_bytes(data)
    return path


def header_of_first(data):
    return struct.pack("<I", data.index(b"m/data/0") - 30)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({42: header_of_first}, ckptio.FormatError, "overlaps"),
        ({20: struct.pack("<2I", 33, 33)}, ckptio.FormatError, "overlaps"),
        ({42: b"\xff\xff\xff\x7f"}, ckptio.FormatError, "overlaps"),
        ({46: b"m/data/0"}, ckptio.FormatError, "two members named 'm/data/0'"),
        ({24: b"\x21"}, ckptio.FormatError, "cannot hold 33 bytes in 32"),
        ({10: b"\x08", 24: b"\0\0\0\x7f"}, ckptio.FormatError, "cannot hold 2,130,706,432 bytes"),
        ({10: b"\x0e"}, ckptio.UnsupportedError, "compression method 14"),
        ({8: b"\x01"}, ckptio.UnsupportedError, "encrypted"),
        ({0: b"KP"}, ckptio.FormatError, "not an entry"),
    ],
)
def test_a_damaged_directory_is_refused(tmp_path, changes, error, message):
    with pytest.raises(error, match=message):
        ckptio.open(damaged(tmp_path, changes))


def test_a_count_of_members_is_checked_before_it_is_used(tmp_path):
    torch.save({}, path := tmp_path / "model.pt")
    data = bytearray(path.read_bytes())
    struct.pack_into("<Q", data, data.rindex(b"PK\6\6") + 32, 1 << 60)
    path.write_bytes(data)
    with pytest.raises(ckptio.LimitError, match="max_zip_members"):
        ckptio.open(path)


def test_a_pickle_that_inflates_past_the_limit_is_not_inflated(tmp_path):
    with zipfile.ZipFile(tmp_path / "bomb.pt", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", b"N." + bytes(2_000_000))
    with pytest.raises(ckptio.LimitError, match="max_pickle_bytes"):
        ckptio.open(tmp_path / "bomb.pt", limits=ckptio.Limits(max_pickle_bytes=1_000_000))


def test_a_comment_and_folder_entries_change_nothing(tmp_path):
    state = {"w": torch.ones(3)}
    torch.save(state, path := tmp_path / "model.pt")
    with zipfile.ZipFile(path, "a") as archive:
        archive.mkdir("model/data")
        archive.writestr("__MACOSX/model/._data.pkl", b"resource fork")
        archive.comment = b"x" * 65_535
    assert_holds(path, state)
