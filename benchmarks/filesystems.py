"""Reading through a filesystem that the user passes, beside that filesystem's own `cat_ranges`."""

from pathlib import Path
from typing import Any

import s3fs
import xxhash
from fsspec.implementations.http import HTTPFileSystem

import ckptio
from benchmarks import models
from benchmarks.harness import Row, main, race
from benchmarks.servers import emulated_store
from tests.support.servers import S3

_PART, _CONNECTIONS = 16 << 20, 32


def _race(job: str, filesystem: Any, url: str, path: Path, rounds: int) -> list[Row]:
    size = path.stat().st_size
    starts = list(range(size - ckptio.open(path).nbytes, size, _PART))
    stops = [min(start + _PART, size) for start in starts]

    def digest(_: str, pieces: Any) -> int:
        running = xxhash.xxh3_64()
        for piece in pieces:
            running.update(piece)
        return running.intdigest()

    def ours() -> list[Any]:
        return [chunk.data for chunk in ckptio.open(url, filesystem=filesystem).chunks()]

    def theirs() -> Any:
        return filesystem.cat_ranges([url] * len(starts), starts, stops, batch_size=_CONNECTIONS)

    rows = race(job, {"ckptio": ours, "cat_ranges": theirs}, digest, rounds=rounds)
    rows[1].target = 0.9
    return rows


def run(data: Path, tiny: bool) -> list[Row]:
    path, rounds = models.model(data, "bf16-2GB", ".safetensors", tiny), 1 if tiny else 3
    key = f"{path.parent.name}/{path.name}"
    with emulated_store(data) as store:
        s3 = s3fs.S3FileSystem(**S3(store.http).options, config_kwargs={"max_pool_connections": _CONNECTIONS})
        return [
            *_race("Read 2 GB through s3fs", s3, key, path, rounds),
            *_race("Read 2 GB through fsspec's HTTP", HTTPFileSystem(), f"{store.http}/{key}", path, rounds),
        ]


if __name__ == "__main__":
    main(run)
