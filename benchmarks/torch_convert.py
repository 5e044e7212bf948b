"""The usual way to convert, as a process: `torch_convert.py SOURCE DEST [DTYPE]`, local or S3 to S3."""

import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

SHARD_BYTES = 500_000_000


def convert(source: Path, dest: Path, dtype: str | None = None) -> None:
    shards: list[dict[str, torch.Tensor]] = [{}]
    for name, tensor in torch.load(source, mmap=True, weights_only=True).items():
        tensor = tensor.to(getattr(torch, dtype)) if dtype else tensor
        if shards[-1] and sum(each.nbytes for each in shards[-1].values()) + tensor.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = tensor
    dest.mkdir()
    for number, shard in enumerate(shards, 1):
        save_file(shard, dest / f"model-{number:05}-of-{len(shards):05}.safetensors", {"format": "pt"})


def convert_on_s3(source: str, dest: str) -> None:
    import boto3

    client, (bucket, key) = boto3.client("s3"), source.removeprefix("s3://").split("/", 1)
    with tempfile.TemporaryDirectory() as folder:
        client.download_file(bucket, key, f"{folder}/source.bin")
        convert(Path(folder, "source.bin"), Path(folder, "shards"))
        for shard in Path(folder, "shards").iterdir():
            client.upload_file(str(shard), bucket, f"{dest.split('/', 3)[3]}/{shard.name}")


def convert_archive(source: Path, dest: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, tarfile.open(source) as archive:
        archive.extractall(folder, filter="data")
        convert(Path(folder, "model.pth"), dest)


if __name__ == "__main__":
    source, dest, *dtype = sys.argv[1:]
    if source.startswith("s3://"):
        convert_on_s3(source, dest)
    elif source.endswith(".tar.gz"):
        convert_archive(Path(source), Path(dest))
    else:
        convert(Path(source), Path(dest), *dtype)
