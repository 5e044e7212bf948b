"""The Parquet and Arrow files that ckptio writes, read by ckptio, pyarrow, DuckDB and Polars."""

import json
from pathlib import Path

import duckdb
import ml_dtypes
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import ckptio
from ckptio._core.dtypes import DTYPES
from seeds.parquet import ARRAYS, chunk_table
from support.values import assert_same

MIB = 1 << 20
METADATA = {"step": 3, "rate": 1e-5, "nested": {"list": [1, "é", None, True]}}

pytestmark = pytest.mark.parametrize("to", ["parquet", "arrow"])


def read_table(path):
    return pq.read_table(path) if path.suffix == ".parquet" else pa.feather.read_table(path)


def write(path, arrays=ARRAYS, **options):
    ckptio.convert(ckptio.Checkpoint(arrays, metadata=METADATA), path, fsync=False, **options)
    return path


@pytest.fixture(scope="module")
def large():
    values = np.random.default_rng(0).integers(0, 1 << 31, 5 * MIB, dtype="int32")
    return {"before": values[:9], "matrix": values[:5_000_000].reshape(5000, 1000), "after": values[9:20]}


def test_other_tools_read_the_rows(tmp_path, to):
    path = write(tmp_path / f"m.{to}")
    rows = chunk_table(step=100).to_pylist()
    table = read_table(path)
    table.validate(full=True)
    assert table.to_pylist() == rows
    assert table.schema.equals(ckptio.Checkpoint(ARRAYS).batches().schema)
    assert json.loads(table.schema.metadata[b"ckptio.metadata"])["values"] == METADATA
    assert (pl.read_parquet if to == "parquet" else pl.read_ipc)(path).to_dicts() == rows
    relation = duckdb.read_parquet(str(path)) if to == "parquet" else duckdb.from_arrow(table)
    assert relation.fetchall() == [tuple(row.values()) for row in rows]


def test_every_dtype_survives(tmp_path, to):
    random = np.random.default_rng(0)
    rows = [
        {
            "name": f"{dtype}é",
            "dtype": str(dtype),
            "shape": [3, 2 * dtype.block],
            "offset": 0,
            "count": 6 * dtype.block,
            "data": random.bytes(6 * dtype.unit_bytes),
        }
        for dtype in DTYPES.values()
    ]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "source.parquet")
    ckptio.convert(tmp_path / "source.parquet", tmp_path / f"m.{to}")
    assert read_table(tmp_path / f"m.{to}").to_pylist() == rows
    with ckptio.open(tmp_path / f"m.{to}") as checkpoint:
        assert checkpoint.stored.batches().read_all().to_pylist() == rows


def test_listing_reads_the_footer_and_a_slice_only_its_bytes(tmp_path, to, large):
    with ckptio.open(write(tmp_path / f"m.{to}", large)) as checkpoint:
        assert (checkpoint.format, checkpoint.metadata, list(checkpoint)) == (to, METADATA, list(large))
        assert checkpoint.traffic.requests == 2  # The head, which shows the format, and the tail.
        listing = checkpoint.traffic.bytes
        assert np.array_equal(checkpoint["matrix"][2090:2100].to_numpy(), large["matrix"][2090:2100])
        assert checkpoint.traffic.bytes - listing < 50_000
        assert np.array_equal(checkpoint["matrix"][::-7, 3:5].T.to_numpy(), large["matrix"][::-7, 3:5].T)
        for name, values in checkpoint.to_numpy().items():
            assert np.array_equal(values, large[name])


def test_the_memory_budget_does_not_show_in_the_file(tmp_path, to, large):
    source = write(tmp_path / "source.safetensors", large)
    ckptio.convert(source, tmp_path / f"roomy.{to}", fsync=False)
    ckptio.convert(source, tmp_path / f"tight.{to}", fsync=False, memory="17MB")
    assert (tmp_path / f"roomy.{to}").read_bytes() == (tmp_path / f"tight.{to}").read_bytes()
    # Files already written depend on these cuts: whole rows, in at most 8 MiB.
    counts = read_table(tmp_path / f"tight.{to}")["count"].to_pylist()
    assert counts == [9, 2_097_000, 2_097_000, 806_000, 11]


