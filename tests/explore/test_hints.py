"""Where a call nearly makes sense, the answer says what to write."""

import re
import warnings

import numpy as np
import pytest
import torch

import ckptio

NAMES = ["embed.weight", "layers.0.weight", "layers.1.weight"]


def build(prefix):
    return ckptio.Checkpoint({prefix + name: np.ones(2) for name in NAMES})


def test_diff_takes_two_tensors_and_state_dicts():
    tensor = ckptio.Checkpoint({"w": np.ones((2, 3), np.float32)})["w"]
    (row,) = ckptio.diff(tensor[0], torch.tensor([1, 1, 3.0])).to_pylist()
    assert (row["name"], row["status"], row["max_abs"], row["differing"]) == ("w[0]", "changed", 2, 1)
    state = torch.nn.Linear(2, 2).bfloat16().state_dict()
    assert ckptio.diff(state, ckptio.Checkpoint(state))["status"].to_pylist() == ["equal"] * 2
    with pytest.raises(ckptio.Error, match="not one of each"):
        ckptio.diff(tensor, state)


@pytest.mark.parametrize("prefixes", [("model.", ""), ("", "base_model.model."), ("bert.", "roberta.")])
def test_the_advice_lines_the_names_up(prefixes):
    sides = dict(zip("ab", map(build, prefixes)))
    with pytest.warns(UserWarning, match="3 tensors differ only by a prefix") as caught:
        ckptio.diff(*sides.values())
    call = re.search(r"prefix: (.*) lines them up", str(caught[0].message))[1]
    sides[call[0]] = eval(call, dict(sides))
    assert ckptio.diff(*sides.values())["status"].to_pylist() == ["equal"] * 3


def test_a_new_head_is_not_taken_for_a_prefix():
    a, b = ({**build(""), f"{head}.weight": np.ones(1)} for head in ("lm_head", "score"))
    with warnings.catch_warnings(action="error"):
        assert len(ckptio.diff(a, b)) == 5


def test_a_module_points_to_subtree():
    with pytest.raises(KeyError, match=r"module of 2 tensors.*subtree\('model.layers'\)"):
        build("model.")["model.layers"]


def test_a_repo_name_points_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (ckptio.open, ckptio.verify, lambda source: ckptio.convert(source, "out")):
        with pytest.raises(
            ckptio.NotFoundError, match=r"directory\. For a repo [\w ]+, write hf://owner/repo-1\.5B$"
        ):
            call("owner/repo-1.5B")
    with pytest.raises(ckptio.StorageError) as caught:
        ckptio.open("runs/model.safetensors")
    assert "hf://" not in str(caught.value)
