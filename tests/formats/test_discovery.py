"""From what a user names to the checkpoint there: folders, indexes and pipelines."""

import json
import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
import torch
from fsspec.implementations.local import LocalFileSystem
from safetensors.numpy import save_file

import ckptio
from seeds.index import save_set
from support.values import assert_same, random_arrays
from support.web import FileHandler, serving

ARRAYS = random_arrays(3)
SECOND = "model-00002-of-00003.safetensors"


def fill(folder, *names):
    """Each file is, or is an index that leads to, one tensor with the file's own name."""
    for name in names:
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".json"):
            path.write_text(json.dumps({"weight_map": {name: f"{name}.shard"}}))
            path = folder / f"{name}.shard"
        save_file({name: np.ones(1)}, path)
    return folder


@pytest.fixture
def index(tmp_path):
    return save_set(tmp_path / "repo", ARRAYS)


def edit(index, **changes):
    content = json.loads(index.read_text())
    index.write_text(json.dumps({"weight_map": content["weight_map"] | changes}))


@pytest.fixture(params=["disk", "http", pytest.param("s3", marks=pytest.mark.heavy)])
def open_in_store(request, tmp_path):
    def open_in_store(path):
        relative = str(path.relative_to(tmp_path))
        if request.param == "s3":
            bucket = request.getfixturevalue("bucket")
            bucket.upload(tmp_path, "top")
            return ckptio.open(bucket.url(f"top/{relative}"), storage_options=bucket.s3.options)
        return ckptio.open(path if request.param == "disk" else request.getfixturevalue("web").url(relative))

    return open_in_store


def test_a_folder_or_an_index_opens_the_set_and_a_shard_opens_alone(index, open_in_store):
    for path in index, index.parent:
        checkpoint = open_in_store(path)
        assert (list(checkpoint), checkpoint.format) == (list(ARRAYS), "safetensors")
        assert_same(checkpoint, ARRAYS)
    assert list(open_in_store(index.with_name(SECOND))) == ["layers.1.weight"]


PRECEDENCE = [
    "model.safetensors.index.json",
    "model.safetensors",
    "pytorch_model.bin.index.json",
    "pytorch_model.bin",
    "model.gguf",
    "model.npz",
    "model.parquet",
    "model.arrow",
    "model.fp16.safetensors",
    "adapter_model.safetensors",
    "consolidated.safetensors",
    "consolidated.pth",
]


@pytest.mark.filterwarnings("ignore:.*does not cover")
def test_precedence(tmp_path, web):
    fill(tmp_path, *PRECEDENCE, "training_args.bin", "optimizer.pt", "original/model.safetensors")
    for name in PRECEDENCE:
        assert list(ckptio.open(tmp_path)) == [name]
        if not any(word in name for word in ("fp16", "consolidated")):
            assert list(ckptio.open(web.url())) == [name]
        (tmp_path / name).unlink()


def test_a_format_chooses_among_the_copies(tmp_path):
    torch.save({"w": torch.ones(1)}, fill(tmp_path, "model.safetensors") / "pytorch_model.bin")
    assert list(ckptio.open(tmp_path, format="torch")) == ["w"]
    with pytest.raises(ckptio.FormatError, match="no weights in gguf"):
        ckptio.open(tmp_path, format="gguf")
    with pytest.raises(ckptio.FormatError, match="not a torch file"):
        ckptio.open(tmp_path / "model.safetensors", format="torch")


@pytest.mark.parametrize(
    "name",
    ["model.safetensors.index.fp16.json", "model.safetensors.fp16.index.json", "MODEL.SAFETENSORS", "x.ckpt"],
)
def test_a_folders_only_model_opens_whatever_its_name(tmp_path, name):
    assert list(ckptio.open(fill(tmp_path, name, "optimizer.pt", "dataset.parquet"))) == [name]


def test_a_folder_of_several_models_asks_which(tmp_path):
    with pytest.raises(ckptio.FormatError, match=r"several checkpoints \('a.pt', 'b.safetensors'\)"):
        ckptio.open(fill(tmp_path, "a.pt", "b.safetensors"))


