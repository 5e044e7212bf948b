"""Meta's ranks are joined, and Megatron's are refused."""

import argparse
import json

import pytest
import torch
from safetensors.torch import load_file

import ckptio
from seeds.meta import LLAMA_3, save_ranks, shares, whole_model

WHOLE = whole_model(dtype=torch.bfloat16)
LLAMA_2 = LLAMA_3 | {"vocab_size": -1}
KEYS, NORM = "layers.1.attention.wk.weight", "layers.1.ffn_norm.weight"


def assert_holds(tensors, expected):
    found = {name: tensors[name].to_torch() for name in tensors} if hasattr(tensors, "table") else tensors
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.fixture
def ranks(tmp_path):
    return save_ranks(tmp_path / "in", shares(WHOLE, 2), LLAMA_3)[0].parent


@pytest.mark.parametrize("count", [1, 2, 4])
@pytest.mark.parametrize(
    ("params", "axis", "extra"),
    [
        (LLAMA_2, 1, "layers.0.attention.inner_attention.rope.freqs"),
        (LLAMA_2, 1, "rope.freqs"),
        (LLAMA_2, 0, None),
        (LLAMA_3, 0, None),
    ],
)
def test_each_layout_is_joined_on_disk_and_over_http(tmp_path, web, count, params, axis, extra):
    whole = whole_model(kv_heads=4) | ({extra: torch.ones(1)} if extra else {})
    save_ranks(tmp_path / "in", shares(whole, count, axis), params | {"n_kv_heads": None})
    for source in tmp_path / "in", web.url("in"):
        checkpoint = ckptio.open(source)
        assert checkpoint.format == ("meta" if count > 1 else "torch")
        assert_holds(checkpoint, whole)
    assert_holds(ckptio.open(tmp_path / "in", format="meta"), whole)


def test_a_conversion_keeps_the_name_and_the_params_that_metas_loaders_look_for(ranks, tmp_path, web):
    for source, out in (ranks, tmp_path / "a"), (web.url("in"), tmp_path / "b"):
        ckptio.Plan.from_json(ckptio.plan(source, out).to_json()).run()
        assert_holds(load_file(out / "consolidated.safetensors"), WHOLE)
        assert json.loads((out / "params.json").read_text()) == LLAMA_3
    assert ckptio.scan(ranks)["format"].to_pylist() == ["meta"]


def test_a_damaged_slice_fails_its_crc(ranks, tmp_path):
    file, values = (
        ranks / "consolidated.01.pth",
        shares(WHOLE, 2)[1][KEYS].view(torch.uint8).numpy().tobytes(),
    )
    assert ckptio.verify(ranks, deep=True).ok
    file.write_bytes(file.read_bytes().replace(values, values[::-1]))
    assert "CRC" in ckptio.verify(ranks, deep=True).problems[0]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_missing_rank_is_named(ranks, web, rank):
    (ranks / f"consolidated.0{rank}.pth").unlink()
    for source in ranks, web.url("in"):
        with pytest.raises(ckptio.FormatError, match=f"rank {rank} is missing"):
            ckptio.open(source)
    assert ckptio.scan(ranks)["status"].to_pylist() == ["broken"]


def test_a_share_that_is_named_opens_but_is_no_whole_model(ranks, tmp_path):
    (ranks / "consolidated.01.pth").unlink()
    assert ckptio.open(ranks / "consolidated.00.pth")[KEYS].shape == (2, 8)
    with pytest.raises(ckptio.DoubtError, match=r"as params\.json shows.*partial-source"):
        ckptio.convert(ranks / "consolidated.00.pth", tmp_path / "out")


@pytest.mark.parametrize("params", ["{", '{"dim": 2}', json.dumps(LLAMA_3 | {"moe": {"num_experts": 2}})])
def test_a_lone_whole_file_opens_whatever_else_it_has(tmp_path, params):
    whole = WHOLE | {"vision.gate": torch.ones(2)}
    save_ranks(tmp_path / "in", [whole], {})[-1].write_text(params)
    assert not ckptio.convert(tmp_path / "in", tmp_path / "out").warnings
    assert_holds(load_file(tmp_path / "out/consolidated.safetensors"), whole)


def changed(rank, **tensors):
    return [state | tensors if rank in (None, at) else state for at, state in enumerate(shares(WHOLE, 2))]


