"""Reading and writing safetensors, against the reference library."""

import json

import numpy as np
import pytest
import safetensors
import torch
from hypothesis import given, settings, strategies as st
from safetensors.torch import load_file, save_file

import ckptio
from seeds.safetensors import build, record
from support.torch_samples import DTYPES, random_tensor
from support.values import assert_same

RARE = [torch.float8_e8m0fnu, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz]
HELD = [dtype for dtype in DTYPES + RARE if dtype is not torch.complex128]
BYTE, PAIR = record("U8", [1], 0, 1), record("U8", [2], 0, 2)


def by_library(path):
    return {
        name: (t["dtype"], t["shape"], bytes(t["data"]))
        for name, t in safetensors.deserialize(path.read_bytes())
    }


@pytest.mark.parametrize("dtype", HELD, ids=str)
def test_each_dtype_both_ways(tmp_path, dtype):
    state = {"w": random_tensor(dtype, [3, 5]), "scalar": random_tensor(dtype, [])}
    save_file(state, tmp_path / "in.safetensors")
    assert_same(ckptio.open(tmp_path / "in.safetensors"), state)
    ckptio.convert(tmp_path / "in.safetensors", tmp_path / "out.safetensors")
    assert by_library(tmp_path / "out.safetensors") == by_library(tmp_path / "in.safetensors")


@pytest.mark.parametrize(
    ("code", "name", "size"),
    [("F4", "float4_e2m1fn", 6), ("F6_E2M3", "float6_e2m3fn", 9), ("F6_E3M2", "float6_e3m2fn", 9)],
)
def test_dtypes_of_less_than_a_byte(tmp_path, file_of, code, name, size):
    data = bytes(range(size))
    source = file_of(build({"w": record(code, [4, 3], 0, size)}, data))
    tensor = ckptio.open(source)["w"]
    assert (tensor.dtype, tensor.shape, tensor.to_numpy(raw=True).tobytes()) == (name, (4, 3), data)
    ckptio.convert(source, tmp_path / "out.safetensors")
    assert by_library(tmp_path / "out.safetensors") == {"w": (code, [4, 3], data)}


@settings(max_examples=60)
@given(
    state=st.dictionaries(
        st.text(max_size=5),
        st.builds(random_tensor, st.sampled_from(HELD), st.lists(st.integers(0, 3), max_size=7)),
        min_size=1,
    ),
    metadata=st.dictionaries(st.text(max_size=3), st.text(max_size=5), max_size=3),
)
def test_the_library_reads_what_we_write(tmp_path_factory, state, metadata):
    folder = tmp_path_factory.mktemp("safetensors")
    torch.save(state, folder / "in.pt")
    written = folder / "out.safetensors"
    ckptio.convert(ckptio.Checkpoint(ckptio.open(folder / "in.pt"), metadata=metadata), written, fsync=False)
    assert_same(load_file(written), state)
    with safetensors.safe_open(written, "pt") as file:
        assert file.metadata() == {"format": "pt"} | metadata == ckptio.open(written).metadata
    # Loaders that map the file need each tensor at a multiple of its element size.
    content = written.read_bytes()
    start = 8 + int.from_bytes(content[:8], "little")
    header = json.loads(content[8:start])
    assert all((start + header[name]["data_offsets"][0]) % t.itemsize == 0 for name, t in state.items())


MIXED = {"byte": BYTE, "word": record("I32", [1], 1, 5)}
ODD_HEADERS = {
    "unpadded, with misaligned data": MIXED,
    "entries out of order": dict(reversed(MIXED.items())),
    "null metadata": MIXED | {"__metadata__": None},
    "empty metadata": {"__metadata__": {}} | MIXED,
    "unknown fields": MIXED | {"byte": BYTE | {"note": [None]}},
    "white space": b" \n" + json.dumps(MIXED, indent=2).encode() + b"\t ",
    "an empty tensor between others": MIXED | {"none": record("F64", [2, 0], 1, 1)},
    "escaped names": {'"\n\\é😀': BYTE, "": MIXED["word"]},
    "a length that starts with a brace": json.dumps(MIXED).encode().ljust(256 + ord("{")),
}


