"""What the plots draw, against numpy."""

import io
import re
from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, strategies as st

import ckptio
from ckptio import plot
from ckptio._explore.binning import Histogram
from support.dtypes import random_array, wide

plt.switch_backend("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def drawn(ax):
    ax.figure.savefig(io.BytesIO(), format="png", dpi=30)
    assert ax.get_xlabel()
    assert ax.get_title()
    return ax


def cells(ax):
    return ax.images[0].get_array().filled(np.nan)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn", "int8", "uint64", "bool"])
def test_a_histogram_has_exact_counts(dtype):
    array = random_array(dtype, (20_000,))
    ax = drawn(plot.histogram(array[np.argsort(abs(wide(array)))], bins=40, memory="64KiB", log=True))
    counts, edges, _ = ax.patches[0].get_data()
    finite = wide(array)[np.isfinite(wide(array))]
    assert counts.tolist() == np.histogram(finite, edges)[0].tolist()
    assert counts.sum() == len(finite)
    assert len(counts) == 2 if dtype == "bool" else 20 <= len(counts) <= 40
    assert ("NaN" in ax.get_title()) == (len(finite) < array.size)
    assert (ax.get_ylabel(), ax.get_yscale()) == ("count", "log")


@given(st.lists(st.lists(st.floats(width=32), max_size=5), max_size=5), st.integers(2, 20))
def test_bins_widen_to_take_any_values(strips, most):
    histogram = Histogram(most, 5e-324)
    for strip in strips:
        histogram.add(np.array(strip, np.float64))
    finite = [value for strip in strips for value in strip if np.isfinite(value)]
    assert len(histogram.counts) <= most
    if finite:
        assert histogram.counts.tolist() == np.histogram(finite, histogram.edges)[0].tolist()
    assert histogram.counts.sum() == len(finite)


def test_a_sampled_histogram_says_so():
    ax = plot.histogram(np.arange(100_000.0), sample=8000)
    assert ax.patches[0].get_data().values.sum() == 1000
    assert "a sample of 8.0 kB" in ax.get_title()


@pytest.mark.parametrize("shape", [(101, 67), (3, 5000), (9000,), (50, 4, 9), (5000, 1)])
def test_a_heat_map_shows_the_magnitude_of_each_cell(shape):
    array = np.random.default_rng(0).standard_normal(shape)
    array.flat[777] = np.inf
    ax = drawn(plot.heatmap(array, size=10, memory="32KiB"))
    matrix = array.reshape(len(array) if array.ndim > 1 else 1, -1)
    down, across = (-(-extent // 10) for extent in matrix.shape)
    expected = [
        [
            np.sqrt((matrix[r : r + down, c : c + across] ** 2).mean())
            for c in range(0, matrix.shape[1], across)
        ]
        for r in range(0, len(matrix), down)
    ]
    np.testing.assert_allclose(cells(ax), np.where(np.isinf(expected), np.nan, expected))
    assert ax.images[0].colorbar.ax.get_ylabel() == f"RMS of {down} × {across} values"


def test_a_small_heat_map_shows_the_values_on_the_given_axes():
    array, ax = np.arange(-6, 6).reshape(3, 4), plt.subplots()[1]
    assert plot.heatmap(array, ax=ax) is ax
    np.testing.assert_array_equal(cells(ax), array)


@pytest.mark.parametrize("draw", [plot.histogram, plot.heatmap])
def test_degenerate_tensors(draw):
    for array in (np.array(3.0), np.zeros((4, 4)), np.full(3, np.nan), np.array([1j, 2])):
        drawn(draw(array))
    with pytest.raises(ValueError, match="empty"):
        draw(np.zeros((0, 4)))


def model(scale=1.0):
    tensors = {
        f"net.h.{n}.{part}": np.full(3, scale**n + len(part)) for n in (10, 2, 0) for part in ("q", "up")
    }
    return ckptio.Checkpoint(tensors | {"net.embed": np.full(3, scale)})


def test_layers_are_in_numeric_order_with_a_line_for_each_part():
    table = model(2.0).stats()
    for source in (table, table.to_pandas(), model(2.0)):
        ax = plot.layers(source, "mean")
        assert [line.get_xydata().tolist() for line in ax.lines] == [
            [[n, 2**n + extra] for n in (0, 2, 10)] for extra in (1, 2)
        ]
    assert [text.get_text() for text in drawn(ax).get_legend().get_texts()] == ["q", "up"]
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("layer", "mean")


def test_experts_are_averaged():
    experts = {f"h.{n}.experts.{e}.w": np.array([n + e]) for n in range(2) for e in range(31)}
    ax = plot.layers(ckptio.Checkpoint(experts), "max")
    assert [line.get_ydata().tolist() for line in ax.lines] == [[15, 16]]
    assert "averaged" in ax.get_title()


def test_a_diff_is_a_grid_of_parts_and_layers():
    ax = drawn(plot.diff(ckptio.diff(model(), {**model(2.0), "extra": np.ones(1)}), "max_abs"))
    nan = np.nan
    assert [label.get_text() for label in ax.get_xticklabels()] == ["none", "0", "2", "10"]
    assert dict(zip([label.get_text() for label in ax.get_yticklabels()], cells(ax).tolist())) == {
        "extra": pytest.approx([nan] * 4, nan_ok=True),
        "net.embed": pytest.approx([1, nan, nan, nan], nan_ok=True),
        "net.h.*.q": pytest.approx([nan, 0, 3, 1023], nan_ok=True),
        "net.h.*.up": pytest.approx([nan, 0, 3, 1023], nan_ok=True),
    }
    assert ax.get_title().endswith("no max_abs in extra")


def test_tables_that_cannot_be_drawn():
    with pytest.raises(ValueError, match=r"choose from .*std"):
        plot.layers(model(), "stdev")
    with pytest.raises(ValueError, match="layer number"):
        plot.layers(model().select("*embed"))
    with pytest.raises(ValueError, match="compare the data"):
        plot.diff(ckptio.diff(model(), model(), data=False))


def test_names_stay_text():
    """Drawing would fail if any of them were read as a formula."""
    part = "_$\\unknown{$\x1b"
    checkpoint = ckptio.Checkpoint({f"{part}.0.{part}": np.ones(2), f"{part}.0.b": np.ones(2)})
    tensor = checkpoint[f"{part}.0.{part}"]
    for ax in (plot.histogram(tensor), plot.heatmap(tensor), plot.diff(ckptio.diff(checkpoint, checkpoint))):
        assert "\x1b" not in drawn(ax).get_title()
    assert drawn(plot.layers(checkpoint)).get_legend().get_texts()[0].get_text() == "_$\\unknown{$\\x1b"


@pytest.mark.parametrize("size", [256, 1024])
@pytest.mark.parametrize("at", [(137, 42), (1023, 0)])
def test_one_nan_is_plain_to_see(size, at):
    array = np.random.default_rng(0).normal(size=(1024, 1024)).astype(np.float32)
    array[at] = np.nan
    ax = ckptio.plot.heatmap(array, size=size)
    ax.figure.canvas.draw()
    red, green, blue, _ = np.asarray(ax.figure.canvas.buffer_rgba()).astype(int).transpose(2, 0, 1)
    rows, columns = np.nonzero((green > red + 60) & (green > blue + 60))
    assert len(rows) > 50
    assert columns.mean() == pytest.approx(ax.transData.transform(at[::-1])[0], abs=3)
    assert f"one NaN at {list(at)}" in ax.get_title()


def test_the_matrices_come_before_norms_and_biases():
    parts = [
        f"{module}{n}.{kind}"
        for n in "abcdefgh"
        for module in ("norm_", "fc_")
        for kind in ("bias", "weight")
    ]
    names = [f"h.{layer}.{part}" for layer in range(2) for part in parts]
    stats = {"name": names, "std": [0.01 if "fc_" in name and "weight" in name else 1.0 for name in names]}
    labels = [text.get_text() for text in ckptio.plot.layers(stats).get_legend().get_texts()]
    assert labels[:16] == [f"{module}{n}.weight" for module in ("fc_", "norm_") for n in "abcdefgh"]


def test_zero_is_dark_in_a_dark_style():
    with plt.style.context("dark_background"):
        (image,) = ckptio.plot.heatmap(np.array([[-1.0, 0, 1]])).images
    assert max(image.to_rgba(0.0)[:3]) < 0.2


def greens(ax):
    """The places of the green cells, and of the green dots."""
    whole = [
        at for image in ax.images[1:] for at in np.argwhere(~np.ma.getmaskarray(image.get_array())).tolist()
    ]
    dots = [each for each in ax.collections if len(each.get_facecolors())]
    return whole, [[y, x] for each in dots for x, y in each.get_offsets().tolist()]


def spoiled_model():
    tensors = {f"h.{n}.w": np.arange(4.0) + n for n in range(12)}
    destroyed = {"h.2.w": np.full(4, np.nan), "h.10.w": np.array([np.inf, 1, 2, 3]), "h.11.w": np.zeros(4)}
    return ckptio.Checkpoint(tensors), ckptio.Checkpoint(tensors | destroyed)


@pytest.mark.parametrize("log", [False, True])
def test_a_destroyed_tensor_is_marked_and_never_drawn_as_zero(log):
    sound, spoiled = spoiled_model()
    for table in (changes := ckptio.diff(sound, spoiled), changes.to_pandas()):
        ax = drawn(plot.diff(table, log=log))
        assert np.isnan(cells(ax)[0]).nonzero()[0].tolist() == [2]
        assert greens(ax) == ([[0, 2]], [[0, 10]])
        assert ax.get_title().endswith("in h.2.w and 1 more")
        assert ax.images[0].to_rgba(0.0)[3] == 1  # An unchanged tensor has a colour, though no logarithm.
    ax = drawn(plot.layers(spoiled, log=log))
    assert np.isnan(ax.lines[0].get_ydata()).nonzero()[0].tolist() == [2]
    assert sorted(band.get_center()[0] for band in ax.patches) == [2, 10]
    assert ax.get_yscale() == ("symlog" if log else "linear")


def test_a_model_that_is_all_nan_is_all_green():
    sound, _ = spoiled_model()
    destroyed = ckptio.Checkpoint({name: np.full(4, np.nan) for name in sound})
    for log in (False, True):
        assert len(greens(drawn(plot.diff(ckptio.diff(sound, destroyed), log=log)))[0]) == 12
        assert len(drawn(plot.layers(destroyed.stats().to_pandas(), log=log)).patches) == 12


def test_a_spoiled_part_is_never_among_those_left_out():
    names = [f"h.{layer}.{'ab'[part % 2] * (part + 1)}" for part in range(60) for layer in range(2)]
    table = {"name": names, "std": [None, *range(119)]}
    assert drawn(plot.diff(table, "std")).get_yticklabels()[0].get_text() == "a"
    assert plot.layers(table).get_legend().get_texts()[0].get_text() == "a"


def diverged_run(layers, parts):
    names = sorted(
        f"model.layers.{layer}.part{part}.w" for layer in range(layers) for part in "abcdefghij"[:parts]
    )
    random, rows = np.random.default_rng(0), []
    for name in names:
        values = 10 ** random.uniform(-7, -6) * random.uniform(0.8, 1.2, 50)
        values[:2] /= 1e5 if ".5.part" in name else 1  # These merely catch up.
        values[30:] *= 100 if name == "model.layers.17.partb.w" else 1
        values[40:] *= 1e4 if name == "model.layers.3.parta.w" else 20
        values[47 - ("layers.21." in name) :] = np.nan
        rows += [{"step": 20 * at, "name": name, "max": value} for at, value in enumerate(values)]
    return pa.Table.from_pylist(sorted(rows, key=lambda row: -row["step"]))


@pytest.mark.parametrize(("layers", "parts", "fold"), [(25, 2, 1), (30, 10, 1), (100, 10, 3)])
def test_a_series_shows_where_a_run_diverged(layers, parts, fold):
    ax = drawn(plot.series(diverged_run(layers, parts), "max", log=True))
    first, largest, green = ax.get_title().splitlines()[-3:]
    assert re.fullmatch(r"first tenfold rise: .* at step 600 in model.layers.17.partb.w", first)
    assert re.fullmatch(r"largest rise: .* at step 800 in model.layers.3.parta.w", largest)
    assert "first at step 920 in model.layers.21." in green
    assert cells(ax).shape == (-(-layers * parts // fold), 50)
    rings = {tuple(each.get_offsets()[0]) for each in ax.collections}
    assert {(x, int(y * fold + fold - 1) // parts) for x, y in rings} >= {(30, 17), (40, 3), (46, 21)}
    boxes = [text.get_window_extent() for text in ax.get_yticklabels()]
    assert not any(one.padded(-1).overlaps(other.padded(-1)) for one, other in pairwise(boxes))
    numbers = [int(text.get_text().split(".")[0]) for text in ax.get_yticklabels()]
    assert numbers == sorted(numbers)
    assert len(set(numbers)) >= 25


def test_odd_series():
    table = {"step": [1, 2, 1], "name": ["a", "a", "b"], "min": [-2.0, 0.0, None]}
    ax = drawn(plot.series(table, "min", log=True, label="$run"))
    np.testing.assert_array_equal(cells(ax), [[-2, 0], [np.nan, np.nan]])
    assert greens(ax)[0] == [[1, 0]]
    assert ax.get_title().startswith("$run: min by step")
    drawn(plot.series({"step": [1], "name": ["a"], "max": [0]}, log=True))
    with pytest.raises(ValueError, match="twice at step 1"):
        plot.series(table | {"name": ["a"] * 3}, "min")
    with pytest.raises(ValueError, match="'step'"):
        plot.series(model().stats())
    with pytest.raises(ValueError, match="several steps"):
        plot.layers(table, "min")


def test_a_heat_map_of_largest_magnitudes():
    array = np.random.default_rng(0).standard_normal((100, 60))
    array[37, 11], array[0, 0] = -90, np.nan
    ax = drawn(plot.heatmap(array, size=10, reduce="absmax", log=True, label="mine", memory="32KiB"))
    np.testing.assert_array_equal(cells(ax), abs(array).reshape(10, 10, 10, 6).max(axis=(1, 3)))
    assert (type(ax.images[0].norm).__name__, ax.images[0].norm.vmax) == ("LogNorm", 90)
    assert ax.get_title().startswith("mine\n")
    with pytest.raises(ValueError, match="'rms' or 'absmax'"):
        plot.heatmap(array, reduce="max")


@pytest.mark.parametrize("values", [[0, 0], [0, 1], [-1, 1], [-2, -1], [3, 3], [1e-45, 0], [np.nan] * 2])
def test_any_values_have_a_logarithmic_scale(values):
    table = {"name": ["h.0.w", "h.1.w"], "std": values, "step": [1, 1], "differing": [1, 1]}
    for ax in plot.heatmap(np.array(values), log=True), plot.diff(table, "std", log=True):
        finite = np.array(values, float)[np.isfinite(values)]
        assert not np.ma.is_masked(drawn(ax).images[0].norm(finite))
    drawn(plot.layers(table, log=True))


def test_labels_tell_apart_what_shares_the_axes():
    ax = plot.histogram(np.arange(9.0), label="_base")
    plot.histogram(np.array([1, np.nan]), label="tuned", ax=ax)
    assert [text.get_text() for text in drawn(ax).get_legend().get_texts()] == [
        "_base",
        "tuned (1 NaN or infinite, not shown)",
    ]
    ax = plot.layers(model(2.0), label="tuned", ax=plot.layers(model(), label="base"))
    assert [text.get_text() for text in ax.get_legend().get_texts()][1:3] == ["base: up", "tuned: q"]
    assert len({line.get_color() for line in ax.lines}) == 4
