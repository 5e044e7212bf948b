"""Parquet and Arrow files in the chunk schema that other tools wrote, filtered or damaged."""

import json
import struct

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as numpy_st

import ckptio
from seeds.arrow import COLUMN_TYPES, retyped, save as save_ipc
from seeds.parquet import ARRAYS, PYARROW_OPTIONS, chunk_table

# Enough rows for full runs, blocks and miniblocks in each of Parquet's encodings.
MANY = ARRAYS | {
    f"layers.{n}.weight": np.arange(n, n + n % 5 * (n % 11), dtype="int16").reshape(n % 5, n % 11)
    for n in range(300)
}
both_formats = pytest.mark.parametrize("to", ["parquet", "arrow"])


def save(table, path, compression=None, rows=None):
    if path.suffix == ".arrow":
        return save_ipc(table, path, compression, rows)
    pq.write_table(table, path, compression=compression or "none", row_group_size=rows)
    return path


def assert_holds(path, arrays):
    with ckptio.open(path) as checkpoint:
        found = checkpoint.to_numpy()
    assert found.keys() == arrays.keys()
    for name, values in arrays.items():
        assert (found[name].dtype, found[name].shape) == (values.dtype, values.shape)
        assert found[name].tobytes() == values.tobytes()


def ours(tmp_path, to, arrays):
    """The table in a file that ckptio wrote, with all that is in its footer."""
    path = tmp_path / f"ours.{to}"
    ckptio.convert(ckptio.Checkpoint(arrays, metadata={"step": 3}), path, fsync=False)
    if to == "arrow":
        return pa.ipc.open_file(path).read_all()
    keys = {key: value for key, value in pq.read_metadata(path).metadata.items() if b"ckptio" in key}
    return pq.read_table(path).replace_schema_metadata(keys)


def with_values(table, row, **values):
    rows = table.to_pylist()
    rows[row] |= values
    return pa.Table.from_pylist(rows, table.schema)


@pytest.mark.parametrize("label", PYARROW_OPTIONS)
def test_parquet_from_pyarrow(tmp_path, label):
    pq.write_table(chunk_table(MANY), tmp_path / "m.parquet", **PYARROW_OPTIONS[label])
    assert_holds(tmp_path / "m.parquet", MANY)


@pytest.mark.parametrize("version", ["v1", "v2"])
@pytest.mark.parametrize("codec", ["uncompressed", "snappy", "zstd", "lz4"])
def test_parquet_from_duckdb(tmp_path, codec, version):
    with duckdb.connect() as connection:
        connection.register("chunks", chunk_table(MANY))
        connection.execute(
            f"""COPY (SELECT {{'a': [1.5], 'b': 'x'}} AS extra, * FROM chunks ORDER BY hash(name, "offset"))
            TO '{tmp_path / "m.parquet"}' (COMPRESSION {codec}, PARQUET_VERSION {version})"""
        )
    assert_holds(tmp_path / "m.parquet", MANY)


@pytest.mark.parametrize("codec", ["uncompressed", "zstd", "lz4"])
@both_formats
def test_files_from_polars(tmp_path, to, codec):
    frame = pl.from_arrow(chunk_table(MANY)).reverse().with_columns(pl.col("dtype").cast(pl.Categorical))
    (frame.write_parquet if to == "parquet" else frame.write_ipc)(tmp_path / f"m.{to}", compression=codec)
    assert_holds(tmp_path / f"m.{to}", MANY)


@pytest.mark.parametrize("compression", [None, "zstd", "lz4"])
@pytest.mark.parametrize("label", COLUMN_TYPES)
def test_arrow_column_types(tmp_path, label, compression):
    assert_holds(save(retyped(chunk_table(MANY), label), tmp_path / "m.arrow", compression, rows=200), MANY)


