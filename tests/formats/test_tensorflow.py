"""TensorFlow's bundles, SavedModels and first format, against what TensorFlow reads from the same files."""

import hashlib
import json
import os
import pickle
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import ckptio
from ckptio._core.crc32c import crc32c, crc32c_combine
from seeds.tensorflow import entry, field, header, save_bundle, save_single, shape_of, slice_of, table
from support.values import assert_same, files_in, random_arrays
from support.web import serving

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SAMPLES = "dtypes/m.index first/m.ckpt sliced first_sliced objects by_size saved_model".split()  # noqa: SIM905
ARRAYS = {
    "w": np.arange(6, dtype="f4").reshape(2, 3),
    "ids": np.array([-1, 300]),
    "c": np.array([1 + 2j], "c8"),
}
DATA = "m.data-00000-of-00001"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """What TensorFlow wrote."""
    folder = tmp_path_factory.mktemp("tensorflow")
    shutil.unpack_archive(Path(__file__).with_name("tensorflow_samples") / "samples.zip", folder)
    return folder


def digests(source):
    checkpoint = ckptio.open(source) if isinstance(source, str | Path) else source
    return {
        name: {
            "dtype": str(tensor.dtype),
            "shape": list(tensor.shape),
            "sha256": hashlib.sha256(tensor.to_numpy(raw=True).tobytes()).hexdigest(),
        }
        for name, tensor in checkpoint.items()
    }


def expected_in(folder, sample):
    return json.loads((folder / "expected.json").read_text())[sample]


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize("sample", [*SAMPLES, "no_variables"])
def test_it_reads_what_tensorflow_does(saved, sample):
    checkpoint = ckptio.open(saved / sample)
    assert (checkpoint.format, checkpoint.skipped) == ("tensorflow", {})
    assert digests(checkpoint) == expected_in(saved, sample)
    with serving(saved) as web:
        assert digests(web.url(sample)) == expected_in(saved, sample)


@pytest.mark.parametrize("sample", SAMPLES)
def test_plans_store_pickle_and_run(saved, sample, tmp_path):
    text = ckptio.plan(saved / sample, tmp_path / "out.pt").to_json()
    assert json.loads(text)["ckptio_plan"] == 4
    pickle.loads(pickle.dumps(ckptio.Plan.from_json(text))).run()
    assert digests(tmp_path / "out.pt") == expected_in(saved, sample)
    assert digests(pickle.loads(pickle.dumps(ckptio.open(saved / sample)))) == expected_in(saved, sample)
    result = ckptio.verify(saved / sample, deep=True)
    assert (result.problems, result.unchecked) == ([], [])


def test_plans_with_no_crc32c_keep_their_version(tmp_path):
    np.savez(tmp_path / "m.npz", w=np.ones(3))
    document = json.loads(ckptio.plan(tmp_path / "m.npz", tmp_path / "out").to_json())
    assert document["ckptio_plan"] == 3
    assert [len(crc) for crc in document["body"]["crcs"]["model.safetensors"]] == [4]


@pytest.mark.parametrize(
    ("sample", "part"),
    [
        ("saved_model", "saved_model.pb"),
        ("saved_model", "variables/variables.index"),
        ("objects", "checkpoint"),
        ("first_sliced", "checkpoint"),
        ("by_size", "ckpt-1.data-00001-of-00003"),
        ("first_sliced", "modèle-5-00001-of-00002"),
    ],
)
def test_any_part_names_the_whole(saved, sample, part):
    assert digests(saved / sample / part) == expected_in(saved, sample)


def test_text_and_variants_are_reported_and_block_nothing(saved, tmp_path):
    left = ["data/.ATTRIBUTES/ITERATOR_STATE", "model/table/.ATTRIBUTES/table-keys"]
    assert sorted(ckptio.open(saved / "objects").metadata) == left
    report = ckptio.convert(saved / "objects", tmp_path / "out.safetensors")
    assert [sorted(note.subjects) for note in report.notes if note.code == "metadata-left-out"] == [left]


@pytest.mark.parametrize(
    "sample",
    [
        "srcnn_tf_v1",
        "srcnn_tf_v1/SRCNN.model-2550000",
        "mtcnn_pnet",
        "mtcnn_pnet/pnet-3000000.index",
        "serving_half_plus_two",
    ],
)
def test_published_files(frameworks, sample):
    listed = json.loads((frameworks / "published/expected.json").read_text())
    (expected,) = (each["tensors"] for name, each in listed.items() if name.startswith(sample))
    with serving(frameworks / "published") as web:
        assert digests(frameworks / "published" / sample) == digests(web.url(sample)) == expected


