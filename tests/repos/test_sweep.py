"""Models of many architectures, cast strictly to small shards, load as their sources do in bfloat16."""

import diffusers
import peft
import pytest
import torch
import transformers

import ckptio
from support.models import loaded, saved, tiny
from support.values import assert_same, files_in

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = SIZES | {"vocab_size": 64, "num_key_value_heads": 2, "head_dim": 16, "pad_token_id": 0}
VISION = SIZES | {"image_size": 16, "patch_size": 8}
EXPERTS = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
ROUTED = EXPERTS | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8, "v_head_dim": 8}
T5 = {"vocab_size": 64, "d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "num_heads": 2}
BART = {"vocab_size": 64, "d_model": 32, "pad_token_id": 0} | {
    f"{side}_{key}": value
    for side in ("encoder", "decoder")
    for key, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 48}.items()
}
WAVES = SIZES | {"conv_dim": (8, 8), "conv_stride": (2, 2), "conv_kernel": (3, 3), "vocab_size": 16}
MODELS = {
    **dict.fromkeys(["Llama", "Mistral", "Qwen2", "Qwen3", "Gemma2", "Phi3", "Olmo2", "GPTNeoX"], TEXT),
    "GPT2LMHeadModel": {"vocab_size": 64, "n_embd": 32, "n_layer": 1, "n_head": 2, "n_positions": 16},
    "BertForMaskedLM": TEXT,
    "Mamba": {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 1},
    "XLNetLMHeadModel": {"vocab_size": 64, "d_model": 32, "n_layer": 1, "n_head": 2, "d_inner": 48},
    "Mixtral": EXPERTS | {"num_local_experts": 4},
    "Qwen3Moe": EXPERTS | {"num_experts": 4},
    "GptOss": EXPERTS | {"num_local_experts": 4},
    "DeepseekV3": ROUTED | LATENT,
    "Glm4Moe": ROUTED,
    "Afmoe": EXPERTS | {"num_experts": 4, "num_dense_layers": 1},
    "Ernie4_5_Moe": TEXT | {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 16},
    "Lfm2Moe": EXPERTS | {"num_experts": 4, "num_dense_layers": 1, "layer_types": ["conv", "full_attention"]},
    "LlavaForConditionalGeneration": {"text_config": TEXT, "vision_config": VISION},
    "Gemma3ForConditionalGeneration": {
        "text_config": TEXT,
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "CLIPModel": {"text_config": TEXT, "vision_config": VISION, "projection_dim": 8},
    "ViTForImageClassification": VISION,
    "VoxtralForConditionalGeneration": {
        "text_config": TEXT,
        "audio_config": SIZES | {"max_source_positions": 8},
    },
    "WhisperForConditionalGeneration": BART | {"max_source_positions": 8, "max_target_positions": 8},
    "Wav2Vec2ForCTC": WAVES,
    "T5ForConditionalGeneration": T5,
    "MT5ForConditionalGeneration": T5,
    "BartForConditionalGeneration": BART,
}
STRICTLY = {"cast": "bfloat16", "strict": True, "max_shard_size": "8kB", "fsync": False}


def shaken(model):
    """Many tensors start as zeros or ones, which any cast would keep."""
    torch.manual_seed(0)
    for value in model.state_dict().values():
        if value.is_floating_point():
            value.normal_()
    return model


@pytest.mark.parametrize("name", MODELS)
def test_a_transformers_model(name, tmp_path):
    kind = getattr(transformers, name if "For" in name or "Model" in name else f"{name}ForCausalLM")
    source = saved(shaken(kind(kind.config_class(**MODELS[name]))), tmp_path / "in")
    ckptio.convert(source, tmp_path / "out", **STRICTLY)
    assert "model.safetensors.index.json" in files_in(tmp_path / "out")
    assert ckptio.verify(tmp_path / "out").ok
    expected = loaded(source, kind, dtype=torch.bfloat16)
    assert_same(loaded(tmp_path / "out", kind).state_dict(), expected.state_dict())


def test_a_diffusers_pipeline(tmp_path):
    blocks = {"block_out_channels": (8,), "norm_num_groups": 4, "layers_per_block": 1}
    unet = diffusers.UNet2DModel(
        8, down_block_types=("DownBlock2D",), up_block_types=("UpBlock2D",), **blocks
    )
    pipeline = diffusers.LDMPipeline(
        shaken(diffusers.VQModel(**blocks)), shaken(unet), diffusers.DDIMScheduler()
    )
    ckptio.convert(saved(pipeline, tmp_path / "in"), tmp_path / "out", **STRICTLY)
    expected, actual = (
        diffusers.DiffusionPipeline.from_pretrained(tmp_path / side, dtype=torch.bfloat16)
        for side in ("in", "out")
    )
    for name in ("unet", "vqvae"):
        assert_same(actual.components[name].state_dict(), expected.components[name].state_dict())


def test_a_peft_adapter(tmp_path):
    model = peft.get_peft_model(
        tiny(), peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    )
    source = saved(model, tmp_path / "in")
    assert "one file" in ckptio.convert(source, tmp_path / "out", **STRICTLY).warnings[0]
    assert files_in(tmp_path / "out")["adapter_config.json"] == files_in(source)["adapter_config.json"]
    expected, actual = (
        peft.PeftModel.from_pretrained(
            tiny(dtype=torch.bfloat16), tmp_path / side, autocast_adapter_dtype=False
        )
        for side in ("in", "out")
    )
    assert_same(actual.state_dict(), expected.state_dict())
