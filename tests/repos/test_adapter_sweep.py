"""Each everyday recipe on many families: the output loads, and gives the logits of PEFT's model."""

import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto as auto

import ckptio
from support.adapters import trained
from support.models import TOKENS, loaded, saved

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore")]

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
WORDS = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
TEXT = SIZES | WORDS | {"num_key_value_heads": 2, "head_dim": 16}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 16, "patch_size": 8}
# With these widths, one of the two stacks is square.
EXPERTS = TEXT | {"num_experts_per_tok": 2, "moe_intermediate_size": 16, "intermediate_size": 32}
LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 16, "qk_nope_head_dim": 8, "v_head_dim": 8}
ROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TOWER = {"depth": 1, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 32}
CAUSAL, MASKED = transformers.AutoModelForCausalLM, transformers.AutoModelForMaskedLM
SEEING, SEQ2SEQ = transformers.AutoModelForImageTextToText, transformers.AutoModelForSeq2SeqLM
HALVES = {
    f"{half}_{key}": n for half in ("encoder", "decoder") for key, n in [("layers", 1), ("ffn_dim", 48)]
}
FAMILIES = {
    "llama": (CAUSAL, TEXT),
    "qwen2": (CAUSAL, TEXT | {"tie_word_embeddings": True}),
    "gpt2": (CAUSAL, WORDS | {"n_embd": 32, "n_layer": 2, "n_head": 2}),
    "gpt_neox": (CAUSAL, SIZES | WORDS),
    "llava": (SEEING, {"text_config": TEXT, "vision_config": VISION, "image_token_index": 3}),
    "gemma3": (
        SEEING,
        {"text_config": TEXT, "vision_config": VISION, "image_token_index": 3, "mm_tokens_per_image": 4},
    ),
    "qwen2_5_vl": (SEEING, {"text_config": TEXT | ROPE, "vision_config": TOWER}),
    "mixtral": (CAUSAL, EXPERTS | {"num_local_experts": 3}),
    "qwen3_moe": (CAUSAL, EXPERTS | {"num_experts": 3}),
    "deepseek_v3": (
        CAUSAL,
        EXPERTS | LATENT | {"n_routed_experts": 4, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1},
    ),
    "granitemoe": (CAUSAL, EXPERTS | {"num_local_experts": 3}),
    "gpt_oss": (CAUSAL, EXPERTS | {"num_local_experts": 3}),
    "llama4_text": (CAUSAL, EXPERTS | {"num_local_experts": 3, "intermediate_size_mlp": 48}),
    "nemotron_h": (
        CAUSAL,
        {key: value for key, value in EXPERTS.items() if key != "num_hidden_layers"}
        | {"layers_block_type": ["attention", "moe"], "n_routed_experts": 3, "moe_intermediate_size": 32}
        | {"moe_shared_expert_intermediate_size": 16},
    ),
    "bert": (transformers.AutoModelForPreTraining, SIZES | WORDS),
    "roberta": (MASKED, SIZES | WORDS),
    "modernbert": (MASKED, SIZES | WORDS),
    "nomic_bert": (MASKED, SIZES | WORDS),
    "t5": (
        SEQ2SEQ,
        WORDS | {"d_model": 32, "d_ff": 48, "d_kv": 16, "num_layers": 1, "decoder_start_token_id": 0},
    ),
    "bart": (SEQ2SEQ, WORDS | HALVES | {"d_model": 32}),
}
MIXTURES = ("mixtral", "qwen3_moe", "deepseek_v3", "granitemoe", "gpt_oss", "llama4_text", "nemotron_h")
RECIPES = ("all-linear", "added tokens", "a cut vocabulary", "SEQ_CLS", "DoRA", "experts")
CASES = [
    (family, recipe)
    for family in FAMILIES
    for recipe in RECIPES
    if (recipe != "experts" or family in MIXTURES)
    and (recipe != "SEQ_CLS" or family in auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES)
]


