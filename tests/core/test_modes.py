"""What a destination's name means, and `dry_run` and `verify` on every kind of conversion."""

import json

import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._storage.local import LocalSink
from support.values import assert_same, files_in, random_arrays

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WAYS = {
    "convert": lambda source, out, **mode: ckptio.convert(source, out, **mode),
    "plan": lambda source, out, **mode: ckptio.plan(source, out).run(**mode),
    "average": lambda source, out, **mode: ckptio.convert([source, source], out, **mode),
    "write": lambda source, out, **mode: ckptio.write(
        ckptio.open(source).batches(), out, catalog=ckptio.open(source), **mode
    ),
}


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "in/a").mkdir(parents=True)
    save_file(random_arrays(), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("name", ["out.ckpt", "out.PTH", "out.pth.tar", "v1.5.safetensors"])
def test_a_name_with_a_written_extension_is_a_file(source, tmp_path, name):
    ckptio.convert(source, tmp_path / name)
    assert (tmp_path / name).is_file()
    assert_same(ckptio.open(tmp_path / name), random_arrays())


@pytest.mark.parametrize("ending", ["onnx", "h5", "npy", "pt2", "safetensor", "savetensors", "parqet"])
def test_a_name_like_other_weights_is_refused(source, tmp_path, ending):
    name = f"out.{ending}"
    with pytest.raises(ckptio.PlanError, match="end it with '/'"):
        ckptio.convert(source, tmp_path / name)
    assert not (tmp_path / name).exists()


@pytest.mark.parametrize("name", ["Llama-3.1-8B", "Phi-3.5", "whisper-tiny.en", "m.v2", "m.it", "out.onnx/"])
def test_any_other_name_is_a_folder(source, tmp_path, name):
    ckptio.convert(source, f"{tmp_path}/{name}")
    assert (tmp_path / name / "model.safetensors").is_file()


def test_bulk_derives_only_folders(source, tmp_path):
    source.rename(source.with_name("model.onnx"))
    assert ckptio.bulk(tmp_path / "in", tmp_path / "out", workers=1).ok
    assert (tmp_path / "out/model.onnx/model.safetensors").is_file()


@pytest.mark.parametrize("way", WAYS)
def test_a_dry_run_ends_as_the_run_would(source, tmp_path, way):
    convert, out = WAYS[way], tmp_path / "out"
    report = convert(source, out, dry_run=True)
    assert (report.status, report.action) == ("planned", "write") and not out.exists()
    assert report.would_write == convert(source, out).bytes
    save_file({"theirs": random_arrays()["layers.0.weight"]}, out / "model.safetensors")
    before = files_in(out)
    for dry_run in (True, False):
        with pytest.raises(ckptio.PlanError, match=r"model\.safetensors.*--overwrite"):
            convert(source, out, dry_run=dry_run)
    assert convert(source, out, dry_run=True, overwrite=True).action == "update" and files_in(out) == before


def test_a_dry_run_exits_as_the_command_would(source, tmp_path, cli):
    (out := tmp_path / "out/a").mkdir(parents=True)
    (out / "model.safetensors").write_text("theirs")
    assert cli("convert", source, out, "--dry-run").returncode == 2
    done = cli("bulk", source.parent, out.parent, "--dry-run", "--json", "--workers", 1)
    (row,) = json.loads(done.stdout)["jobs"]
    assert (done.returncode, row["status"], row["action"]) == (1, "failed", "refuse")


@pytest.mark.parametrize("way", WAYS)
def test_verify_finds_what_the_store_spoiled(source, tmp_path, way, monkeypatch):
    write = LocalSink.write

    def spoiling(self, data):
        write(self, bytes(len(data)) if self._path.endswith(".safetensors") and len(data) >= 512 else data)

    with monkeypatch.context() as patch:
        patch.setattr(LocalSink, "write", spoiling)
        with pytest.raises(ckptio.StorageError, match="does not read back"):
            WAYS[way](source, tmp_path / "out", verify=True)
    assert not files_in(tmp_path / "out")
    assert WAYS[way](source, tmp_path / "out", verify=True).status == "converted"
