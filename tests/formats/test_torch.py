"""The PyTorch reader, against what PyTorch itself saves and loads."""

import argparse
import collections
import enum
import pickle
import sys
import types
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st

import ckptio
from seeds.torch_legacy import save_tar
from seeds.torch_zip import rezip, views
from support.torch_samples import DTYPES, assert_holds, flattened, random_tensor

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")

containers = pytest.mark.parametrize("zipped", [True, False], ids=["zip", "legacy"])


@pytest.fixture
def save(tmp_path):
    def save(value, *, zipped=True, protocol=2):
        path = tmp_path / "model.pt"
        torch.save(value, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
        return path

    return save


@st.composite
def views_of(draw, base):
    view = base.permute(draw(st.permutations(range(base.ndim))))
    view = view[tuple(slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3))) for _ in view.shape)]
    return view.expand(2, *view.shape) if draw(st.booleans()) else view


@st.composite
def state_dicts(draw):
    shapes = st.lists(st.integers(0, 5), max_size=4)
    bases = draw(st.lists(st.builds(random_tensor, st.sampled_from(DTYPES), shapes), min_size=1, max_size=3))
    tensors = st.sampled_from(bases) | st.sampled_from(bases).flatmap(views_of)
    keys = st.text("abcé层 /", min_size=1, max_size=3) | st.integers(-1, 300)

    def nest(inner):
        mappings = st.dictionaries(keys, inner, max_size=4)
        return (
            mappings | mappings.map(collections.OrderedDict) | st.lists(inner, max_size=3) | st.tuples(inner)
        )

    tree = draw(st.recursive(tensors | st.none() | st.floats(), nest, max_leaves=10))
    # Enough memo entries, sometimes, to change how the rest of the pickle is spelled.
    return {"padding": [str(n) for n in range(draw(st.sampled_from([0, 300])))], "first": bases[0], "t": tree}


@settings(max_examples=200)
@given(state=state_dicts(), protocol=st.integers(1, 5), zipped=st.booleans())
def test_random_state_dicts_read_back_bit_exact(tmp_path_factory, state, protocol, zipped):
    path = tmp_path_factory.getbasetemp() / "random.pt"
    torch.save(state, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    assert_holds(path, flattened(state))


@containers
@pytest.mark.parametrize("location", ["cpu", "cuda:1"])
def test_a_long_state_dict_with_ties_and_views(save, monkeypatch, zipped, location):
    # "cuda:1" is a new string for each tensor, as it is when PyTorch names a GPU, and so is pickled again.
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: location[:3] + location[3:])
    state = {f"w{n}": random_tensor(torch.float32, [2, 1, 3, 300, 1][: n % 6]) for n in range(3000)}
    state |= {"same": state["w2999"], "view": state["w2998"][1:], "grad": torch.nn.Parameter(state["w2997"])}
    path = save(state, zipped=zipped)
    assert_holds(path, state)
    aliases = ckptio.open(path).table().column("alias_of").to_pylist()
    assert aliases[-3:] == ["w2999", None, "w2997"]


@pytest.mark.parametrize(
    "dtype", [torch.complex32, torch.float8_e8m0fnu, torch.float8_e5m2fnuz, torch.bits16]
)
def test_rare_dtypes(save, dtype):
    state = {"w": random_tensor(dtype, [3, 4])[1:]}
    assert_holds(save(state), state)


def test_float4_counts_values_where_pytorch_counts_bytes(save):
    packed = random_tensor(torch.float4_e2m1fn_x2, [4, 3])[::2]
    tensor = ckptio.open(save({"w": packed}))["w"]
    assert (tensor.dtype, tensor.shape) == ("float4_e2m1fn", (2, 6))
    assert tensor.to_numpy(raw=True).tobytes() == packed.view(torch.uint8).numpy().tobytes()


@containers
def test_conj_and_neg_flags_are_applied(save, zipped):
    values = torch.randn(3, 2, dtype=torch.complex64)
    state = {
        "conj": values.conj(),
        "both": torch._neg_view(values.conj()),
        "int": torch._neg_view(torch.arange(3)),
    }
    assert_holds(save(state, zipped=zipped), state)


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, *args, **kwargs):
        raise NotImplementedError


