"""Loading into torch modules, and handing tensors to JAX."""

import copy
import inspect

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import ckptio


class Net(nn.Module):
    def __init__(self, tied=True):
        super().__init__()
        self.embed, self.head = nn.Embedding(50, 8), nn.Linear(8, 50, bias=False)
        self.conv, self.norm, self.rnn = nn.Conv2d(3, 4, 2), nn.BatchNorm1d(8), nn.GRU(8, 8)
        self.scale, self.nothing = (
            nn.Parameter(torch.randn(()), requires_grad=False),
            nn.Parameter(torch.ones(0)),
        )
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.norm(self.rnn(self.embed(tokens))[0])) * self.scale


def assert_holds(module, state):
    torch.testing.assert_close(dict(module.state_dict()), dict(state), rtol=0, atol=0)


@pytest.fixture
def saved(tmp_path):
    torch.save((net := Net()).state_dict(), tmp_path / "m.pt")
    return net, ckptio.open(tmp_path / "m.pt")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_it_equals_load_state_dict_and_works_in_place(saved, dtype):
    net, checkpoint = saved
    ours, theirs = Net().to(dtype), Net().to(dtype)
    ours.conv.to(memory_format=torch.channels_last)
    ours.scale.data = torch.zeros(3, dtype=dtype)[1]
    places = [(id(each), each.data_ptr(), each.stride()) for each in ours.parameters()]
    assert checkpoint.load_into(ours) == tuple(theirs.load_state_dict(net.state_dict()))
    assert_holds(ours, theirs.state_dict())
    assert [(id(each), each.data_ptr(), each.stride()) for each in ours.parameters()] == places


def test_a_module_on_the_meta_device_is_filled_and_keeps_its_ties(saved):
    net, checkpoint = saved
    with torch.device("meta"):
        module = Net()
    checkpoint.select(exclude=["embed.weight", "*num_batches_tracked"]).load_into(module)
    assert module.head.weight is module.embed.weight
    assert (module.head.weight.requires_grad, module.scale.requires_grad) == (True, False)
    assert_holds(module, net.state_dict())
    assert torch.equal(module(torch.arange(5)), net(torch.arange(5)))


def test_what_stays_on_the_meta_device_is_named():
    module = nn.Linear(2, 2, bias=False, device="meta")
    module.register_buffer("inv_freq", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="'inv_freq'.*still on the meta device"):
        ckptio.Checkpoint({"weight": np.ones((2, 2))}).load_into(module)


def test_tied_tensors_do_not_tie_the_module(saved):
    saved[1].load_into(module := Net(tied=False))
    assert torch.equal(module.head.weight, module.embed.weight)
    assert module.head.weight.data_ptr() != module.embed.weight.data_ptr()


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda c: c.select(exclude="rnn.bias_hh_l0"), "the checkpoint lacks 'rnn.bias_hh_l0'"),
        (lambda c: {**c, "extra": np.ones(1)}, "the module lacks 'extra'"),
        (lambda c: {**c, "norm.bias": np.ones(1)}, r"'norm.bias' is \[1\] in the checkpoint and \[8\] in"),
        (lambda c: {**c, "head.weight": c["head.weight"] + 1}, "ties 'embed.weight', 'head.weight'"),
        (lambda c: {**c, "norm.bias": np.ones(8, np.complex64)}, "cannot cast tensor 'norm.bias'"),
        (lambda c: c.rename(lambda name: f"module.{name}"), r"ckpt.subtree\('module'\)"),
    ],
)
def test_a_refusal_changes_nothing(saved, edit, message):
    before = copy.deepcopy((module := Net()).state_dict())
    with pytest.raises(ckptio.Error, match=message):
        ckptio.Checkpoint(edit(saved[1])).load_into(module)
    assert_holds(module, before)


def test_equal_copies_of_a_tie_and_a_partial_load(saved, tmp_path):
    state = {name: value.clone() for name, value in saved[0].state_dict().items()}
    save_file(state, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors").rename({"conv.bias": "other"})
    result = checkpoint.load_into(module := Net(), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["conv.bias"], ["other"])
    assert torch.equal(module.head.weight, state["head.weight"])


def test_a_checkpoint_of_the_module_itself():
    module = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    before, own = copy.deepcopy(module.state_dict()), ckptio.Checkpoint(module.state_dict())
    ckptio.Checkpoint({"0.weight": own["1.weight"], "1.weight": own["0.weight"].T}).load_into(module)
    assert_holds(module, {"0.weight": before["1.weight"], "1.weight": before["0.weight"].T})


@pytest.mark.parametrize("scheme", ["fp8", "int4"])
def test_codes_are_never_taken_for_weights(scheme):
    module = nn.Sequential(nn.ModuleDict({"q_proj": nn.Linear(128, 128, bias=False)}))
    quantised = ckptio.Checkpoint(module.state_dict()).quantize(scheme)
    with pytest.raises(ckptio.Error, match="nothing was loaded"):
        quantised.stored.load_into(module, strict=False)
    wanted = quantised.dequantize().to_torch()
    quantised.load_into(module)
    assert_holds(module, wanted)


def test_autograd_notices():
    module = nn.Linear(1, 1, bias=False).half()
    loss = (module.weight**2).sum()
    ckptio.Checkpoint({"weight": np.ones((1, 1), np.float32)}).load_into(module)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_module_that_cannot_be_filled_in_place(saved):
    def copied(module, state, prefix, metadata):
        state["weight"] = state["weight"].clone()

    (hooked := nn.Linear(2, 2)).register_state_dict_post_hook(copied)
    for module in (hooked, nn.LazyLinear(2)):
        with pytest.raises(ckptio.UnsupportedError, match=r"'weight'.*load_state_dict\(ckpt.to_torch"):
            saved[1].load_into(module)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        saved[1].load_into({})


def test_load_state_dict_says_what_to_call(saved):
    with pytest.raises(ckptio.Error, match=r"ckpt.load_into\(module\)"):
        Net().load_state_dict(saved[1])
    assert "load_into" in dict(inspect.getmembers(saved[1]))
    assert not hasattr(saved[1], "load")


@pytest.mark.heavy
def test_jax_takes_a_tensor(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    jnp = pytest.importorskip("jax.numpy")
    array = np.arange(6).reshape(2, 3).astype(ml_dtypes.bfloat16)
    tensor = ckptio.Checkpoint({"w": array})["w"]
    found = jnp.asarray(tensor.T)
    assert (found.dtype, found.tolist()) == (jnp.bfloat16, array.T.tolist())
    assert jnp.asarray(tensor, jnp.float32).dtype == jnp.float32
