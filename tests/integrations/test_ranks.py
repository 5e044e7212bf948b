"""`ckptio.StorageReader`, under `torch.distributed.checkpoint.load`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptio
from support.models import saved, tiny

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def load(state, source, **options):
    dcp.load(state, storage_reader=ckptio.StorageReader(source, **options), no_dist=True)
    return state


def test_two_ranks_get_equal_logits_and_each_reads_half(bucket, tmp_path):
    saved(tiny(width=512, vocab_size=2000, tie_word_embeddings=True), tmp_path / "model")
    ckptio.convert(tmp_path / "model", tmp_path / "bin", to="torch", max_shard_size="8MB")
    urls = [bucket.upload(tmp_path / name, name) for name in ("model", "bin")]
    env = os.environ | bucket.s3.env | {"GLOO_SOCKET_IFNAME": "lo"}
    command, root = [sys.executable, "-m", "tests.integrations.fsdp_load"], Path(__file__).parents[2]
    ranks = [
        subprocess.Popen([*command, rank, tmp_path, *urls], env=env | {"LOCAL_RANK": rank}, cwd=root)
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    for rank in "01":
        found = json.loads((tmp_path / f"{rank}.json").read_text())
        assert [(is_equal, 0.4 < share <= 0.51) for is_equal, share in found.values()] == [(True, True)] * 2


def test_values_are_cast_to_the_state_whatever_its_layout():
    tensors = {
        "w": torch.randn(6, 4),
        "step": torch.tensor(7),
        "none": torch.ones(0, 3),
        "more": torch.ones(2),
    }
    state = {"w": torch.empty(4, 6).bfloat16().T, "step": torch.tensor(0.0), "none": torch.ones(0, 3)}
    load(state, ckptio.Checkpoint(tensors))
    assert (torch.equal(state["w"], tensors["w"].bfloat16()), state["step"]) == (True, 7)


def test_parameters_and_nested_states_are_filled(tmp_path):
    source, target = torch.nn.Linear(3, 2), torch.nn.Linear(3, 2)
    torch.save({"model": source.state_dict()}, tmp_path / "run.pt")
    load({"model": dict(target.named_parameters())}, tmp_path / "run.pt")
    torch.testing.assert_close(target.state_dict(), source.state_dict())


def test_a_quantised_weight_gives_its_values():
    name = "layers.0.q_proj.weight"
    ckpt = ckptio.Checkpoint({name: torch.randn(128, 128)}).quantize("int4")
    assert torch.equal(load({name: torch.empty(128, 128)}, ckpt)[name], ckpt[name].to_torch())


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({"v": torch.empty(2)}, "Missing key"),
        ({"w": torch.empty(3)}, "Size mismatch"),
        ({"w": torch.empty(2, dtype=torch.float16)}, "overflowed"),
    ],
)
def test_a_state_that_does_not_fit_is_refused(state, cause):
    with pytest.raises(dcp.CheckpointException, match=cause):
        load(state, ckptio.Checkpoint({"w": torch.full((2,), 1e9)}))


def test_a_doubt_can_be_allowed():
    ckpt = ckptio.Checkpoint({"w": torch.full((2,), 1e9)})
    with pytest.warns(UserWarning, match="overflowed"):
        assert load({"w": torch.empty(2).half()}, ckpt, allow="cast-overflow")["w"].isinf().all()


def test_a_checkpoint_id_names_another_source(tmp_path):
    torch.save({"w": torch.ones(2)}, tmp_path / "other.pt")
    reader, state = ckptio.StorageReader(ckptio.Checkpoint({"w": torch.zeros(2)})), {"w": torch.empty(2)}
    dcp.load(state, checkpoint_id=tmp_path / "other.pt", storage_reader=reader, no_dist=True)
    assert (state["w"].tolist(), isinstance(reader, dcp.StorageReader)) == ([1, 1], True)