def test_subclasses_and_attributes(save):
    plain, extra = torch.randn(2), torch.randn(3)
    parameter = torch.nn.Parameter(plain)
    parameter.master, parameter.note = extra, "not a tensor"
    path = save({"sub": plain.as_subclass(Subclass), "p": parameter, "wrapped": Wrapper(extra)})
    expected = {"sub": plain, "p": plain, "p.master": extra, "wrapped.inner": extra}
    assert_holds(path, expected, skipped={"wrapped": "no data of its own"})


def test_what_has_no_dense_data_is_skipped_with_a_reason(save):
    state = {
        "meta": torch.empty(2, device="meta"),
        "storage": torch.ones(2).untyped_storage(),
        "ragged": torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
        "packed": torch.quantize_per_tensor(torch.ones(4), 1.0, 0, torch.quint4x2),
        "words": np.array(["a"]),
    }
    reasons = dict(zip(state, ["meta tensor", "bare storage", "nested", "packs several", "'U1'"]))
    assert_holds(save(state), {}, skipped=reasons)


class FromDevice:
    def __init__(self, function, data, dtype):
        self.reduced = function, (data, dtype, "xla:0", False)

    def __reduce__(self):
        return self.reduced


def test_tensors_from_devices_with_no_storage_get_their_dtype_back(save):
    values = torch.randn(4).bfloat16()
    from_numpy = torch._utils._rebuild_device_tensor_from_numpy
    state = {
        "cast": FromDevice(from_numpy, values.float().numpy(), torch.bfloat16),
        "same": FromDevice(torch._utils._rebuild_device_tensor_from_cpu_tensor, values, torch.bfloat16),
    }
    assert_holds(save(state), {"cast": values, "same": values})


@containers
@pytest.mark.parametrize("dtype", [torch.qint8, torch.quint8, torch.qint32])
def test_quantised_tensors_read_as_dequantize_gives_them(save, zipped, dtype):
    values = torch.randn(3, 4, 5)
    state = {
        "tensor": torch.quantize_per_tensor(values, 0.037, 3, dtype),
        "strided": torch.quantize_per_tensor(values, 0.05, 7, dtype).permute(2, 0, 1),
        "channel": torch.quantize_per_channel(values, torch.rand(4) + 0.01, torch.arange(4), 1, dtype),
        "floats": torch.quantize_per_channel(values, torch.rand(3) + 0.01, torch.rand(3), 0, torch.quint8),
    }
    assert_holds(save(state, zipped=zipped), {name: each.dequantize() for name, each in state.items()})


def test_one_scale_for_many_values_does_not_count_as_expansion(save):
    path = save(torch.quantize_per_tensor(torch.ones(1000), 0.5, 0, torch.qint8))
    limits = ckptio.Limits(max_expanded_tensor_bytes=100, max_expanded_bytes=100)
    assert ckptio.open(path, limits=limits).to_numpy()["tensor"].sum() == 1000


def sparse_tensors():
    dense = torch.randint(1, 9, (4, 6)) * (torch.rand(4, 6) < 0.4)
    batched = torch.stack([dense, dense.flip(0, 1)])
    hybrid = torch.stack([dense, 2 * dense], -1)
    return {
        "coo": dense.to_sparse(),
        "repeats": torch.sparse_coo_tensor([[2, 0, 2], [1, 1, 1]], [1.5, 2, 4], (3, 2), dtype=torch.bfloat16),
        "bools": torch.sparse_coo_tensor([[1, 1]], [True, True], (3,)),
        "scalar": torch.tensor(3.0).to_sparse(),
        "none": torch.zeros(2, 3).to_sparse(),
        "hybrid_coo": hybrid.to_sparse(1),
        "hybrid_csc": hybrid.to_sparse_csc(dense_dim=1),
        "hybrid_bsr": hybrid.to_sparse_bsr((2, 3), dense_dim=1),
        "csr": dense.to_sparse_csr(),
        "batched_csr": batched.to_sparse_csr(),
        "batched_csc": batched.to_sparse_csc(),
        "batched_bsr": batched.to_sparse_bsr((2, 3)),
        "batched_bsc": batched.to_sparse_bsc((2, 3)),
    }


