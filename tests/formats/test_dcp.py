"""Distributed checkpoints that two processes really saved, and damaged ones."""

import os
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckptio
from seeds.dcp import save_alone, save_rank
from support import dcp_rank
from support.torch_samples import assert_holds, described
from support.values import assert_same
from support.web import serving

MODEL = {f"model.{name}": tensor for name, tensor in dcp_rank.whole_tensors().items()}
STATE = {**MODEL, "optimizer.moments": torch.arange(1_000_000.0), "optimizer.count": torch.tensor(4)}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dcp")
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [
        subprocess.Popen([sys.executable, dcp_rank.__file__, rank, folder], env=loopback) for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    return folder


@pytest.mark.parametrize("kind", ["plain", "independent", "scattered", "zstd", "safetensors"])
def test_chunks_appear_as_whole_tensors(saved, kind):
    checkpoint, expected = ckptio.open(saved / kind), MODEL if kind == "safetensors" else STATE
    assert (checkpoint.format, sorted(checkpoint)) == ("dcp", sorted(expected))
    assert_holds(saved / kind, {name: expected[name] for name in checkpoint})
    assert np.array_equal(
        checkpoint["model.axis2"][1:, ::-2, 1:].to_numpy(), MODEL["model.axis2"].numpy()[1:, ::-2, 1:]
    )
    assert ckptio.verify(saved / kind, deep=True).ok


def test_the_metadata_file_opens_by_its_own_name(saved):
    checkpoint = ckptio.open(saved / "plain/.metadata")
    assert np.array_equal(checkpoint["model.axis0"].to_numpy(), MODEL["model.axis0"])
    assert list(checkpoint.metadata) == ["optimizer.lr"]


def test_listing_reads_only_the_metadata_and_a_subtree_only_its_files(saved, tmp_path):
    where = pickle.loads((saved / "scattered/.metadata").read_bytes()).storage_data
    optimizer = {info.relative_path for index, info in where.items() if index.fqn not in MODEL}
    with serving(saved / "scattered") as web:
        checkpoint = ckptio.open(web.url())
        assert not any(request.path.endswith(".distcp") for request in web.log)
        ckptio.convert(checkpoint.subtree("model"), tmp_path / "model.safetensors")
    assert len(optimizer) > 2
    assert optimizer.isdisjoint(request.path[1:] for request in web.log)
    written = load_file(tmp_path / "model.safetensors")
    assert {f"model.{k}": described(v) for k, v in written.items()} == {
        k: described(v) for k, v in MODEL.items()
    }


@pytest.mark.parametrize(
    ("kind", "lost", "message"),
    [
        ("plain", "__1_0.distcp", "__1_0.distcp"),
        ("independent", "__1.metadata", "leave a gap"),
        ("safetensors", "shard-00001-model-00001-of-00001.safetensors", "no shard-00001"),
    ],
)
def test_a_missing_file_is_named(saved, tmp_path, kind, lost, message):
    folder = shutil.copytree(saved / kind, tmp_path / "copy")
    (folder / lost).unlink()
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(folder).to_numpy()


def test_a_cut_data_file_is_named(tmp_path):
    folder = save_alone(tmp_path / "dcp", {"w": torch.ones(1000)})
    os.truncate(folder / "__0_0.distcp", 3000)
    with pytest.raises(ckptio.FormatError, match=r"__0_0\.distcp.*cut short.*has 3,000"):
        ckptio.open(folder).to_numpy()
    assert not ckptio.verify(folder).ok


def test_a_data_file_from_another_save_is_refused(tmp_path):
    folder = save_alone(tmp_path / "a", {"w": torch.ones(2, 3)})
    shutil.copy(save_alone(tmp_path / "b", {"w": torch.ones(3, 2)}) / "__0_0.distcp", folder)
    with pytest.raises(ckptio.FormatError, match=r"not the float32 tensor of shape \(2, 3\)"):
        ckptio.open(folder).to_numpy()


def test_a_deep_verify_finds_a_changed_byte(tmp_path):
    folder = save_alone(tmp_path / "dcp", {"w": torch.tensor(list(b"some weights"), dtype=torch.uint8)})
    data = folder / "__0_0.distcp"
    data.write_bytes(data.read_bytes().replace(b"some weights", b"some Weights"))
    assert ckptio.verify(folder).ok
    assert not ckptio.verify(folder, deep=True).ok


@pytest.mark.parametrize("path", ["../outside.distcp", "/outside.distcp", "file:///outside.distcp"])
def test_the_metadata_cannot_name_a_file_outside_its_folder(tmp_path, path):
    folder = save_alone(tmp_path / "dcp", {"w": torch.ones(1)})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    next(iter(metadata.storage_data.values())).relative_path = path
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ckptio.FormatError, match="outside"):
        ckptio.open(folder)


def test_tensors_cannot_multiply_one_list_of_chunks(tmp_path):
    folder = save_alone(tmp_path / "dcp", {"w": torch.ones(1)})
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    entry = metadata.state_dict_metadata["w"]
    entry.chunks *= 1000
    metadata.state_dict_metadata = {str(n): entry for n in range(1000)}
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    with pytest.raises(ckptio.FormatError, match="malformed list of chunks"):
        ckptio.open(folder)


def test_chunks_cut_on_two_axes_at_uneven_places(tmp_path):
    whole = torch.randn(3, 3)
    pinwheel = [(0, 0, 1, 2), (0, 2, 2, 1), (2, 1, 1, 2), (1, 0, 2, 1), (1, 1, 1, 1)]
    for rank, (top, left, height, width) in enumerate(pinwheel, 1):
        save_rank(
            tmp_path, rank, {"w": (whole[top : top + height, left : left + width].clone(), [top, left])}
        )
    assert_holds(tmp_path, {"w": whole})


def test_an_overlap_that_makes_up_for_a_gap_is_refused(tmp_path):
    for rank, (start, length) in enumerate([(0, 2), (1, 2), (4, 1)], 1):
        save_rank(tmp_path, rank, {"w": (torch.ones(length), [start])})
    with pytest.raises(ckptio.FormatError, match="'w' overlap or leave a gap"):
        ckptio.open(tmp_path)


@pytest.mark.parametrize("nested", [True, False])
def test_subtree_auto_knows_a_container_from_a_layer_named_model(tmp_path, nested):
    state = {"model.w": torch.ones(2), "head.w": torch.zeros(3)}
    folder = save_alone(tmp_path / "dcp", {"model": state, "teacher": state} if nested else state)
    ckptio.convert(folder, tmp_path / "out.safetensors", subtree="auto")
    assert_same(load_file(tmp_path / "out.safetensors"), state)


def test_values_that_listing_does_not_read_are_reported_as_lost(tmp_path):
    folder = save_alone(tmp_path / "dcp", {"w": torch.ones(1), "step": 3})
    with pytest.warns(UserWarning, match="'step', which is left out"):
        ckptio.convert(folder, tmp_path / "out.safetensors")
    assert ckptio.open(tmp_path / "out.safetensors").metadata == {"format": "pt"}


def test_a_config_beside_the_chunks_is_carried_over(tmp_path):
    (save_alone(tmp_path / "in", {"w": torch.ones(2)}) / "config.json").write_text("{}")
    ckptio.convert(tmp_path / "in", tmp_path / "out")
    assert (tmp_path / "out/config.json").read_text() == "{}"
