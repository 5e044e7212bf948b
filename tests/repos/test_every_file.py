"""Each file of a repo is converted, carried over, or named with a reason. Secrets and strays stay behind."""

import json
import os

import pytest
import torch
from safetensors.torch import load_file

import ckptio
from support.models import lay_out, loaded, logits, saved, tiny
from support.values import assert_same, files_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS = {f"{name}.weight": torch.linspace(-1, 1, 8) + number for number, name in enumerate("abc")}
HALVED = {name: (value * 2).half() for name, value in WEIGHTS.items()}
HEAD = {"head.weight": torch.ones(2)}
REPO = {"config.json": {}, "pytorch_model.bin": WEIGHTS}
WITH_VARIANT = REPO | {"pytorch_model.fp16.bin": HALVED}


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def repo(tmp_path):
    return lambda files, name="in": lay_out(tmp_path / name, files)


def globbed(folder):
    """Each tensor that vLLM would load: it takes all safetensors files, unless an index names some."""
    files = {path.name for path in folder.glob("*.safetensors")}
    if (index := folder / "model.safetensors.index.json").exists():
        files &= set(json.loads(index.read_text())["weight_map"].values())
    tensors = [each for file in sorted(files) for each in load_file(folder / file).items()]
    assert len(tensors) == len(dict(tensors))
    return dict(tensors)


def test_size_is_no_reason_to_leave_a_file(repo, out):
    large = ["language_model/5gram.arpa", "codec/pytorch_model.bin", "voices.bin"]
    source = repo(REPO | dict.fromkeys(large, "x"))
    for name in large:
        os.truncate(source / name, 3 << 30)
    plan = ckptio.plan(source, out)
    assert (set(plan.copied), plan.left_out, plan.doubts) == ({"config.json", *large}, {}, [])


def test_at_a_pipelines_top_a_copy_is_known_by_its_shapes(repo, out):
    files = {"model_index.json": {"unet": ["diffusers", "U"]}, "unet/diffusion_pytorch_model.bin": WEIGHTS}
    files["whole.safetensors"] = {f"ldm.{name}": value for name, value in HALVED.items()}
    plan = ckptio.plan(repo(files | {"upscaler.safetensors": {"w": torch.ones(9, 9)}}), out)
    assert "upscaler.safetensors" in plan.copied and list(plan.left_out) == ["whole.safetensors"]


SECRETS = """.env prod.env .env.local .envrc id_ed25519 deploy_rsa tls/server.key _netrc token HF_TOKEN.txt
    credentials.json.bak aws_credentials secrets.yaml wandb_api_key.txt gcp-service-account.json kubeconfig
    client_secret_12.apps.example.com.json kaggle.json .pgpass .bash_history terraform.tfstate""".split()  # noqa: SIM905
SECRET_FOLDERS = [".aws/", ".config/", "secrets/", "scripts/.ssh/"]
HARMLESS = """tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json tokens.txt
    keys.txt token_ids.json speech_tokenizer/config.json tokenization_own.py key_mapping.json python_env.yaml
    id_rsa.pub .gitattributes .env.example""".split()  # noqa: SIM905


@pytest.mark.parametrize("lent", [False, True])
def test_secrets_stay_behind_and_are_listed(repo, out, lent):
    private = [*SECRETS, *(f"{folder}any" for folder in SECRET_FOLDERS)]
    source = repo(REPO | dict.fromkeys(private, "hush") | dict.fromkeys(HARMLESS, "{}"))
    if lent:
        report = ckptio.convert(repo({"pytorch_model.bin": WEIGHTS}, "bare"), out, files_from=source)
    else:
        report = ckptio.convert(source, out)
    assert set(files_in(out)) == {"config.json", "model.safetensors", *HARMLESS}
    assert set(report.left_out) == {*SECRETS, *SECRET_FOLDERS}
    assert not report.warnings