@pytest.mark.parametrize("case", ODD_HEADERS)
def test_odd_headers_read_as_in_the_library(file_of, case):
    path = file_of(build(ODD_HEADERS[case], bytes(range(1, 6))))
    checkpoint = ckptio.open(path)
    assert_same(checkpoint, load_file(path))
    assert checkpoint.metadata == {}


def test_a_file_of_no_tensors(file_of):
    checkpoint = ckptio.open(file_of(build({"__metadata__": {"a": "b"}})))
    assert (len(checkpoint), checkpoint.metadata) == (0, {"a": "b"})


BAD_FILES = {
    "overlap": (build({"a": PAIR, "b": record("U8", [1], 1, 2)}, b"ab"), "'b' overlaps"),
    "shared bytes": (build({"a": BYTE, "b": BYTE}, b"a"), "'b' overlaps"),
    "gap": (build({"a": record("U8", [1], 1, 2)}, b"ab"), "'a' follows a gap"),
    "wrong length": (build({"a": record("F32", [2], 0, 4)}, b"abcd"), "'a' needs 8 bytes.*span 4"),
    "trailing bytes": (build({"a": BYTE}, b"abc"), "2 bytes follow"),
    "negative extents": (build({"a": record("U8", [-1, -1], 0, 1)}, b"a"), "negative"),
    "a size that wraps to 0": (build({"a": record("U8", [2**32, 2**32], 0, 0)}), "impossibly large"),
    "half a byte": (build({"a": record("F4", [1], 0, 0)}), "whole blocks"),
    "unknown dtype": (build({"a": record("F128", [1], 0, 16)}, bytes(16)), "unknown dtype 'F128'"),
    "missing field": (build({"a": {"dtype": "U8"}}), "entry for 'a' is damaged"),
    "not UTF-8": (build(b'{"\xff": 1}'), "header is damaged"),
    "padded with NUL": (build(b"{}\0\0"), "header is damaged"),
    "deep nesting": (build(b'{"a":' + b"[" * 100_000 + b"]" * 100_000 + b"}"), "damaged"),
    "half a surrogate pair": (build(b'{"__metadata__": {"a": "\\ud800"}}'), "damaged|not valid JSON"),
    "huge header": (b"\xff\xff\xff\xff\0\0\0\0{", "max_header_bytes"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_what_the_library_refuses_is_explained(file_of, case):
    content, message = BAD_FILES[case]
    with pytest.raises(safetensors.SafetensorError):
        safetensors.deserialize(content)
    with pytest.raises(ckptio.Error, match=rf"m\.bin: .*({message})"):
        ckptio.open(file_of(content))


def test_numbers_that_overflow_stay_strict_json(file_of):
    checkpoint = ckptio.open(file_of(build(b'{"__metadata__": {"a": 1e999, "c": 0.5}}')))
    assert checkpoint.metadata == {"a": "1e999", "c": 0.5}


@pytest.mark.parametrize(("count", "requests"), [(1000, 1), (10_000, 2)])
def test_listing_takes_one_request_and_one_more_for_a_long_header(tmp_path, web, count, requests):
    state = {f"model.layers.{n}.weight": torch.ones(400) for n in range(count)}
    save_file(state, tmp_path / "m.safetensors")
    assert len(ckptio.open(web.url("m.safetensors"))) == count
    assert len(web.log) == requests


def test_metadata_becomes_text_and_a_foreign_format_key_is_reported(tmp_path):
    source = ckptio.Checkpoint({"w": np.ones(1)}, metadata={"step": 3, "args": {"a": [None]}, "format": "x"})
    with pytest.warns(UserWarning, match="cannot hold the metadata 'format'"):
        ckptio.convert(source, tmp_path / "m.safetensors")
    with safetensors.safe_open(tmp_path / "m.safetensors", "pt") as file:
        assert file.metadata() == {"format": "pt", "step": "3", "args": '{"a": [null]}'}


@pytest.mark.parametrize(
    ("arrays", "message"),
    [({"w": np.ones(1, "c16")}, "'w'.*complex128.*--exclude"), ({"__metadata__": np.ones(1)}, "--rename")],
)
def test_what_safetensors_cannot_hold_fails_at_planning(tmp_path, arrays, message):
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.plan(ckptio.Checkpoint(arrays), tmp_path / "m.safetensors")
