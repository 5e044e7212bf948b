"""A bucket of mixed model repos, and the loop that people write to convert one."""

import io
import json
import struct
import tempfile
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import safetensors
import torch
import xxhash
from safetensors.torch import save_file

from tests.support.servers import Bucket

Tensors = Mapping[str, torch.Tensor]

KINDS = ("single", "sharded", "legacy", "lightning", "mila", "diffusers")
# Each way to break a repo, and what its report must say.
FAULTS = {"cut": "cut short", "no-shard": "missing", "pointer": "LFS", "empty": "empty", "page": "HTML"}


class Repo(NamedTuple):
    source: str
    dest: str
    files: list[str]
    nbytes: int
    digests: dict[str, str]
    """Of each tensor that the output should have, by its folder and name."""
    cause: str | None


def _digest(dtype: str, shape: list[int], data: object) -> str:
    return f"{dtype} {shape} {xxhash.xxh3_64_hexdigest(data)}"


def _model(width: int, seed: int) -> dict[str, torch.Tensor]:
    shapes = {"embed.weight": (12 * width, width)}
    for layer in range(3):
        sizes = {"q": (1, 1), "k": (1, 1), "v": (1, 1), "o": (1, 1), "up": (4, 1), "down": (1, 4)}
        for name, (rows, columns) in sizes.items():
            shapes[f"layers.{layer}.{name}.weight"] = (rows * width, columns * width)
            shapes[f"layers.{layer}.{name}.bias"] = (rows * width,)
    random = torch.Generator().manual_seed(seed)
    return {name: torch.rand(shape, generator=random) for name, shape in shapes.items()}


def _saved(value: object, **options: bool) -> bytes:
    torch.save(value, buffer := io.BytesIO(), **options)
    return buffer.getvalue()


def _mila(tensors: Tensors) -> bytes:
    header = b"ALIM" + struct.pack("<III", 1, len(tensors), 2) + b"{}"
    offset = len(header) + sum(28 + len(name) + 4 * each.ndim for name, each in tensors.items())
    for name, each in tensors.items():
        fields = (len(name), name.encode(), 0, each.ndim, *each.shape, offset, each.nbytes)
        header += struct.pack(f"<I{len(name)}sII{each.ndim}IQQ", *fields)
        offset += each.nbytes
    return b"".join([header, *(each.numpy().data for each in tensors.values())])


def _load_mila(path: Path) -> Tensors:
    data, tensors = bytearray(path.read_bytes()), {}
    count, at = struct.unpack_from("<II", data, 8)
    at += 16
    for _ in range(count):
        (length,) = struct.unpack_from("<I", data, at)
        name, _, rank = struct.unpack_from(f"<{length}sII", data, at + 4)
        *shape, offset, size = struct.unpack_from(f"<{rank}IQQ", data, at + 12 + length)
        flat = torch.frombuffer(data, dtype=torch.uint8, count=size, offset=offset).clone()
        tensors[name.decode()] = flat.view(torch.float32).reshape(shape)
        at += 28 + length + 4 * rank
    return tensors


def _files(kind: str, tensors: Tensors) -> tuple[dict[str, bytes], Tensors]:
    """A repo's files, or a lone file by its extension; and the tensors by the names that they should get."""
    halves = [dict(list(tensors.items())[:13]), dict(list(tensors.items())[13:])]
    config = {"/config.json": b'{"model_type": "bench"}', "/tokenizer.json": b'{"vocab": {}}' + b" " * 20_000}
    if kind == "lightning":
        moments = {"state": {0: {"exp_avg": tensors["layers.0.q.weight"] * 2}}}
        return {".ckpt": _saved({"state_dict": tensors, "optimizer_states": [moments], "epoch": 3})}, tensors
    if kind == "mila":
        return {".bin": _mila(tensors)}, tensors
    if kind == "sharded":
        shards = {f"pytorch_model-0000{number}-of-00002.bin": half for number, half in enumerate(halves, 1)}
        index = {"weight_map": {name: file for file, half in shards.items() for name in half}}
        files = {f"/{file}": _saved(half) for file, half in shards.items()}
        return config | files | {"/pytorch_model.bin.index.json": json.dumps(index).encode()}, tensors
    if kind == "diffusers":
        parts = dict(zip(("unet", "vae"), halves))
        index = {name: ["diffusers", "Model"] for name in parts} | {"scheduler": ["diffusers", "Scheduler"]}
        files = {"/model_index.json": json.dumps(index).encode(), "/scheduler/scheduler_config.json": b"{}"}
        for name, half in parts.items():
            files |= {f"/{name}/config.json": b"{}", f"/{name}/diffusion_pytorch_model.bin": _saved(half)}
        return files, {f"{part}/{name}": each for part, half in parts.items() for name, each in half.items()}
    data = _saved(tensors, _use_new_zipfile_serialization=kind != "legacy")
    return config | {"/pytorch_model.bin": data}, tensors


