"""Checkpoints that other people wrote, against hashes from the reference libraries."""

import json
import os
from collections import defaultdict
from hashlib import sha256
from pathlib import Path

import fsspec
import pytest

import ckptio
from support.web import serving

LISTED = Path(os.environ.get("CKPTIO_CORPUS", "")) / "expected.json"
EXPECTED = json.loads(LISTED.read_text()) if LISTED.is_file() else {"absent": None}


@pytest.fixture(scope="module", params=["disk", "http", "memory"])
def root(request, corpus):
    if request.param == "http":
        with serving(corpus) as server:
            yield server.url()
    elif request.param == "memory":
        fsspec.filesystem("memory").put(str(corpus), "/corpus", recursive=True)
        yield "memory://corpus/"
    else:
        yield f"{corpus}/"


def by_numpy(checkpoint):
    return [(n, a.dtype.name, a.shape, a.tobytes()) for n, a in checkpoint.to_numpy().items()]


def by_small_batches(checkpoint):
    rows = checkpoint.batches(batch_size=max(24, checkpoint.nbytes // 50)).read_all().to_pylist()
    return [(row["name"], row["dtype"], row["shape"], row["data"]) for row in rows]


def by_arrow_tensors(checkpoint):
    return [
        (c.name, c.dtype, c.shape, c.to_arrow(raw=arrow_lacks(c.dtype)).to_numpy().tobytes())
        for c in checkpoint.chunks(chunk_size="20KB")
    ]


def arrow_lacks(dtype):
    return dtype.startswith(("bfloat16", "float8", "bool", "complex"))


@pytest.mark.parametrize("name", EXPECTED)
def test_file_gives_the_expected_tensors(root, name):
    with ckptio.open(root + name) as checkpoint:
        for read in (by_numpy, by_small_batches, by_arrow_tensors):
            found, hashes = {}, defaultdict(sha256)
            for tensor, dtype, shape, data in read(checkpoint):
                hashes[tensor].update(data)
                found[tensor] = {"dtype": dtype, "shape": list(shape), "sha256": hashes[tensor].hexdigest()}
            assert found == EXPECTED[name]["tensors"], read.__name__
