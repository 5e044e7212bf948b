"""ckptio ls --tree, show, stats and diff."""

import json
import os
import subprocess
import sys
from contextlib import suppress

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

from ckptio._cli.main import application
from ckptio._core.errors import ArgumentError
from seeds.gguf import save
from support.dtypes import random_array
from support.web import serving

TABLE = np.arange(200_000, dtype=np.float32).reshape(1000, 200)
HOSTILE = "\x1b[31m[bold]x"


@pytest.fixture
def model(tmp_path):
    tensors = {f"h.{n}.w": np.full(2, n, "bfloat16") for n in range(3)} | {
        "embed": TABLE,
        "odd": np.array([np.nan, -np.inf, 1]),
        "huge": np.array([1e300, -1e300]),
        "complex": np.array([1 + 2j], np.complex64),
        "odd[0]": np.array([7, 8]),
        HOSTILE: np.array(True),
    }
    save_file(tensors, tmp_path / "m.safetensors", {HOSTILE: HOSTILE})
    return tmp_path / "m.safetensors"


@pytest.fixture
def run(capsys):
    """The exit status and the output, without the cost of a process."""

    def run(*args):
        with pytest.raises(SystemExit) as stopped:
            application()(list(map(str, args)))
        out = capsys.readouterr().out
        assert "\x1b" not in out
        return stopped.value.code, json.loads(out, parse_constant=pytest.fail) if "--json" in args else out

    return run


def test_ls_tree(run, model):
    status, out = run("ls", "--tree", model)
    assert status == 0
    assert ["h.[0-2].w", "3", "×", "bfloat16", "[2]", "12", "B"] in [
        line.split() for line in out.splitlines()
    ]
    (row,) = run("ls", "--tree", "--json", model, "h.*")[1]["tree"]
    assert (row["label"], row["copies"], row["dtype"], row["shape"]) == ("h.[0-2].w", 3, "bfloat16", [2])


def test_the_tree_needs_no_heavy_import(cli, model):
    done = cli("ls", "--tree", model, env={"PYTHONPROFILEIMPORTTIME": "1", "PYTHONIOENCODING": "ascii"})
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "h.[0-2].w" in done.stdout, "typer" in imported) == (0, True, True)
    assert not imported & {"numpy", "pyarrow", "ml_dtypes", "matplotlib"}


@pytest.mark.parametrize(
    ("wanted", "values"),
    [
        ("embed[1:3, :2]", [[200, 201], [400, 401]]),
        ("embed[[5,0],-1]", [1199, 199]),
        ("embed[None,0,...,::-100]", [[199, 99]]),
        ("embed[2,3]", 403),
        ("h.2.w", [2, 2]),
        ("odd", ["NaN", "-Infinity", 1]),
        ("odd[0]", [7, 8]),
        ("odd[0][1]", 8),
        ("complex", [[1, 2]]),
        (HOSTILE, True),
    ],
    ids=repr,
)
def test_show(run, model, wanted, values):
    assert run("show", model, wanted, "--json")[1]["values"] == values
    assert run("show", model, wanted)[0] == 0


def test_show_reads_only_the_corners_that_it_prints(run, model, web):
    _, *values, cost = run("show", web.url(model.name), "embed")[1].splitlines()
    assert "\n".join(values) == np.array2string(TABLE, 110)
    assert cost.startswith("read ") and float(cost.split()[1]) < 10 and "kB" in cost
    assert "..." not in run("show", model, "embed[:10]", "--all")[1]
    assert run("show", model, "h.1.w", "--raw", "--json")[1]["values"] == [0x3F80] * 2


