"""`Checkpoint.optimizer`, against torch's optimizers and transformers' Trainer."""

import json
import os

import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import ckptio
from support.families import FAMILIES, save_family
from support.models import tiny
from support.training import save_step, stepped, trainers_optimizer, wrong_names
from support.zero_files import save_zero

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore::UserWarning:torch")]


def check(place, model):
    ckpt = ckptio.open(place)
    assert wrong_names(ckpt.optimizer, ckpt.subtree("auto"), model) == []
    return ckpt.optimizer


def refused(place, reason):
    with pytest.raises(ckptio.UnsupportedError, match=f"cannot be sure of the names: .*{reason}"):
        ckptio.open(place).optimizer  # noqa: B018


def network(layers=3):
    blocks = (nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4)) for _ in range(layers))
    model = nn.ModuleDict(
        {"up": nn.Embedding(5, 4), "blocks": nn.ModuleList(blocks), "head": nn.Linear(4, 5)}
    )
    model.head.weight = model.up.weight
    return model


def in_one_file(folder, model, optimizer):
    torch.save({"model": model.state_dict(), "optimizer": stepped(optimizer).state_dict()}, folder / "a.pt")
    return folder / "a.pt"


def edit_config(folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | changes)
    )


def test_a_real_run(tmp_path):
    model, seen = tiny(num_hidden_layers=11, tie_word_embeddings=True), {}

    class Watch(transformers.TrainerCallback):
        def on_save(self, args, state, control, optimizer, **_):
            named = model.named_parameters()
            seen[state.global_step] = {n: optimizer.state[p]["exp_avg_sq"].clone() for n, p in named}

    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(64, (8, 6))]
    args = transformers.TrainingArguments(
        tmp_path, max_steps=4, save_steps=2, use_cpu=True, weight_decay=0.1, disable_tqdm=True
    )
    transformers.Trainer(model, args, train_dataset=data, callbacks=[Watch]).train()
    run = ckptio.series(tmp_path)
    for step, state in seen.items():
        found = run[step].optimizer.select("*.exp_avg_sq").to_torch()
        assert found.keys() == {f"{name}.exp_avg_sq" for name in state}
        assert all(torch.equal(found[f"{name}.exp_avg_sq"], each) for name, each in state.items())
    name = "model.layers.10.self_attn.v_proj.weight"
    stats = run.optimizer.stats(f"{name}.exp_avg_sq").select(["step", "layer", "max"]).to_pydict()
    assert stats == {"step": [2, 4], "layer": [10, 10], "max": [seen[n][name].max().item() for n in (2, 4)]}
    assert [each["weight_decay"] for each in run[2].optimizer.metadata["param_groups"]] == [0.1, 0]
    os.truncate(tmp_path / "checkpoint-4/optimizer.pt", 100_000)
    with pytest.warns(UserWarning, match="leaves out step 4: .*optimizer.pt"):
        assert set(ckptio.series(tmp_path).optimizer.stats()["step"].to_pylist()) == {2}


@pytest.mark.parametrize("family", FAMILIES)
def test_families(tmp_path, family):
    model = save_family(family, tmp_path).float()
    options = {"save_original_format": not family.endswith("-stacked")}
    check(save_step(model, trainers_optimizer(model, tmp_path), tmp_path, **options), model)


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("gpt2", {}),
        ("opt", {"ffn_dim": 32, "word_embed_proj_dim": 32}),
        ("cohere", {"use_qk_norm": True}),
        ("mamba", {}),
    ],
)
def test_one_group_or_two_in_shards(tmp_path, model_type, settings):
    model = tiny(model_type, **settings)
    for optimizer in (torch.optim.AdamW(model.parameters()), trainers_optimizer(model, tmp_path)):
        check(save_step(model, optimizer, tmp_path, max_shard_size="20KB"), model)


def test_a_tied_weight_that_is_stored_twice(tmp_path):
    model = tiny(tie_word_embeddings=True)
    save_step(model, torch.optim.AdamW(model.parameters()), tmp_path)
    save_file({n: t.clone() for n, t in model.state_dict().items()}, tmp_path / "model.safetensors")
    assert "model.embed_tokens.weight.exp_avg" in check(tmp_path, model)


