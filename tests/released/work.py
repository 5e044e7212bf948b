"""Conversions whose plans, records, reports and outputs are kept in `data/`, as releases wrote them.

A fingerprint covers its sources' URLs and versions, so they are served under a fixed name, through a proxy.
To keep more, add to `WORK` and run this file with that release on PYTHONPATH. It leaves alone what is there.
A name as its argument adds a bulk run.
"""

import json
import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import numpy as np

import ckptio
from ckptio._records import rows
from ckptio._storage.urls import locate
from support.web import FileHandler, serving

DATA, SITE = Path(__file__).with_name("data"), "http://localhost:1"


class _Versioned(FileHandler):
    def answer(self):
        del self.headers["If-Match"]
        status, headers, body = super().answer()
        return status, headers | {"ETag": '"1"'}, body


@contextmanager
def served_sources():
    with (
        serving(DATA / "sources", _Versioned) as server,
        mock.patch.dict(os.environ, http_proxy=server.url(), no_proxy=""),
    ):
        yield


def _rearranged(model):
    a, b = model["a"], model["b"]
    half = a.cast("float16")
    return ckptio.Checkpoint(
        {
            "sliced": half[1:5, ::-2],
            "nested": ckptio.concat([ckptio.concat([a, b]), a[:2]]).T,
            "shared": ckptio.concat([half, half], axis=1),
            "view": ckptio.concat([a, b], axis=1).reshape(-1)[3:90:2],
            "picked": b[[4, 0, 1]].cast("bfloat16").T.reshape(-1),
        }
    )


def _dequantized(model):
    values = model["q"].dequantize("float16")
    return ckptio.Checkpoint({"all": values, "turned": values.T, "cropped": values[1:, 5:40]})


def _computed(model):
    return ckptio.Checkpoint({"sum": (model["a"] + model["b"] * 2).cast("float16")})


def _with_zeros(model):
    return ckptio.Checkpoint({"zeros": np.zeros(4, "float32"), "ones": np.ones(4, "float32")})


WORK = {
    # From commit 78b93f0.
    "repo": ("repo", {"cast": "bfloat16", "max_shard_size": 100}),
    "recipe": ("repo", {"recipe": _rearranged}),
    "torch": ("odd.pt", {"to": "torch"}),
    "gguf": ("blocks.gguf", {"recipe": _dequantized, "to": "npz"}),
    "deflated": ("deflated.npz", {"to": "arrow"}),
    "parquet": ("own.parquet", {"recipe": _rearranged}),
    "duckdb": ("duckdb.parquet", {}),
    "pyarrow": ("pyarrow.parquet", {"exclude": "a"}),
    "ipc": ("zstd.arrow", {}),
    "ipc-plain": ("plain.arrow", {"cast": "float16"}),
    # From commit 87173be.
    "sharded": ("llama", {"cast": "bfloat16", "max_shard_size": 1000}),
    "computed": ("repo", {"recipe": _computed}),
    "quantized": ("llama", {"quantize": "int4"}),
    "merged": ("llama", {"adapter": f"{SITE}/lora"}),
    "doubtful": ("wrapped.safetensors", {"cast": "float16", "strict": False}),
    # From 0.2.0.
    "allowed": ("wrapped.safetensors", {"cast": "float8_e8m0fnu", "allow": "wrapper-prefix"}),
    "bundle": ("bundle.index", {}),  # Its CRC-32C makes the plan's version 4.
}
# From commit 78b93f0, which cast zero to NaN.
CORRECTED = {"zeros": ("repo", {"recipe": _with_zeros, "cast": "float8_e8m0fnu", "max_shard_size": 1})}
INTERRUPTED = {"repo": "interrupted", "sharded": "sharded-interrupted"}
# Each is a bulk run of these jobs, with its outputs and a report in both formats.
BULK_RUNS = ("bulk-78b93f0", "bulk-87173be", "bulk-0.2.0")
JOBS = [{"source": f"{SITE}/{name}", "dest": f"out/{name}"} for name in ("repo", "llama", "absent")]


def plan(name, dest):
    source, options = (WORK | CORRECTED)[name]
    return ckptio.plan(f"{SITE}/{source}", dest, **options)


def _stop(done, total):
    if done > total // 2:
        raise KeyboardInterrupt


def _keep(name, dest):
    planned = plan(name, dest)
    (DATA / f"{name}.json").write_text(planned.to_json().replace(str(dest), "DEST"))
    planned.run()


def _keep_interrupted(name, dest):
    source, options = WORK[name]
    with suppress(KeyboardInterrupt):
        ckptio.convert(f"{SITE}/{source}", dest, memory="1MiB", progress=_stop, **options)


def _keep_switch(dest):
    """From 0.2.0: an update from the output `repo` to the output `sharded`, stopped inside its switch."""
    plan("repo", dest).run()
    replace = os.replace

    def stop(old, new):
        if new.endswith("00002-of-00003.safetensors"):
            raise PermissionError
        replace(old, new)

    with mock.patch.object(os, "replace", stop), suppress(ckptio.StorageError):
        plan("sharded", dest).run(update=True)


def _keep_bulk_run(folder):
    folder.mkdir()
    for report in ("report.jsonl", "report.parquet"):
        command = [sys.executable, "-m", "ckptio", "bulk", "--jobs", "-", "--report", report]
        subprocess.run(command, input="\n".join(map(json.dumps, JOBS)), text=True, cwd=folder)


def _keep_report(folder):
    """The report of a run over a prefix, with a row of each kind. Its paths are made relative."""
    with TemporaryDirectory() as temporary:
        source, out = Path(temporary, "in"), Path(temporary, "out")
        for name in ("repo", "gone"):
            shutil.copytree(DATA / "sources/repo", source / name)
        ckptio.bulk(source, out, only="gone")
        (source / "gone").rename(source / "bare")
        (source / "bare/model.safetensors").unlink()
        (source / "cut.pt").touch()
        found = json.loads(json.dumps(ckptio.bulk(source, out).rows).replace(f"{temporary}/", ""))
    for report in ("report.jsonl", "report.parquet"):
        rows.save(found, locate(folder / report))


if __name__ == "__main__":
    with served_sources():
        for name in WORK:
            if not (DATA / name).exists():
                _keep(name, DATA / name)
        for name, folder in INTERRUPTED.items():
            if not (DATA / folder).exists():
                _keep_interrupted(name, DATA / folder)
        if not (DATA / "switching").exists():
            _keep_switch(DATA / "switching")
        if not (DATA / f"report-{rows.VERSION}").exists():
            _keep_report(DATA / f"report-{rows.VERSION}")
        for name in sys.argv[1:]:
            _keep_bulk_run(DATA / name)
