"""The final tensors must satisfy the final config. test_architectures.py asks transformers itself."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 8,
    "intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 4,
    "vocab_size": 20,
    "tie_word_embeddings": False,
}
LAYER = {
    **dict.fromkeys(["self_attn.q_proj", "self_attn.o_proj"], (8, 8)),
    **dict.fromkeys(["self_attn.k_proj", "self_attn.v_proj"], (4, 8)),
    **dict.fromkeys(["input_layernorm", "post_attention_layernorm"], (8,)),
}
DENSE = {"mlp.gate_proj": (12, 8), "mlp.up_proj": (12, 8), "mlp.down_proj": (8, 12)}
SPARSE = {
    "block_sparse_moe.gate": (3, 8),
    **{
        f"block_sparse_moe.experts.{e}.w{w}": (8, 12) if w == 2 else (12, 8)
        for e in range(3)
        for w in (1, 2, 3)
    },
}
MIXTRAL = {"model_type": "mixtral", "architectures": ["MixtralForCausalLM"], "num_local_experts": 3}
WITHOUT_TABLE = {
    "an unknown type": {"model_type": "novel"},
    "its own code": {"auto_map": {"AutoModel": "absent--repo.Model"}},
    "its own class": {"architectures": ["MyLlamaForCausalLM"]},
    "an unknown scheme": {"quantization_config": {"quant_method": "novel"}},
}


def shapes(mlp=DENSE, layers=2):
    found = {"model.embed_tokens": (20, 8), "model.norm": (8,), "lm_head": (20, 8)}
    found |= {
        f"model.layers.{n}.{name}": shape for n in range(layers) for name, shape in (LAYER | mlp).items()
    }
    return {f"{name}.weight": shape for name, shape in found.items()}


def without(tensors, word):
    return {name: shape for name, shape in tensors.items() if word not in name}


@pytest.fixture
def repo(tmp_path):
    def save(tensors, metadata=None, **config):
        (folder := tmp_path / "in").mkdir(exist_ok=True)
        arrays = {name: np.ones(shape, "float32") for name, shape in tensors.items()}
        save_file(arrays, folder / "model.safetensors", metadata)
        (folder / "config.json").write_text(json.dumps(CONFIG | config))
        return folder

    return save


@pytest.fixture
def doubts(tmp_path):
    return lambda source, **options: " ".join(ckptio.plan(source, tmp_path / "out", **options).doubts)


FAULTS = {
    "a layer": (without(shapes(), "layers.1."), {}, "'model.layers.1."),
    "an untied head": (without(shapes(), "lm_head"), {}, "'lm_head.weight'"),
    "added tokens": (shapes() | {"model.embed_tokens.weight": (22, 8)}, {}, r"[20, 8] (see its vocab_size)"),
    "a flat embedding": (shapes() | {"model.embed_tokens.weight": (80,)}, {}, "is [80]"),
    "an expert": (without(shapes(SPARSE), "1.block_sparse_moe.experts.2"), MIXTRAL, "moe.experts.2."),
}


@pytest.mark.parametrize("kind", ["known", *WITHOUT_TABLE])
@pytest.mark.parametrize("fault", FAULTS)
def test_layers_experts_and_the_vocabulary_are_checked_in_any_model(repo, doubts, fault, kind):
    tensors, config, named = FAULTS[fault]
    config = config | WITHOUT_TABLE.get(kind, {})
    assert named in doubts(repo(tensors, **config))
    assert not doubts(repo(shapes(SPARSE if fault == "an expert" else DENSE), **config))


@pytest.mark.parametrize("kind", [*WITHOUT_TABLE, "mlx"])
def test_other_weights_are_checked_only_by_the_table(repo, doubts, kind):
    tensors = without(shapes(), "1.mlp.up_proj")
    assert "'model.layers.1.mlp.up_proj.weight'" in doubts(repo(tensors))
    source = repo(tensors, {"format": "mlx" if kind == "mlx" else "pt"}, **WITHOUT_TABLE.get(kind, {}))
    assert not doubts(source)
    if kind in ("its own code", "its own class", "mlx"):
        assert "up_proj" in doubts(source, dequantize=True)


def test_experts_are_counted_where_a_setting_leaves_some_layers_without(repo, doubts):
    config = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"], "mlp_only_layers": [0]}
    norms = {"self_attn.q_norm": (4,), "self_attn.k_norm": (4,)}
    experts = {f"mlp.experts.{e}.{name[4:]}": shape for e in range(3) for name, shape in DENSE.items()}
    tensors = without(shapes(norms | experts), "0.mlp") | shapes(norms | DENSE, layers=1)
    assert not doubts(repo(tensors, num_experts=3, **config))
    assert "layers.1.mlp.experts.1." in doubts(repo(without(tensors, "experts.1"), num_experts=3, **config))


def test_a_doubt_stops_the_conversion_and_shows_in_verify_and_scan(repo, tmp_path):
    source = repo(without(shapes(), "0.mlp.up_proj") | {"model.layers.0.mlp.upp.weight": (12, 8)})
    with pytest.raises(ckptio.DoubtError, match=r"0.mlp.up_proj.* not expect .*mlp.upp.*config-mismatch"):
        ckptio.convert(source, tmp_path / "out")
    assert not (tmp_path / "out").exists() and "up_proj" in ckptio.verify(source).doubts[0]
    (row,) = ckptio.scan(source).to_pylist()
    assert row["status"] == "broken" and "up_proj" in row["error"]


def test_a_config_that_does_not_parse_is_named(repo, tmp_path):
    (source := repo(shapes()) / "config.json").write_text('{"model_type": "llama",}')
    report = ckptio.convert(source.parent, tmp_path / "out")
    assert report.codes == ["config-unreadable"] and "config.json: not valid JSON" in report.warnings[0]
    assert "not valid JSON" in ckptio.verify(tmp_path / "out").problems[0]


SOUND = {
    "a tied head": (without(shapes(), "lm_head"), {"tie_word_embeddings": True}),
    "only the head of a tie": (without(shapes(), "embed_tokens"), {"tie_word_embeddings": True}),
    "no head": (without(shapes(), "lm_head") | {"score.weight": (2, 8)}, {"architectures": ["LlamaModel"]}),
    "no prefix": ({name.removeprefix("model."): shape for name, shape in shapes().items()}, {}),
    "one more prefix": ({f"model.{name}": shape for name, shape in shapes().items()}, {}),
    "an old buffer": (shapes() | {"model.layers.0.self_attn.rotary_emb.inv_freq": (2,)}, {}),
    "names in memory": (
        shapes({"mlp.gate": (3, 8)})
        | {f"model.layers.{n}.mlp.experts.gate_up_proj": (3, 24, 8) for n in range(2)}
        | {f"model.layers.{n}.mlp.experts.down_proj": (3, 8, 12) for n in range(2)},
        MIXTRAL,
    ),
    "a padded vocabulary": (shapes() | {"model.embed_tokens.weight": (64, 8)}, {"model_type": "novel"}),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_repo_gets_no_note(repo, tmp_path, name):
    tensors, config = SOUND[name]
    assert ckptio.plan(repo(tensors, **config), tmp_path / "out").codes == []


def test_a_draft_layer_is_only_a_note(repo, tmp_path):
    planned = ckptio.plan(repo(shapes(layers=3)), tmp_path / "out")
    assert (planned.codes, planned.warnings) == (["extra-tensors"], [])
    assert all(name.startswith("model.layers.2.") for name in planned.notes[0].subjects)


def test_an_embedding_model_needs_no_head(repo, doubts):
    (repo(without(shapes(), "lm_head")) / "modules.json").write_text("[]")
    assert not doubts(repo(without(shapes(), "lm_head")))


def test_a_config_with_no_width_is_not_compared(repo, doubts):
    source = repo({"w": (2,)})
    assert doubts(source)
    (source / "config.json").write_text('{"model_type": "llama", "num_hidden_layers": 2}')
    assert not doubts(source)


@pytest.mark.parametrize("count", [10**30, -1, "2", None, [2], 2.5, True])
@pytest.mark.parametrize("kind", ["mixtral", "novel"])
def test_any_count_gets_an_answer(repo, doubts, kind, count):
    config = MIXTRAL | {"model_type": kind, "num_hidden_layers": count, "num_local_experts": count}
    assert bool(doubts(repo(shapes(SPARSE), **config))) == (count == 10**30)


EDITS = [
    {"exclude": "model.layers.1.*"},
    {"select": "lm_head.*"},
    {"rename": lambda name: f"net.{name}"},
    {"recipe": lambda model: ckptio.Checkpoint({"w": model["lm_head.weight"]})},
]


@pytest.mark.parametrize("edit", EDITS, ids=lambda edit: next(iter(edit)))
def test_the_users_word_counts_only_if_the_source_fits(repo, doubts, edit):
    assert not doubts(repo(shapes()), **edit)
    assert doubts(repo(without(shapes(), "layers.0.")), **edit)


def test_edits_in_python_are_the_users_word_too(repo, doubts):
    model = ckptio.open(repo(shapes()))
    assert not doubts(model.select("lm_head.*"))
    assert not doubts(model.replace(config=CONFIG | {"num_hidden_layers": 3}))
    assert doubts(ckptio.Checkpoint(dict(model.select("lm_head.*")), config=CONFIG))


def test_a_quantised_model_is_compared_by_its_dense_weights(repo, doubts, tmp_path):
    ckptio.convert(repo(shapes()), tmp_path / "fp8", quantize="fp8")
    assert ckptio.plan(tmp_path / "fp8", tmp_path / "out").codes == []
    assert "up_proj" in doubts(repo(without(shapes(), "1.mlp.up_proj")), quantize="fp8")


WRAPPED = {
    "_orig_mod.{}": "--subtree auto",
    "pretrained_model.{}": "--subtree auto",
    "backbone.{}": "--subtree backbone",
}


@pytest.mark.parametrize("pattern", [*WRAPPED, "inside"])
def test_a_wrapper_is_named_with_its_remedy(repo, doubts, pattern):
    def wrapped(name):
        return (
            name.replace(".mlp.", "._checkpoint_wrapped_module.mlp.")
            if pattern == "inside"
            else pattern.format(name)
        )

    source = repo({wrapped(name): shape for name, shape in shapes().items()})
    remedy = WRAPPED.get(pattern, "--subtree auto")
    assert remedy in doubts(source) and not doubts(source, subtree=remedy.split()[1])
