"""What is under a prefix."""

import json

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.numpy import save

import ckptio
from support.proxy import relayed

ONE = save({"layers.0.q_proj.weight": np.ones((128, 128), "f4"), "norm.weight": np.ones(128, "f2")})
CONFIG = b'{"architectures": ["LlamaForCausalLM"], "model_type": "llama"}'
FILES = {
    "plain/config.json": CONFIG,
    "plain/model.safetensors": ONE,
    "plain/training_args.bin": b"x",
    "plain/extras/labels.pkl": b"x",
    "plain/extras/table.bin": b"raw",
    "twin.safetensors": ONE,
    "lora/adapter_config.json": b'{"peft_type": "LORA"}',
    "lora/adapter_model.safetensors": ONE,
    "pipe/model_index.json": b'{"_class_name": "P", "unet": ["diffusers", "U"]}',
    "pipe/unet/diffusion_pytorch_model.safetensors": ONE,
    "cut\x1b/model.safetensors": ONE[:-9],
    "bad-config/config.json": b"{",
    "bad-config/model.safetensors": ONE,
    "bare/config.json": CONFIG,
    "keras/config.json": CONFIG,
    "keras/tf_model.h5": b"\x89HDF",
    "loose.msgpack": b"\x81\xa1a\1",
    "a::b/model.safetensors": ONE,
    "data/train.parquet": b"x",
}


@pytest.fixture
def prefix(tmp_path):
    for path, data in FILES.items():
        (tmp_path / "in" / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / path).write_bytes(data)
    tied, moments = torch.ones(3, 5), {"state": {0: {"exp_avg": torch.ones(99)}}}
    torch.save({"model": {"a": tied, "b": tied}, "optimizer": moments}, tmp_path / "in/last.ckpt")
    ckptio.convert(tmp_path / "in/plain", tmp_path / "in/int4", quantize="int4", strict=False)
    return tmp_path / "in"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("store", ["disk", pytest.param("s3", marks=pytest.mark.heavy)])
def test_each_repo_has_a_row(prefix, store, request):
    url, options = str(prefix), None
    if store == "s3":
        bucket = request.getfixturevalue("bucket")
        url, options = bucket.upload(prefix, "in"), bucket.s3.options
    table = ckptio.scan(url, storage_options=options)
    rows = {row["source"].removeprefix(f"{url}/"): row for row in table.to_pylist()}
    assert {path: (row["kind"], row["status"]) for path, row in rows.items()} == {
        "plain": ("model", "ok"),
        "int4": ("model", "ok"),
        "twin.safetensors": ("model", "ok"),
        "lora": ("adapter", "ok"),
        "pipe": ("pipeline", "ok"),
        "last.ckpt": ("training", "ok"),
        "cut\x1b": (None, "broken"),
        "bad-config": ("model", "broken"),
        "bare": (None, "broken"),
        "a::b": ("model", "ok"),
        "keras": (None, "broken"),
        "loose.msgpack": (None, "unsupported"),
    }
    count = 128 * 129
    assert rows["plain"] == {
        "source": f"{url}/plain",
        "kind": "model",
        "format": "safetensors",
        "architecture": "LlamaForCausalLM",
        "quantization": None,
        "tensors": 2,
        "parameters": count,
        "dtypes": ["float32", "float16"],
        "bytes": 128 * 128 * 4 + 256,
        "pickles": ["extras/labels.pkl", "training_args.bin"],
        "status": "ok",
        "error": None,
        "structure": rows["twin.safetensors"]["structure"],
        "refused_imports": ["<not read: extras/labels.pkl>", "<not read: training_args.bin>"],
    }
    assert rows["int4"]["structure"] != rows["plain"]["structure"]
    assert (rows["int4"]["parameters"], rows["int4"]["quantization"]) == (count, "compressed-tensors")
    assert (rows["last.ckpt"]["parameters"], rows["last.ckpt"]["pickles"]) == (15, ["last.ckpt"])
    assert rows["pipe"]["architecture"] == "P"
    assert "cut short" in rows["cut\x1b"]["error"]


def test_a_repo_costs_a_request_for_its_header_and_one_for_its_config(bucket):
    for number in range(5):
        bucket.put(f"{number}/model.safetensors", ONE), bucket.put(f"{number}/config.json", CONFIG)
    with relayed(bucket.s3) as relay:
        assert len(ckptio.scan(bucket.url(), storage_options=relay.options)) == 5
    assert (len(relay.calls("list")), len(relay.calls("get"))) == (1, 10)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_command_has_totals_filters_and_a_report(prefix, tmp_path, cli):
    done = cli("scan", prefix)
    assert done.returncode == 0
    assert "\x1b" not in done.stdout
    assert "by status: 7 ok" in done.stdout
    assert f"pickles: {prefix}/last.ckpt" in done.stdout
    flags = ["--only", "p*", "--only", "typo", "--skip", "*pe", "--report", tmp_path / "r.parquet"]
    done = cli("scan", prefix, *flags, "--json")
    printed = json.loads(done.stdout)
    assert "'typo' matches nothing" in done.stderr
    assert printed["repos"] == pq.read_table(tmp_path / "r.parquet").to_pylist()
    assert printed["with_pickles"] == [f"{prefix}/plain"]
    listed = json.loads(cli("ls", prefix / "plain", "--json").stdout)["totals"]
    assert printed["totals"]["dtype"]["float32"] | {"tensors": 2} == listed | {"repos": 1}


def test_other_commands_point_to_scan(tmp_path):
    (tmp_path / "team/a").mkdir(parents=True)
    with pytest.raises(ckptio.FormatError, match="ckptio scan"):
        ckptio.open(tmp_path)
    assert "ckptio scan" in ckptio.verify(tmp_path).problems[0]
    with pytest.raises(ckptio.PlanError, match="found no repo"):
        ckptio.scan(tmp_path)