@containers
def test_sparse_tensors_read_as_dense(save, zipped):
    state = sparse_tensors()
    path = save(state, zipped=zipped)
    assert_holds(path, {name: tensor.to_dense() for name, tensor in state.items()})
    assert ckptio.open(path)["csr"][1:, ::2].to_numpy().tolist() == state["csr"].to_dense()[1:, ::2].tolist()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: torch.sparse_coo_tensor([[3]], [1.0], (3,)), "outside its shape"),
        (lambda: torch.sparse_coo_tensor([[-1]], [1.0], (3,)), "outside its shape"),
        (lambda: torch.sparse_csr_tensor([0, 1], [2], [1.0], (1, 2)), "outside its shape"),
        (lambda: torch.sparse_csr_tensor([0, 2, 1, 2], [0, 1], [1.0, 2], (3, 2)), "out of order"),
        (lambda: torch.sparse_csr_tensor([0, 1], [0], [1.0], (3, 2)), "malformed sparse"),
    ],
)
def test_bad_sparse_indices_are_refused(save, make, message):
    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(save({"w": make()})).to_numpy()


@containers
@pytest.mark.parametrize("protocol", [1, 2, 4])
def test_a_pickled_module_gives_its_state_dict(save, zipped, protocol):
    shared = torch.nn.Linear(2, 2, bias=False)
    module = torch.nn.Sequential(
        shared, torch.nn.BatchNorm1d(2), shared, torch.nn.ParameterList([torch.ones(1)])
    )
    module.register_buffer("cache", torch.ones(1), persistent=False)
    module.loose = torch.ones(1)
    path = save(module, zipped=zipped, protocol=protocol)
    assert_holds(path, module.state_dict())
    assert ckptio.open(path).metadata == {}


def test_a_pickled_quantised_module_keeps_its_weights(save):
    module = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 3)))
    found = [array.tolist() for array in ckptio.open(save(module)).to_numpy().values()]
    assert found == [module[0].weight().dequantize().tolist(), module[0].bias().tolist()]


def test_torchscript_gives_attributes_and_constants(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).eval()
    torch.jit.script(module).save(tmp_path / "script.pt")
    assert_holds(tmp_path / "script.pt", module.state_dict())
    assert ckptio.open(tmp_path / "script.pt").metadata == {}

    constant = torch.randn(3)
    module.register_forward_pre_hook(lambda _, inputs: inputs[0] + constant)
    torch.jit.trace(module, torch.ones(1, 3)).save(tmp_path / "traced.pt")
    assert_holds(tmp_path / "traced.pt", {**module.state_dict(), "CONSTANTS.c0": constant})


@pytest.mark.parametrize("protocol", range(1, 6))
def test_numpy_arrays_inside_the_pickle(save, protocol):
    cube = np.arange(24.0).reshape(2, 3, 4)
    arrays = [
        cube,
        cube.T,
        cube.transpose(1, 2, 0),
        cube[:, ::2].astype(">i4"),
        np.array(True),
        np.empty((0, 2)),
    ]
    expected = {str(n): torch.tensor(array.astype(array.dtype.name)) for n, array in enumerate(arrays)}
    assert_holds(save(arrays, protocol=protocol), expected)


class Mode(enum.Enum):
    FAST = "fast"


