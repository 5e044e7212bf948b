"""Streaming and listing from the emulated store, as S3 and as HTTP."""

import http.client
import json
import os
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock
from urllib.parse import urlsplit

import numpy as np
import obstore.store
import pyarrow.fs
import s3fs
import torch
import xxhash
from runai_model_streamer import SafetensorsStreamer

import ckptio
from benchmarks import models
from benchmarks.harness import Row, main, race
from benchmarks.relay import DELAY_SECONDS
from benchmarks.servers import emulated_store, minio, shaped
from tests.support.servers import KEY, REGION, S3, SECRET

# Every peer gets what suits this store: 16 MiB parts on 32 connections, which is our own memory budget.
_PART, _CONNECTIONS = 16 << 20, 32

# Bytes, with their offset in the file.
Pieces = Iterator[tuple[int, Any]]


class Readers:
    """Each client's way to stream the tensor data of one safetensors file."""

    def __init__(self, path: Path, endpoint: str, certificate: Path) -> None:
        self._key, self._store, self._certificate = (
            f"{path.parent.name}/{path.name}",
            S3(endpoint),
            certificate,
        )
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            self._start, self._end = file.tell(), path.stat().st_size
        self._offsets = {name: self._start + entry["data_offsets"][0] for name, entry in header.items()}
        self._ranges = [(at, min(at + _PART, self._end)) for at in range(self._start, self._end, _PART)]

    def digest(self, pieces: Pieces) -> int:
        whole = np.zeros(self._end, np.uint8)
        for offset, data in pieces:
            piece = np.frombuffer(data, np.uint8)
            whole[offset : offset + len(piece)] = piece
        return xxhash.xxh3_64_intdigest(whole)

    def _in_parallel(self, read: Callable[[int, int], Any]) -> Pieces:
        with ThreadPoolExecutor(_CONNECTIONS) as pool:
            waiting: deque[tuple[int, Future[Any]]] = deque(
                (a, pool.submit(read, a, b)) for a, b in self._ranges
            )
            while waiting:
                offset, future = waiting.popleft()
                yield offset, future.result()

    def _ckptio(self, url: str, options: dict[str, Any] | None) -> Pieces:
        for chunk in ckptio.open(url, storage_options=options).chunks():
            yield self._offsets[chunk.name] + chunk.offset * chunk.data.size // chunk.count, chunk.data

    def ckptio_s3(self) -> Pieces:
        return self._ckptio(f"s3://{self._key}", self._store.options)

    def ckptio_http(self) -> Pieces:
        return self._ckptio(f"{self._store.endpoint}/{self._key}", None)

    def sockets(self) -> Pieces:
        def read(start: int, stop: int) -> Any:
            connection = http.client.HTTPConnection(urlsplit(self._store.endpoint).netloc)
            connection.request("GET", f"/{self._key}", headers={"Range": f"bytes={start}-{stop - 1}"})
            connection.getresponse().readinto(buffer := pyarrow.allocate_buffer(stop - start))
            connection.close()
            return buffer

        return self._in_parallel(read)

    def _pyarrow_file(self) -> Any:
        filesystem = pyarrow.fs.S3FileSystem(
            access_key=KEY,
            secret_key=SECRET,
            region=REGION,
            endpoint_override=self._store.endpoint,
            tls_ca_file_path=str(self._certificate),
        )
        return filesystem.open_input_file(self._key)

    def one_read(self) -> dict[str, Callable[[], Any]]:
        """The start of the largest tensor, from a file that is already open."""
        checkpoint = ckptio.open(f"s3://{self._key}", storage_options=self._store.options)
        name, file = max(checkpoint, key=lambda name: checkpoint[name].nbytes), self._pyarrow_file()
        piece = checkpoint[name].reshape(-1)[:8_000_000]
        return {
            "ckptio, S3": lambda: piece.to_numpy(raw=True),
            "pyarrow S3": lambda: file.read_at(piece.nbytes, self._offsets[name]),
        }

    def pyarrow(self) -> Pieces:
        with self._pyarrow_file() as file:
            yield from self._in_parallel(
                lambda start, stop: file.get_stream(start, stop - start).read_buffer(stop - start)
            )

    def obstore(self) -> Pieces:
        bucket, name = self._key.split("/")
        store = obstore.store.S3Store(
            bucket,
            endpoint=self._store.endpoint,
            access_key_id=KEY,
            secret_access_key=SECRET,
            region=REGION,
            client_options={"allow_http": True, "root_certificate": self._certificate.read_bytes()},
        )
        return self._in_parallel(lambda start, stop: store.get_range(name, start=start, end=stop))

    def cat_ranges(self) -> Pieces:
        filesystem = s3fs.S3FileSystem(
            **self._store.options, config_kwargs={"max_pool_connections": _CONNECTIONS}
        )
        starts, stops = map(list, zip(*self._ranges))
        parts = filesystem.cat_ranges([self._key] * len(starts), starts, stops, batch_size=_CONNECTIONS)
        return zip(starts, parts)

    def runai(self) -> Pieces:
        settings = {"RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0", "AWS_REGION": REGION}
        with mock.patch.dict(os.environ, self._store.env | settings), SafetensorsStreamer() as streamer:
            streamer.stream_file(f"s3://{self._key}", owned=False)
            for name, tensor in streamer.get_tensors():
                yield self._offsets[name], tensor.view(-1).view(torch.uint8).numpy()


