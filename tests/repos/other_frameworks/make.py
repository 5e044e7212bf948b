"""Makes samples.zip: tiny random repos that TensorFlow and Flax saved, and their inputs and outputs.

It needs transformers 4.57, tf_keras and flax, which the tests do not.
"""

import tempfile
import zipfile
from pathlib import Path

import jax
import numpy as np
import tensorflow as tf
import transformers

RANDOM = np.random.default_rng(0)
TEXT = {"vocab_size": 24, "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
LENGTH = {"max_position_embeddings": 16}
LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 12}
BERT = TEXT | LAYERS | LENGTH
DISTILBERT = TEXT | LENGTH | {"dim": 8, "n_layers": 1, "n_heads": 2, "hidden_dim": 12}
GPT2 = TEXT | {"n_embd": 8, "n_layer": 1, "n_head": 2, "n_inner": 8, "n_positions": 16}
SIDES = {"layers": 1, "attention_heads": 2, "ffn_dim": 12}
BART = TEXT | {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in SIDES.items()}
BART |= {"d_model": 8, "decoder_start_token_id": 2}
WHISPER = BART | {"num_mel_bins": 8, "max_source_positions": 4, "max_target_positions": 16}
T5 = TEXT | {"d_model": 8, "d_kv": 4, "d_ff": 12, "num_layers": 2, "num_heads": 2}
GATED = T5 | {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}
OPT = BERT | {"ffn_dim": 12, "word_embed_proj_dim": 8}
RESNET = {"embedding_size": 4, "hidden_sizes": [4, 8], "depths": [1, 2]}
IMAGE = LAYERS | {"image_size": 8, "patch_size": 4}
ENCODER = "Model ForMaskedLM ForSequenceClassification"
TASKS = "ForTokenClassification ForQuestionAnswering ForMultipleChoice ForNextSentencePrediction"
# By the start of the classes' names, and any label: the ends of the names, and the config.
MODELS = {
    "Albert": (f"{ENCODER} ForPreTraining", BERT | {"embedding_size": 4}),
    "Bart": ("Model ForConditionalGeneration ForSequenceClassification", BART | LENGTH),
    "Bert": (f"{ENCODER} ForPreTraining {TASKS}", BERT),
    "Bert-decoder": ("LMHeadModel ForCausalLM", BERT | {"is_decoder": True}),
    "CLIP": ("Model", {"text_config": BERT, "vision_config": IMAGE, "projection_dim": 8}),
    "DistilBert": (ENCODER, DISTILBERT),
    "Electra": (f"{ENCODER} ForPreTraining", BERT | {"embedding_size": 4}),
    "GPT2": ("Model LMHeadModel ForSequenceClassification DoubleHeadsModel", GPT2),
    "Marian": ("MTModel", BART | LENGTH),
    "Mistral": ("Model ForCausalLM", BERT | {"num_key_value_heads": 1}),
    "OPT": ("Model ForCausalLM", OPT),
    "OPT-projected": ("ForCausalLM", OPT | {"word_embed_proj_dim": 4, "do_layer_norm_before": False}),
    "ResNet": ("ForImageClassification", RESNET),
    "ResNet-basic": ("Model", RESNET | {"layer_type": "basic"}),
    "Roberta": (ENCODER, BERT),
    "T5": ("ForConditionalGeneration EncoderModel", T5),
    "T5-gated": ("ForConditionalGeneration", GATED),
    "ViT": ("Model ForImageClassification", IMAGE),
    "Whisper": ("Model ForConditionalGeneration", WHISPER),
    "XLMRoberta": ("ForMaskedLM ForTokenClassification", BERT),
}
UNTIED = dict.fromkeys(("Albert", "Bert", "DistilBert", "Electra", "Roberta", "XLMRoberta"), "ForMaskedLM")
UNTIED |= {"Bart": "Model ForConditionalGeneration", "GPT2": "LMHeadModel", "Marian": "MTModel"}
UNTIED |= {"OPT": "ForCausalLM", "T5": "EncoderModel", "Whisper": "ForConditionalGeneration"}
MODELS |= {
    f"{key}-untied": (ends, MODELS[key][1] | {"tie_word_embeddings": False}) for key, ends in UNTIED.items()
}
MODELS["DistilBert-sinusoidal"] = ("ForMaskedLM", DISTILBERT | {"sinusoidal_pos_embds": True})
MODELS["Marian-bare"] = ("Model", BART | LENGTH)
MODELS["Marian-unshared"] = ("MTModel", BART | LENGTH | {"share_encoder_decoder_embeddings": False})
SHARDED = ("BertForMaskedLM", "BartForConditionalGeneration", "T5EncoderModel", "ResNetModel")


