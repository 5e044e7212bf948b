"""TensorFlow's and Flax's repos become ones that transformers loads."""

import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import ckptio
from ckptio._edits.name_maps import name_map
from ckptio._repo.architectures import _ALWAYS_TIED, model_type

SAMPLES = Path(__file__).with_name("other_frameworks") / "samples.zip"
with zipfile.ZipFile(SAMPLES) as samples:
    NAMES = [name.removesuffix(".npz") for name in samples.namelist() if name.endswith(".npz")]
QUERY = "bert.encoder.layer.0.attention.self.query.weight"
BERTS = pytest.mark.parametrize("name", ["TFBertForMaskedLM", "FlaxBertForMaskedLM"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def sample(tmp_path):
    """A repo, with these changes to its config. Its inputs and outputs are beside it."""

    def extract(name, **changes):
        with zipfile.ZipFile(SAMPLES) as samples:
            samples.extractall(
                tmp_path, [n for n in samples.namelist() if n.startswith((f"{name}/", f"{name}."))]
            )
        if changes:
            (tmp_path / name / "config.json").write_text(json.dumps(config_in(tmp_path / name) | changes))
        return tmp_path / name

    return extract


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assert_computes(model, io):
    arrays = {key: torch.tensor(each) for key, each in np.load(io).items()}
    inputs = {key.removeprefix("in."): each for key, each in arrays.items() if not key.startswith("out")}
    expected = {key[4:]: each for key, each in arrays.items() if key.startswith("out")}
    with torch.no_grad():
        outputs = model(
            **{key: each if each.is_floating_point() else each.long() for key, each in inputs.items()}
        )
    assert expected
    torch.testing.assert_close({key: outputs[key] for key in expected}, expected, rtol=0, atol=1e-5)


def loaded(folder):
    import transformers

    kind = getattr(transformers, config_in(folder)["architectures"][0])
    model, info = kind.from_pretrained(folder, output_loading_info=True)
    assert [key for keys in info.values() for key in keys if not key.endswith("num_batches_tracked")] == []
    return model


@pytest.mark.heavy
@pytest.mark.parametrize("name", NAMES)
def test_transformers_computes_what_the_framework_did(sample, out, name):
    repo = sample(name)
    assert not ckptio.convert(repo, out).warnings
    assert_computes(loaded(out), f"{repo}.npz")
    assert not [file for file in out.iterdir() if "tf_model" in file.name or "flax" in file.name]


@pytest.mark.parametrize(("format", "start"), [("hdf5", "TF"), ("flax", "Flax")])
def test_every_model_type_of_a_map_has_a_sample(format, start):
    with zipfile.ZipFile(SAMPLES) as samples:
        configs = [
            json.loads(samples.read(f"{name}/config.json")) for name in NAMES if name.startswith(start)
        ]
    kinds = name_map(format).model_types
    assert {config["model_type"] for config in configs} == kinds.keys()
    assert len(kinds) == 16 and all(map(model_type, kinds))


@pytest.mark.parametrize("name", ["tf-h5-a", "tf-h5-seq2seq-a", "flax-model-a", "flax-conv-a"])
def test_the_shared_samples_convert_over_http(frameworks, web, tmp_path, out, name):
    (tmp_path / "repo").symlink_to(frameworks / name / "repo")
    ckptio.Plan.from_json(ckptio.plan(web.url("repo"), out).to_json()).run()
    expected = load_file(frameworks / name / "transformers/model.safetensors")
    torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
    assert (out / "config.json").read_bytes() == (frameworks / name / "repo/config.json").read_bytes()
    assert_computes(loaded(out), frameworks / name / "io.npz")


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name", ["TFBertModel", "FlaxResNetForImageClassification", "FlaxBertForCausalLM-decoder"]
)
def test_from_pretrained_translates(sample, name):
    assert_computes(ckptio.from_pretrained(repo := sample(name)), f"{repo}.npz")
    with pytest.raises(ckptio.DoubtError, match="untranslated"):
        ckptio.from_pretrained(sample(name, model_type="xlnet"))


@pytest.mark.heavy
def test_an_adapter_is_merged_into_the_translation(sample, tmp_path, out):
    from support.adapters import trained

    ckptio.convert(repo := sample("FlaxMistralForCausalLM"), tmp_path / "base")
    model, adapter = trained(loaded(tmp_path / "base"), tmp_path / "adapter", saves_embeddings=False)
    ckptio.convert(repo, out, adapter=adapter)
    torch.testing.assert_close(loaded(out).state_dict(), model.merge_and_unload().state_dict())


@BERTS
def test_only_a_repo_is_translated_unasked(sample, tmp_path, name):
    repo = sample(name)
    (file,) = (each for each in repo.iterdir() if each.suffix != ".json")
    own = set(ckptio.open(repo))
    assert QUERY not in own and ckptio.verify(repo).doubts == []
    assert ckptio.scan(repo)["status"].to_pylist() == ["ok"]
    ckptio.convert(file, tmp_path / "own")
    assert set(ckptio.open(tmp_path / "own")) == own and not (tmp_path / "own/config.json").exists()
    ckptio.convert(repo, tmp_path / "one.safetensors")
    expected = load_file(tmp_path / "one.safetensors")
    assert QUERY in expected
    ways = [(file, {"recipe": "transformers"}), (file, {"files_from": repo}), (ckptio.open(repo), {})]
    for number, (source, options) in enumerate([*ways, (repo, {"subtree": "auto"})]):
        ckptio.convert(source, out := tmp_path / str(number), **options)
        torch.testing.assert_close(load_file(out / "model.safetensors"), expected, rtol=0, atol=0)
        assert config_in(out) == config_in(repo)


@BERTS
def test_globs_that_choose_take_the_files_names_and_keep_takes_the_new(sample, out, name):
    ckptio.convert(sample(name), out, exclude="*predictions*", cast="float16", keep=QUERY)
    tensors = load_file(out / "model.safetensors")
    assert [name for name, each in tensors.items() if each.dtype == torch.float32] == [QUERY]
    assert all(name.startswith("bert.") for name in tensors) and config_in(out)["dtype"] == "float16"


def test_a_recipe_sees_the_files_names_and_may_leave_them(sample, tmp_path, out):
    repo, kernel = sample("FlaxBertForMaskedLM"), QUERY.replace("weight", "kernel")
    ckptio.convert(repo, out, recipe=lambda model: model.replace({kernel: model[kernel] * 2}))
    assert load_file(out / "model.safetensors")[QUERY].equal(2 * ckptio.open(repo)[kernel].to_torch().T)


def test_a_recipe_that_translates_another_type_raises_no_doubt(sample, out):
    def recipe(model):
        return model.rename(lambda name: name.replace("kernel", "w").replace(".embedding", ".e"))

    assert not ckptio.plan(sample("FlaxBertModel", model_type="mine"), out, recipe=recipe).doubts


@pytest.mark.parametrize(
    ("name", "stated", "expected"),
    [
        ("TFBertForSequenceClassification", ["BertForMaskedLM"], "BertForSequenceClassification"),
        ("TFBertForTokenClassification", ["BertForMultipleChoice"], "BertForTokenClassification"),
        ("TFBertModel", ["BertForMaskedLM"], "BertModel"),
        ("TFBertForPreTraining", ["BertForMaskedLM"], "BertForPreTraining"),
        ("TFGPT2LMHeadModel", None, "GPT2LMHeadModel"),
        ("FlaxT5ForConditionalGeneration", ["T5WithLMHeadModel"], "T5ForConditionalGeneration"),
        ("FlaxBertModel", ["FlaxBertModel"], "BertModel"),
    ],
)
def test_the_config_gets_the_class_and_the_dtype_of_the_weights(sample, out, name, stated, expected):
    ckptio.convert(sample(name, architectures=stated, torch_dtype="float16"), out)
    config = config_in(out)
    assert (config["architectures"], config["dtype"], config["torch_dtype"]) == ([expected], *["float32"] * 2)


@pytest.mark.parametrize(
    ("changes", "code", "message"),
    [
        ({"model_type": "camembert"}, "untranslated", "the model type 'camembert'"),
        ({"model_type": None, "_class_name": "UNet2DModel"}, "untranslated", "no model_type"),
        ({"auto_map": {"AutoModel": "mine.Model"}}, "untranslated", "code of its own"),
        ({"architectures": ["MyBert"]}, "untranslated", "'MyBert', a class that transformers lacks"),
        ({"model_type": "gpt2", "architectures": None}, "untranslated", "GPT2Model has no place for 'bert"),
        ({"num_hidden_layers": 2}, "config-mismatch", "bert.encoder.layer.1"),
        ({"intermediate_size": 8}, "config-mismatch", r"asks for \[8, 8\]"),
    ],
)
def test_what_cannot_be_translated_is_one_doubt(sample, out, changes, code, message):
    with pytest.raises(ckptio.DoubtError, match=message) as stopped:
        ckptio.convert(repo := sample("FlaxBertForMaskedLM", **changes), out)
    assert [note.code for note in stopped.value.notes] == [code] and not out.exists()
    with pytest.warns(UserWarning, match=message):
        assert ckptio.convert(repo, out, allow=code).doubts


def test_a_tensor_that_is_left_out_is_not_made_anew(sample, out):
    ckptio.convert(sample("FlaxBertForMaskedLM-untied"), out, exclude="*.decoder.*")
    assert "cls.predictions.decoder.weight" not in ckptio.open(out)


@pytest.mark.parametrize("name", ["TFMistralForCausalLM", "FlaxGPT2LMHeadModel"])
def test_an_embedding_does_not_stand_for_a_head_that_the_framework_had(sample, out, name):
    import h5py

    repo = sample(name, tie_word_embeddings=False)
    for path in repo.glob("*.h5"):
        with h5py.File(path, "a") as file:
            del file["lm_head"]
    (doubt,) = ckptio.plan(repo, out).doubts
    assert "'lm_head.weight', which the weights lack" in doubt and "--subtree" not in doubt


def test_t5_gets_no_copies_since_transformers_always_shares_its_embedding(sample, out):
    ckptio.convert(sample("FlaxT5ForConditionalGeneration-gated"), out)
    assert not [name for name in ckptio.open(out) if "embed_tokens" in name]


def test_computed_positions_are_stored_in_a_plan_and_cast(sample, out):
    ckptio.Plan.from_json(ckptio.plan(sample("FlaxMarianModel-bare"), out, cast="float16").to_json()).run()
    positions = load_file(out / "model.safetensors")["encoder.embed_positions.weight"]
    assert positions.dtype == torch.float16 and positions[0].tolist() == [0] * 4 + [1] * 4


@pytest.mark.parametrize(
    ("name", "lacked"),
    [
        ("FlaxBertForMaskedLM-untied", "cls.predictions.decoder.bias"),
        ("FlaxBartForConditionalGeneration-untied", "model.decoder.embed_tokens.weight"),
    ],
)
def test_a_pytorch_repo_that_is_untied_needs_every_name_of_a_tie(sample, tmp_path, out, name, lacked):
    ckptio.convert(sample(name), repo := tmp_path / "repo")
    tensors = load_file(file := repo / "model.safetensors")
    save_file({key: each.clone() for key, each in tensors.items() if key != lacked}, file)
    (doubt,) = ckptio.plan(repo, out).doubts
    assert lacked in doubt
    (repo / "config.json").write_text(json.dumps(config_in(repo) | {"tie_word_embeddings": True}))
    assert not ckptio.plan(repo, out).doubts


@pytest.mark.heavy
def test_the_types_that_are_always_tied_are_those_of_transformers():
    from transformers import CONFIG_MAPPING

    def has_inner_ties(name):
        bodies = (kind := model_type(name)) and kind.bodies.values()
        plain = (body for body in bodies or () if body.is_tied and not body.sections)
        return any(len(set(names) - set(body.head)) > 1 for body in plain for names in body.ties)

    names = filter(has_inner_ties, CONFIG_MAPPING.keys())
    found = {name for name in names if CONFIG_MAPPING[name](tie_word_embeddings=False).tie_word_embeddings}
    assert found == set(_ALWAYS_TIED)


def test_a_damaged_config_stops_a_translation(sample, out):
    ((repo := sample("TFBertModel")) / "config.json").write_text("{")
    with pytest.raises(ckptio.FormatError, match=r"config\.json"):
        ckptio.convert(repo, out)


def test_a_rule_that_a_map_lacks_is_noticed(sample, out, monkeypatch):
    monkeypatch.setitem(name_map("flax").model_types, "resnet", [])
    (doubt,) = ckptio.plan(sample("FlaxResNetModel-basic"), out).doubts
    assert "has no place for" in doubt and "layer.layer_0" in doubt


def test_two_models_in_one_file_are_not_taken_for_copies(sample, out):
    import h5py

    with h5py.File((repo := sample("TFBertModel")) / "tf_model.h5", "a") as file:
        file.copy(f"bert/{next(iter(file['bert']))}", "other/tf_bert_model_99")
    with pytest.raises(ckptio.PlanError, match=r"would be named 'bert\."):
        ckptio.convert(repo, out)


def test_a_keras_file_is_doubted_only_beside_a_config_of_transformers(sample, out):
    import h5py

    ((repo := sample("TFBertModel")) / "tf_model.h5").unlink()
    with h5py.File(repo / "model.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.ones(2)
    assert "transformers did not save" in ckptio.plan(repo, out).doubts[0]
    (repo / "config.json").write_text('{"class_name": "Sequential"}')
    assert not ckptio.plan(repo, out).doubts


def test_a_pipeline_of_flax_is_doubted(sample, tmp_path, out):
    shutil.copytree(sample("FlaxBertModel"), tmp_path / "pipeline/text_encoder")
    index = {"_class_name": "FlaxPipeline", "text_encoder": ["transformers", "FlaxBertModel"]}
    (tmp_path / "pipeline/model_index.json").write_text(json.dumps(index))
    (doubt,) = ckptio.plan(tmp_path / "pipeline", out).doubts
    assert "for a pipeline" in doubt
    ckptio.convert(tmp_path / "pipeline", out, subtree="text_encoder")
    assert QUERY.removeprefix("bert.") in ckptio.open(out)


def test_a_repo_of_tensorflow_lends_its_files(sample, tmp_path, out):
    ckptio.convert(repo := sample("TFBertForMaskedLM"), tmp_path / "w.safetensors")
    assert not ckptio.convert(tmp_path / "w.safetensors", out, files_from=repo).warnings
    assert sorted(file.name for file in out.glob("[!.]*")) == ["config.json", "model.safetensors"]