def test_thousands_of_small_tensors(tmp_path, to):
    arrays = {f"layer.{number}": np.full(number % 3, number, "int16") for number in range(5000)}
    with ckptio.open(write(tmp_path / f"m.{to}", arrays)) as checkpoint:
        assert checkpoint.traffic.requests <= 3
        assert checkpoint.batches().read_all().to_pylist() == chunk_table(arrays).to_pylist()


def test_shards_make_a_dataset_and_a_checkpoint(tmp_path, to):
    import pyarrow.dataset

    folder = write(tmp_path / "out", to=to, max_shard_size=100)
    shards = sorted(folder.glob(f"*.{to}"))
    assert len(shards) == 2
    table = pyarrow.dataset.dataset(shards, format=to).to_table()
    assert table.to_pylist() == chunk_table(step=100).to_pylist()
    with ckptio.open(folder) as checkpoint:
        assert checkpoint.metadata == METADATA
        assert checkpoint.batches().read_all().to_pylist() == table.to_pylist()


def test_a_stream_that_fails_leaves_no_file(tmp_path, to):
    checkpoint = ckptio.Checkpoint(ARRAYS)

    def batches():
        yield from checkpoint.select("weight").batches()
        raise RuntimeError("the producer failed")

    with pytest.raises(RuntimeError, match="producer"):
        ckptio.write(batches(), tmp_path / f"m.{to}", catalog=checkpoint.table())
    assert not (tmp_path / f"m.{to}").exists()


def test_a_damaged_catalog_is_not_believed(tmp_path, to):
    path = write(tmp_path / f"m.{to}")
    data = path.read_bytes()
    assert b'"float32",[2,3,4]' in data
    path.write_bytes(data.replace(b'"float32",[2,3,4]', b'"float32",[4,3,2]'))
    with ckptio.open(path) as checkpoint:
        assert np.array_equal(checkpoint["weight"].to_numpy(), ARRAYS["weight"])


@pytest.mark.parametrize("shape", [b"[2,3,3]", b"[9,9,9]", b"[99999]"])
def test_a_sealed_catalog_is_still_checked(tmp_path, to, monkeypatch, shape):
    from ckptio._formats.tabular import footer

    honest = footer.catalog
    twice = b'["weight","float32",' + shape + b'],["weight"'
    monkeypatch.setattr(footer, "catalog", lambda entries: honest(entries).replace(b'["weight"', twice))
    with pytest.raises(ckptio.FormatError, match=r"does not match the data|disagree"):
        ckptio.open(write(tmp_path / f"m.{to}"))


def test_a_cut_file_is_explained(tmp_path, to):
    path = write(tmp_path / f"m.{to}")
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ckptio.FormatError, match="cut short"):
        ckptio.open(path)


@pytest.mark.parametrize("setting", ["max_header_bytes", "max_file_tensors", "max_rank", "max_name_bytes"])
def test_limits_apply(tmp_path, to, setting):
    with pytest.raises(ckptio.LimitError, match=setting):
        ckptio.open(write(tmp_path / f"m.{to}"), limits=ckptio.Limits(**{setting: 2}))


def test_files_of_version_1_still_open_from_their_footer(to, monkeypatch):
    """Never write these files again: they stand for the ones that users keep."""
    from ckptio._formats.tabular import footer

    sealed, read_sealed = [], footer.read_sealed
    monkeypatch.setattr(footer, "read_sealed", lambda *args: sealed.append(read_sealed(*args)) or sealed[-1])
    checkpoint = ckptio.open(Path(__file__).parent / f"version1/model.{to}")
    expected = {
        "weight": np.arange(24, dtype="f4").reshape(2, 3, 4),
        "é": np.arange(5).astype(ml_dtypes.bfloat16),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), "i8"),
    }
    assert_same(checkpoint, expected)
    assert checkpoint.metadata == {"step": 3, "args": {"rate": 0.5}}
    assert list(sealed[0]) == list(expected)


def test_a_later_version_is_refused(tmp_path, to):
    table = chunk_table().replace_schema_metadata({"ckptio.version": "2"})
    (pq.write_table if to == "parquet" else pa.feather.write_feather)(table, tmp_path / f"m.{to}")
    with pytest.raises(ckptio.UnsupportedError, match=r"version '2'.*Upgrade ckptio"):
        ckptio.open(tmp_path / f"m.{to}")
