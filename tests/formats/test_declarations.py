"""A format declares its own files, and the layers above only ask."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._formats import registry
from ckptio._formats.foreign import ForeignFormat
from seeds import onnx

PACKAGE = Path(ckptio.__file__).parent
ABOVE = ("_api", "_bulk", "_checks", "_cli", "_convert", "_edits", "_explore", "_records", "_repo")
ARRAYS = {"w": np.ones(2)}
# By package or module: the words that it may use, and why.
EXCEPTIONS = {
    "_repo/filenames.py": ({"safetensors", ".bin", ".pt"}, "the names that trainers give their own state"),
    "_api/arrays.py": ({"torch"}, "the library, whose tensors a checkpoint may be built from"),
    "_api/tensor.py": ({"torch"}, "the module that exports to that library"),
    "_repo/roles.py": ({"onnx", "gguf"}, "the names that publishers give the folders of their exports"),
    "_cli/bulk.py": ({"parquet"}, "a run's report may be a Parquet table, which is no checkpoint"),
    "_cli/scan.py": ({"parquet"}, "the same for a scan"),
    "_api/recipes.py": ({"mila"}, "the recipe of that name"),
    "_edits/": ({"mila"}, "the same recipe"),
    "_edits/llama_cpp/": (
        {"gguf"},
        "the one format that llama.cpp loads",
    ),
    "_edits/optimizer.py": ({"torch"}, "the format that keeps the order in which a module lists its tensors"),
    "_edits/originals.py": ({"meta"}, "the recipe for that format's models"),
    "_edits/adapter/folder.py": ({"meta"}, "a word in the names of the files that trainers leave"),
    "_repo/training.py": ({"meta"}, "a key under which trainers keep their state"),
    "_records/": ({"parquet"}, "that report, and the codec of that name in stored plans"),
}


def texts_in(path):
    """The strings that a module computes with. Docstrings may give examples."""
    nodes = list(ast.walk(ast.parse(path.read_text())))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in docstrings:
            yield node.value
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("ckptio._formats"):
            yield from (*node.module.split("."), *(alias.name for alias in node.names))


def test_no_module_above_the_formats_names_one():
    formats = list(registry.every())
    extensions = {each for format in formats for each in format.extensions}
    words = {format.name for format in formats} | {
        each for each in extensions if each[1:] not in registry._BUILT_IN
    }
    # PyTorch is also a library that tensors are exported to, so only its bare name counts.
    patterns = {word: rf"(?<![a-z_]){word}\b" if word[0] != "." else rf"\{word}\b" for word in words}
    patterns["torch"] = r"^torch$|--to torch"
    patterns["zero"] = r"^zero$|zero_pp"  # It is also a number.
    patterns["archive"] = r"^archive$"
    found = set()
    for path in (path for package in ABOVE for path in (PACKAGE / package).rglob("*.py")):
        module = path.relative_to(PACKAGE).as_posix()
        allowed = {word for at, (some, _) in EXCEPTIONS.items() if module.startswith(at) for word in some}
        for text in texts_in(path):
            found |= {(module, word) for word in words - allowed if re.search(patterns[word], text)}
    assert not found


def run(code, *args):
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def test_listing_safetensors_imports_no_other_format(tmp_path):
    (repo := tmp_path / "Llama-3.1-8B").mkdir()
    save_file(ARRAYS, repo / "model.safetensors")
    for name in "config.json", "chat_template.jinja", "LICENSE", "training_args.bin", "tf_model.h5":
        (repo / name).write_text("{}")
    code = "import sys, ckptio; ckptio.open(sys.argv[1]); print(*sys.modules)"
    for url in repo, repo / "model.safetensors":
        modules = set(run(code, url))
        assert not modules & {"numpy", "pyarrow", "importlib.metadata"}
        formats = {f"ckptio._formats.{module}" for module in registry._BUILT_IN.values()}
        assert modules & formats == {"ckptio._formats.safetensors"}


def test_one_module_and_one_line_make_a_format_that_folders_show(tmp_path):
    (tmp_path / "bare.py").write_text(
        "from ckptio.plugin import Contents, Format\n"
        "class Bare(Format):\n"
        "    name, extensions = 'bare', ('.bare',)\n"
        "    def sniff(self, source): return source.head() == b'BARE'\n"
        "    def read(self, source, limits): return Contents({})\n"
        "FORMAT = Bare()\n"
    )
    (tmp_path / "weights.bare").write_bytes(b"BARE")
    code = (
        "import sys, ckptio, ckptio._formats.registry; formats = sys.modules['ckptio._formats'];"
        "formats.__path__.append(sys.argv[1]); formats.registry._BUILT_IN['bare'] = 'bare';"
        "print(ckptio.open(sys.argv[1]).format)"
    )
    assert run(code, tmp_path) == ["bare"]


def test_the_written_formats_are_those_with_a_writer():
    assert set(registry.WRITTEN) == {format.name for format in registry.every() if format.writer}


def test_the_foreign_formats_are_those_of_that_class():
    assert registry.of_other_frameworks() == [
        each for each in registry.every() if isinstance(each, ForeignFormat)
    ]


def test_converting_safetensors_looks_for_no_plugin_and_imports_no_other_reader(tmp_path):
    save_file(ARRAYS, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text("{}")
    code = "import sys, ckptio; ckptio.convert(sys.argv[1], sys.argv[1] + '/out'); print(*sys.modules)"
    assert not {"importlib.metadata", "ckptio._formats.onnx"} & set(run(code, tmp_path))


def test_an_export_opens_only_when_named_or_alone(tmp_path):
    onnx.save(tmp_path / "model.onnx", ARRAYS)
    assert ckptio.open(tmp_path).format == "onnx"
    np.save(tmp_path / "data.npy", np.ones(2))
    assert ckptio.open(tmp_path).format == "npy"
    assert ckptio.open(tmp_path, format="onnx").format == "onnx"
    (tmp_path / "data.npy").rename(tmp_path / "other.pt2")
    with pytest.raises(ckptio.FormatError, match=r"'model.onnx', 'other.pt2': name the one"):
        ckptio.open(tmp_path)


def test_exports_beside_a_model_are_carried_or_left_as_other_files_are(tmp_path):
    onnx.save(tmp_path / "repo/model.onnx", ARRAYS)
    (tmp_path / "repo/model.pt2").write_bytes(b"small")
    save_file(ARRAYS, tmp_path / "repo/weights.safetensors")
    report = ckptio.convert(tmp_path / "repo", tmp_path / "out")
    assert list(report.left_out) == ["model.onnx"]
    assert (tmp_path / "out/model.pt2").read_bytes() == b"small"


def test_a_pipeline_ignores_an_export_in_a_component_that_needs_no_weights(tmp_path):
    onnx.save(tmp_path / "tokenizer/model.onnx", ARRAYS)
    (tmp_path / "unet").mkdir()
    save_file(ARRAYS, tmp_path / "unet/model.safetensors")
    (tmp_path / "model_index.json").write_text('{"unet": ["a", "UNet"], "tokenizer": ["a", "Tokenizer"]}')
    assert list(ckptio.open(tmp_path)) == ["unet.w"]
