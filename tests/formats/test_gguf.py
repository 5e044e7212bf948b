"""Reading and writing GGUF, against the gguf package."""

import json
import struct

import gguf
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import ckptio
from seeds.gguf import Type, array, assemble, awkward, key, model, save, string, tensor

ONE = np.ones(4, "float32")


def reference(*paths):
    """What the gguf package finds: the typed values of the first file, and the tensors of all."""
    readers = [gguf.GGUFReader(path) for path in paths]
    fields = {
        name: (field.types, field.contents())
        for name, field in readers[0].fields.items()
        if not name.startswith(("GGUF.", "split."))
    }
    tensors = {
        each.name: (each.tensor_type.name, tuple(each.shape[::-1].tolist()), each.data.tobytes())
        for reader in readers
        for each in reader.tensors
    }
    return fields, tensors


def assert_reads_as(checkpoint, fields, tensors):
    assert checkpoint.format == "gguf"
    assert checkpoint.metadata == {name: value for name, (_, value) in fields.items()}
    assert list(checkpoint) == list(tensors)
    for name, (_, shape, data) in tensors.items():
        found = checkpoint.stored[name]
        assert (found.dtype, found.shape) == (name, shape)  # Each tensor is named after its type.
        assert found.to_numpy(raw=True).tobytes() == data


@pytest.fixture
def parts(tmp_path):
    """A split set whose first part has no tensors."""
    folder = tmp_path / "parts"
    folder.mkdir()
    model(folder / "tiny.gguf", split_max_tensors=4, small_first_shard=True)
    return sorted(folder.iterdir())


@pytest.mark.parametrize("alignment", [None, 8, 256])
@pytest.mark.parametrize("version", [2, 3])
def test_reads_what_the_package_wrote(tmp_path, version, alignment):
    path = model(tmp_path / "m.gguf", alignment)
    path.write_bytes(b"GGUF" + bytes([version]) + path.read_bytes()[5:])
    with ckptio.open(path) as checkpoint:
        assert_reads_as(checkpoint, *reference(path))


def test_big_endian_reads_as_little_endian(tmp_path):
    little, big = model(tmp_path / "l.gguf"), model(tmp_path / "b.gguf", endianess=gguf.GGUFEndian.BIG)
    fields, tensors = reference(little)
    with ckptio.open(big) as checkpoint:
        plain = {name: found for name, found in tensors.items() if not name.startswith("Q")}
        assert_reads_as(checkpoint.select(*plain), fields, plain)


def test_values_that_json_lacks_are_spelt_out(tmp_path):
    (tmp_path / "m.gguf").write_bytes(awkward())
    with ckptio.open(tmp_path / "m.gguf") as checkpoint:
        assert json.loads(json.dumps(dict(checkpoint.metadata), allow_nan=False)) == {
            "singles": ["NaN", "NaN(0xffc00000)", "NaN(0x7f800001)", "-Infinity", -0.0],
            "double": "Infinity",
            "tokens": ["\U0010ffe2\U0010ff96", "é\0", "NaN", "\U0010fff4\U0010ff8f\U0010ffbf\U0010ffa2"],
            "nested": [[1], ["x"], []],
            "empty": [],
        }
        assert checkpoint["scalar"].to_numpy() == np.float32(1.5)
        assert checkpoint["empty"].to_numpy().shape == (3, 0)


def test_a_large_vocabulary_lists_in_a_few_requests(tmp_path):
    tokens = [f"token{number}" for number in range(150_000)]
    merges = [f"{token} {token}" for token in tokens]
    keys = [
        key("tokens", Type.ARRAY, array(Type.STRING, list(map(string, tokens)))),
        key("scores", Type.ARRAY, array(Type.FLOAT32, [bytes(4)] * len(tokens))),
        key("merges", Type.ARRAY, array(Type.STRING, list(map(string, merges)))),
    ]
    header = assemble(keys, [tensor("w", [1 << 25])])
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(header)
        file.truncate(len(header) + (4 << 25))
    with ckptio.open(tmp_path / "m.gguf") as checkpoint:
        assert (checkpoint.metadata["tokens"], checkpoint.metadata["merges"]) == (tokens, merges)
        assert checkpoint.traffic.requests <= 3
        assert checkpoint.traffic.bytes < 2 * len(header)


