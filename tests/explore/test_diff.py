"""diff(), against numpy in float64."""

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio
from seeds.gguf import save
from support.dtypes import EVERY_DTYPE, random_array, wide


def rows(a, b, **options):
    return {row["name"]: row for row in ckptio.diff(a, b, **options).to_pylist()}


def statuses(a, b, **options):
    return {name: row["status"] for name, row in rows(a, b, **options).items()}


def assert_matches(row, a, b):
    a, b = wide(a), wide(b)
    assert row["differing"] == (~((a == b) | (np.isnan(a) & np.isnan(b)))).sum()
    finite = np.isfinite(a) & np.isfinite(b)
    a, b = a[finite], b[finite]
    assert row["not_finite"] == row["differing"] - (a != b).sum()
    if finite.size and not finite.any():
        assert [row[key] for key in ("max_abs", "rel_l2", "cosine", "l2", "l2_a")] == [None] * 5
        return
    gap, a_norm, b_norm = (np.sqrt((abs(x) ** 2).sum()) for x in (a - b, a, b))
    assert row["max_abs"] == pytest.approx(abs(a - b).max(initial=0), rel=1e-12, abs=0)
    assert row["rel_l2"] == pytest.approx(gap and (gap / a_norm if a_norm else np.inf), rel=1e-10, abs=0)
    assert (row["l2"], row["l2_a"]) == pytest.approx((gap, a_norm), rel=1e-10, abs=0)
    cosine = (a.conj() * b).sum().real / a_norm / b_norm if a_norm and b_norm else None
    assert row["cosine"] == pytest.approx(cosine, abs=1e-11)


@pytest.mark.parametrize("memory", ["64KiB", "512MiB"])
@pytest.mark.parametrize("dtype", EVERY_DTYPE)
def test_every_dtype_and_shape(dtype, memory):
    a = {str(shape): random_array(dtype, shape) for shape in [(), (0,), (70,), (3, 0), (90, 111)]}
    b = {name: random_array(dtype, array.shape, seed=1) for name, array in reversed(a.items())}
    b["(90, 111)"][:80] = a["(90, 111)"][:80]
    for name, row in rows(a, b, memory=memory).items():
        assert_matches(row, a[name], b[name])
        assert row["status"] == ("changed" if row["differing"] else "equal")
    for name, row in rows(a, {name: array.copy() for name, array in a.items()}, memory=memory).items():
        assert_matches(row, a[name], a[name])
        assert row["status"] == "equal"


@pytest.mark.parametrize("other", ["bool", "int64", "bfloat16", "float8_e5m2", "float64", "complex128"])
def test_other_dtypes_are_cut_at_other_places_and_still_measured(other):
    shapes = [(5,), (33, 257), (2,), (3000,), (1, 7001)]
    a = {f"t{n}": random_array("float32", shape, n) for n, shape in enumerate(shapes)}
    b = {name: random_array(other, array.shape, 9) for name, array in reversed(a.items())}
    for left, right in [(a, b), (b, a)]:
        for name, row in rows(left, right, memory="100kB").items():
            assert_matches(row, left[name], right[name])
            assert row["status"] == "dtype"
            assert row["note"].startswith(f"{left[name].dtype} in a, {right[name].dtype} in b")


@pytest.mark.parametrize(
    ("dtype", "a", "b", "gap"),
    [
        ("int64", 2**62, 2**62 + 1, 1),
        ("uint64", 2**64 - 1, 2**64 - 4, 3),
        ("int64", -(2**63), 2**63 - 1, 2.0**64),
        ("uint8", 0, 255, 255),
        ("float32", -(2.0**127), 2.0**127, 2.0**128),
        ("float64", 0, 5e-324, 5e-324),
    ],
)
def test_no_difference_is_lost(dtype, a, b, gap):
    row = rows({"w": np.array([a], dtype)}, {"w": np.array([b], dtype)})["w"]
    assert (row["status"], row["max_abs"]) == ("changed", gap)
    assert row["rel_l2"] > 0


def test_tolerance_and_values_that_are_not_finite():
    a = {"close": [1, 2], "zero": [0.0], "nan": [np.nan, np.inf, 1], "broke": [1, 2], "sign": [np.inf]}
    b = {
        "close": [1, 2.25],
        "zero": [-0.0],
        "nan": [-np.nan, np.inf, 1],
        "broke": [1, np.nan],
        "sign": [-np.inf],
    }
    a, b = ({name: np.array(values, np.float32) for name, values in side.items()} for side in (a, b))
    expected = {"close": "changed", "zero": "equal", "nan": "equal", "broke": "changed", "sign": "changed"}
    assert statuses(a, b) == statuses(a, b, atol=0.24) == expected
    assert statuses(a, b, atol=0.25) == statuses(a, b, atol=np.inf) == expected | {"close": "equal"}
    assert rows(a, b)["broke"]["note"] == "NaN or infinity at 1 differing position"
    for atol in (-1, np.nan):
        with pytest.raises(ValueError, match="atol"):
            ckptio.diff(a, b, atol=atol)