def _race_streams(
    job: str, readers: Readers, streams: dict[str, Callable[[], Pieces]], tiny: bool
) -> list[Row]:
    """A timed turn drops the bytes as they come; one more turn keeps them, to compare them."""
    return race(
        job,
        {name: lambda stream=stream: deque(stream(), 0) for name, stream in streams.items()},
        lambda name, _: readers.digest(streams[name]()),
        rounds=1 if tiny else 3,
    )


@contextmanager
def _busy_thread() -> Iterator[None]:
    """Python that never waits, as in a training loop or a worker that parses a pickle."""
    stop: list[bool] = []

    def spin() -> None:
        while not stop:
            pass

    thread = threading.Thread(target=spin)
    thread.start()
    try:
        yield
    finally:
        stop.append(True)
        thread.join()


def _beside_a_busy_thread(secure: Readers, tiny: bool) -> list[Row]:
    streams = {"ckptio, S3": secure.ckptio_s3, "pyarrow S3": secure.pyarrow}
    reads = secure.one_read()
    with _busy_thread():
        return [
            *_race_streams("Stream 2 GB over TLS, beside a busy thread", secure, streams, tiny),
            *race(
                "Read 16 MB over TLS, beside a busy thread",
                reads,
                lambda _, data: xxhash.xxh3_64_digest(data),
            ),
        ]


def _streaming(plain: Readers, secure: Readers, tiny: bool) -> list[Row]:
    in_clear = {
        "ckptio, S3": plain.ckptio_s3,
        "ckptio, HTTP": plain.ckptio_http,
        "raw parallel sockets (baseline)": plain.sockets,
        "pyarrow S3": plain.pyarrow,
        "obstore": plain.obstore,
        "s3fs cat_ranges": plain.cat_ranges,
        "Run:ai Model Streamer": plain.runai,
    }
    over_tls = {
        "ckptio, S3": secure.ckptio_s3,
        "pyarrow S3": secure.pyarrow,
        "obstore": secure.obstore,
        "s3fs cat_ranges": secure.cat_ranges,
    }
    return [
        *_race_streams("Stream 2 GB over TLS", secure, over_tls, tiny),
        *_beside_a_busy_thread(secure, tiny),
        *_race_streams("Stream 2 GB without TLS", plain, in_clear, tiny),
    ]


def _listing_a_bin(path: Path, store: S3, tiny: bool) -> list[Row]:
    url = f"s3://{path.parent.name}/{path.name}"

    def with_torch() -> Any:
        with s3fs.S3FileSystem(**store.options).open(url) as file:
            return torch.load(file, map_location="meta", weights_only=True)

    ours = partial(ckptio.open, url, storage_options=store.options)
    rows = race(
        "List a remote 2 GB .bin",
        {"ckptio": ours, "torch.load to meta, over s3fs": with_torch},
        lambda _, tensors: {name: tuple(tensor.shape) for name, tensor in tensors.items()},
        rounds=1 if tiny else 3,
    )
    traffic = ours().traffic
    rows[0].note = f"{traffic.requests} requests, {traffic.bytes / 1e6:.2f} MB"
    return rows


def _listing_shards(data: Path, tiny: bool) -> list[Row]:
    arrays = {
        f"layers.{number}.weight": np.zeros(1000 if tiny else 100_000, np.uint8) for number in range(640)
    }
    source = ckptio.Checkpoint(arrays)
    with minio(data) as near, shaped(near) as far:
        bucket = near.new_bucket()
        ckptio.convert(
            source, bucket.url("repo"), max_shard_size=source.nbytes // 64, dest_options=near.options
        )
        opening = partial(ckptio.open, bucket.url("repo"))
        contenders = {
            "ckptio, 30 ms away": partial(opening, storage_options=far.options),
            "ckptio, no delay": partial(opening, storage_options=near.options),
        }
        rows = race("List a remote repo of 64 shards", contenders, lambda _, found: list(found), rounds=7)
    rows[0].note = f"{max(0, rows[0].seconds - rows[1].seconds) / DELAY_SECONDS:.1f} round trips of waiting"
    return rows


def run(data: Path, tiny: bool) -> list[Row]:
    plain, pickled = (
        models.model(data, "bf16-2GB", extension, tiny) for extension in (".safetensors", ".bin")
    )
    with emulated_store(data) as store, mock.patch.dict(os.environ, AWS_CA_BUNDLE=str(store.certificate)):
        rows = _streaming(
            *(Readers(plain, url, store.certificate) for url in (store.http, store.https)), tiny
        )
        rows += _listing_a_bin(pickled, S3(store.http), tiny)
    return rows + _listing_shards(data, tiny)


if __name__ == "__main__":
    main(run)
