"""`ckptio.write` takes each chunk once, in order, or nothing looks finished."""

import numpy as np
import pyarrow as pa
import pytest

import ckptio
from support.values import assert_same, files_in, load_shards, random_arrays

ARRAYS = {
    "odd": np.arange(3, dtype=np.uint8),
    "empty": np.zeros((0, 4), np.float32),
    "scalar": np.array(2.5),
    **random_arrays(3),
}
SOURCE = ckptio.Checkpoint(ARRAYS)


@pytest.fixture(scope="module")
def chunks():
    return SOURCE.batches(batch_size=256).read_all()


@pytest.mark.parametrize("size", [600, "1GB"])
@pytest.mark.parametrize("to", ["safetensors", "torch", "npz", "parquet", "arrow"])
def test_chunks_are_written(tmp_path, to, size):
    ckptio.write(SOURCE.batches(batch_size=100), tmp_path, catalog=SOURCE.table(), to=to, max_shard_size=size)
    assert_same(load_shards(tmp_path) if to == "safetensors" else ckptio.open(tmp_path), ARRAYS)
    assert ckptio.verify(tmp_path, deep=True).ok


def test_any_arrow_stream_gives_the_same_bytes(tmp_path, chunks):
    import duckdb
    import polars

    streams = [chunks, iter(chunks.to_batches()), polars.from_arrow(chunks), duckdb.from_arrow(chunks)]
    for number, stream in enumerate(streams):
        ckptio.write(stream, tmp_path / f"{number}.safetensors", catalog=SOURCE, metadata={"by": "me"})
    assert len(set(files_in(tmp_path).values())) == 1
    assert ckptio.open(tmp_path / "3.safetensors").metadata["by"] == "me"


def test_chunks_are_written_to_s3(bucket, chunks):
    ckptio.write(
        chunks, bucket.url("out"), catalog=SOURCE, max_shard_size=600, dest_options=bucket.s3.options
    )
    assert_same(ckptio.open(bucket.url("out"), storage_options=bucket.s3.options), ARRAYS)


def _disorders(count):
    rows = list(range(count))
    for at in rows:
        yield rows[:at] + rows[at + 1 :]
        yield rows[: at + 1] + rows[at:]
        if at:
            yield [*rows[: at - 1], at, at - 1, *rows[at + 1 :]]


@pytest.mark.parametrize(("to", "size"), [("safetensors", 600), ("safetensors", "1GB"), ("torch", "1GB")])
def test_each_missing_repeated_or_misplaced_chunk_raises(tmp_path, chunks, to, size):
    options = {"catalog": SOURCE, "to": to, "max_shard_size": size, "fsync": False}
    for number, rows in enumerate(_disorders(len(chunks))):
        dest = tmp_path / str(number)
        with pytest.raises(ckptio.PlanError, match="chunk of"):
            ckptio.write(chunks.take(rows), dest, **options)
        with pytest.raises(ckptio.FormatError):
            ckptio.open(dest)
        assert not list(dest.rglob("*.ckptio-partial"))
    ckptio.write(chunks, dest, **options)
    assert_same(ckptio.open(dest), ARRAYS)


@pytest.mark.parametrize(
    "change",
    [
        {"dtype": "int32"},
        {"shape": [8, 16]},
        {"count": -1},
        {"data": b"short"},
        {"data": None},
        {"name": "other"},
    ],
    ids=str,
)
def test_a_chunk_that_disagrees_raises(tmp_path, chunks, change):
    *rows, last = chunks.to_pylist()
    with pytest.raises(ckptio.PlanError):
        ckptio.write(pa.Table.from_pylist([*rows, last | change], chunks.schema), tmp_path, catalog=SOURCE)
    assert not files_in(tmp_path)


def test_unusable_arguments_are_explained(tmp_path, chunks):
    catalog = SOURCE.table()
    nameless = catalog.set_column(0, "name", pa.nulls(len(catalog), pa.string()))
    for batches, table, cause in [
        (chunks.drop_columns("offset"), catalog, "'offset'"),
        (chunks.set_column(3, "offset", chunks["name"]), catalog, "chunk view"),
        (chunks, catalog.drop_columns("shape"), "'shape'"),
        (chunks, pa.concat_tables([catalog] * 2), "twice"),
        (chunks, nameless, "nulls"),
        (chunks, catalog[:0], "no tensors"),
    ]:
        with pytest.raises(ckptio.PlanError, match=cause):
            ckptio.write(batches, tmp_path, catalog=table)


def test_a_second_write_needs_overwrite_and_a_failed_one_keeps_the_old_file(tmp_path, chunks):
    ckptio.write(chunks, dest := tmp_path / "m.safetensors", catalog=SOURCE)
    with pytest.raises(ckptio.PlanError, match="overwrite"):
        ckptio.write(chunks, dest, catalog=SOURCE)
    with pytest.raises(ckptio.PlanError, match="end before"):
        ckptio.write(chunks[:-1], dest, catalog=SOURCE, overwrite=True)
    assert_same(ckptio.open(dest), ARRAYS)
    with pytest.raises(ckptio.PlanError, match="overwrite"):
        ckptio.write(chunks, dest, catalog=SOURCE)


def test_the_file_that_a_catalog_reads_is_protected(tmp_path):
    ckptio.convert(SOURCE, path := tmp_path / "m.safetensors")
    opened = ckptio.open(path)
    with pytest.raises(ckptio.PlanError, match="source's files"):
        ckptio.write(opened.batches(), path, catalog=opened, overwrite=True)


@pytest.mark.parametrize("to", ["safetensors", "torch", "parquet"])
@pytest.mark.parametrize("count", [1 << 16, 3 << 20])
def test_a_producer_may_refill_its_buffer(bucket, to, count):
    arrays = {f"t{number}": np.full(count, number, np.float32) for number in range(3)}

    def chunks():
        staging = np.empty(count, np.float32)
        for name, array in arrays.items():
            staging[:] = array
            yield ckptio.Chunk(name, "float32", (count,), 0, count, pa.py_buffer(staging))
        staging[:] = -1

    url, options = bucket.url("out"), bucket.s3.options
    ckptio.write(chunks(), url, catalog=ckptio.Checkpoint(arrays), to=to, dest_options=options)
    assert_same(ckptio.open(url, storage_options=options), arrays)