def test_quantised_tensors(tmp_path):
    Type = gguf.GGMLQuantizationType
    values = np.random.default_rng(0).standard_normal((40, 256), np.float32)
    opaque = random_array("uint8", (4, 66))
    for side, kind, other in [("a", Type.Q4_0, opaque), ("b", Type.Q8_0, opaque[::-1].copy())]:
        writer = gguf.GGUFWriter(tmp_path / f"{side}.gguf", "test")
        writer.add_tensor("w", gguf.quantize(values, kind), raw_dtype=kind)
        writer.add_tensor("same", opaque, raw_dtype=Type.IQ2_XXS)
        writer.add_tensor("other", other, raw_dtype=Type.IQ2_XXS)
        save(writer)
    q4, q8 = (gguf.dequantize(gguf.quantize(values, kind), kind) for kind in (Type.Q4_0, Type.Q8_0))
    found = rows(tmp_path / "a.gguf", tmp_path / "b.gguf", memory="50kB")
    assert_matches(found["w"], q4, q8)
    assert [found[name]["status"] for name in ("w", "same", "other")] == ["changed", "equal", "changed"]
    assert "as bytes" in found["other"]["note"]
    found = rows({"w": values, "same": values[:4]}, tmp_path / "a.gguf")
    assert_matches(found["w"], values, q4)
    assert found["same"]["note"] == "float32 in a, IQ2_XXS in b; values not compared"


def test_across_formats_stores_and_orders(tmp_path, web, s3, bucket):
    arrays = {f"layers.{n}": random_array("float32", (60, 50), n) for n in range(12)}
    changed = arrays | {"layers.7": arrays["layers.7"] * 2}
    np.savez_compressed(tmp_path / "a.npz", **{n: np.asfortranarray(a) for n, a in reversed(arrays.items())})
    ckptio.convert(ckptio.Checkpoint(changed), bucket.url("b.parquet"), dest_options=s3.options)
    found = rows(
        web.url("a.npz"), ckptio.open(bucket.url("b.parquet"), storage_options=s3.options), memory="1MiB"
    )
    assert [name for name, row in found.items() if row["status"] != "equal"] == ["layers.7"]
    assert found["layers.7"]["rel_l2"] == pytest.approx(1)


def test_headers_alone_read_no_data(tmp_path, web):
    ones = np.ones((400, 400), np.float32)
    save_file({"same": ones, "shape": ones, "dtype": ones, "left": ones}, tmp_path / "a.safetensors")
    other = {"same": ones * 2, "shape": ones[:, 1:].copy(), "dtype": ones.astype("f2"), "right": ones}
    save_file(other, tmp_path / "b.safetensors")
    a, b = (ckptio.open(web.url(f"{side}.safetensors")) for side in "ab")
    web.log.clear()
    expected = {"same": "equal", "shape": "shape", "dtype": "dtype", "left": "only_a", "right": "only_b"}
    assert statuses(a, b, data=False) == expected
    assert rows(a, b, data=False)["same"]["note"] == "values not compared"
    assert not web.log
    before = a.traffic.bytes
    assert statuses(a, b) == expected | {"same": "changed"}
    assert a.traffic.bytes - before == 2 * ones.nbytes
    assert not a.closed


def test_missing_names_are_explained(tmp_path):
    import torch

    table = torch.arange(6.0)
    torch.save({"embed": table, "head": table, "own": table + 1, "meta": table.to("meta")}, tmp_path / "a.pt")
    tied = ckptio.open(tmp_path / "a.pt")
    for kept, dropped in [("embed", "head"), ("head", "embed")]:
        found = rows(tied, {kept: table.numpy(), "meta": table.numpy()})
        assert (found[dropped]["status"], found["own"]["note"]) == ("only_a", None)
        assert found[dropped]["note"] == f"tied to '{kept}' in a, which b has"
        assert found["meta"]["note"].startswith("skipped in a: ")
    found = statuses({"embed": table.numpy(), "head": -table.numpy()}, tied)
    assert found == {"embed": "equal", "head": "changed", "own": "only_b", "meta": "unread"}


@pytest.mark.parametrize("flags", [[], ["--header-only"], ["--cast", "float32"], ["--dequantize"]])
def test_what_cannot_be_read_is_not_equal(tmp_path, cli, flags):
    import torch

    torch.save({"w": torch.ones(2), "meta": torch.ones(2, device="meta")}, path := tmp_path / "a.pt")
    done = cli("diff", path, path, *flags)
    assert done.returncode == 1 and "1 equal, 1 unread" in done.stdout
    assert "skipped in a: " in done.stdout and "skipped in b: " in done.stdout


@pytest.mark.parametrize("rows", [4, 4000])
def test_a_model_is_read_once_for_a_diff_with_its_own_cast(tmp_path, rows):
    arrays = dict(zip("abc", np.random.default_rng(0).normal(size=(3, rows, 100)).astype(np.float32)))
    ckptio.convert(ckptio.Checkpoint(arrays), tmp_path / "m.safetensors")
    model = ckptio.open(tmp_path / "m.safetensors")
    before = model.traffic.bytes
    found = ckptio.diff(model, model.cast("float16"))
    assert model.traffic.bytes - before == model.nbytes
    assert found.equals(ckptio.diff(arrays, {name: each.astype(np.float16) for name, each in arrays.items()}))


def test_small_tensors_that_are_compared_together_get_the_rows_that_they_get_alone():
    a = np.random.default_rng(0).normal(size=(6, 100)).astype(np.float32)
    b = a.copy()
    b[1, 5], b[2], a[3, 7], a[4, 9], b[4, 9], a[5] = 9, 0, np.nan, np.inf, np.inf, 0
    a, b = dict(zip("uvwxyz", a)), dict(zip("uvwxyz", b))
    alone = [ckptio.diff({name: a[name]}, {name: b[name]}).to_pylist()[0] for name in a]
    assert ckptio.diff(a, b).to_pylist() == alone
    assert [row["differing"] for row in alone] == [0, 1, 100, 1, 0, 100]
