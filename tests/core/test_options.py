"""Odd values for options and limits, errors as JSON, and the options that every command has."""

import dataclasses
import json
import logging
import math
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import ckptio
from ckptio._cli.failures import as_ckptio_error
from ckptio._cli.main import application
from support.values import assert_same, random_arrays

ODD = ["0", "-1", "nan", "inf", "9" * 30, "1e999", "", "x"]
LIMITS = [field.name for field in dataclasses.fields(ckptio.Limits)]
COMMANDS = {
    "ls": ["in/a"],
    "show": ["in/a", "layers.0.weight"],
    "stats": ["in/a"],
    "diff": ["in/a", "in/a"],
    "verify": ["in/a"],
    "convert": ["in/a", "out"],
    "bulk": ["in", "out"],
}
FLAGS = {
    "ls": "--limit --storage-option",
    "show": "--memory",
    "stats": "--memory --sample",
    "diff": "--memory --atol --a-option --b-option",
    "convert": "--to --max-shard-size --memory --ties --subtree --select --exclude --rename --recipe --cast "
    "--keep --source-option --dest-option",
    "bulk": "--workers --engine --address --report --jobs --memory --to",
}


@pytest.fixture(autouse=True)
def source(tmp_path, monkeypatch):
    (tmp_path / "in/a").mkdir(parents=True)
    save_file(random_arrays(), tmp_path / "in/a/model.safetensors")
    monkeypatch.chdir(tmp_path)
    return tmp_path / "in/a/model.safetensors"


def refusal(*args):
    """The message of a command that could not run, or None if it ran well."""
    try:
        application(args[:1])(list(args))
    except ckptio.Error as error:
        return str(as_ckptio_error(error))
    except SystemExit as ending:
        assert ending.code in (0, 2)
        return ending.__context__.format_message() if ending.code else None


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(("command", "flag"), [(c, f) for c, flags in FLAGS.items() for f in flags.split()])
def test_an_odd_value_works_or_is_refused_by_its_flag(command, flag):
    needed = {"convert": ["--overwrite", "--cast=float16"], "bulk": ["--overwrite"]}.get(command, [])
    places = [] if flag == "--jobs" else COMMANDS[command]
    messages = {value: refusal(command, *places, *needed, f"{flag}={value}") for value in ODD}
    assert messages["x"] and messages["nan"]
    assert {value: text for value, text in messages.items() if text and flag not in text} == {}


@pytest.mark.parametrize("name", ["max_rank", "max_header_bytes", "retry_seconds", "stall_seconds"])
@pytest.mark.parametrize("value", ODD)
def test_an_odd_limit_works_or_is_refused_by_name(web, name, value):
    message = refusal("stats", web.url("in/a/model.safetensors"), "--limit", f"{name}={value}")
    works = {"9" * 30} | ({"inf", "1e999"} if name.endswith("_seconds") else set())
    if value in works or (name, value) == ("retry_seconds", "0"):
        assert message is None
    else:
        assert name in message and "--limit" in message


@pytest.mark.parametrize("name", LIMITS)
def test_limits_refuse_what_is_no_amount(name):
    for value in (-1, -0.5, math.nan, -math.inf):
        with pytest.raises(ckptio.PlanError, match=name):
            ckptio.Limits(**{name: value})
    for value in ("5", None, 1j):
        with pytest.raises(TypeError, match=name):
            ckptio.Limits(**{name: value})


@pytest.mark.parametrize("value", [math.inf, 1e9, 10**30, np.int64(10**9), np.float32(1e9)])
def test_any_large_limit_survives_a_plan_and_a_bulk_run(web, tmp_path, value):
    limits, url = ckptio.Limits(**dict.fromkeys(LIMITS, value)), web.url("in/a/model.safetensors")
    ckptio.Plan.from_json(ckptio.plan(url, "one", limits=limits).to_json()).run()
    assert [report.error for report in ckptio.convert_many([(url, "many")], limits=limits)] == [None]
    for folder in ("one", "many"):
        assert_same(load_file(tmp_path / folder / "model.safetensors"), random_arrays())
    for name in ("m.pt", "m.gguf", "m.npz", "m.parquet", "m.arrow"):
        ckptio.convert(url, name, limits=limits)
        assert_same(ckptio.open(name, limits=limits).to_numpy(), random_arrays())


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_takes_h_and_v(cli, command):
    assert "Usage" in cli(command, "-h").stdout
    done = cli(command, *COMMANDS[command], "-v", "--json")
    assert done.returncode == 0
    assert json.loads(done.stdout).get("error_type") is None