@pytest.mark.parametrize("kind", ["trainer's adafactor", "torch's adafactor", "sgd"])
def test_other_optimizers(tmp_path, kind):
    model = tiny("qwen3_moe", num_experts=3, moe_intermediate_size=8) if "trainer" in kind else tiny()
    optimizer = {
        "trainer's adafactor": lambda: trainers_optimizer(model, tmp_path, optim="adafactor"),
        "torch's adafactor": lambda: torch.optim.Adafactor(model.parameters()),
        "sgd": lambda: torch.optim.SGD(model.parameters(), momentum=0.9),
    }[kind]()
    found = ckptio.open(save_step(model, optimizer, tmp_path)).optimizer.to_torch()
    slots = {f"{n}.{k}": t for n, p in model.named_parameters() for k, t in optimizer.state[p].items()}
    assert found.keys() == {name for name, each in slots.items() if torch.is_tensor(each)}
    assert all(torch.equal(each, slots[name]) for name, each in found.items())


def test_a_parameter_with_no_gradient_keeps_its_number(tmp_path):
    model = tiny()
    model.model.layers[0].self_attn.k_proj.requires_grad_(False)
    state = check(save_step(model, torch.optim.AdamW(model.parameters()), tmp_path), model)
    assert "model.layers.0.self_attn.k_proj.weight.exp_avg" not in state


def test_state_inside_a_training_checkpoint(tmp_path):
    model = network()
    matrices, others = ([p for p in model.parameters() if (p.ndim > 1) == is_it] for is_it in (True, False))
    for given in (model.parameters(), [{"params": others}, {"params": matrices}]):
        check(in_one_file(tmp_path, model, optimizer := torch.optim.Adam(given)), model)
    lightning = {"state_dict": model.state_dict(), "optimizer_states": [optimizer.state_dict()]}
    torch.save(lightning, tmp_path / "epoch=1-step=40.ckpt")
    run = ckptio.series(tmp_path).map(lambda ckpt: ckpt.subtree("auto"))
    assert wrong_names(run.optimizer[40], run[40], model) == []


def test_saved_names_need_no_order(tmp_path):
    model = network()
    named = [(f"_orig_mod.{name}", each) for name, each in model.named_parameters()]
    optimizer = torch.optim.Adam([{"params": named[at::3][::-1]} for at in range(3)])
    check(in_one_file(tmp_path, model, optimizer), model)


def test_two_optimizers_with_the_same_names_stay_apart(tmp_path):
    nets = {"g": nn.Linear(2, 3), "d": nn.Linear(3, 1)}
    saved = {
        f"optimizer_{k}": stepped(torch.optim.Adam(n.named_parameters())).state_dict()
        for k, n in nets.items()
    }
    torch.save(saved | {key: net.state_dict() for key, net in nets.items()}, tmp_path / "gan.pt")
    state = ckptio.open(tmp_path / "gan.pt").optimizer.select("*.weight.exp_avg")
    shapes = {name: each.shape for name, each in state.items()}
    assert shapes == {"optimizer_g.weight.exp_avg": (3, 2), "optimizer_d.weight.exp_avg": (1, 3)}


def test_state_that_is_keyed_by_name(tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    weights, state = get_state_dict(model, stepped(torch.optim.Adam(model.parameters())))
    dcp.save({"model": weights, "optim": state}, checkpoint_id=tmp_path / "dcp")
    check(tmp_path / "dcp", model)
    save_file(weights, tmp_path / "model.safetensors")
    torch.save(state, tmp_path / "optimizer.bin")
    check(tmp_path, model)


def test_over_http_and_written_out(tmp_path, web):
    model = tiny()
    save_step(model, trainers_optimizer(model, tmp_path), tmp_path / "step")
    state = check(web.url("step"), model)
    ckptio.convert(state, tmp_path / "state.safetensors")
    assert set(ckptio.diff(state, tmp_path / "state.safetensors")["status"].to_pylist()) == {"equal"}
    edited = ckptio.open(tmp_path / "step").select("*.mlp.*").rename(str.upper)
    assert list(edited.optimizer) == list(state)


def test_frozen_parameters_and_adapters_are_refused(tmp_path):
    import peft

    model = tiny()
    model.model.layers[0].requires_grad_(False)
    refused(
        save_step(model, trainers_optimizer(model, tmp_path), tmp_path / "a"),
        "12 parameters and the model has 21",
    )
    model = peft.get_peft_model(tiny(), peft.LoraConfig(r=2))
    refused(save_step(model, trainers_optimizer(model, tmp_path), tmp_path / "b"), "adapter")


def test_other_groups_and_orders_are_refused(tmp_path):
    model = tiny()
    named = dict(model.named_parameters())
    by_word = [[p for n, p in named.items() if ("attn" in n) == is_it] for is_it in (True, False)]
    for groups, reason in [
        (by_word, "groups of 8 and 13 parameters"),
        ([[each] for each in named.values()], "21 groups"),
        ([[named[name] for name in sorted(named)]], r"shape \[32\] lies where '.*k_proj.weight|q_proj"),
    ]:
        refused(save_step(model, torch.optim.Adam([{"params": each} for each in groups]), tmp_path), reason)


def test_groups_that_may_be_sorted_by_name_are_refused(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(11)))
    named = sorted(model.named_parameters())
    groups = [{"params": [p for n, p in named if n.endswith(end)]} for end in ("weight", "bias")]
    refused(
        in_one_file(tmp_path, model, torch.optim.Adam(groups)), "'2.weight' and '10.weight' have one shape"
    )


