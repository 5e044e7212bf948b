"""The edit that applies name maps, in both directions."""

import numpy as np
import pytest

import ckptio
from ckptio._edits.name_maps import name_map, translated

Q, V = "model.layers.10.self_attn.q_proj", "model.layers.10.self_attn.v_proj"


def through(arrays, format, **options):
    model = (tensors := ckptio.Checkpoint(arrays))._model
    result = translated(model.stored, name_map(format), **options)
    tensors._hold(model.with_tensors(result.nodes))
    return {name: tensors[name].to_numpy() for name in result.nodes}, result


@pytest.mark.parametrize(("format", "query"), [("gguf", "blk.10.attn_q"), ("meta", "layers.10.attention.wq")])
def test_rotary_rows_are_interleaved_and_come_back(format, query):
    rows = np.arange(12.0)
    arrays = {f"{Q}.weight": np.outer(rows, [1, 2]), f"{Q}.bias": rows, f"{V}.weight": np.outer(rows, [1, 2])}
    theirs, result = through(arrays, format, to_transformers=False, head_dim=6)
    interleaved = [0, 3, 1, 4, 2, 5, 6, 9, 7, 10, 8, 11]
    assert theirs[f"{query}.bias"].tolist() == theirs[f"{query}.weight"][:, 0].tolist() == interleaved
    assert list(result.old_names.values()) == list(arrays)
    back, _ = through(theirs, format, to_transformers=True, head_dim=6)
    np.testing.assert_equal(back, arrays)


def test_without_a_head_size_only_the_names_change():
    theirs, _ = through({f"{Q}.bias": np.arange(4.0)}, "gguf", to_transformers=False)
    assert theirs["blk.10.attn_q.bias"].tolist() == [0, 1, 2, 3]


def test_unknown_names_stay_and_are_listed():
    odd = [f"{Q}.weight_scale", "model.layers.#.mlp.up_proj.weight", "score.weight"]
    arrays = dict.fromkeys([*odd, "model.rotary_emb.inv_freq", "lm_head.weight"], np.ones(2))
    theirs, result = through(arrays, "gguf", to_transformers=False)
    assert (list(theirs), result.unknown) == ([*odd, "output.weight"], odd)


def test_clashing_names_and_partial_heads_are_refused():
    with pytest.raises(ckptio.PlanError, match=r"would be named 'output\.weight'"):
        through(dict.fromkeys(["lm_head.weight", "output.weight"], np.ones(2)), "gguf", to_transformers=False)
    with pytest.raises(ckptio.PlanError, match="not rotary heads of size 4"):
        through({f"{Q}.weight": np.ones((6, 2))}, "gguf", to_transformers=False, head_dim=4)