RECIPE = """
import logging, os
def recipe(model):
    log = logging.getLogger("ckptio")
    log.info("from a worker %s", "\\x1b[2J")
    log.debug("in detail")
    if not os.path.exists("died"):
        open("died", "w").close()
        os._exit(9)
    return model
"""


@pytest.mark.parametrize("flags", [[], ["--verbose"], ["-vv"]])
def test_verbose_prints_the_log_of_the_driver_and_its_workers(cli, tmp_path, flags):
    (tmp_path / "talkative.py").write_text(RECIPE)
    done = cli("bulk", "in", "out", "--recipe", "talkative:recipe", *flags)
    assert done.returncode == 0
    for text in (
        r"ckptio: info: from a worker \x1b[2J",
        "exit status 9",
        "retrying the step begin",
        "converted",
    ):
        assert (text in done.stderr) == bool(flags)
    assert ("ckptio: debug: in detail" in done.stderr) == (flags == ["-vv"])


def test_the_callers_own_handlers_get_the_log_of_workers(caplog):
    def recipe(model):
        logging.getLogger("ckptio").info("from a worker")
        return model

    with caplog.at_level(logging.INFO, "ckptio"):
        list(ckptio.convert_many([("in/a", "out")], recipe=recipe))
    assert caplog.messages.count("from a worker") == 1
    assert logging.getLogger("ckptio").handlers == []


@pytest.mark.parametrize(
    ("arguments", "kind", "cause"),
    [
        (["ls", "missing.pt"], "NotFoundError", "missing.pt"),
        (["ls", "in/a", "--limit", "max_rank=1"], "LimitError", "max_rank"),
        (["stats", "in/a", "--memory", "0"], "PlanError", "--memory"),
        (["ls", "in/a", "--nonsense"], "PlanError", "--nonsense"),
        (["bulk", "in", "out", "--workers", "x"], "PlanError", "--workers"),
        (["nonsense"], "PlanError", "nonsense"),
    ],
)
def test_with_json_an_error_is_json_too(cli, arguments, kind, cause):
    plain, done = cli(*arguments), cli(*arguments, "--json")
    assert (plain.returncode, plain.stdout, done.returncode, done.stderr) == (2, "", 2, plain.stderr)
    answer = json.loads(done.stdout)
    assert cause in answer.pop("error")
    assert answer == {"error_type": kind}


def test_a_report_that_cannot_be_saved_leaves_one_document(cli, tmp_path):
    (tmp_path / "blocking.py").write_text(
        "import os\ndef recipe(m): os.remove('r.jsonl'); os.mkdir('r.jsonl'); "
        "open('r.jsonl/x', 'x'); return m"
    )
    done = cli("bulk", "in", "out", "--report", "r.jsonl", "--recipe", "blocking:recipe", "--json")
    answer = json.loads(done.stdout)
    assert (done.returncode, answer["converted"], answer["error_type"]) == (2, 1, "StorageError")


@pytest.mark.parametrize(
    ("error", "sentence"),
    [
        ("MemoryError()", "not enough memory"),
        ('RuntimeError("can\'t start new thread")', "cannot start a thread"),
        ("ImportError('failed to map segment')", "cannot load a library"),
        ("ZeroDivisionError()", "a bug in ckptio"),
    ],
)
def test_no_exception_passes_for_a_difference(error, sentence):
    code = f"import ckptio._cli.main as m\ndef fail(*a, **k): raise {error}\nm.ckptio.open = fail\nm.main()"
    command = [sys.executable, "-c", code, "diff", "a", "b", "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2
    assert sentence in done.stderr and sentence in json.loads(done.stdout)["error"]
    assert ("Traceback" in done.stderr) == ("bug" in sentence)
