"""Converting, checked with the reference libraries."""

import json

import numpy as np
import pytest
import torch
from safetensors import safe_open

import ckptio
from ckptio._core.limits import Limits
from ckptio._storage.local import LocalStore
from support.values import assert_same, files_in, load_shards

MINILM = "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def tensors():
    return {f"layers.{n}.w": torch.randn(64, 32).T for n in range(5)} | {
        "large": torch.randn(9000),
        "n": torch.tensor(1),
    }


@pytest.fixture
def source(tmp_path, tensors):
    torch.save(tensors, tmp_path / "model.pt")
    return tmp_path / "model.pt"


def test_shards_keep_to_the_size_and_match_their_index(tmp_path, source, tensors):
    report = ckptio.convert(source, tmp_path / "out", max_shard_size="20kB")
    index = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())
    assert_same(load_shards(tmp_path / "out"), tensors)
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())
    for file in set(index["weight_map"].values()):
        with safe_open(tmp_path / "out" / file, "pt") as shard:
            names = shard.keys()
            assert set(names) == {name for name, home in index["weight_map"].items() if home == file}
            assert len(names) == 1 or sum(tensors[name].nbytes for name in names) <= 20_000
            assert shard.metadata()["format"] == "pt"
    written = files_in(tmp_path / "out")
    assert (report.status, report.bytes) == ("converted", sum(map(len, written.values())))
    assert sorted(report.files) == [str(tmp_path / "out" / name) for name in written]


def test_the_same_input_gives_the_same_bytes_wherever_it_lies(tmp_path, source, web, bucket):
    options = {"max_shard_size": "20kB", "cast": "bfloat16"}
    ckptio.convert(source, tmp_path / "disk", **options)
    ckptio.convert(web.url(source.name), tmp_path / "web", memory="64KiB", **options)
    ckptio.convert(source, bucket.url("out"), dest_options=bucket.s3.options, **options)
    expected = files_in(tmp_path / "disk")
    assert files_in(tmp_path / "web") == expected
    assert files_in(bucket.download("out", tmp_path / "s3")) == expected


@pytest.mark.parametrize(
    ("dest", "to", "file", "format"),
    [
        ("out", None, "out/model.safetensors", "safetensors"),
        ("out.safetensors", None, "out.safetensors", "safetensors"),
        ("out.pt/", None, "out.pt/model.safetensors", "safetensors"),
        ("llama-3.1", None, "llama-3.1/model.safetensors", "safetensors"),
        ("out.PTH", None, "out.PTH", "torch"),
        ("out.bin", "mila", "out.bin", "mila"),
    ],
)
def test_the_destination_chooses_file_or_folder(tmp_path, dest, to, file, format):
    arrays = {"w": np.ones((2, 3), np.float32)}
    assert ckptio.convert(ckptio.Checkpoint(arrays), f"{tmp_path}/{dest}", to=to).files == [
        str(tmp_path / file)
    ]
    assert ckptio.open(tmp_path / file).format == format


@pytest.mark.parametrize(
    ("dest", "options", "cause"),
    [
        ("out.bin", {}, "--to torch or --to mila"),
        ("out", {"to": "dcp"}, "does not write"),
        ("out", {"to": "keras"}, "not a format"),
        ("out", {"exclude": "*"}, "no tensors"),
        ("out", {"ties": "share"}, "'copy' or 'drop'"),
        ("out", {"max_shard_size": 0}, "size"),
    ],
)
def test_an_impossible_request_writes_nothing(tmp_path, source, dest, options, cause):
    with pytest.raises(ckptio.PlanError, match=cause):
        ckptio.convert(source, tmp_path / dest, **options)
    assert list(tmp_path.iterdir()) == [source]


def test_planning_reads_headers_alone_and_its_estimate_holds(tmp_path, web):
    from safetensors.torch import save_file

    save_file({"a": torch.randn(1500, 1000), "b": torch.randn(10)}, tmp_path / "in.safetensors")
    source = ckptio.open(web.url("in.safetensors"))
    plan = ckptio.plan(source.select("a"), tmp_path / "out", cast="float16")
    estimate, before = plan.estimate, source.traffic
    assert before.bytes < 300_000
    assert not (tmp_path / "out").exists()
    calls = []
    report = plan.run(progress=lambda done, total: calls.append((done, total)))
    assert (estimate.read_bytes, estimate.write_bytes) == (source.traffic.bytes - before.bytes, report.bytes)
    assert calls == sorted(calls)
    assert calls[-1] == (3_000_000, 3_000_000)


