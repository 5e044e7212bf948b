"""A checkpoint iterates in the order of its layers, and writes in that of its files."""

import numpy as np
import pytest
from hypothesis import given, strategies as st
from safetensors.numpy import save_file

import ckptio
from ckptio._core.layer_order import in_layer_order

NAMES = ["embed", *(f"h.{n}.{part}" for n in range(12) for part in "kq"), "norm"]


@pytest.fixture
def path(tmp_path):
    save_file({name: np.full(2, at, np.float32) for at, name in enumerate(NAMES)}, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def stored_order(ckpt):
    return ckpt.table()["name"].to_pylist()


@given(st.permutations([(layer, expert) for layer in (0, 2, 10) for expert in (1, 9, 11)]))
def test_numbers_ascend_at_every_depth(pairs):
    name = "layer_{}/experts.{}.w".format
    assert in_layer_order(name(*pair) for pair in pairs) == [name(*pair) for pair in sorted(pairs)]


def test_names_in_order_stay_as_they_are():
    names = ["z", "conv1.w", "bn1.w", "conv2.w", "bn2.w", "h.2.q", "h.2.k", "h.10.q", "a"]
    assert in_layer_order(names) == names
    assert in_layer_order([]) == []
    assert in_layer_order(types := ["float32", "float16", "Q8_0", "Q4_0"]) == types
    assert in_layer_order(["w1", "w10", "w2"]) == ["w1", "w2", "w10"]
    assert len(in_layer_order(["9" * 5000, "1." * 5000, "é2\n", "é1", ""])) == 5


def test_what_has_which_order(path):
    ckpt = ckptio.open(path)
    assert list(ckpt) == list(dict(ckpt.items())) == list(ckpt.to_numpy()) == NAMES
    assert ckptio.stack(ckpt.values()).to_numpy()[:, 0].tolist() == list(range(len(NAMES)))
    assert ckpt.stats()["name"].to_pylist() == NAMES
    assert ckptio.diff(ckpt.select(exclude="h.2.*"), ckpt)["name"].to_pylist() == NAMES
    assert stored_order(ckpt) == [chunk.name for chunk in ckpt.chunks()] == sorted(NAMES)
    before = ckpt.traffic.requests
    ckpt.stats()
    assert ckpt.traffic.requests - before == 1


@pytest.mark.parametrize(
    "edit",
    [
        lambda c: ckptio.Checkpoint(dict(c)),
        lambda c: ckptio.Checkpoint({f"model.{name}": t.T * 2 for name, t in c.items()}),
        lambda c: ckptio.Checkpoint({**c, "h.2.k": np.ones(2)}),
        lambda c: c.replace({**c, "h.10.q": c["embed"]}),
        lambda c: c.replace({name: t.to_numpy() for name, t in c.items()}),
        lambda c: c.map(lambda t: t + 1, "*.k"),
        lambda c: (c - c).rename(lambda name: name).select("*"),
    ],
)
def test_edits_keep_the_order_of_the_files(path, edit):
    assert [name.removeprefix("model.") for name in stored_order(edit(ckptio.open(path)))] == sorted(NAMES)


def test_an_order_of_the_users_own_is_kept(path):
    ckpt = ckptio.open(path)
    names = list(ckpt)[::-1]
    assert stored_order(ckptio.Checkpoint({name: ckpt[name] for name in names})) == names


@pytest.mark.parametrize("each", [lambda t: t, lambda t: t.to_numpy()])
def test_a_recipe_that_loops_writes_in_the_order_of_the_files(path, tmp_path, each):
    def recipe(ckpt):
        return ckptio.Checkpoint({name: each(tensor) for name, tensor in ckpt.select("*").items()})

    ckptio.convert(path, tmp_path / "out.safetensors", recipe=recipe)
    assert stored_order(ckptio.open(tmp_path / "out.safetensors")) == sorted(NAMES)


def test_write_takes_what_its_catalog_streams(path, tmp_path):
    ckpt = ckptio.open(path)
    for at, catalog in enumerate([ckpt, ckpt.table(), ckptio.Checkpoint(dict(ckpt))]):
        ckptio.write(ckpt.batches(), out := tmp_path / f"{at}.npz", catalog=catalog)
        assert set(ckptio.diff(ckpt, out)["status"].to_pylist()) == {"equal"}
