"""DuckDB, Polars and pandas on the catalog and on the values."""

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from safetensors.numpy import save_file

import ckptio
from support.dtypes import random_array, wide


def test_the_catalog_is_queried_without_a_request(tmp_path, web):
    save_file(
        {"a": np.ones((500, 400), "f4"), "b": np.ones(3, "f4"), "c": np.ones(5, "i1")},
        tmp_path / "m.safetensors",
    )
    checkpoint = ckptio.open(web.url("m.safetensors"))
    web.log.clear()
    query = "SELECT dtype, sum(nbytes), max(len(shape)) FROM checkpoint GROUP BY ALL ORDER BY ALL"
    for _ in range(2):
        assert duckdb.sql(query).fetchall() == [("float32", 800_012, 2), ("int8", 5, 1)]
    assert pl.DataFrame(checkpoint.table())["nbytes"].sum() == checkpoint.nbytes
    assert checkpoint.table().to_pandas()["name"].tolist() == list(checkpoint)
    assert not web.log


def test_both_engines_compute_on_values():
    arrays = {
        "half": np.linspace(-1, 3, 6000).astype("f2").reshape(60, 100),
        "brain": random_array("uint8", (999,)).astype("bfloat16"),
        "mask": random_array("bool", (77,)),
        "step": np.array(5),
        "empty": np.ones((0, 3)),
    }
    checkpoint = ckptio.Checkpoint(arrays)
    expected = {name: pytest.approx(wide(array).sum(), rel=1e-5) for name, array in arrays.items()}
    batches = checkpoint.batches(values="float32", batch_size="4kB")
    assert batches.schema.field("values").type == pa.large_list(pa.float32())
    query = 'SELECT name, coalesce(sum(list_sum("values")), 0) FROM batches GROUP BY name'
    assert dict(duckdb.sql(query).fetchall()) == expected
    frame = pl.DataFrame(checkpoint.batches(values="float32", batch_size="4kB"))
    assert dict(frame.group_by("name").agg(pl.col("values").list.sum().sum()).rows()) == expected
    assert dict(frame.select("name", "dtype").rows()) == {name: a.dtype.name for name, a in arrays.items()}


def test_values_that_arrow_cannot_hold():
    checkpoint = ckptio.Checkpoint({"z": np.ones(2, np.complex64)})
    with pytest.raises(ValueError, match="float32"):
        checkpoint.batches(values="bfloat16")
    with pytest.raises(ckptio.UnsupportedError, match="'z'"):
        checkpoint.batches(values="float32")
