"""Q8_0 has the bytes that the gguf package gives."""

import gguf
import ml_dtypes
import numpy as np
import pytest

import ckptio

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

Q8_0 = gguf.GGMLQuantizationType.Q8_0


def expected(values):
    with np.errstate(all="ignore"):
        return gguf.quantize(values.astype("f4"), Q8_0)


def written(folder, tensors, **options):
    ckptio.convert(ckptio.Checkpoint(tensors), folder / "out.gguf", quantize="q8_0", **options)
    return {each.name: each.data for each in gguf.GGUFReader(folder / "out.gguf").tensors}


def awkward():
    """Zeros, exact halves and their neighbours, and blocks of every size down to the subnormal."""
    random = np.random.default_rng(0)
    halves = np.resize(np.arange(-126.5, 127, dtype="f4"), (16, 31))
    near = [np.nextafter(halves, np.float32(way)) for way in (-200, 200)]
    with_unit_scale = np.pad(np.vstack([halves, *near]), ((0, 0), (0, 1)), constant_values=-127)
    scaled = random.normal(size=(8000, 32)) * 2.0 ** random.uniform(-150, 13, (8000, 1))
    blocks = [np.zeros((2, 32)), -np.zeros((2, 32)), np.eye(32), with_unit_scale, scaled]
    return np.vstack([*blocks, random.normal(size=(9000, 32))]).reshape(-1, 128)


@pytest.mark.parametrize("dtype", ["f4", "f2", "f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("memory", ["512MiB", "100kB"])
def test_the_bytes_are_the_gguf_packages(tmp_path, dtype, memory):
    values = awkward().astype(dtype)
    tensors = {"w": values, "turned": values[:4096].T, "stack": values[-6:].reshape(2, 3, 128)}
    for name, blocks in written(tmp_path, tensors, memory=memory).items():
        assert np.array_equal(blocks, expected(tensors[name])), name


def test_a_slice_of_lazy_blocks_has_their_values():
    values = np.random.default_rng(0).normal(size=(8, 128)).astype("f4")
    lazy, dense = (
        ckptio.Checkpoint({"w": values}).quantize("Q8_0")["w"],
        gguf.dequantize(expected(values), Q8_0),
    )
    for index in np.s_[:], np.s_[1:7:2, 32:96], np.s_[::-1, 5:40], np.s_[[4, 0, 1]], np.s_[3]:
        assert np.array_equal(lazy[index].to_numpy(), dense[index])


def test_what_is_spared(tmp_path):
    tensors = {name: np.ones((2, 32), "f2") for name in ("w", "kept", "blk.0.ffn_gate_inp.weight")}
    tensors |= {"odd": np.ones((32, 33), "f2"), "vector": np.ones(32, "f4"), "ids": np.ones((2, 32), "i4")}
    report = ckptio.convert(ckptio.Checkpoint(tensors), tmp_path / "out.gguf", quantize="q8_0", keep="kept")
    stored = ckptio.open(tmp_path / "out.gguf").stored
    assert [name for name, each in stored.items() if each.dtype != tensors[name].dtype] == ["w"]
    assert [note.subjects for note in report.notes if note.code == "quantize-spares"] == [("odd",)]


@pytest.mark.parametrize(
    ("value", "error", "match"),
    [
        (np.nan, ckptio.UnsupportedError, "'w'.*NaN"),
        (-np.inf, ckptio.UnsupportedError, "'w'.*infinity"),
        (1e7, ckptio.DoubtError, "cast-overflow"),
        (1e-9, ckptio.DoubtError, "all-zero"),
    ],
)
def test_values_that_blocks_cannot_hold_stop_the_conversion(tmp_path, value, error, match):
    tensors = {"w": np.full((2, 32), value, "f4"), "zero": np.zeros((2, 32), "f4")}
    with pytest.raises(error, match=match):
        written(tmp_path, tensors)
    assert not (tmp_path / "out.gguf").exists()
    if np.isfinite(value):
        assert np.array_equal(written(tmp_path, tensors, allow=match)["w"], expected(tensors["w"]))


@pytest.mark.parametrize(("scheme", "dest"), [("q8_0", "out"), ("int8", "out.gguf")])
def test_a_scheme_needs_its_own_format(tmp_path, scheme, dest):
    with pytest.raises(ckptio.PlanError, match="q8_0 is the one scheme of gguf"):
        ckptio.plan(ckptio.Checkpoint({"w": np.ones((2, 32))}), tmp_path / dest, quantize=scheme)