@pytest.mark.filterwarnings("error::UserWarning")
def test_stray_weights_are_warned_of_and_other_copies_are_not(index):
    fill(index.parent, "pytorch_model.bin", "model.fp16.safetensors")
    assert_same(ckptio.open(index.parent), ARRAYS)
    fill(index.parent, "model-00001-of-00009.safetensors")
    with pytest.warns(UserWarning, match="does not cover.*'model-00001-of-00009.safetensors'"):
        assert_same(ckptio.open(index.parent), ARRAYS)


def test_a_missing_shard_is_named(index, open_in_store):
    index.with_name(SECOND).unlink()
    with pytest.raises(ckptio.FormatError, match=f"{SECOND}', which is missing"):
        open_in_store(index.parent)


def test_shards_without_their_index_are_not_taken_for_the_model(index):
    index.unlink()
    with pytest.raises(ckptio.FormatError, match=f"not their index, '{index.name}'"):
        ckptio.open(index.parent)


def test_an_index_that_promises_more_than_a_shard_holds(index):
    edit(index, ghost=SECOND)
    with pytest.raises(ckptio.FormatError, match=f"puts 'ghost' in the shard '{SECOND}', which lacks"):
        ckptio.open(index)


def test_a_shard_that_holds_more_than_the_index_says(index):
    save_file({"layers.1.weight": np.ones(1), "layers.0.weight": np.ones(1)}, index.with_name(SECOND))
    checkpoint = ckptio.open(index)
    assert checkpoint["layers.0.weight"].shape == ARRAYS["layers.0.weight"].shape
    assert f"'{SECOND}' holds a second 'layers.0.weight'" in ckptio.verify(index).doubts[0]


@pytest.mark.parametrize("over_http", [False, True])
@pytest.mark.parametrize(
    "shard",
    [
        "../{name}",
        "a/../../{name}",
        "..\\{name}",
        "{path}",
        "file://{path}",
        "{url}",
        "simplecache::{name}",
        "",
    ],
)
def test_an_index_cannot_name_a_file_outside_its_folder(tmp_path, index, web, shard, over_http):
    name = "outside.safetensors"
    fill(tmp_path, name)
    edit(index, **{name: shard.format(name=name, path=tmp_path / name, url=web.url(name))})
    with pytest.raises(ckptio.FormatError, match="not a plain path inside its own folder"):
        ckptio.open(web.url(f"repo/{index.name}") if over_http else index)
    assert not any(name in request.path for request in web.log)


@pytest.mark.parametrize("shard", ["sub/a b#?.safetensors", "./%2e%2e[1]*é.safetensors"])
def test_a_shards_name_means_just_that_file(index, open_in_store, shard):
    (index.parent / "sub").mkdir()
    index.with_name(SECOND).rename(index.parent / shard)
    edit(index, **{"layers.1.weight": shard})
    assert_same(open_in_store(index), ARRAYS)


BAD_INDEXES = {
    "a config": ('{"model_type": "gpt2"}', "not an index"),
    "a list": ("[]", "not an object"),
    "empty": ("", "is empty"),
    "cut": ('{"weight_map": {"a": "b', "not valid JSON"),
    "no file": ('{"weight_map": {"a": null}}', "no file name for 'a'"),
    "two files for a tensor": ('{"weight_map": {"a": "b", "a": "c"}}', "two different values for 'a'"),
    "itself": ('{"weight_map": {"a": "model.safetensors.index.json"}}', "not a checkpoint"),
    "a folder": ('{"weight_map": {"a": "."}}', "missing|plain path"),
    "half a surrogate pair": ('{"weight_map": {"a": "\\ud800"}}', "not valid JSON"),
    "deep": ('{"a":' * 100_000, "nested too deeply"),
}


@pytest.mark.parametrize("case", BAD_INDEXES)
def test_a_bad_index_is_explained(index, case):
    text, message = BAD_INDEXES[case]
    index.write_text(text)
    with pytest.raises(ckptio.FormatError, match=rf"index\.json.*({message})"):
        ckptio.open(index.parent)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_and_a_config_as_editors_save_them(index, encoding):
    config = {"name": "é", "layers": 3}
    wrong_total = json.loads(index.read_text()) | {"metadata": {"total_size": 1}, "note": None}
    for path, value in (index, wrong_total), (index.with_name("config.json"), config):
        path.write_text(f"\n{json.dumps(value, indent=2, ensure_ascii=False)}\n", encoding, newline="\r\n")
    checkpoint = ckptio.open(index.parent)
    assert_same(checkpoint, ARRAYS)
    assert checkpoint.config == config


