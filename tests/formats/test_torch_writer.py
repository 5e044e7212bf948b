"""The PyTorch writer, against `torch.load` and `zipfile`."""

import json
import os
import zipfile

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import ckptio
from ckptio._formats.zip_writer import encode_zip
from support.torch_samples import DTYPES, assert_holds, described, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore:ComplexHalf")


@pytest.fixture
def source(tmp_path):
    rare = [torch.complex32, torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.bits8]
    state = {str(dtype): random_tensor(dtype, [3, 5]) for dtype in DTYPES + rare}
    state |= {f"rank {rank} é": torch.randn([2] * rank) for rank in range(6)}
    state |= {"empty": torch.empty(2, 0), "large": torch.randn(700, 1000).T}
    state["tied"] = state["large"]
    torch.save(state, tmp_path / "source.pt")
    return tmp_path / "source.pt", state


@pytest.mark.parametrize("mmap", [False, True])
def test_pytorch_loads_what_we_write(tmp_path, source, mmap):
    path, state = source
    ckptio.convert(path, tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt", weights_only=True, mmap=mmap)
    assert list(loaded) == list(state)
    assert all(described(loaded[name]) == described(tensor) for name, tensor in state.items())
    assert loaded["tied"].data_ptr() == loaded["large"].data_ptr()
    assert loaded["large"].data_ptr() % 64 == 0
    with zipfile.ZipFile(tmp_path / "out.pt") as archive:
        assert archive.testzip() is None


def test_the_memory_budget_does_not_show_in_the_bytes(tmp_path, source):
    ckptio.convert(source[0], tmp_path / "a.pt")
    ckptio.convert(source[0], tmp_path / "b.pt", memory="1MiB")
    assert (tmp_path / "a.pt").read_bytes() == (tmp_path / "b.pt").read_bytes()


def test_our_own_file_needs_no_request_to_locate_a_tensor(tmp_path, web, source):
    ckptio.convert(source[0], tmp_path / "out.pt")
    ckptio.open(web.url("out.pt"))["large"][500].to_numpy()
    assert len(web.log) == 3
    assert_holds(tmp_path / "out.pt", source[1])


def test_shards_and_their_index(tmp_path):
    arrays = {f"w{n}": np.full(100, n, np.float32) for n in range(4)}
    ckptio.convert(ckptio.Checkpoint(arrays), tmp_path / "out", to="torch", max_shard_size=1000)
    index = json.loads((tmp_path / "out/pytorch_model.bin.index.json").read_text())["weight_map"]
    assert sorted(set(index.values())) == [f"pytorch_model-0000{n}-of-00002.bin" for n in (1, 2)]
    for name, array in arrays.items():
        assert np.array_equal(torch.load(tmp_path / "out" / index[name])[name], array)


def test_float4_is_written_in_pairs(tmp_path):
    packed = random_tensor(torch.float4_e2m1fn_x2, [2, 3])
    save_file({"w": packed}, tmp_path / "in.safetensors")
    ckptio.convert(tmp_path / "in.safetensors", tmp_path / "out.pt")
    loaded = torch.load(tmp_path / "out.pt")["w"]
    assert loaded.dtype is packed.dtype
    assert torch.equal(loaded.view(torch.uint8), packed.view(torch.uint8))


def test_a_dtype_that_pytorch_lacks_fails_at_planning(tmp_path):
    header = json.dumps({"w": {"dtype": "F6_E2M3", "shape": [4], "data_offsets": [0, 3]}}).encode()
    (tmp_path / "in.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(3))
    with pytest.raises(ckptio.PlanError, match=r"'w'.*float6_e2m3fn"):
        ckptio.plan(tmp_path / "in.safetensors", tmp_path / "out.pt")


@pytest.mark.filterwarnings("ignore:.*epoch")
def test_metadata_that_is_left_behind_is_reported(tmp_path):
    report = ckptio.convert(ckptio.Checkpoint({"w": np.ones(1)}, metadata={"epoch": 3}), tmp_path / "out.pt")
    assert "epoch" in " ".join(report.warnings)
    assert list(torch.load(tmp_path / "out.pt")) == ["w"]


def test_members_and_offsets_past_4_gib(tmp_path):
    """The zip encoder alone, so that zeros can become holes in the file and take no disk."""
    zeros, path = bytes(1 << 24), tmp_path / "large.pt"
    members = [("a/version", 2, [b"3\n"]), ("a/large", 257 << 24, [zeros] * 257), ("a/after", 4, [b"next"])]
    with path.open("wb") as file:
        for data in encode_zip(members):
            file.seek(len(data), os.SEEK_CUR) if data is zeros else file.write(data)
    with zipfile.ZipFile(path) as archive:
        assert archive.getinfo("a/large").file_size == 257 << 24
        assert archive.read("a/after") == b"next"
    reader = torch._C.PyTorchFileReader(str(path))
    assert reader.get_record("after") == b"next"
    assert reader.get_record_offset("after") % 64 == reader.get_record_offset("large") % 64 == 0
