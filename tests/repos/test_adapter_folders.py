"""An adapter is a run's folder: each file in it is used, is a known leftover, or stops the merge."""

import json
import re

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import ckptio
from ckptio._edits.adapter import config as adapter_config
from support.models import lay_out
from support.values import files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPES = {"embed_tokens": (8, 4), "q": (4, 4), "k": (4, 4), "v": (4, 4), "norm": (4,)}
SETTINGS = {"peft_type": "LORA", "r": 1, "lora_alpha": 2}
CONFIG = {"model_type": "own", "vocab_size": 8, "tie_word_embeddings": False, "dtype": "float32"}


def factors(module="base_model.model.model.q", name=""):
    return {
        f"{module}.lora_A{name}.weight": torch.ones(1, 4),
        f"{module}.lora_B{name}.weight": torch.ones(4, 1),
    }


def vocabulary(count):
    return {"model": {"vocab": {f"w{number}": number for number in range(count)}}}


@pytest.fixture
def base(tmp_path):
    weights = {f"model.{name}.weight": torch.zeros(shape) for name, shape in SHAPES.items()}
    files = {"model.safetensors": weights, "config.json": CONFIG, "tokenizer.json": vocabulary(6)}
    names = ("vocab.txt", "chat_template.jinja", "generation_config.json", "README.md", "second/vocab.txt")
    return lay_out(tmp_path / "base", files | dict.fromkeys(names, "old"))


@pytest.fixture
def run(tmp_path):
    return lay_out(
        tmp_path / "run", {"adapter_model.safetensors": factors(), "adapter_config.json": SETTINGS}
    )


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.mark.parametrize(
    ("files", "gone"),
    [
        ({"tokenizer.json": "new"}, {"vocab.txt"}),
        ({"tokenizer_config.json": "new", "generation_config.json": "new"}, set()),
        ({"tokenizer_config.json": '{"chat_template": "new"}'}, {"chat_template.jinja"}),
        ({"chat_template.jinja": "new", "additional_chat_templates/tools.jinja": "new"}, set()),
        ({"modules.json": '[{"path": "1_Pooling"}]', "1_Pooling/config.json": "new"}, set()),
    ],
)
def test_the_runs_files_replace_the_bases(base, run, out, files, gone):
    ckptio.convert(base, out, adapter=lay_out(run, files | {"README.md": "of the adapter"}))
    wanted = (
        files_in(base) | {name: text.encode() for name, text in files.items()} | {"model.safetensors": b""}
    )
    assert files_in(out) | {"model.safetensors": b""} == {k: v for k, v in wanted.items() if k not in gone}


def test_the_runs_config_replaces_the_bases_but_for_how_it_was_loaded(base, run, out):
    loading = {"dtype": "float16", "quantization_config": {"quant_method": "bitsandbytes"}}
    ckptio.convert(base, out, adapter=lay_out(run, {"config.json": CONFIG | loading | {"rope_theta": 5}}))
    assert ckptio.open(out).config == CONFIG | {"rope_theta": 5, "torch_dtype": "float32"}


def test_leftovers_stay_behind_and_an_output_in_the_run_is_one(base, run):
    names = "training_args.bin all_results.json loss.png .env runs/x logs/a.log ref/adapter_config.json"
    lay_out(run, dict.fromkeys(names.split(), "x") | {"pytorch_model.bin": factors(name=".default")})
    report = ckptio.convert(base, run / "merged", adapter=run)
    assert set(report.left_out) == {
        re.sub("/.*", "/", name) for name in [*names.split(), "pytorch_model.bin"]
    }
    assert files_in(run / "merged").keys() == files_in(base).keys()
    assert ckptio.convert(base, run / "merged", adapter=run).status == "skipped"


@pytest.mark.parametrize(
    "files",
    [
        {"gates.dat": "x"},
        {"router_settings.json": {}},
        {"damaged.safetensors": "x"},
        {"projector/weights.pt": {"w": torch.ones(1)}},
        {"second_lora.safetensors": factors()},
        {"merged.safetensors": {f"model.{name}.weight": torch.ones(shape) for name, shape in SHAPES.items()}},
    ],
)
def test_any_other_file_stops_the_merge(base, run, out, files):
    with pytest.raises(
        ckptio.DoubtError, match=f"{next(iter(files)).partition('/')[0]}.*adapter-file-unknown"
    ):
        ckptio.convert(base, out, adapter=lay_out(run, files))