def test_tensors_come_in_data_order_and_unknown_types_are_skipped(tmp_path):
    tensors = [tensor("late", [2], offset=96), tensor("fork", [32], 140, 32), tensor("early", [2])]
    (tmp_path / "m.gguf").write_bytes(assemble([], tensors, np.arange(26, dtype="f4").tobytes()))
    with ckptio.open(tmp_path / "m.gguf") as checkpoint:
        assert [(name, each.to_numpy().tolist()) for name, each in checkpoint.items()] == [
            ("early", [0, 1]),
            ("late", [24, 25]),
        ]
        assert "140" in checkpoint.skipped["fork"]


def test_a_folder_opens_the_set_and_a_part_opens_alone(parts):
    with ckptio.open(parts[0].parent) as checkpoint:
        assert_reads_as(checkpoint, *reference(*parts))
    with ckptio.open(parts[2]) as checkpoint:
        assert list(checkpoint) == list(reference(parts[2])[1])
        assert checkpoint.metadata["split.no"] == 2


def test_a_missing_part_is_named(parts):
    parts[2].unlink()
    with pytest.raises(ckptio.FormatError, match=parts[2].name):
        ckptio.open(parts[0].parent)


@pytest.mark.parametrize(
    ("replacement", "message"),
    [
        (lambda parts: parts[2].read_bytes(), "split.no is not 1"),
        (lambda parts: assemble(), "split.tensors.count"),
        (lambda parts: parts[1].read_bytes().replace(b"int8", b"Q8_0"), "'Q8_0' is in"),
        (lambda parts: b"<html>", "00002-of-00004.*not a GGUF file"),
    ],
)
def test_a_part_from_elsewhere_is_refused(parts, replacement, message):
    parts[1].write_bytes(replacement(parts))
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(parts[0].parent)


@pytest.mark.parametrize("other", [{}, {"split_max_tensors": 8}], ids=["whole", "split"])
def test_a_set_among_other_models_opens_by_its_name_without_numbers(parts, other):
    folder = parts[0].parent
    model(folder / "other.gguf", **other)
    with pytest.raises(ckptio.FormatError, match=r"several checkpoints \('other.gguf', 'tiny.gguf'\)"):
        ckptio.open(folder)
    assert_reads_as(ckptio.open(folder / "tiny.gguf"), *reference(*parts))
    with pytest.raises(ckptio.StorageError, match=r"absent\.gguf"):
        ckptio.open(folder / "absent.gguf")


def huge_array(kind):
    return assemble([key("k", Type.ARRAY, struct.pack("<IQ", kind, 1 << 60))])