# The keys are joined from pieces, so that no scanner takes this file for a leak.
@pytest.mark.parametrize(
    ("text", "is_secret"),
    [
        ("-----BEGIN OPENSSH " + "PRIVATE KEY-----\nb3BlbnNzaC1r\n", True),
        (json.dumps({"private_key": "-----BEGIN " + "PRIVATE KEY-----\nMIIEvQIBADAN\n"}), True),
        ("export HF_TOKEN=hf_" + "aB" * 17, True),
        ("aws_access_key_id = AKIA" + "Q7" * 8, True),
        ("export HF_TOKEN=hf_" + "x" * 34, False),
        ("aws_access_key_id = AKIA" + "IOSFODNN7EXAMPLE", False),
        ("from convert import hf_state_dict_to_LlamaForCausalLM_layout", False),
        ("-----BEGIN PUBLIC KEY-----\nMIIBIjANBgkq\n", False),
    ],
)
def test_a_key_is_known_under_any_name(repo, out, text, is_secret):
    source = repo(REPO | {"tools/launch": text})
    plan = ckptio.plan(source, out)
    assert ("tools/launch" in plan.left_out, "secrets-found" in plan.codes) == (is_secret, is_secret)
    assert ("tools/launch" in plan.copied) != is_secret
    included = ckptio.plan(source, out, include_files="tools/launch")
    assert "tools/launch" in included.copied and ("secrets-carried" in included.codes) == is_secret


def test_a_repos_own_index_cannot_ask_for_a_hidden_folder(repo, out):
    source = repo(REPO | {"modules.json": [{"path": ""}, {"path": ".aws"}], ".aws/config": "hush"})
    assert list(ckptio.plan(source, out).left_out) == [".aws/"]


CHOICES = REPO | dict.fromkeys(["README.md", "docs/a.md", "docs/b.png", ".env", "runs/1/log", "runs/x"], "x")


@pytest.mark.parametrize(
    ("include", "exclude", "copied", "left_out"),
    [
        ((), (), "README.md docs/a.md docs/b.png", ".env runs/"),
        ((), "*.md", "docs/b.png", ".env runs/ README.md docs/a.md"),
        (".env", "docs", ".env README.md", "docs/ runs/"),
        ("runs/1/*", "docs/*", "README.md runs/1/log", ".env docs/ runs/x"),
        ("runs/", ["**/log", "docs/", "README.md"], "runs/x", ".env README.md docs/ runs/1/log"),
    ],
)
def test_globs_choose_the_files(repo, out, include, exclude, copied, left_out):
    report = ckptio.convert(repo(CHOICES), out, include_files=include, exclude_files=exclude)
    assert set(files_in(out)) == {"config.json", "model.safetensors", *copied.split()}
    assert set(report.left_out) == set(left_out.split())


def test_the_globs_are_flags_and_keys_of_a_job(repo, tmp_path, cli):
    source = repo(CHOICES)
    flags = ["--include-files", ".env", "--exclude-files", "*.md", "--exclude-files", "*.png"]
    done = cli("convert", source, tmp_path / "flags", *flags)
    assert "carried over '.env', which may hold secrets" in done.stderr
    job = {"source": str(source), "dest": str(tmp_path / "job"), "include_files": ".env"}
    ckptio.bulk(jobs=[job | {"exclude_files": ["*.md", "*.png"]}], workers=1)
    for name in ("flags", "job"):
        assert sorted(files_in(tmp_path / name)) == [".env", "config.json", "model.safetensors"]


def test_an_included_file_never_replaces_the_output(repo, out):
    source = repo({"config.json": {}, "model.safetensors": WEIGHTS, "pytorch_model.bin": HALVED})
    report = ckptio.convert(source, out, to="torch", include_files="*.bin")
    assert_same(torch.load(out / "pytorch_model.bin"), WEIGHTS)
    assert list(report.left_out) == ["pytorch_model.bin"]


def test_an_update_deletes_a_secret_that_was_carried_over(repo, out):
    ckptio.convert(source := repo(REPO | {".env": "hush"}), out, include_files=".env")
    assert ckptio.convert(source, out).codes.count("old-files-kept") == 1
    ckptio.convert(source, out, update=True)
    assert sorted(files_in(out)) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize("size", ["5GB", 32])
@pytest.mark.parametrize(
    ("name", "content", "stays"),
    [
        ("old.safetensors", {"a.weight": torch.zeros(8)}, True),
        ("old-00001-of-00002.safetensors", {"a.weight": torch.zeros(8)} | HEAD, True),
        ("backup.safetensors", HALVED, True),
        ("model.old.safetensors", HALVED, True),
        ("model-00001-of-00009.safetensors", {"a.weight": torch.zeros(8)}, True),
        ("value_head.safetensors", HEAD, False),
        ("adapter_model.safetensors", HEAD, False),
        ("model.ema.safetensors", HALVED, False),
    ],
)
def test_a_loader_that_globs_finds_only_the_model(repo, tmp_path, out, size, name, content, stays):
    ckptio.convert(repo(REPO, "bin"), tmp_path / "in", max_shard_size=64)
    source = repo({name: content})
    report = ckptio.convert(source, out, max_shard_size=size)
    assert_same(globbed(out), WEIGHTS)
    assert (name in report.left_out) == stays
    assert any(out.glob(f"{name.removesuffix('.safetensors')}*")) != stays
    assert ckptio.verify(out, deep=True).ok
    assert ckptio.convert(source, out, max_shard_size=size).status == "skipped"