def test_arrow_columns_of_any_other_type_are_passed_over(tmp_path):
    table = chunk_table()
    numbers = pa.array(range(len(table)), pa.int32())
    tags = pa.array([0] * len(table), pa.int8())
    extras = [
        pa.nulls(len(table)),
        pa.UnionArray.from_dense(tags, numbers, [numbers]),
        pa.UnionArray.from_sparse(tags, [numbers]),
        pc.run_end_encode(numbers),
        numbers.dictionary_encode(),
        *(numbers.cast(kind) for kind in (pa.bool_(), pa.date32(), pa.decimal128(20), pa.float32())),
        pa.array(["a string too long to inline"] * len(table), pa.string_view()),
        pa.array([[("k", 1)]] * len(table), pa.map_(pa.string(), pa.int8())),
        *(pa.array([[1]] * len(table), kind) for kind in (pa.list_(pa.int8(), 1), pa.list_view(pa.int8()))),
    ]
    for number, extra in enumerate(extras):
        table = table.add_column(0, f"extra{number}", extra)
    assert_holds(save(table, tmp_path / "m.arrow"), ARRAYS)


def test_an_arrow_dictionary_may_grow_from_batch_to_batch(tmp_path):
    table = retyped(chunk_table(), "dictionaries")
    options = pa.ipc.IpcWriteOptions(emit_dictionary_deltas=True)
    with pa.ipc.new_file(tmp_path / "m.arrow", table.schema, options=options) as file:
        for stop in range(1, len(table) + 1):
            file.write_table(retyped(chunk_table().slice(0, stop), "dictionaries").slice(stop - 1))
        assert file.stats.num_dictionary_deltas
    assert_holds(tmp_path / "m.arrow", ARRAYS)


@both_formats
def test_columns_without_nulls(tmp_path, to):
    table = chunk_table()
    table = table.cast(pa.schema(field.with_nullable(False) for field in table.schema))
    assert_holds(save(table, tmp_path / f"m.{to}"), ARRAYS)


@settings(max_examples=25)
@given(
    arrays=st.dictionaries(
        st.text(min_size=1, max_size=20),
        numpy_st.arrays(
            st.sampled_from(["u1", "f2", "i8", "c16"]), numpy_st.array_shapes(min_dims=0, min_side=0)
        ),
        min_size=1,
        max_size=4,
    ),
    step=st.integers(3, 30),
    rows=st.integers(1, 20),
    compression=st.sampled_from([None, "zstd"]),
    random=st.randoms(use_true_random=False),
)
@both_formats
def test_rows_cut_and_ordered_in_any_way(tmp_path_factory, to, arrays, step, rows, compression, random):
    table = chunk_table(arrays, step)
    shuffled = table.take(random.sample(range(len(table)), len(table)))
    shuffled = shuffled.set_column(2, "shape", shuffled["shape"].cast(pa.list_(pa.int64())))
    assert_holds(save(shuffled, tmp_path_factory.mktemp("rows") / f"m.{to}", compression, rows), arrays)


@pytest.mark.parametrize("compression", [None, "zstd"])
@both_formats
def test_listing_skips_the_data_and_a_tensor_reads_only_its_groups(tmp_path, to, compression):
    random = np.random.default_rng(0)
    arrays = {name: random.integers(0, 256, 3_000_000, dtype="uint8") for name in "abc"}
    path = save(chunk_table(arrays, step=1_000_000), tmp_path / f"m.{to}", compression, rows=2)
    with ckptio.open(path) as checkpoint:
        listing = checkpoint.traffic.bytes
        assert listing < 400_000
        assert np.array_equal(checkpoint["b"].to_numpy(), arrays["b"])
        assert checkpoint.traffic.bytes - listing < 4_100_000
    plan = ckptio.Plan.from_json(ckptio.plan(path, tmp_path / "m.npz").to_json())
    plan.run()
    assert_holds(tmp_path / "m.npz", arrays)


@pytest.mark.parametrize("use_dictionary", [False, True])
def test_a_tensor_in_a_large_parquet_row_group_reads_its_column_at_most_once(tmp_path, use_dictionary):
    random = np.random.default_rng(0)
    arrays = {name: random.integers(0, 1 << 16, (2, 1_000_000), dtype="uint16") for name in "abcde"}
    arrays |= {"scalar": ARRAYS["scalar"], "empty": ARRAYS["empty"]}
    table = chunk_table(arrays, step=1_000_000).take([3, 8, 0, 10, 5, 2, 11, 9, 1, 4, 7, 6])
    path = tmp_path / "m.parquet"
    pq.write_table(table, path, use_dictionary=use_dictionary, write_batch_size=1)
    with ckptio.open(path) as checkpoint:
        for name in "dbc":
            before = checkpoint.traffic.bytes
            assert np.array_equal(checkpoint[name].to_numpy(), arrays[name])
            assert checkpoint.traffic.bytes - before < path.stat().st_size
    ckptio.Plan.from_json(ckptio.plan(path, tmp_path / "m.npz", fsync=False).to_json()).run()
    assert_holds(tmp_path / "m.npz", arrays)


