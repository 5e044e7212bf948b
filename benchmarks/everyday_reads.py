"""Everyday jobs that read: lists and slices, loops over tensors and rows, and small chunks."""

import itertools
import shutil
from collections.abc import Callable, Iterator
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from safetensors import safe_open
from safetensors.numpy import load, load_file, save_file

import ckptio
from benchmarks.everyday import Draw, Job, identical
from benchmarks.servers import emulated_store

Arrays = dict[str, np.ndarray]


def _matrix(draw: Draw) -> tuple[Path, int, int, str]:
    """A file with one matrix of about 130 MB, its rows and columns, and those in words."""
    columns = draw.size(1024, 8192, 64, tiny=2)
    rows = draw.size(30_000_000 // columns, 34_000_000 // columns, tiny=64)
    return draw.saved("matrix", {"w": draw.values(rows, columns)}), rows, columns, f"{rows:,} × {columns:,}"


def _small(draw: Draw) -> tuple[Arrays, str]:
    count, rows, columns = draw.size(1500, 2500), draw.size(16, 48), draw.size(16, 48)
    values = draw.values(count, rows, columns)
    arrays = {f"model.layers.{number}.mlp.up_proj.weight": each for number, each in enumerate(values)}
    return arrays, f"{count:,} tensors of {rows} × {columns}"


def _each(url: Path | str, read: Callable[[Any], Any] = ckptio.Tensor.to_numpy, **options: Any) -> Arrays:
    with ckptio.open(url, **options) as checkpoint:
        return {name: read(tensor) for name, tensor in checkpoint.items()}


def _each_opened(
    path: Path, library: str = "numpy", read: Callable[[Any], Any] = lambda each: each
) -> Arrays:
    with safe_open(path, library) as file:
        return {name: read(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118


def _writing(
    draw: Draw, name: str, target: float, path: Path, parts: Callable[[Any], Any], **options: Any
) -> Job:
    """A job that writes the `parts` of the matrix to a file."""
    out = draw.folder / "out"

    def ours() -> Path:
        ckptio.convert(
            ckptio.Checkpoint(parts(ckptio.open(path)["w"])), out / "ours.safetensors", fsync=False, **options
        )
        return out / "ours.safetensors"

    def theirs() -> Path:
        arrays = {key: np.ascontiguousarray(each) for key, each in parts(load_file(path)["w"]).items()}
        save_file(arrays, out / "theirs.safetensors")
        return out / "theirs.safetensors"

    def clear() -> None:
        if (out / "theirs.safetensors").exists():
            shutil.rmtree(out)
        out.mkdir(exist_ok=True)

    def same(*paths: Path) -> bool:
        return identical(*map(load_file, paths))

    return Job(name, target, ours, "safetensors + numpy", theirs, same, clear)


def _of_a_matrix(draw: Draw) -> Iterator[Job]:
    path, rows, columns, shape = _matrix(draw)
    listed_columns = draw.random.integers(0, columns, draw.size(16, 256))
    listed_rows = draw.random.integers(0, rows, draw.size(1000, 5000))
    for name, target, key in (
        (f"A list of {len(listed_columns)} columns", 0.5, np.s_[:, listed_columns]),
        (f"A list of {len(listed_rows):,} rows", 0.3, np.s_[listed_rows]),
        ("One column", 0.5, np.s_[:, 5]),
    ):
        yield Job(
            f"{name} of {shape}",
            target,
            lambda key=key: ckptio.open(path)["w"][key].to_numpy(),
            "safetensors + numpy",
            lambda key=key: load_file(path)["w"][key],
        )
    edges = np.linspace(0, columns, draw.size(8, 64) + 1, dtype=int).tolist()

    def blocks(w: Any) -> dict[str, Any]:
        return {f"block.{number}": w[:, a:b] for number, (a, b) in enumerate(itertools.pairwise(edges))}

    yield _writing(draw, f"{len(edges) - 1} blocks of columns of {shape}, to a file", 0.25, path, blocks)
    yield _writing(
        draw, f"Transposing {shape} in 32 MiB, to a file", 0.5, path, lambda w: {"w": w.T}, memory="32MiB"
    )
    step = max(1, (64 << 10) // (4 * columns))

    def our_chunks() -> list[float]:
        return [chunk.to_numpy()[0, 0] for chunk in ckptio.open(path).chunks(chunk_size=4 * columns * step)]

    def their_chunks() -> list[float]:
        with safe_open(path, "numpy") as file:
            whole = file.get_slice("w")
            return [whole[first : min(rows, first + step)][0, 0] for first in range(0, rows, step)]

    yield Job(f"Chunks of 64 KiB of {shape}", 0.25, our_chunks, "safetensors' get_slice", their_chunks)


def _rows_of(table: pa.Table) -> Arrays:
    rows = zip(table["name"].to_pylist(), table["shape"].to_pylist(), table["data"])
    return {name: np.frombuffer(data.as_buffer(), np.float32).reshape(shape) for name, shape, data in rows}


def _of_small_tensors(draw: Draw) -> Iterator[Job]:
    arrays, words = _small(draw)
    path = draw.saved("small", arrays)
    yield Job(
        f"to_numpy() for each of {words}",
        0.3,
        partial(_each, path),
        "safetensors",
        partial(_each_opened, path),
    )
    yield Job(
        f"to_torch() for each of {words}",
        0.6,
        partial(_each, path, ckptio.Tensor.to_torch),
        "safetensors, with clone",
        partial(_each_opened, path, "torch", lambda each: each.clone()),
    )

    def our_members() -> list[np.ndarray]:
        return [each.to_numpy() for each in ckptio.stack(list(map(ckptio.open(path).get, arrays)))]

    def their_members() -> list[np.ndarray]:
        return list(np.stack(list(map(load_file(path).get, arrays))))

    yield Job(f"Each member of a stack of {words}", 0.07, our_members, "safetensors + numpy", their_members)
    table = ckptio.Checkpoint(arrays).batches().read_all().combine_chunks()
    pq.write_table(table, parquet := draw.folder / "small.parquet")
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(arrow := draw.folder / "small.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    for kind, file, read in (
        ("pyarrow's Parquet", parquet, pq.read_table),
        ("LZ4 Arrow", arrow, lambda file: pa.ipc.open_file(file).read_all()),
    ):
        theirs = partial(lambda read, file: _rows_of(read(file)), read, file)
        yield Job(f"A loop over {kind}, of {words}", 0.1, partial(_each, file), "pyarrow", theirs)


def _of_a_deflated_tensor(draw: Draw) -> Iterator[Job]:
    rows, columns, count = draw.size(4096, 8192, tiny=64), draw.size(512, 1024), draw.size(16, 64)
    np.savez_compressed(path := draw.folder / "deflated.npz", w=draw.values(rows, columns))

    def blocks(w: Any) -> list[np.ndarray]:
        step = -(-rows // count)
        return [np.asarray(w[first : first + step]) for first in range(0, rows, step)]

    name = f"{count} blocks of rows of a deflated {rows:,} × {columns:,}"
    yield Job(
        name, 0.6, lambda: blocks(ckptio.open(path)["w"]), "np.load", lambda: blocks(np.load(path)["w"])
    )


def _fetched(url: str) -> bytes:
    with urlopen(url) as reply:
        return reply.read()


def _remote(draw: Draw) -> Iterator[Job]:
    arrays, words = _small(draw)
    path = draw.saved("served/small", arrays)
    np.savez_compressed(path.with_suffix(".npz"), **arrays)
    with emulated_store(draw.folder) as store:
        url, zipped, cache = (
            *(f"{store.http}/served/small.{end}" for end in ("safetensors", "npz")),
            draw.folder / "cache",
        )
        yield Job(
            f"A remote loop over {words}",
            0.6,
            partial(_each, url, cache=False),
            "one download",
            lambda: load(_fetched(url)),
        )
        yield Job(
            f"A remote deflated npz of {words}",
            0.25,
            lambda: ckptio.open(zipped, cache=False).to_numpy(),
            "one download",
            lambda: dict(np.load(BytesIO(_fetched(zipped)))),
        )

        def checked_copy() -> Arrays:
            urlopen(Request(url, headers={"Range": "bytes=0-0"})).close()
            return _each_opened(path)

        _each(url, cache=cache)
        name = f"A loop on a warm disk cache, of {words}"
        yield Job(name, 0.25, partial(_each, url, cache=cache), "one request, and a local file", checked_copy)


def jobs(draw: Draw) -> Iterator[Job]:
    for kinds in (_of_a_matrix, _of_small_tensors, _of_a_deflated_tensor, _remote):
        yield from kinds(draw)
