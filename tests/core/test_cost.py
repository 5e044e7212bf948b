"""What a tensor costs follows the work: memory stays near the budget, and reads near the estimate."""

import tracemalloc
import zipfile

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import ckptio
from seeds.gguf import write_blocks
from support.values import assert_same

MIB = 1 << 20


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def converted(checkpoint, tmp_path, memory):
    """The tensors, the peak of memory, and the reads, which must be as many bytes as the plan says."""
    plan = ckptio.plan(checkpoint, tmp_path / "out.safetensors", memory=memory, fsync=False)
    before = checkpoint.traffic
    peak = peak_of(plan.run)
    assert checkpoint.traffic.bytes - before.bytes == pytest.approx(plan.estimate.read_bytes, rel=0.35)
    return load_file(tmp_path / "out.safetensors"), peak, checkpoint.traffic.requests - before.requests


def test_overlapping_strides_are_read_as_the_few_bytes_that_they_are(tmp_path):
    view = (torch.arange(400_001) % 251).to(torch.uint8).as_strided((2,) * 20, (20_000,) * 20)
    torch.save({"w": view}, tmp_path / "m.pt")
    found, peak, reads = converted(ckptio.open(tmp_path / "m.pt"), tmp_path, "16MiB")
    assert np.array_equal(found["w"], view.numpy()) and peak < 16 * MIB and reads == 1


@pytest.mark.heavy
def test_a_tall_column_is_planned_a_little_at_a_time(tmp_path):
    rows, width = 30_000, 20_000
    header = b'{"w":{"dtype":"U8","shape":[%d,%d],"data_offsets":[0,%d]}}' % (rows, width, rows * width)
    with (tmp_path / "m.safetensors").open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + rows * width)
    column = ckptio.Checkpoint({"w": ckptio.open(tmp_path / "m.safetensors")["w"][:, 5]})
    assert peak_of(lambda: list(column.chunks(memory="16MiB"))) < 16 * MIB


@pytest.fixture
def block_sparse(tmp_path):
    dense = torch.arange(2048 * 2048, dtype=torch.float32).reshape(2048, 2048)
    torch.save({"w": dense.to_sparse_bsr((64, 64)), "fine": dense.to_sparse()}, tmp_path / "m.pt")
    return ckptio.open(tmp_path / "m.pt"), dense.numpy()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_sparse_tensor_takes_about_its_stored_size_or_is_refused(block_sparse, tmp_path):
    checkpoint, dense = block_sparse
    found, peak, _ = converted(checkpoint.select("w"), tmp_path, "16MiB")
    assert np.array_equal(found["w"], dense) and peak < 3 * dense.nbytes + 16 * MIB
    with pytest.raises(ckptio.LimitError, match=r"'fine'.*raise --memory"):
        next(checkpoint.select("fine").chunks(memory="16MiB"))


def test_compressed_data_meets_the_expansion_limits(tmp_path):
    arrays = {name: np.zeros(4 * MIB, np.uint8) for name in "ab"}
    np.savez_compressed(tmp_path / "m.npz", **arrays)
    assert_same(ckptio.open(tmp_path / "m.npz").to_numpy(), arrays)
    for setting, value in (("max_expanded_tensor_bytes", MIB), ("max_expanded_bytes", 5 * MIB)):
        with pytest.raises(ckptio.LimitError, match=setting):
            ckptio.plan(tmp_path / "m.npz", tmp_path / "out", limits=ckptio.Limits(**{setting: value}))


def test_a_product_may_be_large_and_its_operands_may_not(tmp_path):
    torch.save({"b": torch.ones(2048, 1), "repeated": torch.ones(1).expand(2048, 2048)}, tmp_path / "m.pt")
    model = ckptio.open(tmp_path / "m.pt", limits=ckptio.Limits(max_expanded_tensor_bytes=MIB))
    assert (model["b"] @ model["b"].T).to_numpy().all()
    with pytest.raises(ckptio.LimitError, match="max_expanded_tensor_bytes"):
        (model["repeated"] + 1).to_numpy()