def noise(name, shape):
    """Coarse values, which compress well. A variance must be positive."""
    values = RANDOM.integers(-8, 9, shape) / 16
    return np.asarray(abs(values) + 0.5 if "var" in name else values, "float32")


def inputs_for(name, config):
    tokens = np.array([[0, 5, 9, 17, 2], [0, 23, 3, 11, 2]], "int32")
    inputs = {}
    if name.startswith(("CLIP", "ViT", "ResNet")):
        inputs["pixel_values"] = noise("", (2, 3, 8, 8))
    if name.startswith("Whisper"):
        inputs["input_features"] = noise("", (2, 8, 8))
    if not inputs or name == "CLIPModel":
        inputs["input_ids"] = tokens[None] if name.endswith(("Choice", "HeadsModel")) else tokens
    if name.startswith("Electra"):  # Flax's has another default.
        inputs["token_type_ids"] = tokens % 2
    if config.is_encoder_decoder and not name.endswith("EncoderModel"):
        inputs["decoder_input_ids"] = tokens[::-1].copy()
    return inputs


def tensorflow_outputs(model, inputs):
    inputs = {key: tf.constant(value) for key, value in inputs.items()}
    model(**inputs)
    for variable in model.weights:
        variable.assign(noise(variable.name.rpartition("/")[2], tuple(variable.shape)))
    return model(**inputs)


def flax_outputs(model, inputs):
    model.params = jax.tree.map_with_path(lambda at, old: noise(at[-1].key, old.shape), model.params)
    return model(**inputs)


def save_all(folder, framework, outputs_of):
    for key, (ends, settings) in MODELS.items():
        start, dash, label = key.partition("-")
        for name in (start + end for end in ends.split() if hasattr(transformers, framework + start + end)):
            kind = getattr(transformers, framework + name)
            model = kind(config := kind.config_class(**settings))
            inputs = inputs_for(name, config)
            arrays = {f"in.{key}": each for key, each in inputs.items()}
            for key, each in outputs_of(model, inputs).items():
                arrays |= {f"out.{key}": np.asarray(each)} if hasattr(each, "shape") else {}
            for suffix, size in {"": "1GB", **({"-sharded": 2000} if name in SHARDED else {})}.items():
                repo = folder / f"{framework}{name}{dash}{label}{suffix}"
                model.save_pretrained(repo, max_shard_size=size)
                np.savez(f"{repo}.npz", **arrays)


def main():
    clip = jax.numpy.clip  # Flax's T5 still calls its upper bound a_max.
    jax.numpy.clip = lambda x, min=None, max=None, a_max=None: clip(x, min, max if a_max is None else a_max)
    target = Path(__file__).with_name("samples.zip")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(target, "w", zipfile.ZIP_LZMA) as samples:
        save_all(Path(folder), "TF", tensorflow_outputs)
        save_all(Path(folder), "Flax", flax_outputs)
        for path in sorted(each for each in Path(folder).rglob("*") if each.is_file()):
            samples.write(path, path.relative_to(folder))


if __name__ == "__main__":
    main()
