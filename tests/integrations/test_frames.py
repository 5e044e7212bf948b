"""`to_polars` and `to_dask`: the right values, from no more bytes than they take."""

import pickle
import sys

import dask
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
import torch

import ckptio
from support.values import assert_same

RANDOM = np.random.default_rng(0)
MATRICES = {
    f"layers.{layer}.{module}.weight": RANDOM.standard_normal((512, 512), np.float32)
    for layer in range(3)
    for module in ("attention", "mlp")
}
ODD = {
    "scalar": np.array(3.5),
    "empty": np.zeros((0, 4), np.float32),
    "flags": np.arange(70) % 3 == 0,
    "cube": RANDOM.standard_normal((3, 7, 11)).astype(np.float16),
    "ids": np.arange(100),
}
IS_MLP = pl.col("name").str.contains("mlp")


@pytest.fixture(params=["http", pytest.param("s3", marks=pytest.mark.heavy)])
def remote(request, tmp_path):
    """Opens a file of `tmp_path` through a server."""
    if request.param == "http":
        web = request.getfixturevalue("web")
        return lambda name: ckptio.open(web.url(name))
    bucket = request.getfixturevalue("bucket")
    return lambda name: ckptio.open(bucket.upload(tmp_path / name, name), storage_options=bucket.s3.options)


@pytest.fixture
def ckpt(remote, tmp_path):
    ckptio.convert(ckptio.Checkpoint(MATRICES), tmp_path / "m.safetensors")
    return remote("m.safetensors")


def fetching(ckpt, job):
    before = ckpt.traffic.bytes
    return job(), ckpt.traffic.bytes - before


@pytest.mark.parametrize("engine", ["in-memory", "streaming"])
def test_a_filter_on_names_reads_only_the_matching_bytes(ckpt, engine):
    query = ckpt.to_polars(chunk_size="300KiB").filter(IS_MLP)
    frame, fetched = fetching(ckpt, lambda: query.collect(engine=engine))
    expected = b"".join(array.tobytes() for name, array in MATRICES.items() if "mlp" in name)
    assert b"".join(frame["data"]) == expected
    assert 0.9 * len(expected) <= fetched <= 1.05 * len(expected)


def test_a_query_without_the_data_reads_none(ckpt):
    frame, before = ckpt.to_polars(chunk_size="256KiB"), ckpt.traffic
    assert frame.select(pl.len()).collect().item() == 24
    assert frame.filter(IS_MLP).select(pl.col("count").sum()).collect().item() == 3 * 512 * 512
    assert frame.group_by("name").len().collect()["len"].to_list() == [4] * 6
    assert frame.filter(pl.col("name") == "absent").collect().shape == (0, 6)
    assert ckpt.traffic == before


def test_a_condition_on_the_data_does_not_hold_back_one_on_the_names(ckpt):
    query = ckpt.to_polars(values="float32").filter(IS_MLP & (pl.col("values").list.first() > 0))
    frame, fetched = fetching(ckpt, query.select("name").collect)
    assert frame["name"].to_list() == [n for n, a in MATRICES.items() if "mlp" in n and a[0, 0] > 0]
    assert fetched <= 1.05 * ckpt.select("*mlp*").nbytes


def test_the_first_rows_cost_only_their_bytes(ckpt):
    frame, fetched = fetching(ckpt, ckpt.to_polars().head(2).collect)
    assert (len(frame), fetched <= 2 << 20) == (2, True)


QUERIES = [
    lambda frame: frame,
    lambda frame: frame.head(0),
    lambda frame: frame.head(9).filter(pl.col("name") != "flags"),
    lambda frame: frame.filter(pl.col("name") != "flags").head(9),
    lambda frame: frame.slice(3, 4),
    lambda frame: frame.tail(2),
    lambda frame: frame.filter(pl.col("offset") % 3 == 1).select(pl.nth(-1), "name"),
    lambda frame: frame.filter((pl.col("name") == "ids") | (pl.nth(-1).hash() % 2 == 0)),
    lambda frame: frame.filter(pl.col("count") == pl.col("count").max()),
    lambda frame: frame.with_row_index().filter(pl.col("shape").list.len() == 3),
]


@pytest.mark.parametrize("values", [None, "float64"])
@pytest.mark.parametrize("size", [1, 50, 1 << 20])
def test_a_query_gives_what_it_would_on_the_whole_table(size, values):
    ckpt = ckptio.Checkpoint(ODD)
    ckpt = ckpt.replace({**ckpt, "turned": ckpt["cube"].T})
    frame = ckpt.to_polars(chunk_size=size, values=values)
    whole = pl.from_arrow(ckpt.batches(batch_size=size, values=values).read_all())
    for query in QUERIES:
        assert (
            query(frame).collect().equals(query(whole.lazy()).collect(optimizations=pl.QueryOptFlags.none()))
        )


@pytest.mark.parametrize("name", ["m.npz", "m.pt", "m.parquet"])
def test_a_frame_is_written_back(tmp_path, name):
    arrays = {key: ODD[key] for key in ("cube", "ids")} | {"w": MATRICES["layers.0.mlp.weight"]}
    ckptio.convert(ckptio.Checkpoint(arrays), tmp_path / name)
    ckpt = ckptio.open(tmp_path / name)
    ckptio.write(ckpt.to_polars(chunk_size="100kB"), tmp_path / "out.safetensors", catalog=ckpt)
    assert_same(ckptio.open(tmp_path / "out.safetensors").to_numpy(), arrays)
    with pytest.raises(ckptio.PlanError, match="once each"):
        lossy = ckpt.to_polars(chunk_size="100kB").filter(pl.col("name") != "cube")
        ckptio.write(lossy, tmp_path / "lossy.safetensors", catalog=ckpt)
    assert not (tmp_path / "lossy.safetensors").exists()


