"""A sample fetches at most twice what was asked, in few requests, whatever the tensor is made from."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio

plt.switch_backend("agg")

SAMPLE = 64 << 10
SHAPES = {"q": (576, 576), "k": (192, 576), "up": (1536, 576)}
EDITS = {
    "stored": lambda a, b: a,
    "widened": lambda a, b: a.cast("float64"),
    "narrowed": lambda a, b: a.map(lambda t: t.cast("float8_e4m3fn")),
    "difference": lambda a, b: a - b,
    "average": lambda a, b: ckptio.average([a, b, a * 2]),
    "transposed": lambda a, b: a.map(lambda t: t.T),
    "computed from transposes": lambda a, b: ckptio.Checkpoint({n: a[n].T - b[n].T for n in a}),
    "columns": lambda a, b: a.map(lambda t: t[:, :40]),
    "quantised": lambda a, b: a.rename(lambda name: f"layers.{name}_proj.weight").quantize("fp8"),
}


@pytest.fixture
def arrays():
    random = np.random.default_rng(0)
    return {
        f"{n}.{part}": random.normal(0, 1, s).astype("float32")
        for n in range(2)
        for part, s in SHAPES.items()
    }


def fetched_by(look, *checkpoints):
    before = [each.traffic for each in checkpoints]
    result = look()
    return result, *np.subtract([each.traffic for each in checkpoints], before).sum(axis=0)


@pytest.mark.parametrize("edit", EDITS)
def test_a_sample_costs_about_its_size(tmp_path, web, arrays, edit):
    save_file(arrays, tmp_path / "a.safetensors")
    save_file({name: -each for name, each in arrays.items()}, tmp_path / "b.safetensors")
    a, b = (ckptio.open(web.url(f"{name}.safetensors")) for name in "ab")
    edited = EDITS[edit](a, b)
    table, requests, nbytes = fetched_by(lambda: edited.stats(sample=SAMPLE), a, b)
    assert nbytes <= 2 * SAMPLE * len(arrays)
    assert requests <= 8 * len(arrays)
    assert table["std"].to_pylist() == pytest.approx(edited.stats()["std"].to_pylist(), rel=0.1)
    ax, _, nbytes = fetched_by(lambda: ckptio.plot.histogram([*edited.values()][-1], sample=SAMPLE), a, b)
    assert 0 < nbytes <= 2 * SAMPLE
    assert "a sample of" in ax.get_title()
    plt.close("all")


@pytest.mark.parametrize("order", "CF")
def test_a_deflated_array_gives_its_start(tmp_path, web, order):
    array = np.random.default_rng(0).integers(0, 256, (1000, 2000), np.uint8)
    np.savez_compressed(tmp_path / "m.npz", w=np.asarray(array, order=order))
    checkpoint = ckptio.open(web.url("m.npz"))
    for each, factor in [(checkpoint, 1), (checkpoint.map(lambda t: t.cast("float32") * 2), 2)]:
        table, _, nbytes = fetched_by(lambda each=each: each.stats(sample=SAMPLE), checkpoint)
        assert nbytes <= 2 * SAMPLE
        assert table["mean"].to_pylist() == pytest.approx([127.5 * factor], rel=0.02)
