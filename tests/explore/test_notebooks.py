"""The notebooks, and how ckptio behaves in a real kernel."""

import re
from argparse import Namespace
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import ckptio
from support.servers import Bucket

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
        ["France is Paris", "lacks 'model.norm.weight'", "fetched 0 bytes", "fetched 2.5%", "'ĠLondon'"],
        0,
    ),
    "6-when-and-where-a-run-went-wrong": (["steps 160 and 180, in layer 2", "at step 176 found it"], 2),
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


def outputs_of_page(name, folder):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / name).read_text("utf-8"), re.DOTALL)
    return outputs_of(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, blocks))), folder)


def test_the_manual_runs(hub, tmp_path):
    assert sum("image/png" in each.get("data", {}) for each in outputs_of_page("measuring.md", tmp_path)) == 4


@pytest.mark.filterwarnings("ignore:the GGUF file would be a plain container")
def test_the_recipes_run(s3, tmp_path, monkeypatch):
    import torch

    from support.models import lay_out, tiny
    from support.training import save_step, trainers_optimizer

    model = tiny(num_hidden_layers=8, vocab_size=600, width=64, dtype=torch.bfloat16)
    model.save_pretrained(tmp_path / "models/base")
    torch.save({"w": torch.ones(2), "args": Namespace()}, tmp_path / "models/found.pt")
    for step in (100, 120):
        save_step(model, trainers_optimizer(model, tmp_path), tmp_path / f"runs/7/checkpoint-{step}")
    model.save_pretrained(tmp_path / "models/tuned")
    lay_out(tmp_path, {"models/tuned/vocab.txt": "\n".join(["ĠParis", *map("t{}".format, range(1, 600))])})
    ckptio.convert(tmp_path / "models/tuned", tmp_path / "models/tuned.gguf", allow="no-architecture")
    for name in ("models", "runs"):
        s3.client.create_bucket(Bucket=name)
        for path in (tmp_path / name).iterdir():
            Bucket(s3, name).upload(path, path.name)
    for key, value in s3.env.items():
        monkeypatch.setenv(key, value)
    outputs = outputs_of_page("exploring.md", tmp_path)
    assert sum("image/png" in each.get("data", {}) for each in outputs) == 5
    for phrase in ("['ĠParis', 't", "2 steps (100, 120)", "'argparse.Namespace'"):
        assert phrase in text_of(outputs)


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