@both_formats
def test_a_stale_footer_gives_only_the_metadata(tmp_path, to):
    arrays = {"a": np.zeros(4, "f4"), "b": np.ones(4, "f4")}
    table = ours(tmp_path, to, arrays)
    assert b"ckptio.catalog" in table.schema.metadata
    # Swapped rows of one size leave every length and offset in the file as it was.
    assert_holds(save(table.take([1, 0]), tmp_path / f"swapped.{to}"), arrays)
    assert_holds(save(table.slice(1), tmp_path / f"filtered.{to}"), {"b": arrays["b"]})
    assert_holds(save(table.slice(0, 0), tmp_path / f"emptied.{to}"), {})
    with ckptio.open(tmp_path / f"filtered.{to}") as checkpoint:
        assert checkpoint.metadata == {"step": 3}


def replaced(table, name, values):
    return table.set_column(table.column_names.index(name), name, values)


def keyed(key, value):
    return lambda table: table.replace_schema_metadata({key: value})


BAD_TABLES = {
    "first missing": (lambda t: t.slice(1), r"'weight' is missing.*\[0, 7\) of its 24"),
    "two missing": (lambda t: t.take([0, 2]), r"'weight' is missing.*\[7, 14\), \[21, 24\)"),
    "repeated": (lambda t: t.take([0, 1, 1, 2, 3]), "'weight' both cover element 7"),
    "overlapping": (lambda t: with_values(t, 1, offset=6), "'weight' both cover element 6"),
    "outside": (lambda t: with_values(t, 3, offset=22), "offset 22 and count 3"),
    "negative": (lambda t: with_values(t, 0, count=-1), "count -1"),
    "two shapes": (lambda t: with_values(t, 1, shape=[24]), "'weight' disagree"),
    "huge shape": (lambda t: with_values(t, 0, shape=[1 << 40] * 2), "impossibly large"),
    "deep shape": (lambda t: with_values(t, 0, shape=[1] * 33), "max_rank"),
    "part block": (lambda t: with_values(t, 0, dtype="Q8_0", shape=[2, 16]), "whole blocks"),
    "dtype": (lambda t: with_values(t, 0, dtype="float7"), "unknown dtype 'float7'"),
    "null name": (lambda t: with_values(t, 0, name=None), "'name' has nulls"),
    "null shape": (lambda t: with_values(t, 4, shape=None), "'shape' has nulls"),
    "null extent": (lambda t: with_values(t, 0, shape=[None]), "'shape' has nulls"),
    "null data": (lambda t: with_values(t, 0, data=None), "null"),
    "moved byte": (
        lambda t: with_values(with_values(t, 0, data=bytes(27)), 1, data=bytes(29)),
        "has 27 bytes.*28 bytes",
    ),
    "no column": (lambda t: t.drop_columns("offset"), "not a checkpoint.*'offset'"),
    "column twice": (lambda t: t.append_column("count", t["count"]), "'count' must appear once"),
    "column type": (lambda t: replaced(t, "count", t["count"].cast("float64")), "'count' must.*integers"),
    "flat shape": (lambda t: replaced(t, "shape", t["count"]), "'shape' must.*list"),
    "version": (keyed("ckptio.version", "2"), "version '2'.*Upgrade"),
    "metadata": (keyed("ckptio.metadata", '{"values": 1}'), "ckptio.metadata.*damaged"),
}


@pytest.mark.parametrize("case", BAD_TABLES)
@both_formats
def test_bad_rows_are_explained(tmp_path, to, case):
    change, message = BAD_TABLES[case]
    path = save(change(chunk_table()), tmp_path / f"m.{to}")
    with pytest.raises(ckptio.Error, match=message), ckptio.open(path) as checkpoint:
        checkpoint.to_numpy()