@pytest.mark.parametrize("spelling", ["{}/repo/", "~/repo", "file://{}/repo", "./repo", "repo/../repo"])
def test_ways_to_spell_a_folder(tmp_path, index, monkeypatch, spelling):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    assert_same(ckptio.open(spelling.format(tmp_path)), ARRAYS)


def test_a_hub_cache_snapshot_of_links(tmp_path, index):
    snapshot = tmp_path / "snapshots/0123"
    snapshot.mkdir(parents=True)
    for number, path in enumerate(list(index.parent.iterdir())):
        path.rename(path.with_name(f"blob{number}"))
        (snapshot / path.name).symlink_to(f"../../repo/blob{number}")
    assert_same(ckptio.open(snapshot), ARRAYS)
    assert_same(ckptio.open(snapshot / index.name), ARRAYS)


@pytest.mark.parametrize("name", ["weights", "weights.gguf", "weights.json.bak", "WEIGHTS.BIN"])
def test_content_decides_the_format(tmp_path, open_in_store, name):
    assert open_in_store(fill(tmp_path, name) / name).format == "safetensors"


@pytest.mark.parametrize(
    "open_in_store", ["disk", pytest.param("s3", marks=pytest.mark.heavy)], indirect=True
)
def test_a_folder_named_like_a_file(tmp_path, open_in_store):
    assert_same(open_in_store(save_set(tmp_path / "last.ckpt", ARRAYS).parent), ARRAYS)


def test_a_pipeline_puts_each_components_name_first(tmp_path, open_in_store):
    save_set(tmp_path / "pipe/unet", ARRAYS)
    fill(tmp_path / "pipe/vae", "diffusion_pytorch_model.safetensors")
    components = {name: ["diffusers", name] for name in ("unet", "vae", "scheduler")} | {"x": [None, None]}
    (tmp_path / "pipe/model_index.json").write_text(json.dumps(components))
    expected = [*(f"unet.{name}" for name in ARRAYS), "vae.diffusion_pytorch_model.safetensors"]
    assert list(open_in_store(tmp_path / "pipe")) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["../outside"], "not a plain path"),
        ([f"tokenizer{n}" for n in range(1000)], "1,000 components"),
        (["scheduler"], "none of its components has weights"),
        (["unet"], "unet is a folder with no weights"),
    ],
)
def test_a_bad_pipeline_is_explained(tmp_path, names, message):
    (tmp_path / "model_index.json").write_text(json.dumps({name: ["diffusers", "X"] for name in names}))
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(tmp_path)


def test_an_http_folder_with_no_usual_name_says_so(tmp_path, web):
    fill(tmp_path / "repo", "unusual.safetensors")
    with pytest.raises(ckptio.StorageError, match="none of the usual names"):
        ckptio.open(web.url("repo/"))


@pytest.mark.parametrize(("to", "trips"), [("safetensors", 3), ("torch", 5)])
def test_64_shards_list_in_a_few_round_trips(tmp_path, to, trips):
    arrays = random_arrays(64, (300, 256))
    ckptio.convert(ckptio.Checkpoint(arrays), tmp_path / "repo", to=to, max_shard_size=1, fsync=False)
    # No request of a group is answered until all of the group wait, so each opening of a gate is one trip.
    opened = []
    sizes = {"-of-": 64, r"/(diffusion_pytorch_)?model\.safetensors": 4, "/repo/": 18, "": 1}
    gates = {pattern: threading.Barrier(n, lambda: opened.append(1), 20) for pattern, n in sizes.items()}

    class Gated(FileHandler):
        def serve(self):
            with suppress(threading.BrokenBarrierError):
                next(gate for pattern, gate in gates.items() if re.search(pattern, self.path)).wait()
            super().serve()

    with serving(tmp_path, Gated) as web:
        assert len(ckptio.open(web.url("repo"))) == 64
    assert not any(gate.broken for gate in gates.values())
    assert len(opened) == trips


