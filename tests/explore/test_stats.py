"""stats(), against numpy in float64."""

import gc
import json
import threading
import tracemalloc

import gguf
import numpy as np
import pyarrow as pa
import pytest
import xxhash
from safetensors.numpy import save_file

import ckptio
from seeds.gguf import save
from support.dtypes import EVERY_DTYPE, random_array, wide


def by_name(table):
    return {row["name"]: row for row in table.to_pylist()}


def assert_matches(row, array):
    values = wide(array)
    finite = values[np.isfinite(values)]
    finite = abs(finite) if finite.dtype.kind == "c" else finite
    nans = np.isnan(values).sum()
    counts = values.size, (values == 0).sum(), nans, values.size - finite.size - nans
    assert (row["count"], row["zeros"], row["nans"], row["infs"]) == counts
    l2 = np.sqrt((finite**2).sum()) if finite.size or not values.size else None
    assert row["l2"] == (l2 and pytest.approx(l2, rel=1e-11, abs=0))
    assert row["absmax"] == (abs(finite).max() if finite.size else None)
    if finite.size:
        assert (row["min"], row["max"]) == (finite.min(), finite.max())
        assert row["mean"] == pytest.approx(finite.mean(), rel=1e-11, abs=1e-13 * abs(finite).max())
        assert row["std"] == pytest.approx(finite.std(), rel=1e-9, abs=0)
    else:
        assert [row[key] for key in ("min", "max", "mean", "std")] == [None] * 4


@pytest.mark.parametrize("memory", ["64KiB", "512MiB"])
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_every_dtype_and_shape(dtype, memory):
    arrays = {
        str(shape): random_array(dtype, shape) for shape in [(), (0,), (7,), (3, 0, 2), (150, 211), (1,)]
    }
    rows = by_name(ckptio.Checkpoint(arrays).stats(memory=memory))
    assert list(rows) == list(arrays)
    for name, array in arrays.items():
        assert_matches(rows[name], array)
        assert rows[name]["hash"] == xxhash.xxh3_128_hexdigest(array.tobytes())
        assert (rows[name]["dtype"], rows[name]["sampled"]) == (dtype, False)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_that_defeat_naive_sums(dtype):
    noise = np.random.default_rng(0).standard_normal(300_000)
    arrays = {
        "far from zero": 1e6 + noise,
        "near one": 1 + noise / 30,
        "huge": noise * 5e37,
        "denormal": noise * 1e-42,
        "constant": np.full(300_000, 0.375),
        "steps": np.repeat([1.0, 2.0, 0.0], 140_000),
        "only nan": np.full(9, np.nan),
        "finite at the end": np.r_[np.full(200_000, np.inf), 2.0],
    }
    arrays = {name: array.astype(dtype) for name, array in arrays.items()}
    for name, row in by_name(ckptio.Checkpoint(arrays).stats()).items():
        assert_matches(row, arrays[name])


def test_quantised_types_are_decoded_or_only_hashed(tmp_path):
    Type = gguf.GGMLQuantizationType
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    blocks = {kind: gguf.quantize(values, kind) for kind in (Type.Q4_0, Type.Q8_0)}
    opaque = random_array("uint8", (4, 66))
    writer = gguf.GGUFWriter(tmp_path / "q.gguf", "test")
    for kind, data in (blocks | {Type.IQ2_XXS: opaque}).items():
        writer.add_tensor(kind.name, data, raw_dtype=kind)
    save(writer)
    checkpoint = ckptio.open(tmp_path / "q.gguf")
    rows = by_name(checkpoint.stats(memory="32KiB"))
    for kind, data in blocks.items():
        assert_matches(rows[kind.name], gguf.dequantize(data, kind))
        assert rows[kind.name]["hash"] == xxhash.xxh3_128_hexdigest(data)
    assert rows["IQ2_XXS"]["hash"] == xxhash.xxh3_128_hexdigest(opaque)
    assert [rows["IQ2_XXS"][key] for key in ("mean", "l2", "nans")] == [None] * 3
    assert by_name(checkpoint.stats(sample="4KiB"))["Q4_0"]["std"] == pytest.approx(1, abs=0.05)


def test_types_that_only_torch_has(tmp_path):
    import torch

    halves = random_array("float16", (50, 2))
    packed = np.arange(256, dtype=np.uint8)
    tensors = {
        "complex32": torch.from_numpy(halves).view(torch.complex32),
        "float4": torch.from_numpy(packed).view(torch.float4_e2m1fn_x2),
    }
    torch.save(tensors, tmp_path / "t.pt")
    checkpoint = ckptio.open(tmp_path / "t.pt")
    rows = by_name(checkpoint.stats())
    assert_matches(rows["complex32"], wide(halves).view(np.complex128))
    assert_matches(rows["float4"], np.outer([0, 0.5, 1, 1.5, 2, 3, 4, 6], [1, -1] * 32))
    assert ckptio.diff(checkpoint, checkpoint)["status"].to_pylist() == ["equal"] * 2