@pytest.mark.parametrize(("setting", "value"), [("max_file_tensors", 400), ("max_header_bytes", 100_000)])
@both_formats
def test_a_small_file_cannot_unpack_past_the_limits(tmp_path, to, setting, value):
    table = chunk_table({"n" * 1000: np.zeros(500, "u1")}, step=1)
    path = save(replaced(table, "name", table["name"].dictionary_encode()), tmp_path / f"m.{to}", "zstd")
    assert path.stat().st_size < 20_000
    with pytest.raises(ckptio.LimitError, match=setting):
        ckptio.open(path, limits=ckptio.Limits(**{setting: value}))


def test_a_parquet_page_cannot_unpack_past_the_limits(tmp_path):
    arrays = {"zeros": np.zeros(1 << 20, "u1")}
    path = save(chunk_table(arrays, step=1 << 20), tmp_path / "m.parquet", "zstd")
    assert_holds(path, arrays)
    limits = ckptio.Limits(max_expanded_tensor_bytes=1 << 19)
    with ckptio.open(path, limits=limits) as checkpoint, pytest.raises(ckptio.LimitError, match="max_exp"):
        checkpoint.to_numpy()


@pytest.mark.parametrize("codec", ["snappy", "lz4", "gzip", "brotli", "zstd"])
def test_a_page_shorter_than_it_claims_is_an_error(tmp_path, codec):
    path = tmp_path / "m.parquet"
    table = chunk_table({"w": np.zeros(46, "u1")}, step=46)
    pq.write_table(table, path, compression=codec, use_dictionary=False, data_page_version="1.0")
    data = bytearray(path.read_bytes())
    page = pq.read_metadata(path).row_group(0).column(5).data_page_offset
    assert data[page + 3] == 2 * 56  # The page's size: levels, a length and 46 bytes.
    data[page + 3] += 2
    path.write_bytes(data)
    with ckptio.open(path) as checkpoint, pytest.raises(ckptio.FormatError, match="Parquet file is damaged"):
        checkpoint.to_numpy()


def test_a_page_checksum_is_checked(tmp_path):
    path, weight = tmp_path / "m.parquet", ARRAYS["weight"].tobytes()[:28]
    pq.write_table(chunk_table(), path, compression="none", write_page_checksum=True, write_statistics=False)
    path.write_bytes(path.read_bytes().replace(weight, weight[::-1]))
    with ckptio.open(path) as checkpoint, pytest.raises(ckptio.FormatError, match="checksum"):
        checkpoint.to_numpy()


@pytest.mark.parametrize(
    ("footer", "message"),
    [(b"\x1c" * 5000, "nested too deeply"), (b"\x19\xf5" + b"\xff" * 8 + b"\1", "max_array_items")],
)
def test_a_hostile_parquet_footer_is_refused(tmp_path, footer, message):
    (tmp_path / "m.parquet").write_bytes(b"PAR1" + footer + struct.pack("<I", len(footer)) + b"PAR1")
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(tmp_path / "m.parquet")


@both_formats
def test_a_failed_read_under_a_decoder_is_a_storage_error(tmp_path, to):
    arrays = {"w": np.random.default_rng(0).integers(0, 16, 1 << 20, dtype="uint8")}
    path = save(chunk_table(arrays, step=1 << 20), tmp_path / f"m.{to}", "zstd")
    with ckptio.open(path) as checkpoint:
        with open(path, "r+b") as file:
            file.truncate(300_000)
        with pytest.raises(ckptio.SourceChangedError):
            checkpoint.to_numpy()


def test_a_stored_plan_may_name_a_page_in_the_middle_of_a_column(tmp_path):
    """The first release gave each page of a large column a blob of its own."""
    path, arrays = tmp_path / "m.parquet", {name: np.full(9, ord(name), "u1") for name in "abc"}
    options = {"use_dictionary": False, "write_batch_size": 1, "data_page_size": 1}
    pq.write_table(chunk_table(arrays, step=9), path, compression="none", **options)
    stored = json.loads(ckptio.plan(path, tmp_path / "m.npz", select="a").to_json())
    blob = stored["blobs"][1]
    page = blob["length"] // 3
    blob |= {"offset": blob["offset"] + page, "length": page, "size": 9}
    blob["args"][2] = "9"
    ckptio.Plan.from_json(json.dumps(stored)).run()
    assert_holds(tmp_path / "m.npz", {"a": arrays["b"]})