def with_key_heads_twice():
    """Four ranks for two key heads."""
    twice = {
        n: each.view(2, 2, 8).repeat_interleave(2, 0).view(8, 8)
        for n, each in WHOLE.items()
        if len(each) == 4
    }
    return shares(WHOLE | twice, 4)


@pytest.mark.parametrize(
    ("states", "params", "message"),
    [
        (changed(1, **{NORM: WHOLE[NORM] + 1}), {}, f"differ in the values of '{NORM}'"),
        (changed(1, **{KEYS: torch.ones(2, 8)}), {}, f"shape or dtype of '{KEYS}'"),
        (changed(1, extra=torch.ones(2)), {}, "differ in having 'extra'"),
        (changed(None, extra=torch.ones(2)), {}, "has 'extra', which a dense Llama"),
        (shares(WHOLE, 2), {"n_layers": 1}, "has 'layers.1.attention.wq.weight'"),
        (shares(WHOLE, 2), {"multiple_of": 64}, r"\[16, 8\] in each of 2 ranks, and \[64, 8\] by params"),
        (changed(None, **{NORM: torch.tensor(1.0)}), {}, r"is \[\] in each of 2 ranks, and \[8\]"),
        (shares(WHOLE, 2), {"dim": 12}, "heads in 'consolidated.00.pth' are not those"),
        (shares(WHOLE, 2), {"n_layers": "two"}, "n_layers"),
        (shares(WHOLE, 2) * 2, {}, "mixes the ranks of different runs: 'consolidated.02.pth'"),
        ([WHOLE, WHOLE], {}, "mixes the ranks of different runs: 'consolidated.01.pth'"),
        (with_key_heads_twice(), {}, "duplicated key heads"),
    ],
)
def test_ranks_that_do_not_make_one_model_are_refused(tmp_path, web, states, params, message):
    save_ranks(tmp_path / "in", states, LLAMA_3 | params)
    for source in tmp_path / "in", web.url("in"):
        with pytest.raises(ckptio.Error, match=message):
            ckptio.open(source)


def test_ranks_need_their_params(ranks):
    (ranks / "params.json").unlink()
    with pytest.raises(ckptio.FormatError, match=r"only their params\.json"):
        ckptio.open(ranks)


@pytest.mark.parametrize("has_crcs", [True, False])
def test_a_matrix_that_every_rank_has_whole_needs_a_checksum(tmp_path, has_crcs):
    states = changed(None, **{KEYS: WHOLE[KEYS]})
    save_ranks(tmp_path / "in", states, LLAMA_3, _use_new_zipfile_serialization=has_crcs)
    assert_holds(ckptio.open(tmp_path / "in"), WHOLE)
    assert ckptio.plan(tmp_path / "in", tmp_path / "out").codes == ([] if has_crcs else ["ranks-differ"])


def test_the_sample_is_joined(frameworks, web, tmp_path):
    (tmp_path / "sample").symlink_to(sample := frameworks / "meta-ranks-a")
    for source in sample / "repo", web.url("sample/repo"):
        assert_holds(ckptio.open(source), load_file(sample / "expected.safetensors"))


def megatron(step, folders, size):
    for folder in folders:
        (step / folder).mkdir(parents=True)
        state = {"args": argparse.Namespace(tensor_model_parallel_size=size), "model": {"w": torch.ones(2)}}
        torch.save(state, step / folder / "model_optim_rng.pt")
    return step / folders[0]


@pytest.mark.parametrize(
    ("folders", "size"),
    [(["mp_rank_00", "mp_rank_01"], 2), (["mp_rank_00_000", "mp_rank_00_001"], 1), (["mp_rank_00"], 2)],
)
def test_megatrons_ranks_are_refused_by_name(tmp_path, folders, size):
    rank = megatron(run := tmp_path / "run/release", folders, size)
    (run.parent / "latest_checkpointed_iteration.txt").write_text("release")
    for source in run.parent, run, rank, rank / "model_optim_rng.pt":
        with pytest.raises(ckptio.Error, match="Megatron"):
            ckptio.convert(source, tmp_path / "out")
    rows = ckptio.scan(run.parent).to_pylist()
    assert [(row["status"], "Megatron" in row["error"]) for row in rows] == [("unsupported", True)] * len(
        folders
    )


def test_megatrons_only_rank_is_a_whole_model(tmp_path):
    rank = megatron(tmp_path / "release", ["mp_rank_00"], 1)
    assert not ckptio.plan(rank, tmp_path / "out").doubts