DEEP = struct.pack("<IQ", Type.ARRAY, 1) * 5000 + array(Type.UINT8, [])
BAD_FILES = {
    "version 1": (assemble(version=1), ckptio.UnsupportedError, "version 1"),
    "version 4": (assemble(version=4), ckptio.UnsupportedError, "Upgrade"),
    "cut header": (awkward()[:100], ckptio.FormatError, "cut short"),
    "cut data": (assemble([], [tensor("w", [9])], bytes(35)), ckptio.FormatError, "100 bytes but it has 99"),
    "many tensors": (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), ckptio.LimitError, "max_file_tensors"),
    "many keys": (b"GGUF" + struct.pack("<IQQ", 3, 0, 2_000_000), ckptio.LimitError, "max_array_items"),
    "many arrays": (
        assemble([key("k", Type.ARRAY, struct.pack("<IQ", Type.ARRAY, 2_000_000))]),
        ckptio.LimitError,
        "max_array_items",
    ),
    "many numbers": (huge_array(Type.UINT8), ckptio.LimitError, "max_array_items"),
    "many strings": (huge_array(Type.STRING), ckptio.LimitError, "max_array_items"),
    "long string": (assemble([key("k", Type.STRING, b"\xff" * 8)]), ckptio.FormatError, "cut short"),
    "deep arrays": (assemble([key("k", Type.ARRAY, DEEP)]), ckptio.LimitError, "max_depth"),
    "value type": (assemble([key("k", 13, b"")]), ckptio.FormatError, "value type 13"),
    "repeated key": (assemble([key("k", Type.UINT8, b"1")] * 2), ckptio.FormatError, "two keys named 'k'"),
    "repeated name": (assemble([], [tensor("w", [0])] * 2), ckptio.FormatError, "two tensors are named 'w'"),
    "name bytes": (assemble([], [tensor(b"\xff", [0])]), ckptio.FormatError, "not UTF-8"),
    "long name": (assemble([], [tensor("w" * 70_000, [0])]), ckptio.LimitError, "max_name_bytes"),
    "rank": (assemble([], [tensor("w", [1] * 33)]), ckptio.LimitError, "max_rank"),
    "overflow": (assemble([], [tensor("w", [1 << 32] * 2)]), ckptio.FormatError, "impossibly large"),
    "part block": (assemble([], [tensor("w", [16, 2], 8)], bytes(34)), ckptio.FormatError, "whole blocks"),
    "unaligned": (assemble([], [tensor("w", [1], 0, 4)], bytes(32)), ckptio.FormatError, "multiple of 32"),
    "overlap": (assemble([], [tensor("a", [1]), tensor("b", [1])], bytes(4)), ckptio.FormatError, "overlap"),
    "alignment": (assemble([key("general.alignment", 4, bytes(4))]), ckptio.FormatError, "power of two"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_explained(tmp_path, case):
    data, error, message = BAD_FILES[case]
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(error, match=message):
        ckptio.open(tmp_path / "m.gguf")


@pytest.mark.parametrize("setting", ["max_gguf_header_bytes", "max_array_items"])
def test_limits_hold_for_the_header_as_a_whole(tmp_path, setting):
    keys = [key(name, Type.ARRAY, array(Type.UINT8, [b"1"] * 200_000)) for name in "ab"]
    (tmp_path / "m.gguf").write_bytes(assemble(keys))
    ckptio.open(tmp_path / "m.gguf", limits=ckptio.Limits(**{setting: 500_000})).close()
    with pytest.raises(ckptio.LimitError, match=setting):
        ckptio.open(tmp_path / "m.gguf", limits=ckptio.Limits(**{setting: 300_000}))


@pytest.mark.parametrize("by_way_of", ["gguf", "parquet", "arrow"])
@pytest.mark.parametrize("kind", ["model", "awkward"])
def test_a_copy_is_the_same_file(tmp_path, kind, by_way_of):
    source = tmp_path / "source.gguf"
    source.write_bytes(awkward() if kind == "awkward" else model(source, alignment=128).read_bytes())
    ckptio.convert(source, tmp_path / f"between.{by_way_of}")
    plan = ckptio.plan(tmp_path / f"between.{by_way_of}", tmp_path / "copy.gguf")
    report = ckptio.Plan.from_json(plan.to_json()).run()
    assert [each for each in report.warnings if "general.architecture" not in each] == []
    assert (tmp_path / "copy.gguf").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("alignment", [None, 128])
def test_splitting_and_merging_lose_nothing(tmp_path, alignment):
    source = model(tmp_path / "source.gguf", alignment)
    ckptio.convert(source, tmp_path / "parts", to="gguf", max_shard_size=200)
    parts = sorted((tmp_path / "parts").glob("model*"))
    assert [part.name for part in parts] == [f"model-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    assert reference(*parts) == reference(source)
    for number, part in enumerate(parts):
        fields = gguf.GGUFReader(part).fields
        assert {name: (each.types, each.contents()) for name, each in fields.items() if "split" in name} == {
            "split.no": ([Type.UINT16], number),
            "split.count": ([Type.UINT16], 3),
            "split.tensors.count": ([Type.INT32], 10),
        }
        assert ("general.architecture" in fields) == (number == 0)
    ckptio.convert(tmp_path / "parts", tmp_path / "merged.gguf")
    assert (tmp_path / "merged.gguf").read_bytes() == source.read_bytes()


def test_an_edit_keeps_the_types_of_the_metadata(parts, tmp_path):
    fields, tensors = reference(*parts)
    with ckptio.open(parts[0].parent) as checkpoint:
        ckptio.convert(checkpoint.select("Q6_K").rename({"Q6_K": "w"}), tmp_path / "edited.gguf")
    assert reference(tmp_path / "edited.gguf") == (fields, {"w": tensors["Q6_K"]})


def test_one_part_written_alone_is_no_longer_a_part(parts, tmp_path):
    ckptio.convert(parts[1], tmp_path / "alone.gguf", allow="partial-source")
    assert not [name for name in gguf.GGUFReader(tmp_path / "alone.gguf").fields if "split" in name]


def test_untyped_metadata_gets_types_or_is_reported(tmp_path):
    typed = {
        "text": ([Type.STRING], "NaN"),
        "flag": ([Type.BOOL], False),
        "layers": ([Type.UINT32], 12),
        "negative": ([Type.INT32], -1),
        "wide": ([Type.INT64], 1 << 40),
        "widest": ([Type.UINT64], 1 << 63),
        "half": ([Type.FLOAT32], 0.5),
        "tenth": ([Type.FLOAT64], 0.1),
        "vast": ([Type.FLOAT64], 1e300),
        "signed": ([Type.ARRAY, Type.INT32], [1, -2]),
        "numbers": ([Type.ARRAY, Type.FLOAT32], [1, 2.5]),
    }
    lost = [{"a": 1}, None, [1, "x"], [[1]], 1 << 64]
    for number, value in enumerate(lost):
        metadata = {name: value for name, (_, value) in typed.items()} | {"lost": value}
        report = ckptio.convert(ckptio.Checkpoint({"w": ONE}, metadata=metadata), tmp_path / f"{number}.gguf")
        assert "lost" in " ".join(report.warnings)
        assert reference(tmp_path / f"{number}.gguf")[0] == typed


@pytest.mark.parametrize("alignment", [0, 48, "64", 1 << 31])
def test_an_unusable_alignment_is_reported_and_not_obeyed(tmp_path, alignment):
    checkpoint = ckptio.Checkpoint({"w": ONE}, metadata={"general.alignment": alignment})
    assert "general.alignment" in " ".join(ckptio.convert(checkpoint, tmp_path / "m.gguf").warnings)
    assert reference(tmp_path / "m.gguf") == ({}, {"w": ("F32", (4,), ONE.tobytes())})


def test_bfloat16_is_written_as_the_package_writes_it(tmp_path):
    values = np.arange(6, dtype="f4").reshape(2, 3)
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "test")
    kind = gguf.GGMLQuantizationType.BF16
    writer.add_tensor("w", gguf.quantize(values, kind), raw_dtype=kind)
    save(writer)
    tensors = {"w": values.astype(ml_dtypes.bfloat16)}
    ckptio.convert(ckptio.Checkpoint(tensors, metadata={"general.architecture": "test"}), tmp_path / "m.gguf")
    assert (tmp_path / "m.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("mask", ONE.astype(bool), "'mask'.*bool.*--exclude"),
        ("w", ONE.astype(ml_dtypes.float8_e5m2), "'w'.*float8_e5m2.*--cast"),
        ("w", ONE.reshape(1, 1, 1, 2, 2), "'w' has 5 axes.*--exclude"),
        ("é" * 32, ONE, "éé.*63 bytes.*--rename"),
        ("a\0b", ONE, "NUL.*--rename"),
    ],
)
def test_what_gguf_cannot_hold_fails_at_planning(tmp_path, name, values, message):
    with pytest.raises(ckptio.PlanError, match=message):
        ckptio.plan(ckptio.Checkpoint({name: values}), tmp_path / "m.gguf")


