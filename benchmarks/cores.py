"""How a stream over TLS grows with the client's cores, beside pyarrow. The server keeps half of them."""

import os
import sys
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.harness import Row, main, process, race
from benchmarks.servers import emulated_store

_CKPTIO = """
import collections, sys, ckptio
endpoint, key, roots = sys.argv[1:]
ckpt = ckptio.open(f"{endpoint}/{key}", storage_options={"verify": roots})
collections.deque(ckpt.chunks(memory="2GiB"), 0)
"""
_PYARROW = """
import collections, concurrent.futures, sys, pyarrow.fs
endpoint, key, roots = sys.argv[1:]
there = {"endpoint_override": endpoint, "tls_ca_file_path": roots}
fs = pyarrow.fs.S3FileSystem(anonymous=True, region="us-east-1", **there)
size, part = (file := fs.open_input_file(key)).size(), 16 << 20
read = lambda at: file.get_stream(at, length := min(part, size - at)).read_buffer(length).size
assert sum(concurrent.futures.ThreadPoolExecutor(64).map(read, range(0, size, part))) == size
"""


def run(data: Path, tiny: bool) -> list[Row]:
    cores, rows = sorted(os.sched_getaffinity(0)), []
    if len(cores) < 4:
        return []
    path = models.model(data, "bf16-8GB", ".safetensors", tiny)
    with emulated_store(data) as store:
        place = store.https, f"{path.parent.name}/{path.name}", store.certificate
        for count in (count for count in (1, 2, 4, 8, 16, 32) if 2 * count <= len(cores)):
            python = "taskset", "-c", ",".join(map(str, cores[:count])), sys.executable, "-c"
            scripts = {"ckptio": _CKPTIO, "pyarrow S3": _PYARROW}
            contenders = {name: partial(process, *python, script, *place) for name, script in scripts.items()}
            rows += race(f"Stream 8 GB over TLS; cores: {count}", contenders, lambda *_: 0, rounds=2)
    return rows


if __name__ == "__main__":
    main(run)