def test_one_group_that_may_be_sorted_by_name_is_refused(tmp_path):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=False) for _ in range(11)))
    optimizer = torch.optim.Adam([each for _, each in sorted(model.named_parameters())])
    refused(in_one_file(tmp_path, model, optimizer), "'2.weight' and '10.weight' have one shape")


@pytest.mark.parametrize(("names", "reason"), [("qkv", "may not keep"), (range(11), "have one shape")])
def test_a_state_dict_that_may_have_been_sorted_is_refused(tmp_path, names, reason):
    model = nn.ModuleDict({str(name): nn.Linear(4, 4, bias=False) for name in names})
    state = stepped(torch.optim.Adam(model.parameters())).state_dict()
    torch.save({"model": dict(sorted(model.state_dict().items())), "optimizer": state}, tmp_path / "a.pt")
    refused(tmp_path / "a.pt", reason)


@pytest.mark.parametrize(("layers", "bias"), [(12, True), (3, False)])
def test_a_plain_loop_is_named(tmp_path, layers, bias):
    model = nn.Sequential(*(nn.Linear(4, 4, bias=bias) for _ in range(layers)))
    check(in_one_file(tmp_path, model, torch.optim.Adam(model.parameters())), model)


@pytest.mark.parametrize(
    "changes",
    [
        {"model_type": "unheard_of"},
        {"architectures": ["MyLlama"]},
        {"auto_map": {"AutoModel": "mine.Llama"}},
        {"transformers_version": "6.0.0"},
    ],
)
def test_unknown_architectures_are_refused(tmp_path, changes):
    model = tiny()
    edit_config(save_step(model, trainers_optimizer(model, tmp_path), tmp_path), **changes)
    refused(tmp_path, "none is known")


def test_an_order_that_changed_in_transformers_5(tmp_path):
    """RoBERTa's embeddings changed places, which shows in their shapes unless those are the same."""
    for positions in (16, 8):
        model = tiny("roberta", type_vocab_size=8, max_position_embeddings=positions, is_decoder=True)
        save_step(model, trainers_optimizer(model, tmp_path), tmp_path / str(positions))
    assert ckptio.open(tmp_path / "16").optimizer[
        "roberta.embeddings.position_embeddings.weight.exp_avg"
    ].shape == (16, 32)
    refused(tmp_path / "8", "position_embeddings.weight' and .*token_type_embeddings.weight' have one shape")


def test_an_unknown_buffer_is_refused(tmp_path):
    model = network()
    model.blocks[0].register_buffer("scale", torch.ones(4, 4))
    refused(in_one_file(tmp_path, model, torch.optim.Adam(model.parameters())), "the model has 21")


@pytest.mark.parametrize(
    "groups",
    [
        None,
        [{"params": [0]}],
        [{"params": [0, 0, 1]}],
        [{"params": "01"}],
        [{"params": [0, 1], "param_names": ["w"]}],
        [{"params": [0, 1], "param_names": ["w", "w"]}],
    ],
)
def test_damaged_groups(tmp_path, groups):
    model = nn.Linear(2, 2)
    state = stepped(torch.optim.Adam(model.parameters())).state_dict() | {"param_groups": groups}
    torch.save({"model": model.state_dict(), "optimizer": state}, tmp_path / "a.pt")
    with pytest.raises(ckptio.Error, match="param_"):
        ckptio.open(tmp_path / "a.pt").optimizer  # noqa: B018


def test_deepspeed_has_steps_but_no_named_state(tmp_path):
    for step in (20, 100):
        save_zero(tmp_path, {"w": torch.full((4, 3), float(step))}, 2, 2, step=step)
    run = ckptio.series(tmp_path)
    assert run.diff().select(["step", "max_abs"]).to_pydict() == {"step": [100], "max_abs": [80]}
    with pytest.raises(ckptio.UnsupportedError, match="does not join the optimizer state"):
        run.optimizer.stats()