@pytest.mark.parametrize("sample", ["tf-bundle-a", "tf-savedmodel-a"])
def test_shared_samples(frameworks, sample):
    expected = digests(frameworks / sample / "expected.safetensors")
    with serving(frameworks / sample) as web:
        assert digests(frameworks / sample / "repo") == digests(web.url("repo")) == expected


@pytest.mark.parametrize("options", [{"snappy": True}, {"big_endian": True}])
def test_snappy_and_big_endian(tmp_path, options):
    index = save_bundle(tmp_path / "m", ARRAYS, **options)
    assert ckptio.open(index).table()["name"].to_pylist() == list(ARRAYS)
    ckptio.convert(index, tmp_path / "out.safetensors", strict=True)
    assert_same(load_file(tmp_path / "out.safetensors"), ARRAYS)


def test_no_other_format_claims_a_snappy_index(tmp_path):
    """It starts with the size of its first block, which may be the start of a pickle or of msgpack."""
    for length in [*range(70, 110), *range(200, 230)]:
        index = save_bundle(tmp_path / "m", {"w" * length: ARRAYS["w"]}, snappy=True)
        assert ckptio.open(index).format == "tensorflow"


def test_values_that_are_not_packed(tmp_path):
    arrays = {"ids": ARRAYS["ids"], "one": np.array([-5], "i4")}
    assert_same(ckptio.open(save_single(tmp_path / "m", arrays, packed=False)), arrays)


def test_unknown_types_are_skipped(tmp_path):
    checkpoint = ckptio.open(save_bundle(tmp_path / "m", ARRAYS, more={b"q": entry(29, (2,))}))
    assert checkpoint.skipped == {"q": "its TensorFlow type, int4, is not one of ckptio's dtypes"}


@pytest.mark.parametrize("path", ["b", "/home/me/run/b", r"C:\\run\\b", "../b", "gs://bucket/b"])
def test_the_pointer_gives_only_a_base_name(tmp_path, path):
    save_bundle(tmp_path / "run/a", {"old": ARRAYS["w"]})
    save_bundle(tmp_path / "run/b", {"new": ARRAYS["w"]})
    save_bundle(tmp_path / "b", {"outside": ARRAYS["w"]})
    (tmp_path / "run/checkpoint").write_bytes(f'model_checkpoint_path: "{path}"\r\n'.encode())
    assert list(ckptio.open(tmp_path / "run")) == ["new"]


def test_a_pointer_to_a_save_that_is_gone(tmp_path, web):
    save_bundle(tmp_path / "run/a", ARRAYS)
    history = "".join(f'all_model_checkpoint_paths: "{name}"\n' for name in "abc")
    (tmp_path / "run/checkpoint").write_text(f'model_checkpoint_path: "c"\n{history}')
    for source in tmp_path / "run", web.url("run"):
        (note,) = (n for n in ckptio.plan(source, tmp_path / "out.pt").notes if n.code == "stale-index")
        assert "'c', which is not there, so 'a.index' was taken" in note.text
    save_bundle(tmp_path / "run/b", ARRAYS)
    for source in tmp_path / "run", web.url("run"):
        with pytest.raises(ckptio.FormatError, match=r"Name the one that you mean: 'a.index', 'b.index'"):
            ckptio.open(source)


@pytest.mark.parametrize("name", ["gone", "checkpoint", ".."])
def test_a_pointer_with_no_save_at_all(tmp_path, name):
    (tmp_path / "checkpoint").write_text(f'model_checkpoint_path: "{name}"\n')
    with pytest.raises(ckptio.FormatError, match=f"'{name}', which does, is missing"):
        ckptio.open(tmp_path)


def test_a_shape_larger_than_the_file_is_refused_at_listing(tmp_path):
    key, whole = slice_of(b"w", (0, -1))
    listed = field(1, b"w") + field(2, shape_of([2**40])) + field(3, 1) + field(4, whole)
    (tmp_path / "m").write_bytes(table({b"": field(1, field(1, listed)), key: b""}))
    with pytest.raises(ckptio.FormatError, match="the values of tensor 'w' are missing"):
        ckptio.open(tmp_path / "m")


