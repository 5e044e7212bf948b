"""npy and npz files, against numpy."""

import io
import zipfile

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as numpy_st

import ckptio

NUMBERS = st.sampled_from(
    ["b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
)
DTYPES = st.tuples(st.sampled_from("<>"), NUMBERS).map("".join)
ARRAYS = numpy_st.arrays(DTYPES, numpy_st.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=4))
LAID_OUT = ARRAYS | ARRAYS.map(np.transpose)
NAMES = st.text("ab/é. ", min_size=1, max_size=5)


def described(arrays):
    little = {name: array.astype(array.dtype.newbyteorder("<")) for name, array in arrays.items()}
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in little.items()]


def npy(header, data=b""):
    return b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header.encode() + data


@settings(max_examples=100)
@given(array=LAID_OUT, version=st.sampled_from([(1, 0), (2, 0), (3, 0)]))
def test_random_npy_files(tmp_path_factory, array, version):
    path = tmp_path_factory.getbasetemp() / "random.npy"
    with path.open("wb") as file:
        np.lib.format.write_array(file, array, version)
    assert described(ckptio.open(path).to_numpy()) == described({"tensor": array})


@settings(max_examples=100)
@given(
    arrays=st.dictionaries(NAMES, LAID_OUT, max_size=4), save=st.sampled_from([np.savez, np.savez_compressed])
)
def test_random_npz_files(tmp_path_factory, arrays, save):
    save(path := tmp_path_factory.getbasetemp() / "random.npz", **arrays)
    assert described(ckptio.open(path).to_numpy()) == described(arrays)


@settings(max_examples=40)
@given(arrays=st.dictionaries(NAMES, LAID_OUT, min_size=1, max_size=4))
def test_numpy_reads_what_we_write(tmp_path_factory, arrays):
    folder = tmp_path_factory.mktemp("written")
    np.savez_compressed(folder / "in.npz", **arrays)
    ckptio.convert(folder / "in.npz", folder / "out.npz", fsync=False)
    with np.load(folder / "out.npz") as loaded:
        assert described(loaded) == described(arrays)


def test_a_slice_of_a_large_deflated_array(tmp_path):
    array = np.arange(3_000_000, dtype=np.int32).reshape(1000, 3000)
    np.savez_compressed(tmp_path / "large.npz", w=array)
    assert np.array_equal(
        ckptio.open(tmp_path / "large.npz")["w"][900::7, 5:9].to_numpy(), array[900::7, 5:9]
    )


def test_listing_a_remote_npz_reads_only_headers(tmp_path, web):
    np.savez(tmp_path / "model.npz", **{f"w{n}": np.full(1_000_000, n) for n in range(4)})
    checkpoint = ckptio.open(web.url("model.npz"))
    assert len(web.log) == 2 + 3  # the first header came with the head
    assert checkpoint.traffic.bytes < 1_000_000
    assert checkpoint["w2"][-1].to_numpy() == 2


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_that_are_not_tensors_are_skipped_unread(tmp_path, save):
    class Payload:
        def __reduce__(self):
            return exec, ("raise SystemExit",)

    arrays = {
        "objects": np.array([Payload()]),
        "records": np.zeros(1, [(f"field {n}", "u1") for n in range(200)]),
        "text": np.array(["a"]),
        "half": np.ones(1, ml_dtypes.bfloat16),
    }
    save(tmp_path / "odd.npz", **arrays, w=np.ones(1))
    checkpoint = ckptio.open(tmp_path / "odd.npz")
    assert list(checkpoint) == ["w"]
    for name, words in zip(arrays, ["Python objects", "records", "'U1'", "bfloat16"]):
        assert words in checkpoint.skipped[name]


def test_other_files_in_an_npz_are_noted(tmp_path):
    np.save(array := io.BytesIO(), np.ones(2))
    with zipfile.ZipFile(tmp_path / "mixed.npz", "w") as archive:
        archive.writestr("notes.txt", "hello")
        archive.mkdir("arrays")
        archive.writestr("arrays/w.npy", array.getvalue())
        archive.writestr("broken.npy", "hello")
    checkpoint = ckptio.open(tmp_path / "mixed.npz")
    assert (list(checkpoint), list(checkpoint.skipped)) == (["arrays/w"], ["broken"])
    assert checkpoint.metadata == {"notes.txt": "<a file of 5 bytes>"}


def test_a_header_that_python_2_or_another_language_wrote(tmp_path):
    (tmp_path / "old.npy").write_bytes(npy('{"shape":(1L,2L),"fortran_order":False,"descr":"u1"}', b"\1\2"))
    assert ckptio.open(tmp_path / "old.npy")["tensor"].to_numpy().tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("shape", "error", "message"),
    [
        ("(100,)", ckptio.FormatError, r"cut short.* 867 bytes but it has 75"),
        (f"({1 << 32}, {1 << 32})", ckptio.FormatError, "impossibly large"),
        ("(-1,)", ckptio.FormatError, "damaged"),
        ("(" * 20_000, ckptio.FormatError, "damaged"),
        ("(" + "1," * 20_000 + ")", ckptio.LimitError, "max_rank"),
    ],
    ids=["cut", "huge", "negative", "nested", "rank"],
)
def test_bad_headers(tmp_path, shape, error, message):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {shape}}}"
    (tmp_path / "bad.npy").write_bytes(npy(header, bytes(8)))
    with pytest.raises(error, match=message):
        ckptio.open(tmp_path / "bad.npy")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"w": np.ones(1, ml_dtypes.bfloat16)}, r"'w'.*bfloat16.*--cast"), ({"a\0b": np.ones(1)}, "--rename")],
)
def test_what_npz_cannot_hold_fails_at_planning(tmp_path, arrays, message):
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.plan(ckptio.Checkpoint(arrays), tmp_path / "out.npz")
