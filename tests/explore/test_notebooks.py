"""The notebooks, and how ckptio behaves in a real kernel."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

pytestmark = pytest.mark.heavy

ROOT = Path(__file__).parents[2]
# What each notebook's prose relies on, and how many plots it has.
STORIES = {
    "1-explore-a-remote-model": (
        ["h.[0-5]", "1 request, 3072 bytes", "82 tensors, 0 with NaN", "fetched 35"],
        4,
    ),
    "2-what-fine-tuning-changed": (["100 changed", "positions that changed: 66 of 512"], 2),
    "3-an-arrow-pipeline": (["model-00002-of-00002.safetensors", "changed 36 0.3", "equal 68"], 0),
    "4-what-would-quantising-cost": (
        ["we fetched 9", "int8 59.090 36 0.009", "int4 54.030 36 0.120", "error: 99", "weight: 99"],
        3,
    ),
    "5-plug-into-your-tools": (
        ["France is Paris", "lacks 'model.norm.weight'", "fetched 0 bytes", "fetched 2.5%", "' London'"],
        0,
    ),
}


@pytest.fixture(autouse=True)
def empty_caches(tmp_path, monkeypatch):
    """The notebooks count what they fetch, and must leave nothing in the user's own cache."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))


def outputs_of(notebook, folder):
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def text_of(outputs):
    text = " ".join(each.get("text") or each["data"].get("text/plain", "") for each in outputs)
    return " ".join(text.replace("│", " ").split())


@pytest.mark.parametrize("path", sorted((ROOT / "notebooks").glob("*.ipynb")), ids=lambda path: path.stem)
def test_a_notebook_runs_top_to_bottom(hub, tmp_path, path):
    outputs = outputs_of(nbformat.read(path, 4), tmp_path)
    phrases, plots = STORIES[path.stem]
    for phrase in phrases:
        assert phrase in text_of(outputs)
    assert sum("image/png" in each.get("data", {}) for each in outputs) == plots
    # Otherwise a dark theme would put a white backdrop behind them.
    assert not any("needs_background" in each.get("metadata", {}) for each in outputs)


def test_the_manual_runs(hub, tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/exploring.md").read_text("utf-8"), re.DOTALL)
    outputs = outputs_of(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, blocks))), tmp_path
    )
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 4


def test_reprs_completion_and_progress_in_a_kernel(tmp_path):
    cells = [
        "import ckptio, numpy",
        "ckpt = ckptio.Checkpoint({'embed.w': numpy.ones(250), 'x': numpy.ones(0)})\nckpt",
        "[ckpt]",
        "print(get_ipython().kernel.do_complete('ckpt[\"emb', 9)['matches'])",
        "ckpt.stats(progress=True, memory='8kB');",
        "ckpt.stats(progress=False);",
    ]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    view, nested, completions, bar = outputs_of(notebook, tmp_path)
    assert "float64 [250]" in view.data["text/plain"]
    assert "float64 [250]" in view.data["text/html"]
    assert nested.data["text/plain"] == "[<Checkpoint: 2 tensors, 2.0 kB>]"
    assert "embed.w" in completions.text
    assert '<progress value="2000" max="2000"' in bar.data["text/html"]