def test_leftovers_do_not_hide_another_model(saved, tmp_path):
    shutil.copy(saved / "saved_model/saved_model.pb", tmp_path)
    with pytest.raises(ckptio.FormatError, match=r"variables.index.*missing.*constants in the graph"):
        ckptio.open(tmp_path)
    (tmp_path / "checkpoint").write_text('model_checkpoint_path: "gone"\n')
    ckptio.convert(ckptio.Checkpoint(ARRAYS), tmp_path / "mine.safetensors")
    assert_same(ckptio.open(tmp_path), ARRAYS)


KEY, HALF = slice_of(b"s", (0, 1))
DAMAGED = {
    "has 4 bytes, but its shape needs 8": {b"x": entry(1, (2,), 48, bytes(4))},
    "'x' overlaps another": {b"x": entry(1, (1,), 0, bytes(4))},
    "'y' overlaps another": {b"y": entry(1, (1,), 2, bytes(4))},
    "cut short: its header describes 52 bytes": {b"x": entry(1, (1,), 48, bytes(4))},
    "in data file 1 of 1": {b"x": entry(1, (1,), 0, bytes(4), shard=1)},
    "data-00000-of-00002: the index names this file, which is missing": {b"": header(shards=2)},
    "impossibly large shape": {b"x": entry(1, (-1,))},
    "a slice of tensor 's' is missing": {b"s": entry(1, (2,)) + field(7, HALF)},
    "overlap or leave a gap": {b"s": entry(1, (2,)) + field(7, HALF), KEY: entry(1, (1,), 48, bytes(4))},
    "protobuf is damaged": {b"x": b"\x12\x05"},
    "has version 2": {b"": header(least_reader=2)},
}


@pytest.mark.parametrize("message", DAMAGED)
def test_damaged_bundles(tmp_path, message):
    with pytest.raises(ckptio.Error, match=message):
        ckptio.open(save_bundle(tmp_path / "m", ARRAYS, more=DAMAGED[message]))


@pytest.mark.parametrize("snappy", [False, True])
def test_no_changed_byte_of_an_index_changes_the_result(tmp_path, snappy):
    index = save_bundle(tmp_path / "m", ARRAYS, snappy=snappy)
    original, opened = index.read_bytes(), 0
    for at in range(len(original)):
        flip(index, at)
        try:
            assert_same(ckptio.open(index), ARRAYS)
            opened += 1
        except ckptio.Error:
            pass
        index.write_bytes(original)
    assert opened <= 40 + 16  # the footer's padding, and the empty block that nothing uses


def test_missing_and_unfinished_files(saved, tmp_path):
    index = save_bundle(tmp_path / "m", ARRAYS)
    with pytest.raises(ckptio.FormatError, match=r"Call it PREFIX\.index"):
        ckptio.open(shutil.copy(index, tmp_path / "renamed"))
    for path in index, save_single(tmp_path / "single", {"w": ARRAYS["w"]}):
        os.truncate(path, path.stat().st_size - 1)
        with pytest.raises(ckptio.FormatError, match="cut short"):
            ckptio.open(path)
    with pytest.raises(ckptio.FormatError, match="'modèle-5-00001-of-00002' is missing"):
        ckptio.open(shutil.copy(saved / "first_sliced/modèle-5-00000-of-00002", tmp_path))


@pytest.mark.parametrize(
    "limit", [{"max_file_tensors": 2}, {"max_rank": 1}, {"max_header_bytes": 50}, {"max_name_bytes": 2}]
)
def test_limits(tmp_path, limit):
    arrays = {"w": ARRAYS["w"], "ids": ARRAYS["ids"], "b": ARRAYS["w"]}
    for path in save_bundle(tmp_path / "m", arrays), save_single(tmp_path / "single", arrays):
        assert len(ckptio.open(path, limits=ckptio.Limits(max_file_tensors=3))) == 3
        with pytest.raises(ckptio.LimitError, match=next(iter(limit))):
            ckptio.open(path, limits=ckptio.Limits(**limit))


def test_shared_beginnings_count_towards_the_limit(tmp_path):
    names = {b"x" * 1000 + b"%d" % number: entry(7, ()) for number in range(200)}
    (tmp_path / "m.index").write_bytes(table({b"": header()} | names, per_block=1000))
    with pytest.raises(ckptio.LimitError, match="names in the table"):
        ckptio.open(tmp_path / "m.index", limits=ckptio.Limits(max_header_bytes=100_000))