def test_a_quantised_weight_gives_its_values():
    ckpt = ckptio.Checkpoint({"layers.0.q_proj.weight": MATRICES["layers.0.mlp.weight"]}).quantize("int4")
    [(name, tensor)] = ckpt.items()
    rows = ckpt.to_polars(values="float32", chunk_size="100kB").collect()
    assert set(rows["name"]) == {name}
    assert np.array_equal(np.concatenate(rows["values"].to_list()), tensor.to_numpy().ravel())
    assert np.array_equal(tensor.to_dask(chunk_size="100kB").compute(), tensor.to_numpy())


def test_an_absurd_tensor_is_refused_before_its_chunks_are_listed(tmp_path):
    torch.save({"w": torch.zeros(1).expand(1 << 20, 1 << 18)}, tmp_path / "m.pt")
    ckpt = ckptio.open(tmp_path / "m.pt")
    for export in ckpt.to_polars, ckpt["w"].to_dask:
        with pytest.raises(ckptio.LimitError):
            export()


MATRIX = RANDOM.standard_normal((1024, 2048), np.float32)


def _as_table(path):
    batches = ckptio.Checkpoint({"w": MATRIX}).batches(batch_size="2MiB")
    with pa.ipc.new_file(path, batches.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as file:
        file.write_table(batches.read_all())


LAYOUTS = {
    "rows.safetensors": (lambda path: ckptio.convert(ckptio.Checkpoint({"w": MATRIX}), path), (8, 1)),
    "columns.pt": (lambda path: torch.save({"w": torch.from_numpy(MATRIX).T.contiguous().T}, path), (1, 8)),
    "deflated.npz": (lambda path: np.savez_compressed(path, w=MATRIX), (1, 1)),
    "compressed.arrow": (_as_table, (4, 1)),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_dask_follows_the_file(remote, tmp_path, name):
    save, blocks = LAYOUTS[name]
    save(tmp_path / name)
    ckpt = remote(name)
    array = ckpt["w"].to_dask(chunk_size="1MiB")
    values, fetched = fetching(ckpt, array.compute)
    assert (np.array_equal(values, MATRIX), array.numblocks) == (True, blocks)
    assert fetched <= 1.02 * min(MATRIX.nbytes, (tmp_path / name).stat().st_size)


def test_dask_reads_only_the_chunks_of_a_slice(ckpt):
    name = "layers.2.mlp.weight"
    rows, fetched = fetching(ckpt, ckpt[name].to_dask(chunk_size="256KiB")[100:110].compute)
    assert (np.array_equal(rows, MATRICES[name][100:110]), fetched) == (True, 256 << 10)


def test_dask_cuts_a_joined_tensor_where_it_was_joined(ckpt):
    joined = ckptio.concat([ckpt["layers.1.mlp.weight"], ckpt["layers.2.mlp.weight"]], axis=1)
    assert joined.to_dask(chunk_size="512KiB").chunks == ((256, 256), (512, 512))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float8_e4m3fn"])
def test_narrow_floats_are_summed_as_float32(dtype):
    array = ckptio.Checkpoint({"w": np.ones((100, 100))}).cast(dtype)["w"].to_dask(chunk_size="10kB")
    assert (array.dtype, array.sum().compute()) == (np.float32, 10_000)


@pytest.mark.parametrize("size", [1, 50, 1 << 20])
def test_dask_takes_any_shape_and_type(size):
    for tensor in ckptio.Checkpoint(ODD).values():
        for each in tensor, tensor.T:
            array = pickle.loads(pickle.dumps(each.to_dask(chunk_size=size)))
            assert np.array_equal(array.compute(scheduler="sync"), each.to_numpy())


def test_dask_tells_tensors_apart(ckpt):
    first, second = (ckpt[f"layers.{layer}.mlp.weight"] for layer in range(2))
    names = [each.to_dask().name for each in (first, first, second, first * 2)]
    assert (names[0] == names[1], len(set(names))) == (True, 3)
    assert dask.compute((first.to_dask() - second.to_dask())[0, 0])[0] == (first - second)[0, 0].item()


def test_a_missing_library_is_named(monkeypatch):
    # If it had been imported with Ray at hand, `to_ray` would start Ray here, outside any namespace.
    monkeypatch.delitem(sys.modules, "ckptio._integrations.ray_datasets", raising=False)
    ckpt = ckptio.Checkpoint(ODD)
    for module, export in [
        ("polars", ckpt.to_polars),
        ("dask.array", ckpt["ids"].to_dask),
        ("ray.data", ckpt.to_ray),
        ("transformers", lambda: ckptio.from_pretrained(ckpt)),
        ("torch.distributed.checkpoint", lambda: ckptio.StorageReader(ckpt)),
    ]:
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(ckptio.UnsupportedError, match=f"needs {module}: run pip install"):
            export()


def test_values_are_written_in_the_dtypes_of_a_cast_catalog(tmp_path):
    ckpt = ckptio.Checkpoint({"w": ODD["cube"], "ids": ODD["ids"]})
    frame = ckpt.to_polars(values="float32").with_columns(pl.col("values") * 3)
    ckptio.write(frame, tmp_path / "out.npz", catalog=ckpt.cast("float32"))
    expected = {"w": ODD["cube"].astype(np.float32) * 3, "ids": ODD["ids"] * 3}
    assert_same(dict(np.load(tmp_path / "out.npz")), expected)
    with pytest.raises(ckptio.PlanError, match="the catalog says float32"):
        ckptio.write(ckpt.to_polars(), tmp_path / "bytes.npz", catalog=ckpt.cast("float32"))
