"""Lazy slices, transposes, reshapes and joins give what numpy gives, however they are read."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as shapes

import ckptio
from support.values import describe

DTYPES = ["uint8", "int16", "float32", "float64", "complex128"]
SHAPES = [(), (7,), (0, 3), (6, 8), (4, 1, 6), (2, 3, 4, 5), (40, 30)]


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The same arrays in memory, in a plain file, deflated, and as torch's strided views."""
    folder, random = tmp_path_factory.mktemp("layout"), np.random.default_rng(0)
    arrays = {
        f"{dtype}{shape}": np.asarray(random.integers(0, 200, shape), dtype)
        for dtype in DTYPES
        for shape in SHAPES
    }
    np.savez(folder / "plain.npz", **arrays)
    np.savez_compressed(folder / "deflated.npz", **{name: a.copy("F") for name, a in arrays.items()})
    torch.save(
        {n: torch.from_numpy(np.stack([a * 0, a], -1))[..., 1] for n, a in arrays.items()}, folder / "v.pt"
    )
    return arrays, [ckptio.Checkpoint(arrays), *map(ckptio.open, sorted(folder.iterdir()))]


def reshapings(size):
    divisors = [n for n in range(1, size + 1) if size % n == 0]
    if not divisors:
        return st.sampled_from([(0,), (2, 0), (0, 1, 5)])
    return st.sampled_from([(-1,), *((n, -1) for n in divisors), *((-1, 1, n) for n in divisors)])


def change(draw, tensor, array):
    kinds = ["index", "transpose", "reshape", "cast"] + (
        ["concat", "rows"] if 0 < array.size < 5000 and array.ndim else []
    )
    match draw(st.sampled_from(kinds)):
        case "index":
            key = draw(shapes.basic_indices(array.shape, allow_newaxis=True, max_dims=array.ndim + 1))
            return tensor[key], np.asarray(array[key])
        case "rows":
            rows = draw(st.lists(st.integers(-len(array), len(array) - 1), min_size=1, max_size=5))
            return tensor[rows], array[rows]
        case "transpose":
            axes = draw(st.permutations(range(array.ndim)))
            return tensor.transpose(axes), array.transpose(axes)
        case "reshape":
            shape = draw(reshapings(array.size))
            return tensor.reshape(shape), array.reshape(shape)
        case "cast":
            dtype = "complex128" if array.dtype.kind == "c" else draw(st.sampled_from(["float16", "int32"]))
            return tensor.cast(dtype), array.astype(dtype)
        case "concat":
            axis = draw(st.integers(-array.ndim, array.ndim - 1))
            other = (slice(None),) * (axis % array.ndim) + (draw(st.slices(array.shape[axis])),)
            return ckptio.concat([tensor[other], tensor], axis), np.concatenate([array[other], array], axis)


@settings(max_examples=800)
@given(data=st.data())
def test_random_chains_equal_numpy(sources, data):
    arrays, checkpoints = sources
    name = data.draw(st.sampled_from(sorted(arrays)))
    tensor, array = checkpoints[data.draw(st.integers(0, len(checkpoints) - 1))][name], arrays[name]
    for _ in range(data.draw(st.integers(1, 6))):
        tensor, array = change(data.draw, tensor, array)
    assert describe(tensor) == describe(array)
    size = max(data.draw(st.sampled_from([16, 100, 1000])), array.nbytes // 20)
    chunks = list(ckptio.Checkpoint({"t": tensor}).chunks(chunk_size=size, memory=8 * size))
    assert b"".join(chunk.data.to_pybytes() for chunk in chunks) == array.tobytes()
    assert max(chunk.data.size for chunk in chunks) <= size


@pytest.mark.parametrize("memory", ["1MiB", "512MiB"])
def test_a_large_fusion_converts_within_any_budget(tmp_path, web, memory):
    from safetensors.numpy import load_file, save_file

    random = np.random.default_rng(0)
    q, k = random.standard_normal((2, 1100, 900), np.float32)
    save_file({"q": q, "k": k}, tmp_path / "in.safetensors")
    for number, url in enumerate([tmp_path / "in.safetensors", web.url("in.safetensors")]):
        source = ckptio.open(url)
        fused = {"qk": ckptio.concat([source["q"].T, source["k"].T[::-1]], 1), "half": source["k"][:, 450:]}
        ckptio.convert(ckptio.Checkpoint(fused), tmp_path / f"{number}.safetensors", memory=memory)
        written = load_file(tmp_path / f"{number}.safetensors")
        assert np.array_equal(written["qk"], np.concatenate([q.T, k.T[::-1]], 1))
        assert np.array_equal(written["half"], k[:, 450:])


@pytest.mark.parametrize(
    ("wrong", "cause"),
    [
        (lambda t: t.reshape(5, -1), "cannot reshape"),
        (lambda t: t.transpose(0, 0), "not a permutation"),
        (lambda t: ckptio.concat([t, t.T]), "cannot join shapes"),
        (lambda t: ckptio.concat([t, t.cast("int8")]), "cast one of them"),
        (lambda t: ckptio.concat([t, t], 2), "no axis 2"),
        (lambda t: ckptio.concat([]), "at least one"),
    ],
)
def test_impossible_changes_name_the_cause(wrong, cause):
    with pytest.raises(ckptio.Error, match=cause):
        wrong(ckptio.Checkpoint({"t": np.zeros((2, 3))})["t"])
