"""Tiny models of many architectures convert with no doubt, and are stopped once a part is taken away."""

import random
import re
import shutil

import pytest
import transformers
from safetensors.torch import load_file, save_file

import ckptio
from ckptio import _tables
from support.families import of_every_type

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

SMALL = {
    48: "hidden_size d_model n_embd embed_dim dim emb_dim embedding_size",
    40: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    24: "moe_intermediate_size shared_expert_intermediate_size head_dim d_kv q_lora_rank kv_lora_rank",
    3: "num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers",
    2: """num_attention_heads num_heads n_head n_heads num_key_value_heads encoder_attention_heads
        decoder_attention_heads num_experts_per_tok""",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    1: "first_k_dense_replace n_group topk_group pad_token_id",
    77: "vocab_size",
    32: "max_position_embeddings n_positions",
}
# In these, transformers does not build the default config, or not once a size is changed alone.
PARTLY_CHECKED = {"aya_vision", "dory", "gemma4_unified_assistant", "squeezebert"}


def damaged(tensors, model, chance):
    """The tensors without a layer, without one weight of a layer, and without rows of the vocabulary."""
    last = [name for name in tensors if re.findall(r"\.(\d+)\.", name)[:1] == ["2"]]
    if getattr(model.config.get_text_config(), "num_hidden_layers", 0) == 3 and last:
        yield "a layer", {name: each for name, each in tensors.items() if name not in last}
    if attention := [n for n in last if re.search(r"(o_proj|attention\.output\.dense|out_proj)\.weight$", n)]:
        taken = chance.choice(attention)
        yield taken, {name: each for name, each in tensors.items() if name != taken}
    if any(each.shape[:1] == (77,) for each in tensors.values()):
        yield "rows", {name: each[:70] if each.shape[:1] == (77,) else each for name, each in tensors.items()}


def test_both_sides_of_each_architecture(tmp_path):
    chance, faults, passed, wholly_stopped = random.Random(0), [], set(), 0
    for model in of_every_type(SMALL, 1_000_000):
        kind, source, out = type(model), tmp_path / "in", tmp_path / "out"
        for folder in (source, out):
            shutil.rmtree(folder, ignore_errors=True)
        try:
            model.save_pretrained(source)
            if kind.from_pretrained(source, output_loading_info=True)[1]["missing_keys"]:
                continue
        except Exception:
            continue
        if codes := ckptio.plan(source, out).codes:
            faults.append((kind.__name__, codes, str(ckptio.plan(source, out).notes[-1])))
            continue
        ckptio.convert(source, out, fsync=False)
        assert not kind.from_pretrained(out, output_loading_info=True)[1]["missing_keys"]
        cases = dict(damaged(load_file(out / "model.safetensors"), model, chance))
        for tensors in cases.values():
            save_file(tensors, source / "model.safetensors")
            if "config-mismatch" not in ckptio.plan(source, tmp_path / "other").codes:
                passed.add(model.config.model_type)
        wholly_stopped += len(cases) == 3 and model.config.model_type not in passed
    assert not faults, "\n".join(map(str, faults))
    assert wholly_stopped >= 100 and passed == PARTLY_CHECKED


def test_the_table_is_from_the_locked_transformers():
    assert _tables.entry("architectures", "_about")["transformers"] == transformers.__version__
