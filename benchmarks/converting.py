"""Whole processes: converting on disk and on S3, and starting up."""

import compileall
import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import ckptio
from benchmarks import models, torch_convert
from benchmarks.harness import Row, Usage, main, process, race, touch_free_memory
from benchmarks.servers import minio, shaped
from tests.support.values import load_shards

_CKPTIO = (sys.executable, "-m", "ckptio")
_TORCH = (sys.executable, "-P", torch_convert.__file__)
_SHARDS = ("--max-shard-size", torch_convert.SHARD_BYTES)


class OnDisk:
    def __init__(self, data: Path, tiny: bool) -> None:
        self._data, self._tiny, self._out = data, tiny, data / "converted"

    def _clear(self) -> None:
        shutil.rmtree(self._out, ignore_errors=True)
        os.sync()
        touch_free_memory(1 if self._tiny else 3 << 30)

    def _race(
        self,
        job: str,
        contenders: dict[str, Callable[[], Usage]],
        compare: bool = True,
    ) -> list[Row]:
        rows = race(
            job,
            contenders,
            lambda name, _: models.digest(load_shards(self._out)) if compare and "cp" not in name else None,
            rounds=1 if self._tiny else 3,
            before=self._clear,
        )
        self._clear()
        return rows

    def _source(self, name: str) -> Path:
        return models.model(self._data, name, ".bin", self._tiny)

    def _ours(self, name: str, *flags: str) -> Callable[[], Usage]:
        return partial(process, *_CKPTIO, "convert", self._source(name), self._out, *_SHARDS, *flags)

    def _torch(self, name: str, *dtype: str) -> Callable[[], Usage]:
        return partial(process, *_TORCH, self._source(name), self._out, *dtype)

    def _cp(self, name: str, then: str = "") -> Callable[[], Usage]:
        script = f'mkdir "$1" && cp --reflink=never "$0" "$1/copy" {then}'
        return partial(process, "sh", "-c", script, self._source(name), self._out)

    def run(self) -> list[Row]:
        name, torch, cp = "bf16-2GB", "torch mmap + save_file", "cp + sync (baseline)"
        flushed = {"ckptio": self._ours(name), cp: self._cp(name, '&& sync "$1/copy"')}
        cached = {
            "ckptio": self._ours(name, "--no-fsync"),
            "cp (baseline)": self._cp(name),
            torch: self._torch(name),
        }
        cast = {
            "ckptio": self._ours("f32-1GB", "--no-fsync", "--cast", "bfloat16"),
            torch: self._torch("f32-1GB", "bfloat16"),
        }
        large = {
            "ckptio": self._ours("1GB-tensor", "--no-fsync", "--memory", "128MiB"),
            torch: self._torch("1GB-tensor"),
        }
        return [
            *self._race("2 GB .bin to shards, flushed (process)", flushed),
            *self._race("2 GB .bin to shards, not flushed (process)", cached),
            *self._race("1 GB .bin to bfloat16 shards (process)", cast),
            *self._race("Two 1 GB tensors with --memory 128MiB (process)", large),
            *self._tenfold(),
        ]

    def _tenfold(self) -> list[Row]:
        """Both models make enough shards to occupy every writer. A dry run shows what starting costs."""
        flags = ("--no-fsync", "--max-shard-size", "50MB")
        contenders = {f"ckptio, {size}": self._ours(f"bf16-{size}", *flags) for size in ("200MB", "2GB")}
        contenders["ckptio --dry-run"] = self._ours("bf16-200MB", "--dry-run")
        *rows, start = self._race("Ten times the data (process)", contenders, compare=False)
        for row in rows:
            row.note = f"of which starting up takes {start.seconds:.2f} s"
        return rows


def _on_s3(data: Path, tiny: bool) -> list[Row]:
    peer, fetched = "download, torch, upload", data / "fetched"
    with minio(data) as near, shaped(near) as far:
        bucket = near.new_bucket()
        source = bucket.upload(models.model(data, "bf16-wide", ".bin", tiny), "pytorch_model.bin")
        dest = bucket.url("converted")

        def clear() -> None:
            for key in bucket.keys("converted/"):
                near.client.delete_object(Bucket=bucket.name, Key=key)
            os.sync()

        def digest(contender: str, usage: Usage) -> object:
            found = models.digest(load_shards(bucket.download("converted", fetched)))
            shutil.rmtree(fetched)
            return found

        ours = partial(process, *_CKPTIO, "convert", source, dest, *_SHARDS, env=far.env)
        contenders = {
            "ckptio": ours,
            "ckptio --no-server-copy": partial(ours, "--no-server-copy"),
            peer: partial(process, *_TORCH, source, dest, env=far.env),
        }
        job = "2 GB .bin to shards, S3 to S3, shaped link (process)"
        rows = race(job, contenders, digest, rounds=1 if tiny else 2, before=clear)
        clear()
        opened = ckptio.open(source, storage_options=near.options)
        ckptio.convert(opened, dest, max_shard_size=torch_convert.SHARD_BYTES, dest_options=near.options)
        rows[0].note = f"{opened.traffic.bytes / opened.nbytes:.2%} of the bytes cross the client"
        return rows


def _starting(data: Path, tiny: bool) -> list[Row]:
    imports, small = "import numpy, pyarrow, fsspec", models.model(data, "bf16-200MB", ".safetensors", tiny)
    contenders = {
        "ckptio": partial(process, *_CKPTIO, "ls", small),
        imports: partial(process, sys.executable, "-c", imports),
    }
    return race(
        "ckptio ls (process)",
        contenders,
        lambda *_: None,
        rounds=1 if tiny else 10,
    )


def run(data: Path, tiny: bool) -> list[Row]:
    # As pip would have done for an installed copy.
    compileall.compile_dir(Path(ckptio.__file__).parent, quiet=1)
    return [*OnDisk(data, tiny).run(), *_on_s3(data, tiny), *_starting(data, tiny)]


if __name__ == "__main__":
    main(run)