def test_one_slow_folder_does_not_hold_up_another(index):
    index.with_name("config.json").write_text('{"a": 1}')
    both = threading.Barrier(2, timeout=20)

    class Slow(LocalFileSystem):
        def ls(self, path, **options):
            both.wait()
            return super().ls(path, **options)

        def cat_file(self, path, **options):
            if path.endswith("config.json"):
                both.wait()
            return super().cat_file(path, **options)

    with ThreadPoolExecutor(2) as pool:
        configs = pool.map(lambda _: ckptio.open(index.parent, filesystem=Slow()).config, range(2))
        assert list(configs) == [{"a": 1}] * 2


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 90868376\n"
NOT_WEIGHTS = {
    "LFS pointer": (LFS, ckptio.FormatError, "Git LFS pointer.*90,868,376 bytes.*git lfs pull"),
    "LFS pointer from Windows": (LFS.replace(b"\n", b"\r\n"), ckptio.FormatError, "90,868,376 bytes"),
    "page": (b"\n<!DOCTYPE html><title>Sign in</title>", ckptio.FormatError, "HTML page"),
    "empty": (b"", ckptio.FormatError, "is empty"),
    "zeros": (bytes(5000), ckptio.FormatError, "nothing but zeros"),
    "HDF5": (b"\x89HDF\r\n\x1a\n", ckptio.FormatError, "HDF5 file is damaged"),
    "ONNX": (b"\x08\x07\x12\x07pytorch", ckptio.UnsupportedError, "ONNX"),
    "gzip": (b"\x1f\x8b\x08\0", ckptio.UnsupportedError, "gzip. Decompress"),
    "text": (b"Entry not found", ckptio.FormatError, "starts with b'Entry not found'"),
}


@pytest.mark.parametrize("case", NOT_WEIGHTS)
def test_the_cause_is_named_for_a_file_and_for_a_shard(index, web, case):
    content, error, message = NOT_WEIGHTS[case]
    index.with_name(SECOND).write_bytes(content)
    for url in index.with_name(SECOND), index.parent, web.url(f"repo/{SECOND}"), web.url("repo"):
        with pytest.raises(error, match=f"{SECOND}.*{message}"):
            ckptio.open(url)


@pytest.mark.parametrize("to", ["safetensors", "mila", "gguf", "npy"])
def test_a_cut_download_is_named_with_both_sizes(tmp_path, to):
    path = tmp_path / "m.bin"
    if to == "npy":
        np.save(path := tmp_path / "m.npy", np.ones(500))
    else:
        ckptio.convert(ckptio.Checkpoint(ARRAYS), path, to=to)
    whole = path.read_bytes()
    path.write_bytes(whole[:1200])
    with pytest.raises(ckptio.FormatError, match=f"cut short.*{len(whole):,} bytes but it has 1,200"):
        ckptio.open(path)


def test_an_unzipped_pytorch_file_is_named_and_the_remedy_works(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "m.pt")
    shutil.unpack_archive(tmp_path / "m.pt", tmp_path, "zip")
    with pytest.raises(ckptio.FormatError, match="unzipped: zip the folder again"):
        ckptio.open(tmp_path / "m")
    assert_same(
        ckptio.open(shutil.make_archive(tmp_path / "again", "zip", tmp_path, "m")), {"w": torch.ones(2)}
    )


def test_a_folder_with_no_weights_says_what_it_has(tmp_path):
    with pytest.raises(ckptio.FormatError, match=r"a folder with no weights$"):
        ckptio.open(tmp_path)
    fill(tmp_path, "model.onnx", "training_args.bin", "checkpoint-5/model.safetensors")
    with pytest.raises(ckptio.FormatError, match=r"no weights; its folders are 'checkpoint-5'.*'model.onnx'"):
        ckptio.open(tmp_path)


def test_a_path_that_does_not_exist_is_named(tmp_path, open_in_store):
    for name in "absent", "absent.safetensors", "absent.gguf":
        with pytest.raises(ckptio.StorageError, match=name):
            open_in_store(tmp_path / name)