def _broken(fault: str, tensors: Tensors) -> dict[str, bytes]:
    files, _ = _files("sharded" if fault == "no-shard" else "single", tensors)
    if fault == "no-shard":
        del files["/pytorch_model-00002-of-00002.bin"]
        return files
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 1000\n"
    contents = {"pointer": pointer, "empty": b"", "page": b"<!DOCTYPE html><html>Sign in</html>"}
    return files | {"/pytorch_model.bin": contents.get(fault, files["/pytorch_model.bin"][:-5000])}


def fill(bucket: Bucket, count: int, width: int, *, broken: bool) -> list[Repo]:
    faults = {count * place // 6: fault for place, fault in enumerate(FAULTS, 1) if broken}

    def make(number: int) -> Repo:
        kind, fault, tensors = KINDS[number % len(KINDS)], faults.get(number), _model(width, number)
        files, expected = (_broken(fault, tensors), {}) if fault else _files(kind, tensors)
        dest = f"team{number % 7}/repo{number}"
        for suffix, data in files.items():
            bucket.put(dest + suffix, data)
        keys = [dest + suffix for suffix in files]
        digests = {name: _digest("F32", list(each.shape), each.numpy()) for name, each in expected.items()}
        size = sum(map(len, files.values()))
        return Repo(keys[0] if len(keys) == 1 else dest, dest, keys, size, digests, FAULTS.get(fault))

    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(make, range(count)))


def check(bucket: Bucket, repos: list[Repo]) -> None:
    """The output, as boto3 and safetensors read it, is bit for bit what went into the sources."""

    def tensors(repo: Repo) -> Iterator[tuple[str, str]]:
        for key in bucket.keys(f"{repo.dest}/"):
            if key.endswith(".safetensors"):
                folder = key[len(repo.dest) + 1 : key.rindex("/") + 1]
                for name, each in safetensors.deserialize(bucket.get(key)):
                    yield folder + name, _digest(each["dtype"], each["shape"], each["data"])

    sound = [repo for repo in repos if not repo.cause]
    with ThreadPoolExecutor(2) as threads:
        same = threads.map(lambda repo: dict(tensors(repo)) == repo.digests, sound)
        if different := [repo.source for repo, is_same in zip(sound, same) if not is_same]:
            raise AssertionError(f"these differ from their sources: {different}")


def convert_in_a_loop(source: Bucket, dest: Bucket, repos: list[Repo]) -> None:
    """Download, `torch.load`, save and upload, with boto3's parallel transfers at their defaults."""
    client = source.s3.client
    for repo in repos:
        with tempfile.TemporaryDirectory() as folder, suppress(Exception):  # `check` finds what this hides
            for key in repo.files:
                client.download_file(source.name, key, str(path := Path(folder, "file")))
                if key.endswith((".bin", ".ckpt")):
                    is_lone = key == repo.source
                    is_mila = is_lone and key.endswith(".bin")
                    loaded = _load_mila(path) if is_mila else torch.load(path, "cpu", weights_only=True)
                    save_file(loaded.get("state_dict", loaded), path := Path(folder, "out"), {"format": "pt"})
                    key = (f"{repo.dest}/model" if is_lone else key.removesuffix(".bin")) + ".safetensors"
                client.upload_file(str(path), dest.name, key)
