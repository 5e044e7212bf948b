"""Every cap in `Limits` refuses by name, in each format that it applies to, and lifts when raised."""

import dataclasses
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptio
from seeds import onnx, pt2
from seeds.dcp import save_alone
from support.values import assert_same

ARRAYS = {f"layer.{number}": np.ones((2, 2, 2), "f4") for number in range(3)}
SHAPES = ["max_file_tensors", "max_rank", "max_name_bytes"]
PICKLES = ["max_pickle_bytes", "max_pickle_opcodes", "max_pickle_memory"]
SETTINGS = {
    "safetensors": [*SHAPES, "max_header_bytes", "max_array_items"],
    "mila": [*SHAPES, "max_header_bytes", "max_json_bytes"],
    "torch": [*SHAPES, *PICKLES, "max_pickle_nodes", "max_depth", "max_zip_members", "max_header_bytes"],
    "gguf": [*SHAPES, "max_gguf_header_bytes", "max_array_items"],
    "npz": [*SHAPES, "max_zip_members", "max_header_bytes"],
    "parquet": [*SHAPES, "max_header_bytes"],
    "arrow": [*SHAPES, "max_header_bytes"],
    "dcp": [*SHAPES, *PICKLES],
    "onnx": [*SHAPES, "max_header_bytes", "max_array_items"],
    "pt2": [*SHAPES, "max_zip_members", "max_header_bytes", "max_json_bytes", "max_array_items", "max_depth"],
    "index": ["max_tensors", "max_json_bytes", "max_array_items", "max_depth"],
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("limits")
    source = ckptio.Checkpoint(ARRAYS, metadata={"a": 1, "b": 2})
    for to in SETTINGS.keys() - {"dcp", "index", "torch", "npz", "onnx", "pt2"}:
        ckptio.convert(source, folder / to, to=to)
    ckptio.convert(source, folder / "index", max_shard_size=1)
    ckptio.convert(ckptio.Checkpoint(ARRAYS), folder / "npz", to="npz")
    tensors = {name: torch.from_numpy(array) for name, array in ARRAYS.items()}
    torch.save({"model": tensors}, folder / "torch")
    save_alone(folder / "dcp", tensors)
    onnx.save(folder / "onnx", ARRAYS)
    buffers = {name.replace(".", "_"): tensor for name, tensor in tensors.items()}
    pt2.save(folder / "m.pt2", pt2.Holder(buffers)).rename(folder / "pt2")
    return folder


@pytest.mark.parametrize(("name", "setting"), [(n, each) for n in SETTINGS for each in SETTINGS[n]])
def test_a_refusal_names_its_setting(saved, name, setting):
    assert len(ckptio.open(saved / name)) == 3
    with pytest.raises(ckptio.LimitError, match=rf"Limits\({setting}=...\) or --limit {setting}=N"):
        ckptio.open(saved / name, limits=ckptio.Limits(**{setting: 1}))


@pytest.mark.parametrize("setting", ["max_expanded_tensor_bytes", "max_expanded_bytes"])
def test_repeated_bytes_list_but_are_read_only_within_the_limits(tmp_path, setting):
    torch.save({"w": torch.ones(1).expand(100_000)}, tmp_path / "m.pt")
    checkpoint = ckptio.open(tmp_path / "m.pt", limits=ckptio.Limits(**{setting: 399_999}))
    with pytest.raises(ckptio.LimitError, match=f"{setting}="):
        checkpoint.to_numpy()
    for lifted in {setting: 400_000}, {setting: 399_999, "max_expansion": 100_000}:
        assert ckptio.open(tmp_path / "m.pt", limits=ckptio.Limits(**lifted))["w"].to_numpy().all()


WRITERS = ["safetensors", "torch", "mila", "gguf", "npz", "parquet", "arrow"]
MANY = ckptio.Checkpoint({f"{number:03}.{'x' * 50}": np.full(1, number, "f4") for number in range(100)})
HEADER_LIMITS = [
    *((to, "max_file_tensors", 30) for to in WRITERS),
    *((to, "max_header_bytes", 4000) for to in WRITERS if to != "gguf"),
    ("gguf", "max_gguf_header_bytes", 4000),
    ("safetensors", "max_array_items", 300),
    ("torch", "max_pickle_bytes", 4000),
    ("torch", "max_pickle_memory", 40_000),
    ("torch", "max_zip_members", 30),
    ("npz", "max_zip_members", 30),
]


@pytest.mark.parametrize(("to", "setting", "value"), HEADER_LIMITS)
def test_output_is_cut_to_fit_the_limits_or_refused(tmp_path, to, setting, value):
    limits = ckptio.Limits(**{setting: value})
    with pytest.raises(ckptio.LimitError, match=f"could not be opened again.*{setting}="):
        ckptio.plan(MANY, tmp_path / ("out" if to in ("mila", "npz") else "one.bin"), to=to, limits=limits)
    if to not in ("mila", "npz"):
        ckptio.convert(MANY, tmp_path / "out", to=to, limits=limits)
        assert_same(ckptio.open(tmp_path / "out", limits=limits), MANY)


def test_a_shard_that_just_fits_is_not_cut(tmp_path):
    ckptio.convert(MANY, tmp_path / "m.safetensors")
    size = int.from_bytes((tmp_path / "m.safetensors").read_bytes()[:8], "little")
    for most, shards in (size, 1), (size - 1, 2):
        plan = ckptio.plan(MANY, tmp_path / "out", limits=ckptio.Limits(max_header_bytes=most))
        assert len(plan.tasks) == shards


def test_safetensors_own_limit_holds_whatever_the_settings(tmp_path):
    source = ckptio.Checkpoint({f"{number}{'x' * 60_000}": np.zeros(1, "u1") for number in range(1700)})
    for limits in None, ckptio.Limits(max_header_bytes=10**9):
        assert len(ckptio.plan(source, tmp_path / "out", limits=limits).tasks) == 2
    with pytest.raises(ckptio.PlanError, match="safetensors allows 100,000,000"):
        ckptio.plan(source, tmp_path / "m.safetensors")


@pytest.mark.parametrize("to", ["safetensors", "torch", "parquet", "arrow"])
@pytest.mark.parametrize(
    ("setting", "name", "rank"),
    [("max_rank", "w", 41), ("max_name_bytes", "w" * 70_000, 1)],
    ids=["rank", "name"],
)
def test_a_tensor_that_open_would_refuse_is_refused_at_planning(tmp_path, to, setting, name, rank):
    source = ckptio.Checkpoint({name: np.ones((1,) * rank)})
    with pytest.raises(ckptio.LimitError, match=f"{setting}="):
        ckptio.plan(source, tmp_path / "out", to=to)
    raised = ckptio.Limits(**{setting: 70_000})
    ckptio.convert(source, tmp_path / "out", to=to, limits=raised)
    assert ckptio.open(tmp_path / "out", limits=raised)[name].shape == (1,) * rank


def test_an_index_takes_one_item_for_each_name(tmp_path):
    ckptio.convert(MANY, tmp_path, max_shard_size=20)
    assert len(ckptio.open(tmp_path, limits=ckptio.Limits(max_array_items=110))) == 100
    with pytest.raises(ckptio.LimitError, match=r"index\.json.*max_array_items="):
        ckptio.open(tmp_path, limits=ckptio.Limits(max_array_items=100))


def test_the_command_line_takes_a_limit(saved, cli):
    result = cli("ls", saved / "gguf", "--limit", "max_rank=2")
    assert result.returncode == 2
    assert "max_rank=N" in result.stderr


def test_the_docs_give_every_setting_with_its_default():
    page = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    units = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}
    rows = re.findall(r"^\| `(\w+)` \| ([\d,]+)( .iB)? \|", page, re.MULTILINE)
    documented = {name: int(number.replace(",", "")) * units[unit] for name, number, unit in rows}
    assert documented == dataclasses.asdict(ckptio.Limits())