class AttributeDict(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__.update(items)


@pytest.mark.parametrize("protocol", [1, 2, 5])
def test_other_values_become_metadata(save, monkeypatch, protocol):
    gone = monkeypatch.setitem(sys.modules, "gone", types.ModuleType("gone")) or sys.modules["gone"]
    gone.Config = type("Config", (), {"__module__": "gone"})
    config, weight = gone.Config(), torch.ones(2)
    config.width, config.table = 8, weight
    state = {
        "epoch": 3,
        "state_dict": torch.nn.Linear(1, 1, bias=False).state_dict(),
        "args": argparse.Namespace(
            lr=np.float32(0.5), name=np.str_("é"), out=Path("/a/b"), betas=(0.9, 0.99)
        ),
        "config": config,
        "hparams": AttributeDict(depth=2, mean=weight),
        "odd": [float("nan"), -float("inf"), 1 << 64, b"ab", {1}, torch.Size([2]), torch.device("cuda", 1)],
        "keys": {torch.float16: torch.float32, Mode.FAST: 1, (1, "a"): 2, None: 3, b"k": 4, "\ud800": 5},
        "mixed": [weight, "note"],
    }
    path = save(state, protocol=protocol)
    monkeypatch.undo()
    checkpoint = ckptio.open(path)
    assert list(checkpoint) == ["state_dict.weight", "config.table", "hparams.mean", "mixed.0"]
    assert checkpoint.metadata == {
        "epoch": 3,
        "args": {"lr": 0.5, "name": "é", "out": "/a/b", "betas": [0.9, 0.99]},
        "config": {"__class__": "gone.Config", "width": 8},
        "hparams": {"depth": 2},
        "odd": ["NaN", "-Infinity", str(1 << 64), "ab", [1], [2], "cuda:1"],
        "keys": {"torch.float16": "torch.float32", "fast": 1, "1,a": 2, "None": 3, "k": 4, "\\ud800": 5},
        "mixed": {"1": "note"},
    }


def test_paths_that_flatten_to_one_name_all_survive(save):
    a, b, c, d, e = (torch.full((1,), n) for n in range(5))
    path = save({"x": {"y": a, 1: b, "1": c}, "x.y": d, "x.y#2": e})
    assert_holds(path, {"x.y": a, "x.1": b, "x.1#2": c, "x.y#2": d, "x.y#2#2": e})


def test_a_tensor_used_as_a_key_is_listed(save):
    key, value = torch.ones(1), torch.zeros(1)
    assert_holds(save({"state": {key: value}}), {"state.<key>": key, "state.<key>#2": value})
    assert_holds(save({(1, key): value}), {"<key>.1": key, "<key>": value})


def test_a_plain_pickle_of_tensors(tmp_path):
    state = {"w": torch.randn(3, 2).T, "n": torch.arange(5)[2:]}
    (tmp_path / "plain.pkl").write_bytes(pickle.dumps(state))
    assert_holds(tmp_path / "plain.pkl", state)
    (tmp_path / "two.pkl").write_bytes(pickle.dumps(state) * 2)
    with pytest.raises(ckptio.UnsupportedError, match="after its first pickle"):
        ckptio.open(tmp_path / "two.pkl")


def test_the_tar_container(tmp_path):
    path = save_tar(tmp_path / "old.pth")
    expected = torch.load(path, weights_only=False)
    assert expected.pop("epoch") == ckptio.open(path).metadata["epoch"]
    assert_holds(path, expected)


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_zip_that_another_program_wrote(save, tmp_path, compression):
    state = views()
    del state["meta"], state["tagged"]
    assert_holds(rezip(save(state), tmp_path / "again.pt", compression), state)


def test_a_big_endian_zip(save, tmp_path):
    state = {"a": torch.randn(2, 3).T, "b": torch.randn(2, dtype=torch.complex64), "c": torch.arange(3).int()}

    def swap(name, data):
        swapped = np.frombuffer(data, "u4").byteswap().tobytes() if name.startswith("data/") else data
        return b"big" if name == "byteorder" else swapped

    path = rezip(save(state), tmp_path / "big.pt", edit=swap)
    assert torch.equal(torch.load(path)["b"], state["b"])
    assert_holds(path, state)


@containers
def test_a_cut_download_is_named_with_both_sizes(save, zipped):
    path = save({"w": torch.zeros(250_000)}, zipped=zipped)
    path.write_bytes(path.read_bytes()[:500_000])
    with pytest.raises(ckptio.FormatError, match=r"cut short.* 1,000,\d{3} bytes but it has 500,000"):
        ckptio.open(path)


@pytest.mark.parametrize("container", ["zip", "legacy", "tar"])
def test_every_prefix_of_a_file_is_refused(save, tmp_path, container):
    path = save_tar(tmp_path / "t") if container == "tar" else save(views(), zipped=container == "zip")
    data = path.read_bytes().rstrip(b"\0") if container == "tar" else path.read_bytes()
    for length in range(0, len(data), 13):
        path.write_bytes(data[:length])
        with pytest.raises(ckptio.FormatError):
            ckptio.open(path)


@pytest.mark.parametrize(
    ("member", "change", "message"),
    [
        ("data/0", lambda data: None, "lacks storage '0'"),
        ("data/0", lambda data: data[:-1], "should have 28 bytes but has 27"),
        ("data.pkl", lambda data: data.replace(b"QK\0", b"QK\1"), "'w' reaches outside its storage"),
        ("data.pkl", lambda data: data.replace(b"K\1\x85", b"J\xff\xff\xff\xff\x85"), "malformed shape"),
        ("byteorder", lambda data: b"middle", "byte order"),
    ],
)
def test_a_zip_whose_members_disagree(save, tmp_path, member, change, message):
    def edit(name, data):
        return change(data) if name == member else data

    with pytest.raises(ckptio.FormatError, match=message):
        ckptio.open(rezip(save({"w": torch.ones(7)}), tmp_path / "bad.pt", edit=edit))


def test_a_zip_of_something_else_says_what_it_holds(tmp_path):
    with zipfile.ZipFile(tmp_path / "release.zip", "w") as archive:
        archive.writestr("notes.txt", "")
    with pytest.raises(ckptio.FormatError, match=r"no weights.*holds 'notes\.txt'"):
        ckptio.open(tmp_path / "release.zip")


@pytest.mark.parametrize("kind", ["nested", "flat", "module"])
def test_subtree_auto_knows_a_container_from_a_layer_named_model(save, tmp_path, kind):
    module = torch.nn.ModuleDict({"model": torch.nn.Linear(1, 1), "head": torch.nn.Linear(1, 1)})
    state = module.state_dict()
    source = save({"nested": {"model": state, "teacher": state}, "flat": state, "module": module}[kind])
    ckptio.convert(source, tmp_path / "out.safetensors", subtree="auto")
    assert_holds(tmp_path / "out.safetensors", state)


@pytest.mark.parametrize("wrap", [torch.fx.symbolic_trace, torch.compile, torch.nn.DataParallel])
def test_a_traced_or_wrapped_module_gives_its_state_dict(save, wrap):
    module = wrap(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)))
    assert_holds(save(module), module.state_dict())


