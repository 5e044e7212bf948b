"""What a view prints can be taken at its word: its title, its ranges of layers, and the flags in the help."""

import json
import re

import matplotlib.pyplot as plt
import numpy as np
import pytest
from hypothesis import example, given, strategies as st
from safetensors.numpy import save_file

import ckptio
from ckptio._cli.main import application

plt.switch_backend("agg")


@pytest.fixture
def checkpoint(tmp_path):
    save_file(
        {"a.w": np.ones((2, 2), "float32"), "b.w": np.ones((2, 2), "float32")}, tmp_path / "model.safetensors"
    )
    (tmp_path / "config.json").write_text(json.dumps({"hidden_size": 2}))
    return ckptio.open(tmp_path)


def says_edited(checkpoint):
    shown = str(checkpoint).splitlines()[0], checkpoint._repr_html_()
    (answer,) = {"(edited)" in each for each in shown}
    return answer


EDITS = {
    "select": lambda c: c.select("a.*"),
    "subtree": lambda c: c.subtree("a"),
    "rename": lambda c: c.rename({"a.w": "c.w"}),
    "cast": lambda c: c.cast("bfloat16"),
    "difference": lambda c: c - c,
    "map": lambda c: c.map(lambda t: t.T),
    "config": lambda c: c.replace(config={}),
    "metadata": lambda c: c.replace(metadata={"epoch": 1}),
    "metadata in place": lambda c: c.metadata.update(epoch=1) or c,
    "config in place": lambda c: c.config.update(hidden_size=3) or c,
}


@pytest.mark.parametrize("edit", EDITS)
def test_a_title_says_that_a_checkpoint_was_edited(checkpoint, edit):
    assert not says_edited(checkpoint)
    assert says_edited(edited := EDITS[edit](checkpoint))
    assert "in place" in edit or "(edited)" in repr(edited)


def test_looking_is_no_edit(checkpoint):
    assert (checkpoint.config, checkpoint.metadata) == ({"hidden_size": 2}, {})
    assert not any(map(says_edited, (checkpoint, checkpoint.stored, checkpoint.select("*"))))


def test_a_tensor_that_is_not_the_one_in_the_file_says_so(checkpoint):
    changed, chosen = (checkpoint - checkpoint)["a.w"], checkpoint.select("a.*")["a.w"]
    assert "a.w[0] (edited)" in changed[0]._repr_html_()
    assert ckptio.plot.histogram(changed).get_title().startswith("a.w (edited)\n")
    assert "edited" not in (chosen * 2)._repr_html_().replace(checkpoint.url, "")
    plt.close("all")


@given(
    st.sets(st.integers(0, 130), min_size=3), st.sampled_from(["layers.{}", "block_{}", "h{}x", "h.{:03}"])
)
@example(set(range(30)), "layers.{}")
@example(set(range(0, 131, 2)), "layers.{}")
@example({n for n in range(131) if n * n % 7 % 2}, "layers.{}")
def test_a_printed_range_selects_its_layers(wide, spelling):
    wide_ones, others = np.ones(2), np.ones(1)
    names = {n: f"{spelling.format(n)}.w" for n in range(131)}
    checkpoint = ckptio.Checkpoint({names[n]: (wide_ones if n in wide else others).copy() for n in names})
    (line,) = (line for line in str(checkpoint).splitlines() if "float64 [2]" in line)
    glob = line.lstrip("├└│─ ").split()[0]
    assert f">{glob}<" in checkpoint._repr_html_()
    assert list(checkpoint.select(f"*{glob}" if spelling[-3:] != ".{}" and glob[0] == "[" else glob)) == [
        names[n] for n in sorted(wide)
    ]


def test_unlike_layers_are_listed_in_numeric_order():
    checkpoint = ckptio.Checkpoint({f"block{n}.w": np.ones(n) for n in (1, 10, 2)})
    assert re.findall(r"block(\d+)", str(checkpoint)) == ["1", "2", "10"]


def test_no_flag_seems_to_take_a_value(cli):
    commands = [[each.callback.__name__] for each in application().registered_commands]
    for command in [[], *commands]:
        text = cli(*command, "--help").stdout
        assert "--help" in text
        assert "bool" not in text