def test_plans_and_reports_show_names_as_text(tmp_path, source):
    plan = ckptio.plan(source, tmp_path / "<b>out", max_shard_size="20kB")
    for shown in (plan, plan.run()):
        assert "<b>out" in repr(shown)
        assert "&lt;b&gt;out" in shown._repr_html_()
        assert "<b>out" not in shown._repr_html_()
        assert "model-00001-of-" in shown._repr_html_()


def test_a_hub_model_saved_by_torch_converts_from_s3_to_s3(hub, tmp_path, bucket):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    torch.save(load_file(hf_hub_download(MINILM, "model.safetensors")), tmp_path / "pytorch_model.bin")
    bucket.upload(tmp_path / "pytorch_model.bin", "repo/pytorch_model.bin")
    options = {"source_options": bucket.s3.options, "dest_options": bucket.s3.options}
    ckptio.convert(bucket.url("repo"), bucket.url("out"), max_shard_size="30MB", **options)
    shards = bucket.download("out", tmp_path / "out")
    assert len(list(shards.glob("*.safetensors"))) > 1
    assert_same(load_shards(shards), torch.load(tmp_path / "pytorch_model.bin"))


def test_the_readme_converts_a_hub_model_to_bfloat16(hub, tmp_path, cli, request):
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    command = next(
        line for line in (request.config.rootpath / "README.md").read_text().splitlines() if MINILM in line
    )
    arguments = command.partition(".venv/bin/ckptio ")[2].split()
    arguments[2] = tmp_path / arguments[2]
    assert cli(*arguments).returncode == 0
    original = load_file(hf_hub_download(MINILM, "model.safetensors"))
    assert_same(
        load_shards(arguments[2]),
        {n: t.bfloat16() if t.is_floating_point() else t for n, t in original.items()},
    )
    assert (arguments[2] / "model.safetensors.index.json").exists()


@pytest.mark.parametrize(
    ("dest", "options", "warning"),
    [
        ("out.pt", {"to": "npz"}, "its name says otherwise"),
        ("out.pt", {"max_shard_size": 1e3}, "shard size does not apply"),
        ("out", {"memory": "512"}, "give a unit"),
    ],
)
def test_a_likely_slip_gets_a_warning(tmp_path, source, dest, options, warning):
    (message,) = ckptio.plan(source, tmp_path / dest, **options).warnings
    assert warning in message


def test_a_url_that_pathlib_folded_is_not_a_local_folder(source, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ckptio.PlanError, match="two slashes"):
        ckptio.convert(source, type(source)("s3://bucket/out"))


def test_mistaken_arguments_are_named(source, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ckptio.PlanError, match="standard input or output"):
        ckptio.convert(source, "-")
    with pytest.raises(TypeError, match="Limits, not a dict"):
        ckptio.open(source, limits={"max_tensors": 3})
    with pytest.raises(TypeError, match="a dict or a function, not a list"):
        ckptio.open(source).rename(["a"])


def test_a_misplaced_region_is_told_its_place(s3, bucket):
    with pytest.raises(ckptio.PlanError, match="inside client_kwargs"):
        ckptio.open(bucket.url("model.bin"), storage_options=s3.options | {"region": "us-east-1"})


def test_write_takes_chunks_too(tmp_path, source, tensors):
    checkpoint = ckptio.open(source)
    ckptio.write(checkpoint.chunks(chunk_size="1KiB"), tmp_path / "out", catalog=checkpoint)
    assert_same(load_shards(tmp_path / "out"), tensors)


def test_reserved_space_neither_lengthens_a_file_nor_outlasts_it(tmp_path):
    sink = LocalStore(Limits()).create(str(tmp_path / "out"), size=64 << 20, memory=0, fsync=False)
    sink.write(bytes(1 << 20))
    assert [path.stat().st_size for path in tmp_path.iterdir()] == [1 << 20]
    sink.commit()
    assert (tmp_path / "out").stat().st_size == 1 << 20
    assert (tmp_path / "out").stat().st_blocks * 512 < 2 << 20