def test_show_quantised(run, tmp_path):
    Type = gguf.GGMLQuantizationType
    blocks, opaque = gguf.quantize(TABLE[:40, :64], Type.Q8_0), random_array("uint8", (4, 66))
    writer = gguf.GGUFWriter(tmp_path / "q.gguf", "test")
    writer.add_tensor("w", blocks, raw_dtype=Type.Q8_0)
    writer.add_tensor("opaque", opaque, raw_dtype=Type.IQ2_XXS)
    save(writer)
    values = gguf.dequantize(blocks, Type.Q8_0)
    assert run("show", tmp_path / "q.gguf", "w[3,30:34]", "--json")[1]["values"] == values[3, 30:34].tolist()
    assert np.array2string(values, 110) in run("show", tmp_path / "q.gguf", "w")[1]
    shown = run("show", tmp_path / "q.gguf", "opaque[1]", "--json")[1]
    assert (shown["raw"], shown["values"]) == (True, opaque[1].tolist())


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["embd[0]"], "nearest names are 'embed'"),
        (["embed[1000]"], "out of bounds"),
        (["embed[::0]"], "cannot take"),
        (["embed[1.5:]"], "cannot take"),
        (["embed[0"], "not an index"),
        (["embed[0][1]"], "not an index"),
        (["embed[print(1)]"], "not an index"),
        (["embed", "--json", "--memory", "1MB"], "ask for a slice"),
    ],
    ids=repr,
)
def test_show_explains_mistakes(model, args, message):
    with pytest.raises(ArgumentError, match=message):
        application()(["show", str(model), *args])


def test_stats(run, model):
    status, out = run("stats", model, "--sample", "1kB")
    assert status == 0
    assert "9 tensors, 1 with NaN or infinity" in out
    assert "1 estimated from a sample" in out
    rows = {row["name"]: row for row in run("stats", model, "odd", "huge", "embed", "--json")[1]["tensors"]}
    assert [rows["odd"][key] for key in ("nans", "infs", "mean")] == [1, 1, 1]
    assert (len(rows), rows["embed"]["max"], rows["huge"]["l2"]) == (3, 199_999, "Infinity")


def test_diff(run, model, tmp_path):
    assert run("diff", model, model) == (0, "9 equal\n")
    np.savez(a := tmp_path / "a.npz", same=np.ones(2), moved=np.zeros(2))
    np.savez(b := tmp_path / "b.npz", same=np.ones(2), moved=np.full(2, 0.5))
    status, out = run("diff", a, b)
    assert (status, out.splitlines()[1].split()) == (1, ["moved", "changed", "0.5", "inf", "-", "2"])
    assert "same" not in out
    assert "same" in run("diff", a, b, "--all")[1]
    status, result = run("diff", a, b, "--json")
    assert (status, result["equal"], result["tensors"][1]["rel_l2"]) == (1, False, "Infinity")
    assert run("diff", a, b, "--atol", 0.5)[0] == 0
    assert run("diff", a, b, "--header-only") == (0, "2 equal (headers only)\n")
    assert run("diff", a, model, "--header-only")[0] == 1


def test_each_side_of_a_diff_gets_its_own_options(run, model, web):
    with serving(model.parent) as other:
        options = ["-o", "headers.X-Both=1", "--a-option", "headers.X-A=2", "--b-option", "headers.X-B=3"]
        assert run("diff", web.url(model.name), other.url(model.name), *options)[0] == 0
    for server, own in [(web, "X-A"), (other, "X-B")]:
        sent = {key.title() for request in server.log for key in request.headers}
        assert sent & {"X-Both", "X-A", "X-B"} == {"X-Both", own}


def test_a_mistake_is_one_line_and_status_two(cli, model):
    done = cli("show", model, "embed[1000]")
    assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (2, "", 1)


def test_a_terminal_gets_a_progress_bar(model):
    pty = pytest.importorskip("pty")
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "ckptio", "stats", model, "--json"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as child:
        os.close(theirs)
        shown = b""
        with (
            open(ours, "rb", buffering=0) as terminal,
            suppress(OSError),
        ):  # how Linux ends a terminal's output
            while data := terminal.read(4096):
                shown += data
        assert len(json.load(child.stdout)["tensors"]) == 9
    assert b"800.1/800.1 kB" in shown