def test_the_index_of_one_file_comes_and_goes_with_the_weights_beside_it(repo, out):
    source = repo(REPO | {"old.safetensors": {"a.weight": torch.zeros(8)}})
    ckptio.convert(source, out)
    ckptio.convert(source, out, include_files="old.*")
    assert "old.safetensors" in files_in(out)
    assert_same(globbed(out), WEIGHTS)
    ckptio.convert(source, out, update=True)
    assert sorted(files_in(out)) == ["config.json", "model.safetensors"]


@pytest.mark.heavy
def test_transformers_loads_one_file_with_an_index(repo, tmp_path, out):
    saved(model := tiny(), tmp_path / "in", max_shard_size="20kB")
    ckptio.convert(repo({"value_head.safetensors": HEAD}), out)
    assert {"model.safetensors", "model.safetensors.index.json"} < set(files_in(out))
    assert torch.equal(logits(loaded(out)), logits(model))


def test_a_variant_stays_one_and_follows_the_choice_of_tensors(repo, out):
    source, options = repo(WITH_VARIANT), {"exclude": "c.*", "rename": "^a=z"}
    assert not ckptio.convert(source, out, **options).left_out
    for file, given in ("model.safetensors", WEIGHTS), ("model.fp16.safetensors", HALVED):
        assert_same(load_file(out / file), {"z.weight": given["a.weight"], "b.weight": given["b.weight"]})
    assert ckptio.convert(source, out, **options).status == "skipped"


@pytest.mark.parametrize(
    "options",
    [
        {"cast": "float16"},
        {"exclude_files": "*.fp16.*"},
        {
            "recipe": lambda model: ckptio.Checkpoint(
                {name: each.cast("float16") for name, each in model.items()}
            )
        },
    ],
)
def test_a_variant_is_listed_where_it_stays_behind(repo, out, options):
    source = repo(WITH_VARIANT)
    ckptio.convert(source, out)
    assert list(ckptio.convert(source, out, update=True, **options).left_out) == ["pytorch_model.fp16.bin"]
    assert sorted(files_in(out)) == ["config.json", "model.safetensors"]
    assert_same(
        {n: each.half() for n, each in globbed(out).items()}, {n: t.half() for n, t in WEIGHTS.items()}
    )


def test_other_shards_of_each_variant_replace_the_old(repo, out):
    source = repo(WITH_VARIANT)
    ckptio.convert(source, out, max_shard_size=16)
    ckptio.convert(source, out, overwrite=True)
    assert sorted(path.name for path in out.glob("*.safetensors")) == [
        "model.fp16.safetensors",
        "model.safetensors",
    ]
    assert [path.name for path in out.glob("*.index*")] == ["model.safetensors.index.json"]


@pytest.mark.parametrize("change", [os.unlink, lambda path: os.truncate(path, 100)])
def test_an_update_keeps_a_variant_that_the_source_has_lost(repo, out, change):
    ckptio.convert(source := repo(WITH_VARIANT), out)
    before = files_in(out)
    change(source / "pytorch_model.fp16.bin")
    with pytest.raises(ckptio.DoubtError, match=r"'model\.fp16\.safetensors'.*source-lost-weights"):
        ckptio.convert(source, out, update=True)
    assert files_in(out) == before


def test_a_damaged_variant_gets_a_warning(repo, out):
    report = ckptio.convert(repo(REPO | {"model.fp16.safetensors": "x"}), out)
    assert "variant-damaged" in report.codes and list(report.left_out) == ["model.fp16.safetensors"]