def outputs(model):
    """The logits, for a picture too where a model takes whole ones."""
    inputs, config = {"input_ids": TOKENS}, model.config
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = TOKENS
    if config.model_type in ("llava", "gemma3"):
        picture = torch.linspace(-1, 1, 3 * 16 * 16).reshape(1, 3, 16, 16)
        inputs = {"input_ids": torch.cat([torch.full((1, 4), 3), TOKENS], 1), "pixel_values": picture}
    with torch.no_grad():
        return model(**inputs)[0]


def settings_for(recipe, model):
    """It resizes the model, as the recipe's script would."""
    names = {module: name for name, module in model.named_modules()}
    head = model.get_output_embeddings()
    linear = (torch.nn.Linear, transformers.pytorch_utils.Conv1D)
    layers = [n for m, n in names.items() if type(m) in linear and any(map(str.isdigit, n.split(".")))]
    if recipe == "added tokens":
        ends = [names[model.get_input_embeddings()], names[head]]
        model.resize_token_embeddings(70, mean_resizing=False)
        return {"target_modules": layers, "modules_to_save": ends, "saves_embeddings": True}
    if recipe == "a cut vocabulary":
        model.resize_token_embeddings(50)
        return {"target_modules": layers, "saves_embeddings": True}
    stacks = [name for name, each in model.named_parameters() if each.ndim == 3 and "experts" in name]
    is_llama4 = model.config.model_type == "llama4_text"
    # PEFT does not save these by itself, and the bases lack them.
    new = {"t5": ["classification_head"], "bart": ["classification_head"], "nomic_bert": ["pooler"]}
    return {
        # PEFT cannot run Llama 4's router inside a LoRA layer.
        "all-linear": {"target_modules": "all-linear", "exclude_modules": ["router"] * is_llama4},
        "SEQ_CLS": {"target_modules": layers, "task_type": "SEQ_CLS"}
        | {"modules_to_save": new.get(model.config.model_type)},
        "DoRA": {"target_modules": layers, "use_dora": True},
        "experts": {"target_modules": layers, "target_parameters": stacks},
    }[recipe]


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    return tmp_path_factory.mktemp("bases")


@pytest.mark.parametrize(("family", "recipe"), CASES)
def test_the_output_computes_what_pefts_model_did(bases, tmp_path, family, recipe):
    (kind, sizes), base, options = FAMILIES[family], bases / family, {}
    torch.manual_seed(0)
    if not base.exists():
        saved(
            kind.from_config(transformers.AutoConfig.for_model(family, initializer_range=0.1, **sizes)), base
        )
    if recipe == "SEQ_CLS":
        kind, options = transformers.AutoModelForSequenceClassification, {"num_labels": 3}
    model = kind.from_pretrained(base, **options).eval()
    settings, name = settings_for(recipe, model), type(model).__name__
    before = outputs(model)
    model, adapter = trained(model, tmp_path / "adapter", **settings)
    ckptio.convert(base, tmp_path / "out", adapter=adapter, fsync=False)
    merged, wanted = loaded(tmp_path / "out", kind), outputs(model.get_base_model())
    assert merged.config.architectures == [name]
    assert (outputs(merged) - wanted).norm() < 1e-4 * wanted.norm() < (before - wanted).norm() / 20


@pytest.mark.parametrize(
    ("family", "kind", "sizes", "problem"),
    [
        ("mobilebert", MASKED, {"embedding_size": 16, "intra_bottleneck_size": 16}, "predictions.dense"),
        ("moshi", CAUSAL, {"ffn_dim": 48, "head_dim": 16, "num_key_value_heads": 2}, "no config can"),
    ],
)
def test_a_vocabulary_that_the_whole_model_cannot_follow_is_refused(tmp_path, family, kind, sizes, problem):
    model = kind.from_config(transformers.AutoConfig.for_model(family, **SIZES | WORDS | sizes))
    base = saved(model, tmp_path / "base")
    _, adapter = trained(model, tmp_path / "adapter", **settings_for("a cut vocabulary", model))
    with pytest.raises(ckptio.PlanError, match=problem):
        ckptio.convert(base, tmp_path / "out", adapter=adapter)
