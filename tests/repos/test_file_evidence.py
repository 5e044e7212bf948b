"""What the files of a folder are, and what the output's must be called."""

import json

import pytest
from safetensors.numpy import load_file, save_file

import ckptio
from support.values import assert_same, files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

ARRAYS = random_arrays()


def folder_of(path, names, configs=()):
    path.mkdir(parents=True)
    for name in names:
        save_file(ARRAYS, path / name)
    for name, config in dict(configs).items():
        (path / name).write_text(json.dumps(config))
    return path


RANKS = ["rank{}", "model_{}_rank", "{}.mp", "mp_model_0{}", "ep0-ba500-rank{}", "tp0_ep{}", "part-0000{}"]
VERSIONS = ["epoch_{}", "model_ep{}", "ep{}-ba500-rank0", "step{}_rank0", "seed{}"]


@pytest.mark.parametrize("pattern", [*RANKS, *VERSIONS])
def test_numbered_siblings_are_ranks_only_by_a_word(tmp_path, pattern):
    names = [f"{pattern.format(number)}.safetensors" for number in (1, 2)]
    source = folder_of(tmp_path / "in", names)
    for name in names:
        assert ckptio.plan(source / name, tmp_path / "out").codes == ["partial-source"] * (pattern in RANKS)


def test_a_bulk_run_converts_each_version_and_no_rank(tmp_path):
    folder_of(tmp_path / "in/run", ["epoch_1.safetensors", "epoch_2.safetensors"])
    ranks = ["consolidated.00.safetensors", "consolidated.01.safetensors"]
    folder_of(tmp_path / "in/llama", ranks, {"params.json": {"dim": 8}})
    result = ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1)
    assert [("ranks or parts" in job.error) for job in result.failed] == [True]
    assert list(files_in(tmp_path / "out")) == [f"run/epoch_{n}/model.safetensors" for n in (1, 2)]


TIMM = {"config.json": {"architecture": "resnet18", "num_classes": 2}}
LOADERS = {
    "timm": ("last", TIMM, "model"),
    "open_clip": ("epoch_9", {"open_clip_config.json": {}}, "open_clip_model"),
    "open_clip by name": ("open_clip_pytorch_model", {}, "open_clip_model"),
    "textual inversion": ("learned_embeds", {}, "learned_embeds"),
    "mlx-lm": ("0000100_adapters", {"adapter_config.json": {"fine_tune_type": "lora"}}, "adapters"),
}


@pytest.mark.parametrize("loader", LOADERS)
def test_the_output_is_the_one_file_that_its_loader_looks_for(tmp_path, loader):
    stem, configs, wanted = LOADERS[loader]
    source, out = folder_of(tmp_path / "in", [f"{stem}.safetensors"], configs), tmp_path / "out"
    assert ckptio.convert(source, out, max_shard_size=1).codes == ["adapter-unsharded"]
    assert files_in(out).keys() == {f"{wanted}.safetensors", *configs}
    assert_same(load_file(out / f"{wanted}.safetensors"), ARRAYS)


def test_a_diffusers_model_is_known_by_its_config(tmp_path):
    source = folder_of(tmp_path / "in", ["ema.safetensors"], {"config.json": {"_class_name": "UNet2DModel"}})
    ckptio.convert(source, tmp_path / "out", max_shard_size=1)
    assert "diffusion_pytorch_model.safetensors.index.json" in files_in(tmp_path / "out")


def test_a_whole_set_outranks_an_index_of_which_no_file_exists(tmp_path):
    source, out = tmp_path / "in", tmp_path / "out"
    ckptio.convert(ckptio.Checkpoint(ARRAYS), source, max_shard_size=1024)
    index = {"weight_map": {name: f"model-0000{n}-of-00004.safetensors" for n, name in enumerate(ARRAYS, 1)}}
    (source / "model.safetensors.index.json").write_text(json.dumps(index))
    assert ckptio.convert(source, out).codes == ["stale-index"]
    assert list(files_in(out)) == ["model.safetensors"] and "not there" in ckptio.verify(source).problems[0]
    assert_same(load_file(out / "model.safetensors"), ARRAYS)
    first, second = sorted(source.glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    with pytest.raises(ckptio.FormatError, match="share a tensor"):
        ckptio.open(source)
    second.unlink()
    with pytest.raises(ckptio.FormatError, match="which is missing"):
        ckptio.open(source)
