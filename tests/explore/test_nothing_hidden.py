"""Odd names, added rows and short listings must not hide what went wrong."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._explore import table_view
from ckptio._explore.layers import layers_and_parts
from ckptio._explore.marking import mark_of

ONES = np.ones((4, 2), np.float32)


@pytest.mark.parametrize(
    "expected",
    [
        {"blocks_7.attn.w": 7, "head.0.w": 0},
        {"conv1.w": None, "layer1.0.conv1.w": 1, "layer4.0.conv1.w": 4, "layer4.0.conv2.w": 4},
        {"layers_10/mlp/0/k": 10},
        {"h2/attn/0/w": 2, "h10/attn/0/w": 10, "head.0.w": 0},
        {"gpt2.h.3.fc1.w": 3, "gpt2.h.3.fc2.w": 3, "gpt2.h.30.fc2.w": 30, "gpt2.wte.w": None},
        {"w.1": 1, "w.10": 10, "w.1.b": 1},
    ],
)
def test_each_name_has_its_own_layer(expected):
    parts = [name if n is None else name.replace(str(n), "*", 1) for name, n in expected.items()]
    assert layers_and_parts(list(expected)) == (list(expected.values()), parts)


@pytest.mark.parametrize("swap", [1, -1])
def test_nans_in_added_rows_count(swap):
    grown = np.concatenate([ONES, np.full((3, 2), np.nan, np.float32)])
    sides = [ckptio.Checkpoint({"embed": each}) for each in (ONES, grown)][::swap]
    table = ckptio.diff(*(each.replace({**each, "head": each["embed"]}) for each in sides))
    assert table.select(["not_finite", "rel_l2"]).to_pydict() == {"not_finite": [6, 6], "rel_l2": [None] * 2}
    assert "green: NaN" in ckptio.plot.diff(table).get_title()


def test_top_names_what_is_missing_or_reshaped(tmp_path, cli):
    tensors = {f"h.{n}.w": ONES for n in range(6)}
    save_file(tensors, tmp_path / "a.safetensors")
    save_file({f"h.{n}.w": ONES * 2 for n in range(3)} | {"h.3.w": np.ones(3)}, tmp_path / "b.safetensors")
    lines = cli("diff", *sorted(tmp_path.iterdir()), "--top", 1).stdout.splitlines()
    assert lines[-2:] == ["shape: h.3.w", "only_a: h.[4-5].w"]


def test_a_finished_run_tells_of_its_steps(tmp_path, cli):
    for folder in (tmp_path, tmp_path / "checkpoint-2", tmp_path / "checkpoint-10"):
        folder.mkdir(exist_ok=True)
        save_file({"w": ONES}, folder / "model.safetensors")
    hint = "2 steps of a run: add --steps"
    assert hint in cli("stats", tmp_path).stdout
    assert hint in cli("stats", tmp_path, "--optimizer").stderr
    assert "--steps" not in cli("stats", tmp_path / "checkpoint-2").stdout
    listed = json.loads(cli("stats", tmp_path, "--steps", "--sort", "step", "--json").stdout)["tensors"]
    assert [row["step"] for row in listed] == [2, 10]


@pytest.mark.parametrize("command", ["ls", "stats", "diff", "average"])
def test_the_help_shows_no_python_types(cli, command):
    text = cli(command, "--help").stdout
    assert [each for each in ("Usage", "<str>", "<list", "[[") if each in text] == ["Usage"]


def test_a_display_keeps_the_columns_as_they_were_chosen():
    table = ckptio.Checkpoint({"w": ONES}).stats(columns={"mine": lambda tensor: 1})
    assert table_view.shown(table, mark_of(table)).header[:2] == ["name", "mine"]
    chosen = ["absmax", "name", "max", "mine"]
    assert table_view.shown(table.select(chosen), mark_of(table)).header == chosen