def _saved_large(kind, folder):
    """The checkpoint, and the file whose middle is a tensor's."""
    values = np.random.default_rng(0).random((600, 300), "f4")
    if kind in ("bundle", "big-endian"):
        return save_bundle(folder / "m", {"w": values}, big_endian=kind != "bundle"), folder / DATA
    if kind == "varints":
        values = np.full((1000, 500), -1, "i4")
    return (save_single(folder / "m", {"w": values}),) * 2


@pytest.mark.parametrize("options", [{}, {"cast": "bfloat16", "memory": "64KiB"}])
@pytest.mark.parametrize("kind", ["bundle", "big-endian", "first", "varints"])
def test_damaged_values_neither_convert_nor_verify(tmp_path, kind, options):
    source, data = _saved_large(kind, tmp_path)
    assert ckptio.convert(source, tmp_path / "good", strict=True, **options).status == "converted"
    flip(data, data.stat().st_size // 2)
    with pytest.raises(ckptio.FormatError, match="fails its CRC check"):
        ckptio.Plan.from_json(ckptio.plan(source, tmp_path / "out", **options).to_json()).run()
    assert "model.safetensors" not in files_in(tmp_path / "out")
    assert "fails its CRC check" in ckptio.verify(source, deep=True).problems[0]


def test_a_crc_is_put_together_from_several_shards(tmp_path):
    source, data = _saved_large("bundle", tmp_path)

    def convert(dest):
        whole = ckptio.open(source)["w"]
        halves = ckptio.Checkpoint({"top": whole[:250], "bottom": whole[250:]})
        return ckptio.convert(halves, tmp_path / dest, max_shard_size=450_000)

    assert convert("good").status == "converted"
    flip(data, 5)
    with pytest.raises(ckptio.FormatError, match="tensor 'w' fails its CRC check"):
        convert("out")


def test_crc32c_combines():
    assert crc32c(b"123456789") == 0xE3069283  # from RFC 3720
    chance = random.Random(0)
    for length in (0, 1, 2, 3, 255, 4096, 1_000_003):
        first, second = chance.randbytes(9), chance.randbytes(length)
        assert crc32c_combine(crc32c(first), crc32c(second), length) == crc32c(first + second)


@pytest.mark.parametrize(("save", "name", "requests"), [(save_bundle, "m.index", 2), (save_single, "m", 2)])
def test_listing_reads_no_values(tmp_path, web, save, name, requests):
    arrays = random_arrays(12, (300, 300))
    save(tmp_path / "m", arrays)
    checkpoint = ckptio.open(web.url(name))
    assert len(checkpoint.table()) == 12
    assert len(web.log) == requests
    assert_same(checkpoint, arrays)


def save_slices(prefix, rows_by_name):
    """Tensors of two rows, of which only some were saved."""
    arrays, more = {}, {}
    for name, rows in rows_by_name.items():
        more[name] = entry(1, (2, 3))
        for row in rows:
            key, message = slice_of(name, (row, 1), (0, -1))
            arrays[key], more[name] = ARRAYS["w"][row : row + 1], more[name] + field(7, message)
    return save_bundle(prefix, arrays, more=more)


def test_slots_whose_parts_have_names_of_their_own(tmp_path):
    index = save_slices(tmp_path / "m", {b"emb": [0, 1], b"emb/art_0/Adam": [0], b"emb/art_1/Adam": [1]})
    assert list(ckptio.open(index).skipped) == ["emb/art_0/Adam", "emb/art_1/Adam"]
    with pytest.raises(ckptio.PlanError, match="only a part of this slot of 'emb'"):
        ckptio.convert(index, tmp_path / "all.safetensors")
    ckptio.convert(index, tmp_path / "model.safetensors", subtree="auto")
    assert_same(ckptio.open(tmp_path / "model.safetensors"), {"emb": ARRAYS["w"]})


@pytest.mark.parametrize("other", [{b"emb/Adam": [0, 1]}, {b"emb/art_0/Adam": [0]}, {b"em": [0, 1]}])
def test_a_weight_that_lacks_a_slice_is_damage(tmp_path, other):
    with pytest.raises(ckptio.FormatError, match="'emb' overlap or leave a gap"):
        ckptio.open(save_slices(tmp_path / "m", {b"emb": [0], **other}))
