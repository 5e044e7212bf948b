"""An outside format, found through its entry point. Its source is the example in docs/formats.md."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from support.values import assert_same, random_arrays

DOCS = Path(__file__).parents[2] / "docs/formats.md"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of a process that has the plugin, and a broken one, laid out as pip leaves them."""
    site = tmp_path_factory.mktemp("site")
    (source,) = re.findall(r"```python\n(# tiny\.py\n.*?)```", DOCS.read_text(), re.DOTALL)
    (site / "tiny.py").write_text(source)
    info = site / "tiny-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: tiny\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[ckptio.formats]\nbroken = absent:FORMAT\ntiny = tiny:FORMAT\n")
    return {"PYTHONPATH": str(site)}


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
