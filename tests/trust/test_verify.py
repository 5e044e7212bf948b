import json
import os

import pytest
from safetensors.numpy import save_file

import ckptio
from support.values import random_arrays

ARRAYS = random_arrays(2, (1024, 512))
SHARD = "model-00002-of-00002.safetensors"


def flip(path, at=-1000):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


@pytest.fixture
def repo(tmp_path):
    (tmp_path / "src").mkdir()
    save_file(ARRAYS, tmp_path / "src/model.safetensors")
    (tmp_path / "src/config.json").write_text('{"a": 1}')
    ckptio.convert(tmp_path / "src", tmp_path / "out", max_shard_size=1)
    return tmp_path / "out"


@pytest.mark.parametrize("to", ["safetensors", "torch", "mila", "gguf", "npz", "parquet", "arrow"])
def test_a_flipped_bit_fails_a_deep_check(tmp_path, to):
    report = ckptio.convert(ckptio.Checkpoint(ARRAYS), tmp_path, to=to)
    result = ckptio.verify(tmp_path, deep=True)
    assert result.ok and not result.unchecked
    flip(path := tmp_path / report.files[0], 1 << 20)
    assert ckptio.verify(tmp_path).ok
    for url in (tmp_path, path):
        assert f"{path} does not match the checksum" in ckptio.verify(url, deep=True).problems[0]


def test_a_plain_check_reads_only_headers(repo, web):
    assert ckptio.verify(web.url("out")).ok
    assert {request.headers["Range"] for request in web.log} == {"bytes=0-262143"}


def test_receipts_are_found_over_http(repo, web):
    flip(repo / SHARD)
    assert SHARD in ckptio.verify(web.url("out"), deep=True).problems[0]


@pytest.mark.parametrize(
    ("name", "damage", "cause"),
    [
        (SHARD, os.unlink, "missing"),
        (SHARD, lambda path: os.truncate(path, 5000), "cut short"),
        (SHARD, lambda path: os.truncate(path, 0), "empty"),
        (SHARD, lambda path: save_file({"other": ARRAYS["layers.0.weight"]}, path), "lacks"),
        ("model.safetensors.index.json", os.unlink, "not their index"),
        ("model.safetensors.index.json", lambda path: os.truncate(path, 50), "JSON"),
        ("config.json", os.unlink, "missing"),
    ],
)
def test_damage_shows_in_the_headers(repo, name, damage, cause):
    damage(repo / name)
    result = ckptio.verify(repo)
    assert not result.ok and name in result.problems[0] and cause in result.problems[0]


def test_every_damaged_file_is_named(repo):
    for path in [*repo.glob("*.safetensors"), repo / "config.json"]:
        flip(path, -2)
    assert len(ckptio.verify(repo, deep=True).problems) == 3


def test_zip_crcs_are_checked_without_a_receipt(tmp_path):
    import numpy as np
    import torch

    torch.save({name: torch.from_numpy(array) for name, array in ARRAYS.items()}, tmp_path / "m.pt")
    np.savez(tmp_path / "m.npz", **ARRAYS)
    np.savez_compressed(tmp_path / "deflated.npz", **ARRAYS)
    for path in tmp_path.iterdir():
        result = ckptio.verify(path, deep=True)
        assert result.ok and not result.unchecked
        flip(path, 1 << 20)
        assert ckptio.verify(path).ok and not ckptio.verify(path, deep=True).ok


def test_a_file_with_no_checksum_is_reported_as_unchecked(repo, tmp_path):
    result = ckptio.verify(tmp_path / "src", deep=True)
    assert result.ok and "no checksum" in result.unchecked[0]


def test_a_receipt_cannot_point_at_local_files(repo):
    receipt = json.loads((path := repo / f".ckptio/{SHARD}.receipt.json").read_text())
    copy = {"at": 0, "length": receipt["size"], "source": str(repo / "config.json"), "source_offset": 0}
    receipt["copied"] = [copy | {"source_size": 8, "source_version": ""}]
    receipt["xxh3"] = "99aa06d3014798d86001c324468d497f"  # of no bytes
    path.write_text(json.dumps(receipt))
    assert "no longer in the store" in ckptio.verify(repo / SHARD, deep=True).unchecked[0]


def test_the_command_exits_with_0_1_or_2(repo, cli):
    assert cli("verify", repo, "--deep").returncode == 0
    flip(repo / SHARD)
    failed = cli("verify", repo, "--deep", "--json")
    assert failed.returncode == 1 and SHARD in json.loads(failed.stdout)["problems"][0]
    absent = cli("verify", repo / "absent.safetensors")
    assert absent.returncode == 2 and "Traceback" not in absent.stderr


@pytest.mark.parametrize(
    ("name", "tensor", "is_stray"),
    [
        ("model-00002-of-00002.safetensors", "layers.0.weight", True),
        ("model-00003-of-00003.safetensors", "other", True),
        ("old.safetensors", "layers.0.weight", True),
        ("value_head.safetensors", "head", False),
        ("model.fp16.safetensors", "layers.0.weight", False),
        ("consolidated.safetensors", "layers.0.weight", False),
        ("backup/model.safetensors.old", "layers.0.weight", False),
    ],
)
def test_a_stray_is_what_a_loader_that_globs_would_mix_in(repo, tmp_path, name, tensor, is_stray):
    ckptio.convert(repo, whole := tmp_path / "whole")
    for folder in (whole, repo) if name == "old.safetensors" else (whole,):
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({tensor: ARRAYS["layers.1.weight"]}, folder / name)
    problems = ckptio.verify(whole).problems
    assert [problem.startswith(f"{whole / name} is a stray") for problem in problems] == [True] * is_stray
    # An index keeps such a loader from the other files.
    assert ckptio.verify(repo).ok and ckptio.verify(whole / "model.safetensors").ok
