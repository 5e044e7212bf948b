"""ONNX initializers, with the onnx package as the oracle."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import ckptio
from seeds.onnx import graph_of, save, write
from support.values import assert_same, load_shards, random_arrays

ARRAYS = random_arrays(3) | {"ids": np.arange(3), "scalar": np.array(2.5), "empty": np.ones((0, 2), "f4")}
EXTERNAL = {"save_as_external_data": True, "location": "weights.data", "size_threshold": 100}
DTYPES = """float32 float64 float16 bfloat16 int8 int16 int32 int64 uint8 uint16 uint32 uint64 bool complex64
    complex128 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu""".split()  # noqa: SIM905


def oracle(path):
    return {each.name: numpy_helper.to_array(each) for each in onnx.load(path).graph.initializer}


def model_of(folder, *tensors, **graph_fields):
    graph = graph_of(tensors)
    graph.MergeFrom(onnx.GraphProto(**graph_fields))
    (folder / "m.onnx").write_bytes(helper.make_model(graph).SerializeToString())
    return folder / "m.onnx"


def external(name="w", **entries):
    pairs = [onnx.StringStringEntryProto(key=key, value=str(value)) for key, value in entries.items()]
    return TensorProto(name=name, dims=[2], data_type=1, data_location=1, external_data=pairs)


@pytest.mark.parametrize("dtype", DTYPES)
def test_each_dtype_raw_and_in_its_typed_field(tmp_path, dtype):
    dtype = np.dtype(getattr(ml_dtypes, dtype, dtype))
    random = np.random.default_rng(0)
    if dtype.kind in "iu":
        array = np.frombuffer(random.bytes(12 * dtype.itemsize), dtype).reshape(3, 4)
    else:
        array = (2.0 ** random.integers(-3, 4, (3, 4)) * random.choice([1, 1.5], (3, 4))).astype(dtype)
    raw = numpy_helper.from_array(array, "raw")
    typed = helper.make_tensor("typed", raw.data_type, array.shape, array.reshape(-1))
    assert not typed.raw_data
    path = model_of(tmp_path, raw, typed)
    assert_same(ckptio.open(path), oracle(path))


def test_four_bit_floats(tmp_path):
    array = np.array([[0.5, -6, 3, 1]], ml_dtypes.float4_e2m1fn)
    raw = numpy_helper.from_array(array, "raw")
    checkpoint = ckptio.open(model_of(tmp_path, raw, helper.make_tensor("typed", 23, [1, 4], array[0])))
    for name in "raw", "typed":
        assert checkpoint[name].to_numpy(raw=True).tobytes() == raw.raw_data


def test_long_varint_fields_slice_and_survive_a_plan(tmp_path):
    values = np.random.default_rng(0).integers(-(2**62), 2**62, (300, 500)) >> np.arange(500) % 63
    path = model_of(tmp_path, helper.make_tensor("w", TensorProto.INT64, values.shape, values.reshape(-1)))
    assert np.array_equal(ckptio.open(path)["w"][250:, ::7].to_numpy(), values[250:, ::7])
    ckptio.Plan.from_json(ckptio.plan(path, tmp_path / "out", allow="exported-names").to_json()).run()
    assert_same(load_shards(tmp_path / "out"), {"w": values})


@pytest.mark.parametrize(("values", "message"), [([1, 2, 3], "more values"), ([300], "does not fill")])
def test_a_varint_field_must_fill_the_shape_exactly(tmp_path, values, message):
    path = model_of(tmp_path, TensorProto(name="w", dims=[2], data_type=7, int64_data=values))
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(path).to_numpy()


def test_values_that_are_not_packed(tmp_path):
    def delimited(tag, content):
        return bytes([tag, len(content)]) + content

    integers = b"\x08\x02\x10\x07" + delimited(0x42, b"i") + b"\x38\x05\x38\xac\x02"
    floats = b"\x08\x02\x10\x01" + delimited(0x42, b"f") + b"\x25\0\0\x80\x3f\x25\0\0\0\x40"
    path = tmp_path / "m.onnx"
    path.write_bytes(b"\x08\x08" + delimited(0x3A, delimited(0x2A, integers) + delimited(0x2A, floats)))
    assert oracle(path)["i"].tolist() == [5, 300]
    assert_same(ckptio.open(path), oracle(path))


@pytest.mark.parametrize("options", [{}, EXTERNAL, EXTERNAL | {"all_tensors_to_one_file": False}])
def test_inline_and_external_data_on_disk_and_over_http(tmp_path, web, options):
    path = save(tmp_path / "repo/m.onnx", ARRAYS, **options)
    for url in path, path.parent, web.url("repo/m.onnx"):
        checkpoint = ckptio.open(url)
        assert checkpoint.format == "onnx"
        assert len(web.log) <= 2
        assert_same(checkpoint, ARRAYS)


def test_subgraphs_metadata_and_what_is_skipped(tmp_path):
    checkpoint = ckptio.open(write(tmp_path)[-1])
    assert list(checkpoint) == ["shape", "scale", "inner", "inner#2"]
    assert checkpoint["inner#2"].to_numpy().tolist() == [[0, 1, 2], [3, 4, 5]]
    assert (checkpoint.metadata, list(checkpoint.skipped)) == ({"author": "nobody"}, ["words"])
    values, indices = numpy_helper.from_array(np.ones(1), "sparse"), numpy_helper.from_array(np.arange(1))
    sparse = [helper.make_sparse_tensor(values, indices, [5])]
    path = model_of(tmp_path, helper.make_tensor("q", 22, [2], [1, 2]), sparse_initializer=sparse)
    skipped = ckptio.open(path).skipped
    assert "int4" in skipped["q"] and "sparse" in skipped["sparse"]


@pytest.mark.parametrize("location", ["../secret", "a/../../secret", "{}/secret", "file://{}/secret"])
def test_external_data_stays_inside_the_folder(tmp_path, location):
    (tmp_path / "secret").write_bytes(bytes(8))
    (tmp_path / "repo").mkdir()
    with pytest.raises(ckptio.FormatError, match="not a plain path inside its own folder"):
        ckptio.open(model_of(tmp_path / "repo", external(location=location.format(tmp_path))))


DAMAGED = {
    "missing": [external(location="absent")],
    "cut short": [external(location="data", offset=12)],
    "needs 8 bytes.*gives it 4": [external(location="data", length=4)],
    "damaged offset": [external(location="data", offset=-4)],
    "overlaps": [external(location="data"), external("v", location="data", offset=4)],
    "two initializers named 'w'": [external(location="data")] * 2,
    "needs 8 bytes.*gives it 3": [TensorProto(dims=[2], data_type=1, raw_data=b"abc")],
    "gives it 1": [TensorProto(dims=[2**40], data_type=7, int64_data=[1])],
    "negative": [TensorProto(dims=[-1], data_type=1)],
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damage_is_named(tmp_path, message):
    (tmp_path / "data").write_bytes(bytes(16))
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(model_of(tmp_path, *DAMAGED[message]))


def test_a_cut_download_is_named(tmp_path):
    path = save(tmp_path / "m.onnx", ARRAYS)
    path.write_bytes(path.read_bytes()[:1200])
    with pytest.raises(ckptio.FormatError, match=r"cut short.*but it has 1,200"):
        ckptio.open(path)


def test_listing_takes_a_small_request_for_each_large_tensor(tmp_path, web):
    small = {f"small.{n}": np.ones(100, "f4") for n in range(3000)}
    save(tmp_path / "m.onnx", small | random_arrays(4, (1024, 1024)))
    assert len(ckptio.open(web.url("m.onnx"))) == 3004
    ranges = [request.headers["Range"].removeprefix("bytes=").split("-") for request in web.log]
    assert len(ranges) <= 3 + 4
    assert sum(int(last) - int(first) for first, last in ranges) < 3_000_000


def test_a_converted_folder_keeps_its_config_and_not_its_external_data(tmp_path):
    save(tmp_path / "repo/model.onnx", ARRAYS, **EXTERNAL)
    (tmp_path / "repo/config.json").write_text("{}")
    ckptio.convert(tmp_path / "repo", tmp_path / "out", allow="exported-names")
    ckptio.convert(tmp_path / "repo/model.onnx", tmp_path / "alone", allow="exported-names")
    assert {path.name for path in tmp_path.glob("out/[!.]*")} == {"config.json", "model.safetensors"}
    assert {path.name for path in tmp_path.glob("alone/[!.]*")} == {"model.safetensors"}
    assert_same(load_shards(tmp_path / "out"), ARRAYS)


def test_a_real_model_on_the_hub(hub):
    from huggingface_hub import hf_hub_download

    expected = oracle(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    assert_same(ckptio.open("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").to_numpy(), expected)


def constant(name, **value):
    value = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in value.items()}
    return helper.make_node("Constant", [], [name], **value)


@pytest.mark.parametrize("options", [{}, EXTERNAL | {"convert_attribute": True}])
def test_constants_are_listed_wherever_they_are(tmp_path, options):
    a, b, c, d = random_arrays(4).values()
    codes, inner = np.ones(3, "i1"), graph_of([], [constant("w", value=b)])
    body = graph_of([], [helper.make_node("If", ["x"], ["y"], then_branch=inner)])
    nodes = [
        constant("w", value=a),
        constant("codes", value=codes),
        constant("bias", value_floats=[1.0, 2.0]),
        constant("scale", value_float=0.5),
        helper.make_node("Loop", [], ["z"], body=body),
    ]
    function = helper.make_function("own", "F", [], ["f"], [constant("f", value=c)], [])
    model = helper.make_model(graph_of([numpy_helper.from_array(d, "plain")], nodes), functions=[function])
    onnx.save(model, tmp_path / "m.onnx", **options)
    small = {"codes": codes, "bias": np.array([1, 2], "f4"), "scale": np.array(0.5, "f4")}
    assert_same(ckptio.open(tmp_path / "m.onnx"), {"plain": d, "w": a, "f": c, "w#2": b} | small)


def test_a_graphs_shapes_and_attributes_are_no_weights(tmp_path):
    values = numpy_helper.from_array(np.ones(1, "f4"))
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([1])), [4])
    nodes = [
        constant("shape", value=np.array([1, -1])),
        constant("/norm/Constant_1_output_0", value=np.array(1e-5, "f4")),
        constant("axes", value_ints=[0]),
        constant("table", value=np.ones((2, 2), "i8")),
        constant("sparse", sparse_value=sparse),
        helper.make_node("ConstantOfShape", ["shape"], ["ones"], value=values),
        helper.make_node("Gemm", [], ["y"], alpha=2.0),
    ]
    checkpoint = ckptio.open(model_of(tmp_path, node=nodes))
    assert (list(checkpoint), list(checkpoint.skipped)) == (["table"], ["sparse"])