def items_of(kind):
    if kind == Type.STRING:
        return st.binary(max_size=6).map(string)
    if kind == Type.ARRAY:
        return ARRAYS
    if kind == Type.BOOL:
        return st.sampled_from([b"\0", b"\1"])
    size = np.dtype(kind.name.lower()).itemsize
    # High bytes of all ones make floats that are not finite.
    return st.lists(st.sampled_from([0, 1, 0x7F, 0x80, 0xF0, 0xFF]), min_size=size, max_size=size).map(bytes)


KINDS = st.sampled_from(Type)
ARRAYS = KINDS.flatmap(
    lambda kind: st.lists(items_of(kind), max_size=3).map(lambda items: array(kind, items))
)


@settings(max_examples=40)
@given(st.lists(KINDS.flatmap(lambda kind: st.tuples(st.just(kind), items_of(kind))), min_size=4, max_size=8))
def test_any_metadata_survives_bit_for_bit(tmp_path_factory, values):
    folder = tmp_path_factory.mktemp("metadata")
    data = assemble([key(f"k{n}", *value) for n, value in enumerate(values)], [tensor("w", [8])], bytes(32))
    (folder / "source.gguf").write_bytes(data)
    ckptio.convert(folder / "source.gguf", folder / "copy.gguf", fsync=False)
    assert (folder / "copy.gguf").read_bytes() == data