@pytest.mark.parametrize("place", ["folder", "file", "web", "beside the base"])
def test_other_trained_weights_replace_the_bases_or_are_carried(base, run, out, web, place):
    trained = {"base_model.model.model.norm.weight": torch.ones(4), "model.projector.weight": torch.ones(2)}
    head = {"v_head.summary.weight": torch.ones(1, 4)}
    lay_out(run, {"non_lora_trainables.bin": trained, "value_head.safetensors": head})
    if place == "beside the base":
        for path in list(run.iterdir()):
            path.rename(base / path.name)
    places = {"folder": run, "file": run / "adapter_model.safetensors", "web": web.url("run")}
    ckptio.convert(base, out, adapter=places.get(place, base))
    weights = load_file(out / "model.safetensors")
    assert [weights[f"model.{name}.weight"].mean() for name in ("norm", "projector", "q", "k")] == [
        1,
        1,
        2,
        0,
    ]
    assert load_file(out / "value_head.safetensors").keys() == head.keys()
    assert not (out / "non_lora_trainables.bin").exists()


def test_one_file_may_lose_the_tokenizer_but_not_a_value_head(base, run, tmp_path):
    out = tmp_path / "out.safetensors"
    assert not ckptio.plan(base, out, adapter=lay_out(run, {"tokenizer.json": "new"})).doubts
    lay_out(run, {"value_head.safetensors": {"v_head.summary.weight": torch.ones(1, 4)}})
    assert "weights-left-out" in ckptio.plan(base, out, adapter=run).codes


@pytest.mark.parametrize(("rows", "is_doubt"), [(5, True), (6, False), (9, True)])
def test_a_resized_vocabulary_needs_a_tokenizer_that_fits(base, run, out, rows, is_doubt):
    lay_out(
        run, {"adapter_model.safetensors": factors() | {"model.embed_tokens.weight": torch.ones(rows, 4)}}
    )
    assert ("tokenizer-missing" in ckptio.plan(base, out, adapter=run).codes) == is_doubt
    ckptio.convert(base, out, adapter=lay_out(run, {"tokenizer.json": vocabulary(rows)}))
    assert json.loads((out / "config.json").read_text())["vocab_size"] == rows


@pytest.mark.parametrize(
    "module",
    [
        "module._orig_mod.base_model.model.model.q",
        "pretrained_model.base_model.model.model.q",
        "base_model.model._orig_mod.model._fsdp_wrapped_module._checkpoint_wrapped_module.q",
    ],
)
@pytest.mark.parametrize("name", ["", ".policy"])
def test_wrappers_and_the_adapters_name_do_not_count(base, module, name):
    adapter = ckptio.Checkpoint(factors(module, name), config=SETTINGS)
    assert ckptio.open(base).merge_adapter(adapter)["model.q.weight"].to_numpy().mean() == 2


def test_an_adapter_with_no_tensors_fails_verification(run):
    assert "no tensors" in ckptio.verify(lay_out(run, {"adapter_model.safetensors": {}})).problems[0]


def scales(modules, patterns):
    base = ckptio.Checkpoint({f"{module}.weight": np.zeros((4, 4), "float32") for module in modules})
    tensors = {name: each for module in modules for name, each in factors(module).items()}
    merged = base.merge_adapter(ckptio.Checkpoint(tensors, config=SETTINGS | {"alpha_pattern": patterns}))
    return [each.mean() for each in merged.to_numpy().values()]


def test_the_first_pattern_that_matches_wins():
    modules = [
        f"{top}.{n}.{end}" for top in ("a.h", "h") for n in (1, 11) for end in ("q_proj", "kq_proj", "v")
    ]
    keys = [
        r"q.proj",
        r"1.v",
        r"^h.11.v",
        r".*\.kq_proj",
        r"h\.\d\.\w+",
        r"q_proj|v",
        r"(k)?q_pro[j]",
        r"a.h.11.q_proj$",
        r"\x76",
        r"v?",
        r"h.1..*",
    ]
    for start in range(len(keys)):
        patterns = {key: 3 + keys.index(key) for key in keys[start:] + keys[:start]}
        found = [[v for k, v in patterns.items() if re.match(rf"(.*\.)?({k})$", each)] for each in modules]
        assert scales(modules, patterns) == [[*values, 2][0] for values in found]


@pytest.mark.parametrize("spelling", [str, re.escape, "^{}$".format])
def test_a_pattern_for_each_module_is_tried_about_once(monkeypatch, spelling):
    tried, matcher = [], adapter_config.matcher
    monkeypatch.setattr(
        adapter_config, "matcher", lambda pattern: lambda name: tried.append(name) or matcher(pattern)(name)
    )
    modules = [f"layers.{number}.q_proj" for number in range(200)]
    assert scales(modules, {spelling(each): n + 1 for n, each in enumerate(modules)}) == list(range(1, 201))
    assert len(tried) <= 2 * len(modules)