def test_the_hash_is_of_the_values_whatever_their_layout(tmp_path):
    array = random_array("float32", (90, 70))
    np.savez_compressed(tmp_path / "f.npz", fortran=np.asfortranarray(array), big=array.astype(">f4"))
    hashes = ckptio.open(tmp_path / "f.npz").stats(memory="16KiB")["hash"].to_pylist()
    assert hashes == [xxhash.xxh3_128_hexdigest(array)] * 2


def test_one_pass_reads_tied_tensors_once(tmp_path, web):
    array = random_array("float32", (1000, 300))
    save_file({"w": array}, tmp_path / "m.safetensors")
    opened = ckptio.open(web.url("m.safetensors"))
    before, seen = opened.traffic.bytes, []
    tied = ckptio.Checkpoint({"a": opened["w"], "b": opened["w"]})
    a, b = tied.stats(memory="1MiB", progress=lambda *state: seen.append(state)).to_pylist()
    assert a | {"name": "b", "part": "b"} == b
    assert opened.traffic.bytes - before == array.nbytes
    assert seen == sorted(seen)
    assert (seen[0], seen[-1]) == ((0, array.nbytes), (array.nbytes, array.nbytes))


@pytest.mark.parametrize("order", "CF")
def test_a_sample_is_cheap_spread_out_and_marked(tmp_path, web, order):
    random = np.random.default_rng(0)
    ramp = np.linspace(0, 1, 4_000_000, dtype=np.float32).reshape(2000, 2000)
    ramp[random.random(ramp.shape) < 0.1] = np.nan
    np.savez(tmp_path / "m.npz", ramp=np.asarray(ramp, order=order), small=ramp[0])
    checkpoint = ckptio.open(web.url("m.npz"))
    rows = by_name(checkpoint.stats(sample="128KiB"))
    assert checkpoint.traffic.bytes < 1e6
    assert (rows["ramp"]["sampled"], rows["ramp"]["hash"]) == (True, None)
    assert rows["ramp"]["mean"] == pytest.approx(0.5, rel=0.02)
    assert rows["ramp"]["nans"] == pytest.approx(400_000, rel=0.05)
    assert rows["ramp"]["l2"] == pytest.approx(np.sqrt(np.nansum(wide(ramp) ** 2)), rel=0.02)
    assert not rows["small"]["sampled"]
    assert_matches(rows["small"], ramp[0])


def test_a_sample_shorter_than_a_row_sees_every_column():
    columns = np.tile(np.arange(1024, dtype=np.float32), (64, 1))
    (row,) = ckptio.Checkpoint({"w": columns}).stats(sample=4096).to_pylist()
    assert (row["min"], row["max"], row["mean"]) == (0, 1023, 511.5)


def test_memory_stays_within_the_budget(tmp_path):
    budget = 8 << 20
    for name in "ab":
        save_file({"w": random_array("float16", (4096, 2048), ord(name))}, tmp_path / f"{name}.safetensors")
    a, b = (ckptio.open(tmp_path / f"{name}.safetensors") for name in "ab")
    for operation in (a.stats, lambda **options: ckptio.diff(a, b, **options)):
        operation(memory=budget)  # for its imports
        gc.collect()
        idle, held = pa.total_allocated_bytes(), []
        tracemalloc.start()
        try:
            operation(memory=budget, progress=lambda *_, held=held: held.append(pa.total_allocated_bytes()))
            scratch = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert 0 < max(held) - idle < budget - scratch


def test_an_interruption_leaves_no_thread():
    def interrupt(done, total):
        if done:
            raise KeyboardInterrupt

    before = set(threading.enumerate())
    checkpoint = ckptio.Checkpoint({"w": np.ones(1_000_000)})
    with pytest.raises(KeyboardInterrupt):
        checkpoint.stats(memory="1MiB", progress=interrupt)
    with pytest.raises(KeyboardInterrupt):
        ckptio.diff(checkpoint, checkpoint, memory="1MiB", progress=interrupt)
    assert set(threading.enumerate()) <= before


def test_no_tensors_and_bad_sizes():
    assert ckptio.Checkpoint({}).stats().num_rows == 0
    with pytest.raises(ValueError, match="not a size"):
        ckptio.Checkpoint({}).stats(sample="some")


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_files_from_the_wild(corpus):
    for name in json.loads((corpus / "expected.json").read_text()):
        with ckptio.open(corpus / name) as checkpoint:
            arrays = checkpoint.dequantize().to_numpy()
            exact, estimated = by_name(checkpoint.stats()), by_name(checkpoint.stats(sample=100))
            for key, array in arrays.items():
                assert_matches(exact[key], array)
                if estimated[key]["min"] is not None:
                    assert exact[key]["min"] <= estimated[key]["min"] <= exact[key]["max"]
            assert not any(ckptio.diff(checkpoint, arrays, memory="1MiB")["differing"].to_pylist())
            assert f"tensors {len(arrays):,}" in str(checkpoint)