@pytest.mark.parametrize(
    ("variant", "cast", "expected"),
    [
        ("fp16", "bfloat16", "bf16"),
        ("fp16", "float16", "fp16"),
        ("half", "float32", "fp32"),
        ("fp16", "float8_e4m3fn", "float8_e4m3fn"),
        ("ema", "bfloat16", "ema"),
    ],
)
def test_a_lone_variant_is_named_for_its_new_type(repo, out, variant, cast, expected):
    source = repo({"config.json": {}, f"pytorch_model.{variant}.bin": HALVED})
    ckptio.convert(source, out)
    assert not ckptio.convert(source, out, cast=cast, update=True).doubts
    assert sorted(files_in(out)) == ["config.json", f"model.{expected}.safetensors"]
    assert not ckptio.verify(out).doubts
    ckptio.convert(source, out, update=True)
    assert sorted(files_in(out)) == ["config.json", f"model.{variant}.safetensors"]


def test_a_cast_of_one_of_several_variants_is_a_doubt(repo, out):
    source = repo({"model.fp16.safetensors": HALVED, "model.fp32.safetensors": WEIGHTS})
    assert not ckptio.plan(source, out).doubts and not ckptio.plan(source, out, cast="float16").doubts
    assert "ambiguous-source" in ckptio.plan(source, out, cast="float32").codes


def layers(*kinds):
    folders = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds, 1))]
    types = (f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds))
    return [{"path": folder, "type": kind} for folder, kind in zip(folders, types)]


# In each, the first file names the others, and the model does not load without the last.
NAMED = {
    "code": {
        "config.json": {"auto_map": {"AutoModel": "modeling.Own", "AutoConfig": "a/b--elsewhere.Config"}},
        "modeling.py": "from .layers import (\n    Block,\n)\nTABLE = 'table.csv'\n",
        "table.csv": "1",
        "layers.py": "",
    },
    "tokenizer": {
        "tokenizer_config.json": {"auto_map": {"AutoTokenizer": ["words.Own", None]}, "file": "own.tiktoken"},
        "own.tiktoken": "x",
        "words.py": "",
    },
    "pooling": {"modules.json": layers("Pooling", "Normalize"), "1_Pooling/config.json": {}},
    "dense": {"modules.json": layers("Dense"), "1_Dense/config.json": {}, "1_Dense/model.safetensors": HEAD},
}


@pytest.mark.parametrize("kind", NAMED)
def test_a_folder_over_http_yields_what_its_files_name(repo, web, tmp_path, out, kind):
    source, (*_, needed) = repo(REPO | NAMED[kind]), NAMED[kind]
    ckptio.convert(source, tmp_path / "listed")
    ckptio.convert(web.url("in"), out)
    assert files_in(out) == files_in(tmp_path / "listed") and needed in files_in(out)
    (source / needed).unlink()
    with pytest.raises(ckptio.DoubtError, match=f"'{needed}'.*missing-file"):
        ckptio.convert(web.url("in"), tmp_path / "short")
    assert not (tmp_path / "short").exists()


def test_a_pipeline_over_http_brings_each_component(repo, web, out):
    index = {"unet": ["own", "U"], "scheduler": ["diffusers", "DDIMScheduler"]}
    small = {"model_index.json": index, "unet/config.json": {}, "unet/own.py": ""}
    small |= {"scheduler/scheduler_config.json": {}}
    source = repo(small | {"unet/diffusion_pytorch_model.bin": WEIGHTS})
    assert set(ckptio.convert(web.url("in"), out).copied) == set(small)
    (source / "scheduler/scheduler_config.json").unlink()
    assert "missing-file" in ckptio.plan(web.url("in"), out).codes


def test_over_http_other_files_may_be_named_and_no_secret_or_outside_path_is_taken(repo, web, out):
    config = {"login": "credentials.json", "up": "a/../../outside.txt"}
    repo(REPO | {"config.json": config, "credentials.json": "hush", "notes.txt": "x", "../outside.txt": "x"})
    report = ckptio.convert(web.url("in"), out, include_files="notes.txt")
    assert (sorted(report.copied), list(report.left_out)) == (
        ["config.json", "notes.txt"],
        ["credentials.json"],
    )
    assert all(request.path.startswith("/in") and ".." not in request.path for request in web.log)


def test_over_http_a_config_that_names_other_weights_stops_the_job(repo, web, out):
    repo(REPO | {"config.json": {"transformers_weights": "tuned.safetensors"}, "tuned.safetensors": HALVED})
    with pytest.raises(ckptio.DoubtError, match=r"tuned\.safetensors"):
        ckptio.convert(web.url("in"), out)
