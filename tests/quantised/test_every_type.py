"""Each type of model that transformers builds is either refused, or loads whole with its outputs near."""

import shutil

import pytest
import torch

import ckptio
from support.families import of_every_type
from support.models import loaded, outputs

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

WIDE = {
    128: """hidden_size d_model n_embd embed_dim dim emb_dim embedding_size moe_intermediate_size
        shared_expert_intermediate_size q_lora_rank kv_lora_rank vocab_size""",
    256: "intermediate_size d_ff ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size",
    64: "head_dim d_kv max_position_embeddings n_positions",
    2: """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers num_attention_heads
        num_heads n_head n_heads num_key_value_heads encoder_attention_heads decoder_attention_heads
        num_experts_per_tok num_experts num_local_experts n_routed_experts moe_num_experts""",
    1: "first_k_dense_replace n_group topk_group pad_token_id",
}


def test_no_output_is_wrong_or_fails_to_load(tmp_path):
    faults, right = [], 0
    for model in of_every_type(WIDE, 12_000_000, dtype=torch.bfloat16):
        kind, source = type(model), tmp_path / "in"
        shutil.rmtree(tmp_path)
        try:
            model.save_pretrained(source)
            expected = outputs(loaded(source, kind))
        except Exception:
            tmp_path.mkdir(exist_ok=True)
            continue
        # int4 takes the same way through transformers as int8.
        for scheme in ("fp8", "fp8-block", "int8"):
            try:
                ckptio.convert(source, tmp_path / scheme, quantize=scheme, fsync=False, progress=False)
                actual = outputs(loaded(tmp_path / scheme, kind))
                assert (actual - expected).norm() < 0.2 * expected.norm()
                right += 1
            except ckptio.PlanError as error:
                assert "cannot tell from the names" in str(error) or "scheme-not-loadable" in str(error)
            except Exception as error:
                faults.append(f"{kind.__name__} in {scheme}: {error!r:.200}")
    assert not faults, "\n".join(faults)
    assert right > 650
