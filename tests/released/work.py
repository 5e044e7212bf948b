"""Conversions whose plans, records and outputs are kept in `data/`, as the first release wrote them.

A fingerprint covers its sources' URLs and versions, so they are served under a fixed name, through a proxy.
To keep more, add to `WORK` and run this file with that release on PYTHONPATH. It leaves alone what is there.
"""

import os
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import ckptio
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


WORK = {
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
}


def plan(name, dest):
    source, options = WORK[name]
    return ckptio.plan(f"{SITE}/{source}", dest, **options)


def _stop(done, total):
    if done > total // 2:
        raise KeyboardInterrupt


def _keep(name, dest):
    planned = plan(name, dest)
    (DATA / f"{name}.json").write_text(planned.to_json().replace(str(dest), "DEST"))
    planned.run()


if __name__ == "__main__":
    with served_sources():
        for name in WORK:
            if not (DATA / name).exists():
                _keep(name, DATA / name)
        if not (DATA / "interrupted").exists():
            with suppress(KeyboardInterrupt):
                source, options = WORK["repo"]
                ckptio.convert(
                    f"{SITE}/{source}", DATA / "interrupted", memory="1MiB", progress=_stop, **options
                )
