"""`ls` and `convert` as a user runs them."""

import json
import os
import pty
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from safetensors.numpy import load_file, save_file

from support.servers import S3
from support.values import assert_same, random_arrays
from support.web import FileHandler, serving


@pytest.fixture
def source(tmp_path):
    save_file(random_arrays(), tmp_path / "in.safetensors", {"note": "hello"})
    return tmp_path / "in.safetensors"


def python(code, *args):
    return subprocess.run([sys.executable, "-c", code, *map(str, args)], capture_output=True, text=True)


def test_ls_prints_the_catalog_as_json(cli, source):
    listing = json.loads(cli("ls", source, "layers.1.*", "--json").stdout)
    row = {"name": "layers.1.weight", "dtype": "float32", "shape": [16, 8], "nbytes": 512}
    assert listing == {
        "totals": {"tensors": 1, "parameters": 128, "bytes": 512},
        "format": "safetensors",
        "metadata": {"note": "hello"},
        "skipped": {},
        "refused_imports": [],
        "tensors": [row | {"file": str(source), "alias_of": None}],
    }


def test_listing_imports_nothing_heavy(source):
    code = "import atexit, sys, ckptio._cli.main as m; atexit.register(lambda: print(*sys.modules)); m.main()"
    words = python(code, "ls", source).stdout.split()
    assert "layers.0.weight" in words
    assert not {"numpy", "pyarrow", "torch", "ml_dtypes", "fsspec", "matplotlib", "pydantic"} & set(words)


def test_a_dry_run_prints_the_plan_and_writes_nothing(cli, source, tmp_path):
    done = cli("convert", source, tmp_path / "out", "--max-shard-size", "1KiB", "--dry-run")
    assert "model-00002-of-00002.safetensors" in done.stdout
    assert not (tmp_path / "out").exists()


def test_edits_apply_in_their_order(cli, source, tmp_path):
    edits = [
        "--subtree",
        "layers",
        "--select",
        "[012].*",
        "--exclude",
        "0.*",
        "--rename",
        r"(\d)\.weight=w\1",
    ]
    done = cli(
        "convert", source, tmp_path / "out.safetensors", *edits, "--cast", "float16", "--keep", "w2", "--json"
    )
    assert (json.loads(done.stdout)["status"], done.stderr) == ("converted", "")
    arrays = random_arrays()
    expected = {"w1": arrays["layers.1.weight"].astype("float16"), "w2": arrays["layers.2.weight"]}
    assert_same(load_file(tmp_path / "out.safetensors"), expected)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ls", "{folder}/missing.pt"], "missing.pt"),
        (["ls", "{folder}/cut.safetensors"], "cut.safetensors"),
        (["ls", "owner/repo"], "hf://owner/repo"),
        (["ls", "{source}", "--limit", "max_rank=1"], "max_rank"),
        (["convert", "{source}", "{folder}/out", "--memory", "lots"], "lots"),
    ],
)
def test_what_cannot_run_gets_one_message_and_status_2(cli, source, tmp_path, arguments, cause):
    (tmp_path / "cut.safetensors").write_bytes(source.read_bytes()[:-1])
    done = cli(*(argument.format(folder=tmp_path, source=source) for argument in arguments))
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert cause in done.stderr


@pytest.mark.parametrize(
    ("url", "package", "extra"),
    [("s3://bucket/key", "botocore", "s3"), ("hf://owner/repo", "huggingface_hub", "hf")],
)
def test_a_missing_extra_is_named(url, package, extra, web, monkeypatch):
    for name, value in (S3(web.url()).env | {"HF_ENDPOINT": web.url()}).items():
        monkeypatch.setenv(name, value)
    done = python(
        f"import sys; sys.modules[{package!r}] = None; import ckptio._cli.main as m; m.main()", "ls", url
    )
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert f"'{extra}' extra" in done.stderr


def test_a_terminal_gets_a_bar_with_rate_and_time_left(source, tmp_path):
    class Slow(FileHandler):
        def serve(self):
            time.sleep(0.5)
            super().serve()

    save_file(random_arrays(6, (1024, 512)), source)
    screen, terminal = pty.openpty()
    with serving(tmp_path, Slow) as web:
        command = ["convert", web.url(source.name), tmp_path / "out.safetensors", "--memory", "8MiB"]
        environment = os.environ | {"TERM": "xterm", "COLUMNS": "120"}
        with subprocess.Popen([sys.executable, "-m", "ckptio", *command], stderr=terminal, env=environment):
            os.close(terminal)
            shown = b""
            with suppress(OSError):
                while data := os.read(screen, 4096):
                    shown += data
    os.close(screen)
    assert b"B/s" in shown
    assert b"0:00:0" in shown


def test_output_that_cannot_be_written_is_one_message(source):
    with open("/dev/full", "w") as full:
        command = [sys.executable, "-m", "ckptio", "ls", source]
        done = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1)
    assert "No space left" in done.stderr
