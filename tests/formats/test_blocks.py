"""Quantised blocks, against the gguf package."""

import gguf
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

import ckptio
from seeds.gguf import assemble, random_blocks, tensor, write_blocks

Type = gguf.GGMLQuantizationType
DEQUANTIZED = [
    "Q4_0",
    "Q4_1",
    "Q5_0",
    "Q5_1",
    "Q8_0",
    "Q2_K",
    "Q3_K",
    "Q4_K",
    "Q5_K",
    "Q6_K",
    "IQ4_NL",
    "IQ4_XS",
    "MXFP4",
]
# The package gives Q8_1 40 bytes, where ggml has 36.
QUANTIZED = [
    kind.name for kind, (block, _) in gguf.GGML_QUANT_SIZES.items() if block > 1 and kind != Type.Q8_1
]


def expected(name, blocks):
    with np.errstate(all="ignore"):
        return gguf.dequantize(blocks, Type[name])


def assert_same_bits(actual, wanted):
    """Random bytes make some scales NaN, and only the payload of those may differ."""
    assert (actual.dtype, actual.shape) == (wanted.dtype, wanted.shape)
    bits = [np.where(np.isnan(each), np.nan, each).view(np.uint32) for each in (actual, wanted)]
    assert np.array_equal(*bits)


@pytest.mark.parametrize("name", DEQUANTIZED)
def test_dequantize_equals_the_gguf_package(tmp_path, name):
    block = gguf.GGML_QUANT_SIZES[Type[name]][0]
    blocks = random_blocks(name, rows=1597, blocks=768 // block)  # Two strips and part of a third.
    wanted = expected(name, blocks)
    with ckptio.open(write_blocks(tmp_path / "m.gguf", name, blocks)) as checkpoint:
        values = checkpoint["w"].dequantize()
        assert_same_bits(values.to_numpy(), wanted)
        assert_same_bits(values[3:90:7, 250:300].to_numpy(), wanted[3:90:7, 250:300])


@pytest.mark.parametrize("name", QUANTIZED)
def test_every_type_lists_slices_and_streams_as_blocks(tmp_path, name):
    blocks = random_blocks(name, rows=5, blocks=2)
    with ckptio.open(write_blocks(tmp_path / "m.gguf", name, blocks)) as checkpoint:
        weight = checkpoint.stored["w"]
        assert (checkpoint["w"].dtype, checkpoint["w"].shape) == ("float32", weight.shape)
        assert (weight.dtype, weight.shape) == (name, (5, 2 * gguf.GGML_QUANT_SIZES[Type[name]][0]))
        assert weight[1:4].to_numpy(raw=True).tobytes() == blocks[1:4].tobytes()
        assert b"".join(checkpoint.stored.batches().read_all()["data"].to_pylist()) == blocks.tobytes()
        if name not in DEQUANTIZED:
            with pytest.raises(ckptio.UnsupportedError, match=name):
                weight.dequantize()
            with pytest.raises(ckptio.PlanError, match=rf"{name}.*ckpt\.stored"):
                checkpoint["w"][1].to_numpy()


def test_float4_has_its_first_value_in_the_low_nibble(tmp_path):
    header = b'{"w":{"dtype":"F4","shape":[16,32],"data_offsets":[0,256]}}'
    path = tmp_path / "m.safetensors"
    path.write_bytes(len(header).to_bytes(8, "little") + header + bytes(range(256)))
    codes = np.array([(byte & 15, byte >> 4) for byte in range(256)], np.uint8).reshape(16, 32)
    with ckptio.open(path) as checkpoint:
        wanted = codes.view(ml_dtypes.float4_e2m1fn).astype(np.float32)
        assert_same_bits(checkpoint["w"].dequantize().to_numpy(), wanted)


def test_dequantized_blocks_convert_to_safetensors(tmp_path):
    blocks = gguf.quantize(np.random.default_rng(0).normal(size=(4, 64)).astype("f4"), Type.Q5_1)
    with ckptio.open(write_blocks(tmp_path / "m.gguf", "Q5_1", blocks)) as checkpoint:
        ckptio.convert(ckptio.Checkpoint({"w": checkpoint["w"].dequantize()}), tmp_path / "m.safetensors")
    assert_same_bits(safetensors.numpy.load_file(tmp_path / "m.safetensors")["w"], expected("Q5_1", blocks))


# ggml's structs, in which only the width of each field matters here.
STRUCTS = {
    "Q4_0": "u2,16u1",
    "Q4_1": "u2,u2,16u1",
    "Q8_0": "u2,32u1",
    "Q2_K": "16u1,64u1,u2,u2",
    "Q3_K": "32u1,64u1,12u1,u2",
    "Q4_K": "u2,u2,12u1,128u1",
    "Q5_K": "u2,u2,12u1,32u1,128u1",
    "Q6_K": "128u1,64u1,16u1,u2",
    "Q8_K": "u4,256u1,16u2",
    "IQ4_NL": "u2,16u1",
    "IQ4_XS": "u2,u2,4u1,128u1",
    "TQ1_0": "48u1,4u1,u2",
    "TQ2_0": "64u1,u2",
    "MXFP4": "u1,16u1",
    "NVFP4": "4u1,32u1",
}


@pytest.mark.parametrize("name", QUANTIZED)
def test_big_endian_blocks_are_swapped_or_skipped(tmp_path, name):
    blocks = random_blocks(name, rows=3, blocks=2)
    stored = blocks.view(STRUCTS[name]).byteswap().view(np.uint8) if name in STRUCTS else blocks
    path = write_blocks(tmp_path / "m.gguf", name, stored, endianess=gguf.GGUFEndian.BIG)
    with ckptio.open(path) as checkpoint:
        if name not in STRUCTS:
            assert "w" not in checkpoint
            assert name in checkpoint.skipped["w"] and "big-endian" in checkpoint.skipped["w"]
            return
        assert checkpoint.stored["w"][1:].to_numpy(raw=True).tobytes() == blocks[1:].tobytes()
        if name in DEQUANTIZED:
            wanted = expected(name, blocks)[1:, 5:40]
            assert_same_bits(checkpoint["w"].dequantize()[1:, 5:40].to_numpy(), wanted)


@pytest.mark.parametrize("name", ["Q4_0", "Q8_0", "Q4_K", "Q6_K", "MXFP4", "NVFP4"])
def test_blocks_that_the_gguf_package_swapped_read_the_same(tmp_path, monkeypatch, name):
    from gguf.scripts import gguf_convert_endian

    blocks = random_blocks(name, rows=3, blocks=2)
    path = write_blocks(tmp_path / "m.gguf", name, blocks)
    monkeypatch.setattr("sys.argv", ["convert", str(path), "big"])
    monkeypatch.setattr("builtins.input", lambda prompt: "YES")
    gguf_convert_endian.main()
    assert path.read_bytes()[4:8] == b"\0\0\0\3"
    with ckptio.open(path) as checkpoint:
        assert checkpoint.stored["w"].to_numpy(raw=True).tobytes() == blocks.tobytes()


@pytest.mark.parametrize(("name", "number", "block", "size"), [("Q8_1", 9, 32, 36), ("Q2_0", 42, 64, 18)])
def test_types_on_which_the_package_and_ggml_differ_follow_ggml(tmp_path, name, number, block, size):
    path = tmp_path / "m.gguf"
    path.write_bytes(assemble([], [tensor("w", [block, 2], number)], bytes(range(2 * size))))
    with ckptio.open(path) as checkpoint:
        assert checkpoint.stored["w"].dtype == name
        assert checkpoint.stored["w"][1:].to_numpy(raw=True).tobytes() == bytes(range(size, 2 * size))
