"""A checkpoint as a mapping, and its lazy edits."""

import numpy as np
import pytest
import torch

import ckptio
from support.values import assert_same


@pytest.fixture
def tensors():
    tied = torch.randn(6, 4)
    return {
        "model.embed": tied,
        "model.layers.0.w": torch.randn(4, 4),
        "model.ids": torch.arange(3),
        "head": tied,
    }


@pytest.fixture
def checkpoint(tmp_path, web, tensors):
    torch.save(tensors | {"epoch": 3}, tmp_path / "model.pt")
    return ckptio.open(web.url("model.pt"))


def test_looking_and_editing_read_nothing(checkpoint, web):
    requests = len(web.log)
    edited = checkpoint.subtree("model").select("*", exclude="ids").rename(str.upper).cast("float16")
    assert {name: (str(t.dtype), t.shape) for name, t in edited.items()} == {
        "EMBED": ("float16", (6, 4)),
        "LAYERS.0.W": ("float16", (4, 4)),
    }
    assert (checkpoint.format, checkpoint.metadata, checkpoint.skipped) == ("torch", {"epoch": 3}, {})
    assert (checkpoint.nbytes, checkpoint.max_tensor_nbytes) == (96 + 64 + 24 + 96, 96)
    assert "head" in repr(checkpoint["head"].T[1:])
    assert len(web.log) == requests == checkpoint.traffic.requests


def test_the_catalog_has_a_row_for_each_tensor(checkpoint, web):
    assert checkpoint.table().to_pylist()[-1] == {
        "name": "head",
        "dtype": "float32",
        "shape": [6, 4],
        "nbytes": 96,
        "file": web.url("model.pt"),
        "alias_of": "model.embed",
        "layer": None,
        "part": "head",
    }
    assert checkpoint.table()["name"].to_pylist() == list(checkpoint)


def test_edits_leave_the_original_alone(checkpoint, tensors):
    renamed = checkpoint.rename({"head": "lm_head"}).select("lm_*")
    assert_same(renamed, {"lm_head": tensors["head"]})
    assert_same(checkpoint, tensors)
    with pytest.raises(TypeError):
        checkpoint["head"] = np.zeros(1)


def test_a_missing_name_suggests_the_nearest(checkpoint):
    with pytest.raises(KeyError, match=r"model\.embed"):
        checkpoint["model.embedd"]
    assert checkpoint.get("nothing") is None


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda c: c.select("decoder.*"), "decoder"),
        (lambda c: c.subtree("mod"), "no tensor is under 'mod'"),
        (lambda c: c.rename({"head": "model.ids"}), "both .* would be named 'model.ids'"),
        (lambda c: c.cast("int8"), "floating-point"),
        (lambda c: c.cast("float33"), "not a dtype"),
        (lambda c: c.cast("float16", keep="norm*"), "norm"),
        (lambda c: c.chunks(memory="plenty"), "plenty"),
    ],
)
def test_mistakes_name_their_cause(checkpoint, wrong, cause):
    with pytest.raises(ckptio.Error, match=cause):
        wrong(checkpoint)


def test_a_closed_checkpoint_refuses_to_read(checkpoint):
    tensor = checkpoint["head"]
    tensor.to_numpy()
    checkpoint.close()
    with pytest.raises(ckptio.Error, match="closed"):
        tensor.to_numpy()


def test_arrays_of_any_layout_make_a_checkpoint():
    array = np.arange(12.0).reshape(3, 4)
    checkpoint = ckptio.Checkpoint({"turned": array.T, "big": array.astype(">f8")}, metadata={"step": 1})
    assert_same(checkpoint, {"turned": array.T, "big": array})
    assert (checkpoint.url, checkpoint.config, checkpoint.metadata) == (None, None, {"step": 1})
    with pytest.raises(ckptio.UnsupportedError, match="'text'"):
        ckptio.Checkpoint({"text": np.array(["a"])})
