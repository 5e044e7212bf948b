"""Reading and writing Mila files, against the layout that `seeds.mila` spells out."""

import json
import struct

import numpy as np
import pytest
from safetensors import safe_open

import ckptio
from seeds.mila import ARRAYS, METADATA, build
from support.values import assert_same

ONE = np.ones(2, "f4")


@pytest.mark.parametrize("padding", [0, 3])
def test_all_eight_dtypes(file_of, padding):
    checkpoint = ckptio.open(file_of(build(ARRAYS, padding=padding)))
    assert (checkpoint.format, list(checkpoint), checkpoint.metadata) == ("mila", list(ARRAYS), METADATA)
    assert_same(checkpoint, ARRAYS)


def test_the_writer_gives_the_same_bytes(tmp_path):
    arrays = ARRAYS | {"é": np.array(1, "i4"), "none": np.zeros((0, 1, 1, 1, 1, 2), "f2")}
    ckptio.convert(ckptio.Checkpoint(arrays, metadata=METADATA), tmp_path / "m.bin", to="mila")
    assert (tmp_path / "m.bin").read_bytes() == build(arrays)


def test_typed_metadata_survives_safetensors_under_the_key_that_mila_reads(tmp_path, file_of):
    source = file_of(build({"w": ONE}))
    ckptio.convert(source, tmp_path / "m.safetensors")
    with safe_open(tmp_path / "m.safetensors", "np") as file:
        assert json.loads(file.metadata()["mila_config"]) == METADATA
    ckptio.convert(tmp_path / "m.safetensors", tmp_path / "back.bin", to="mila")
    assert (tmp_path / "back.bin").read_bytes() == source.read_bytes()


def test_a_mila_config_that_is_not_json_is_reported(tmp_path):
    source = ckptio.Checkpoint({"w": ONE}, metadata={"mila_config": '{"cut'})
    ckptio.convert(source, tmp_path / "m.safetensors")
    with pytest.warns(UserWarning, match="cannot hold the metadata 'mila_config'"):
        ckptio.convert(tmp_path / "m.safetensors", tmp_path / "m.bin", to="mila")


def test_metadata_that_would_mislead_milas_reader_is_reported(tmp_path):
    unsafe = {"a": None, "b": {"num_layers": 1}, "c": 'say "x"', "d": "num_layers", "e": "é"}
    source = ckptio.Checkpoint({"w": ONE}, metadata=unsafe | {"extra": 1, "num_layers": 2})
    with pytest.warns(UserWarning, match="cannot hold the metadata 'a', 'b', 'c', 'd', 'e'"):
        ckptio.convert(source, tmp_path / "m.bin", to="mila")
    assert (tmp_path / "m.bin").read_bytes() == build({"w": ONE}, {"num_layers": 2, "extra": 1})


@pytest.mark.parametrize(("count", "requests"), [(1000, 1), (10_000, 2)])
def test_listing_takes_one_request_and_one_more_for_a_long_index(file_of, web, count, requests):
    file_of(build({f"tf_layer_{n}.weight": np.ones(300, "u1") for n in range(count)}))
    assert len(ckptio.open(web.url("m.bin"))) == count
    assert len(web.log) == requests


def patched(at, layout, value):
    """A file of the tensors "a" and "b". Its index starts at byte 18, and each entry takes 33."""
    content = bytearray(build({"a": ONE, "b": ONE}, {}))
    struct.pack_into(layout, content, at, value)
    return content


BAD_FILES = {
    "version": (patched(4, "<I", 2), "version 2"),
    "huge count": (patched(8, "<I", 2**32 - 1), "max_file_tensors"),
    "metadata": (patched(16, "2s", b"[]"), "not an object"),
    "name length": (patched(51, "<I", 2000), "name of 2,000 bytes"),
    "repeated name": (patched(55, "1s", b"a"), "'a' twice"),
    "dtype": (patched(56, "<I", 8), "'b' has the unknown dtype code 8"),
    "rank": (patched(60, "<I", 2**31), "2,147,483,648 axes"),
    "overlap": (patched(68, "<Q", 88), "'b' overlaps"),
    "data inside the index": (patched(68, "<Q", 20), "'b' overlaps the index"),
    "length": (patched(76, "<Q", 4), "'b' needs 8 bytes"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_explained(file_of, case):
    content, message = BAD_FILES[case]
    with pytest.raises(ckptio.Error, match=rf"m\.bin: .*{message}"):
        ckptio.open(file_of(content))


@pytest.mark.parametrize("file_type", range(7))
def test_a_vocabulary_file_is_named(file_of, file_type):
    tokens = b"".join(struct.pack("<I", 3) + b"the" for _ in range(50))
    with pytest.raises(ckptio.FormatError, match="Mila vocabulary"):
        ckptio.open(file_of(b"ALIM" + struct.pack("<3I", 1, file_type, 2) + b"{}" + tokens))


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"w": np.ones(1, "f8")}, "'w'.*float64.*--cast"),
        ({"w": np.ones(1, "i8")}, "'w'.*int64.*--exclude"),
        ({"w": np.ones((1,) * 7, "f4")}, "'w'.*--exclude"),
        ({"é" * 513: ONE}, "--rename"),
    ],
)
def test_what_mila_cannot_hold_fails_at_planning(tmp_path, arrays, message):
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.plan(ckptio.Checkpoint(arrays), tmp_path / "m.bin", to="mila")