def test_a_lazy_module_that_has_not_run_is_skipped_with_a_reason(save):
    module = torch.nn.LazyBatchNorm1d()
    skipped = dict.fromkeys(["weight", "bias", "running_mean", "running_var"], "lazy module")
    assert_holds(save(module), {"num_batches_tracked": module.num_batches_tracked}, skipped=skipped)


def test_a_lightning_checkpoint(save):
    module = torch.nn.Linear(2, 2)
    optimizer = torch.optim.AdamW(module.parameters())
    module(torch.ones(2)).sum().backward()
    optimizer.step()
    state = {
        "epoch": 2,
        "state_dict": module.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "callbacks": {
            "ModelCheckpoint{'monitor': 'loss'}": {"best": torch.tensor(0.5), "worst": float("inf")}
        },
        "hyper_parameters": argparse.Namespace(rate=np.float64(0.1), dtype=torch.bfloat16),
    }
    path = save(state)
    assert_holds(path, flattened(state))
    metadata = ckptio.open(path).metadata
    assert (metadata["epoch"], metadata["hyper_parameters"]) == (2, {"rate": 0.1, "dtype": "torch.bfloat16"})


def test_a_deepspeed_checkpoint(save, tmp_path):
    weights = torch.nn.Linear(2, 3).half().state_dict()
    shapes = [collections.OrderedDict((name, each.shape) for name, each in weights.items())]
    path = save(
        {"module": weights, "param_shapes": shapes, "sparse_tensor_module_names": set(), "optimizer": None}
    )
    assert ckptio.open(path).metadata["param_shapes"] == [{"weight": [3, 2], "bias": [3]}]
    ckptio.convert(path, tmp_path / "out.pt", subtree="auto")
    assert_holds(tmp_path / "out.pt", weights)
