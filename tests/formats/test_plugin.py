"""An outside format, found through its entry point. Its source is the example in docs/plugins.md."""

import json
import os
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.values import assert_same, random_arrays

DOCS = Path(__file__).parents[2] / "docs/plugins.md"
OWN_ONNX = """
from ckptio.plugin import Contents, Format, Stored, as_dtype

class Own(Format):
    name, extensions = "onnx", (".onnx",)

    def sniff(self, source):
        return source.head().startswith(b"\\x08")

    def read(self, source, limits):
        return Contents({"from_the_plugin": Stored(as_dtype("uint8"), (1,), source, 0)})

FORMAT = Own()
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the plugin, and a broken one, laid out as pip leaves them."""
    site = tmp_path_factory.mktemp("site")
    for name in "tiny", "rows":
        (source,) = re.findall(rf"```python\n(# {name}\.py\n.*?)```", DOCS.read_text(), re.DOTALL)
        (site / f"{name}.py").write_text(source)
    (site / "own_onnx.py").write_text(OWN_ONNX)
    info = site / "tiny-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
    entries = [f"{name} = {name}:FORMAT" for name in ("tiny", "rows", "own_onnx")]
    (info / "entry_points.txt").write_text(
        "\n".join(["[ckptio.formats]", "broken = absent:FORMAT", *entries])
    )
    return {"PYTHONPATH": os.pathsep.join([str(site), *filter(None, [os.environ.get("PYTHONPATH")])])}


def test_a_plugin_is_written_detected_and_read(tmp_path, cli, installed, web):
    arrays = random_arrays(3) | {"ids": np.arange(5)}
    save_file(arrays, tmp_path / "m.safetensors")
    options = ["--to", "tiny", "--max-shard-size", "1KB"]
    written = cli("convert", tmp_path / "m.safetensors", tmp_path / "tiny", *options, env=installed)
    assert written.returncode == 0, written.stderr
    assert "ignoring the format plugin 'broken'" in written.stderr
    assert len(list(tmp_path.glob("tiny/model-*.tiny"))) == 3

    listing = json.loads(cli("ls", web.url("tiny/model.tiny.index.json"), "--json", env=installed).stdout)
    assert (listing["format"], len(listing["tensors"])) == ("tiny", 4)
    assert cli("convert", tmp_path / "tiny", tmp_path / "back.safetensors", env=installed).returncode == 0
    assert_same(load_file(tmp_path / "back.safetensors"), arrays)


def test_a_plugin_reads_a_folder_and_bulk_finds_it(tmp_path, cli, installed):
    whole = np.arange(24, dtype="f4").reshape(6, 4)
    (parts := tmp_path / "runs/first/parts").mkdir(parents=True)
    (parts.parent / "rows.json").write_text(json.dumps({"w": whole.shape}))
    whole[:2].tofile(parts / "w.0")
    whole[2:].tofile(parts / "w.2")
    result = cli("bulk", tmp_path / "runs", tmp_path / "out", env=installed)
    assert result.returncode == 0, result.stderr
    assert_same(load_file(tmp_path / "out/first/model.safetensors"), {"w": whole})

    (parts / "w.2").rename(parts / "w.1")
    assert "overlap or leave a gap" in cli("ls", parts.parent, env=installed).stderr


def test_a_plugin_keeps_a_format_that_was_built_in_later(tmp_path, cli, installed):
    (tmp_path / "m.onnx").write_bytes(b"\x08\x07\x12\x07pytorch")
    assert "from_the_plugin" in cli("ls", tmp_path, env=installed).stdout
