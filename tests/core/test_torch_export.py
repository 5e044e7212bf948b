"""`to_torch`, DLPack, and the ring of pinned buffers."""

from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

import ckptio
from ckptio._stream.torch import CudaLink, through_ring
from support.values import assert_same, describe

DTYPES = [
    "bool",
    "int8",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float8_e4m3fn",
    "float8_e5m2",
    "complex64",
]
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def tensors():
    random = torch.Generator().manual_seed(0)
    typed = {name: (torch.randn(33, 7, generator=random) * 5).to(getattr(torch, name)) for name in DTYPES}
    return typed | {
        "large": torch.randn(500, 300, generator=random),
        "none": torch.ones(0, 2),
        "one": torch.tensor(3),
    }


@pytest.fixture
def checkpoint(tmp_path, tensors):
    save_file(tensors, tmp_path / "model.safetensors")
    return ckptio.open(tmp_path / "model.safetensors")


def test_to_torch_keeps_every_dtype_and_the_order(checkpoint, tensors):
    loaded = checkpoint.to_torch()
    assert_same(loaded, tensors)
    assert list(loaded) == list(checkpoint)
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in loaded.values())


def test_tied_weights_stay_one_tensor(tmp_path):
    weight = torch.randn(4, 4)
    torch.save({"embed": weight, "head": weight, "other": weight.clone()}, tmp_path / "tied.pt")
    loaded = ckptio.open(tmp_path / "tied.pt").to_torch()
    assert loaded["embed"].data_ptr() == loaded["head"].data_ptr() != loaded["other"].data_ptr()


@pytest.mark.parametrize("name", [*DTYPES, "one"])
def test_dlpack(checkpoint, tensors, name):
    assert describe(torch.from_dlpack(checkpoint[name])) == describe(tensors[name])


@pytest.mark.parametrize("export", [lambda tensor: tensor.to_torch(), torch.from_dlpack])
def test_torch_gets_the_buffer_that_was_read_into(checkpoint, export, monkeypatch):
    import pyarrow as pa

    buffers, allocate = [], pa.allocate_buffer
    monkeypatch.setattr(pa, "allocate_buffer", lambda size: buffers.append(allocate(size)) or buffers[-1])
    assert export(checkpoint["bfloat16"]).data_ptr() - buffers[0].address in (0, 64)


def test_copies_wait_for_what_allocating_the_targets_queued(checkpoint, tensors):
    """In deterministic mode, `torch.empty` queues a fill. Here it runs as late as CUDA would allow."""
    fills = []

    def run_fills():
        while fills:
            fills.pop().fill_(255)

    def empty(nbytes, dtype, device, pin_memory=False):
        memory = torch.zeros(nbytes, dtype=dtype)
        fills.extend([] if pin_memory else [memory])
        return memory

    copy_stream = SimpleNamespace(
        wait_stream=lambda stream: stream.finish(),
        record_event=lambda: SimpleNamespace(synchronize=lambda: None),
    )
    cuda = SimpleNamespace(
        Stream=lambda device: copy_stream,
        current_stream=lambda device: SimpleNamespace(finish=run_fills),
        stream=nullcontext,
    )
    link = CudaLink(SimpleNamespace(uint8=torch.uint8, empty=empty, cuda=cuda), "cuda")
    arrived = through_ring(checkpoint._model.prepared(), link, 100_000)
    run_fills()
    assert {n: data.numpy().tobytes() for n, data in arrived.items()} == {
        n: describe(t)[2] for n, t in tensors.items()
    }


class LateLink:
    """Copies as late as CUDA may: only when someone waits. A slot that is reused early gives wrong bytes."""

    def __init__(self):
        self.pinned_bytes, self.queue, self.most_in_flight = 0, [], 0

    def pinned(self, nbytes):
        self.pinned_bytes += nbytes
        return self.empty(nbytes)

    def empty(self, nbytes):
        return torch.full((nbytes,), 0xAA, dtype=torch.uint8)

    def send(self, copies):
        self.queue.append(event := LateEvent(self, copies))
        self.most_in_flight = max(self.most_in_flight, len(self.queue))
        return event


class LateEvent:
    def __init__(self, link, copies):
        self.link, self.copies = link, copies

    def synchronize(self):
        while self in self.link.queue:
            for target, source in self.link.queue.pop(0).copies:
                target.copy_(source)


@pytest.mark.parametrize("memory", [16 << 10, 100_000, 1 << 30])
def test_the_ring_gives_right_bytes_within_the_budget(checkpoint, tensors, memory):
    changed = ckptio.Checkpoint({**checkpoint, "turned": checkpoint["large"].T.cast("bfloat16")})
    expected = tensors | {"turned": tensors["large"].T.bfloat16()}
    link = LateLink()
    arrived = through_ring(changed._model.prepared(), link, memory)
    assert {n: data.numpy().tobytes() for n, data in arrived.items()} == {
        n: describe(t)[2] for n, t in expected.items()
    }
    assert link.pinned_bytes <= memory
    assert not link.queue


def test_the_ring_reads_while_copies_are_in_flight(checkpoint):
    link = LateLink()
    through_ring(checkpoint._model.prepared(), link, 100_000)
    assert link.most_in_flight > 1


def test_no_copy_outlives_a_failed_read(tmp_path, checkpoint):
    class Truncating(LateLink):
        def send(self, copies):
            (tmp_path / "model.safetensors").write_bytes(b"")
            return super().send(copies)

    link = Truncating()
    with pytest.raises(ckptio.SourceChangedError):
        through_ring(checkpoint._model.prepared(), link, 16 << 10)
    assert link.most_in_flight
    assert not link.queue


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
@pytest.mark.parametrize("name", ["large", "none"])
def test_asking_for_a_missing_gpu_says_so(checkpoint, name):
    with pytest.raises(ckptio.UnsupportedError, match="no CUDA device"):
        checkpoint[name].to_torch("cuda")


@pytest.mark.heavy
@needs_cuda
@pytest.mark.parametrize("memory", ["64KiB", "512MiB"])
@pytest.mark.parametrize("format", ["safetensors", "torch", "parquet"])
def test_to_cuda(tmp_path, web, checkpoint, tensors, format, memory):
    (file,) = ckptio.convert(checkpoint, tmp_path / "out", to=format).files
    for url in (file, web.url(file.removeprefix(f"{tmp_path}/"))):
        loaded = ckptio.open(url).to_torch("cuda", memory=memory)
        assert all(tensor.is_cuda for tensor in loaded.values())
        assert_same({name: tensor.cpu() for name, tensor in loaded.items()}, tensors)


@pytest.mark.heavy
@needs_cuda
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_into_a_module_on_cuda(tmp_path, dtype):
    saved, module = torch.nn.Linear(700, 300), torch.nn.Linear(700, 300, device="cuda", dtype=dtype)
    save_file(saved.state_dict(), tmp_path / "model.safetensors")
    address = module.weight.data_ptr()
    ckptio.open(tmp_path).load_into(module)
    assert module.weight.data_ptr() == address
    assert_same(module.cpu().state_dict(), saved.to(dtype).state_dict())


@pytest.mark.heavy
@needs_cuda
def test_computed_tensors_reach_cuda_as_they_do_the_cpu(checkpoint):
    matrix = ckptio.Checkpoint({"proj.weight": checkpoint["large"].T * 2}).cast("bfloat16")
    on_device = matrix.to_torch("cuda", memory="64KiB")
    assert_same({name: tensor.cpu() for name, tensor in on_device.items()}, matrix.to_torch())
