"""Listing and dequantising GGUF files, beside the gguf package."""

from functools import partial
from pathlib import Path

import gguf
import numpy as np
import xxhash

import ckptio
from benchmarks.harness import Row, main, race

PEER = "gguf package"
TYPES = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    *(f"Q{n}_K" for n in range(2, 7)),
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
COLUMNS = 4096


def save(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_vocabulary(path: Path, count: int) -> None:
    writer = gguf.GGUFWriter(path, "llama")
    tokens = [f"Ġtoken{number}" for number in range(count)]
    writer.add_token_list(tokens)
    writer.add_token_types([1] * count)
    writer.add_token_merges([f"{token} {token[:3]}" for token in tokens])
    for number in range(300):
        writer.add_tensor(f"blk.{number}.weight", np.ones((4, 4), "f4"))
    save(writer)


def make_blocks(path: Path, rows: int) -> None:
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    for name in TYPES:
        kind = gguf.GGMLQuantizationType[name]
        # With bit 6 clear in every byte, each scale is finite.
        blocks = random.integers(0, 256, gguf.quant_shape_to_byte_shape((rows, COLUMNS), kind), "u1") & 0xBF
        writer.add_tensor(name, blocks, raw_dtype=kind)
    save(writer)


def listed(contender: str, result: ckptio.Checkpoint | gguf.GGUFReader) -> object:
    if contender == PEER:
        return [tensor.name for tensor in result.tensors], result.fields["tokenizer.ggml.tokens"].contents()
    return list(result), result.metadata["tokenizer.ggml.tokens"]


def ours(path: Path, name: str) -> np.ndarray:
    with ckptio.open(path) as checkpoint:
        return checkpoint[name].dequantize().to_numpy()


def theirs(path: Path, name: str) -> np.ndarray:
    tensor = next(tensor for tensor in gguf.GGUFReader(path).tensors if tensor.name == name)
    with np.errstate(all="ignore"):
        return gguf.dequantize(tensor.data, tensor.tensor_type)


def run(data: Path, tiny: bool) -> list[Row]:
    tokens, height = (2000, 16) if tiny else (150_000, 4096)
    vocabulary, blocks = data / "vocabulary.gguf", data / "blocks.gguf"
    make_vocabulary(vocabulary, tokens)
    make_blocks(blocks, height)
    rows = race(
        f"List a GGUF file with {tokens:,} tokens",
        {"ckptio": partial(ckptio.open, vocabulary), PEER: partial(gguf.GGUFReader, vocabulary)},
        listed,
        rounds=2,
    )
    for name in TYPES:
        rows += race(
            f"Dequantise {name}, {height} × {COLUMNS}",
            {"ckptio": partial(ours, blocks, name), PEER: partial(theirs, blocks, name)},
            lambda _, values: (values.shape, xxhash.xxh3_128_digest(values)),
            rounds=7,
        )
    return rows


if __name__ == "__main__":
    main(run)