def test_a_deflated_transpose_is_inflated_as_often_as_the_plan_says(tmp_path):
    array = np.asfortranarray(np.random.default_rng(0).integers(0, 16, (2048, 1024)).astype("f4"))
    with (
        zipfile.ZipFile(tmp_path / "m.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("w.npy", "w") as file,
    ):
        np.lib.format.write_array(file, array)
    checkpoint = ckptio.open(tmp_path / "m.npz")
    assert np.array_equal(converted(checkpoint, tmp_path, "8MiB")[0]["w"], array)
    assert checkpoint.traffic.bytes < 6 * (tmp_path / "m.npz").stat().st_size


def test_compressed_operands_are_inflated_once(tmp_path):
    arrays = {name: np.random.default_rng(0).integers(0, 99, (512, 1024)).astype("f4") for name in "ab"}
    np.savez_compressed(tmp_path / "m.npz", **arrays)
    model = ckptio.open(tmp_path / "m.npz")
    found, *_ = converted(ckptio.Checkpoint({"t": model["a"] + model["b"]}), tmp_path, "1MiB")
    assert np.array_equal(found["t"], arrays["a"] + arrays["b"])
    assert model.traffic.bytes < 1.5 * (tmp_path / "m.npz").stat().st_size


def test_a_dequantised_transpose_reads_in_long_ranges(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((8192, 512), np.float32), kind)
    write_blocks(tmp_path / "m.gguf", kind.name, blocks)
    turned = ckptio.Checkpoint({"w": ckptio.open(tmp_path / "m.gguf")["w"].dequantize().T})
    found, peak, reads = converted(turned, tmp_path, "16MiB")
    assert np.array_equal(found["w"], gguf.dequantize(blocks, kind).T) and reads < 64 and peak < 32 * MIB


@pytest.mark.parametrize(
    "index", [np.s_[:, 7], np.s_[::-3, 5:9], np.s_[1:, ::-2], np.s_[3000:9000:2, 100:]], ids=str
)
@pytest.mark.parametrize("shape", [(20_000, 300), (2, 3_000_000)], ids=str)
def test_a_slice_of_our_own_parquet_file_is_a_few_ranges(tmp_path, shape, index):
    array = np.arange(6_000_000, dtype=np.float32).reshape(shape)
    ckptio.convert(ckptio.Checkpoint({"w": array}), tmp_path / "m.parquet")
    checkpoint = ckptio.open(tmp_path / "m.parquet")
    before = checkpoint.traffic.requests
    assert np.array_equal(checkpoint["w"][index].to_numpy(), array[index])
    assert np.array_equal(checkpoint["w"][index].T.to_numpy(), array[index].T)
    assert checkpoint.traffic.requests - before < 200


def test_rounds_of_reshaping_and_joining_read_their_source_once(tmp_path):
    array = np.arange(840.0).reshape(24, 35)
    save_file({"t": array}, tmp_path / "m.safetensors")
    checkpoint = ckptio.open(tmp_path / "m.safetensors")
    tensor, before = checkpoint["t"], checkpoint.traffic.requests
    for _ in range(40):
        tensor, array = tensor.T.reshape(24, 35), array.T.reshape(24, 35)
        tensor, array = ckptio.concat([tensor[12:], tensor[:12]]), np.concatenate([array[12:], array[:12]])
    assert np.array_equal(tensor.to_numpy(), array) and checkpoint.traffic.requests - before == 1


def test_open_shards_do_not_each_keep_their_first_bytes(tmp_path):
    arrays = {f"t{number}": np.zeros(256 << 10, np.uint8) for number in range(400)}
    ckptio.convert(ckptio.Checkpoint(arrays), tmp_path, max_shard_size=1, fsync=False)
    assert peak_of(lambda: ckptio.open(tmp_path)) < 50 * MIB
