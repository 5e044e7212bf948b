"""Lists of indices, and slices with short rows: right however they are planned, with no byte read twice."""

import json
import pickle

import gguf
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import ckptio
from ckptio._core.nodes import nodes_in
from ckptio._core.workers import Workers
from ckptio._ops import gather, layout
from ckptio._stream import spans, tuning
from seeds.gguf import write_blocks
from support.values import assert_same

SHAPES = [(300,), (40, 30), (6, 200), (150, 4), (5, 12, 9), (3, 4, 5, 6)]
MIB = 1 << 20


def saved(tmp_path, **arrays):
    save_file(arrays, tmp_path / "m.safetensors")
    return tmp_path / "m.safetensors"


def numbered(*shape):
    return np.arange(np.prod(shape), dtype=np.float32).reshape(shape)


def spent(checkpoint, work):
    """The result of the work, with its requests and bytes."""
    before = checkpoint.traffic
    return work(), *(now - then for now, then in zip(checkpoint.traffic, before))


def edited(random, tensor, array):
    axis = int(random.integers(array.ndim))
    extent, before = array.shape[axis], (slice(None),) * axis
    match random.choice(["list", "list", "list", "slice", "turn", "cast", "join", "add", "one", "flat"]):
        case "list":
            positions = random.integers(-extent, extent, random.integers(1, min(2 * extent, 60) + 1))
            key = (*before, np.sort(positions) if random.random() < 0.3 else positions)
        case "slice":
            low, high = sorted(random.integers(0, extent, 2))
            key = (*before, slice(low, high + 1, int(random.choice([1, 1, 2, 7]))))
            key = key if random.random() < 0.7 else (*before, slice(None, None, -2))
        case "one" if array.ndim > 1:
            key = (*before, int(random.integers(extent)))
        case "turn":
            axes = random.permutation(array.ndim).tolist()
            return tensor.transpose(axes), array.transpose(axes)
        case "cast":
            return tensor.cast("float64"), array.astype("float64")
        case "join":
            return ckptio.concat([tensor, tensor], axis), np.concatenate([array, array], axis)
        case "flat":
            return tensor.reshape(len(array), -1), array.reshape(len(array), -1)
        case _:
            return tensor + tensor[:1], array + array[:1]
    return tensor[key], array[key]


@pytest.mark.parametrize("kind", ["memory", "local", "remote", "deflated", "turned", "pieces", "sparse"])
@pytest.mark.parametrize("scratch", [64, 1024, MIB])
@pytest.mark.filterwarnings("ignore:Sparse")
def test_random_chains_equal_numpy_at_every_scale(tmp_path, web, monkeypatch, kind, scratch):
    """Shrinking the sizes sends small tensors down the ways that large ones take."""
    for name in ("LOCAL", "REMOTE"):
        gap = scratch // 16 if name == "LOCAL" else scratch // 2
        sizes = {"scratch": scratch, "part": 4 * scratch, "small_gap": gap, "large_gap": gap}
        monkeypatch.setattr(tuning, name, getattr(tuning, name)._replace(**sizes))
    monkeypatch.setattr(gather, "_LARGEST_GAP", scratch // 4)
    monkeypatch.setattr(spans, "_PLANNED_ROWS", 50)
    monkeypatch.setattr(spans, "_TASK_RANGES", 7)
    arrays = {str(shape): numbered(*shape) for shape in SHAPES}
    path = saved(tmp_path, **arrays)
    if kind == "deflated":
        np.savez_compressed(path := tmp_path / "m.npz", **arrays)
    elif kind == "turned":
        np.savez(path := tmp_path / "m.npz", **{name: each.copy("F") for name, each in arrays.items()})
    elif kind == "sparse":
        torch.save({n: torch.from_numpy(a).to_sparse() for n, a in arrays.items()}, path := tmp_path / "m.pt")
    opened = ckptio.open(web.url(path.name) if kind == "remote" else path)
    checkpoint = arrays if kind == "memory" else opened
    if kind == "pieces":
        flat = {name: each.reshape(-1) for name, each in opened.items()}
        checkpoint = {n: ckptio.concat([t[:99], t[99:]]).reshape(arrays[n].shape) for n, t in flat.items()}
    checkpoint = ckptio.Checkpoint(dict(checkpoint))
    random = np.random.default_rng(scratch)
    for _ in range(25 if kind == "remote" else 100):
        name = random.choice(list(arrays))
        tensor, array = checkpoint[name], arrays[name]
        for _ in range(random.integers(1, 5)):
            tensor, array = edited(random, tensor, array)
        np.testing.assert_array_equal(tensor.to_numpy(), array, strict=True)
        size = max(64, array.nbytes // 5)
        chunks = ckptio.Checkpoint({"t": tensor}).chunks(chunk_size=size, memory=8 * size)
        assert b"".join(chunk.data.to_pybytes() for chunk in chunks) == array.tobytes()


def test_lists_of_lists_are_one_node_for_each_axis():
    random, array = np.random.default_rng(0), numbered(500, 400)
    tensor = ckptio.Checkpoint({"w": array})["w"]
    for key in [np.s_[random.permutation(400)], np.s_[:, random.permutation(400)]] * 20:
        tensor, array = tensor[key], array[key]
    assert len(nodes_in(tensor._node)) == 3
    assert np.array_equal(pickle.loads(pickle.dumps(tensor)).to_numpy(), array)


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("shape", [(4096, 1024), (16, 300_000), (1_000_000, 4), (64, 128, 512)], ids=str)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_list_reads_no_byte_twice(tmp_path, web, is_remote, shape, axis):
    path = saved(tmp_path, w=(array := numbered(*shape)))
    checkpoint = ckptio.open(web.url(path.name) if is_remote else path)
    positions = np.random.default_rng(0).integers(0, shape[axis], min(2 * shape[axis], 700))
    key = (*[slice(None)] * axis, positions)
    tensor, wanted = checkpoint["w"][key], array[key]
    plan = ckptio.plan(ckptio.Checkpoint({"w": tensor.cast("float64")}), tmp_path / "out", fsync=False)
    for work, expected in ((tensor.to_numpy, wanted), (lambda: (tensor + 1).to_numpy(), wanted + 1)):
        found, _, nbytes = spent(checkpoint, work)
        assert np.array_equal(found, expected) and nbytes <= array.nbytes
    assert spent(checkpoint, plan.run)[2] == plan.estimate.read_bytes <= array.nbytes
    assert np.array_equal(load_file(tmp_path / "out/model.safetensors")["w"], wanted)


def test_a_few_rows_of_a_computed_or_joined_tensor_cost_only_those(tmp_path):
    checkpoint = ckptio.open(saved(tmp_path, w=(array := numbered(8192, 1024))))
    w, rows = checkpoint["w"], [8000, 3, 4100, 4, 3]
    for tensor in (
        w * 2,
        ckptio.concat([w[:5000], w[5000:]]),
        w.reshape(64, 128, -1).transpose(1, 0, 2).reshape(w.shape),
    ):
        found, _, nbytes = spent(checkpoint, tensor[rows].to_numpy)
        assert np.array_equal(found, tensor.to_numpy()[rows]) and nbytes < array.nbytes / 20


@pytest.mark.parametrize("scheme", ["fp8", "int8", "int4"])
def test_listed_rows_and_columns_of_a_quantised_weight(scheme):
    weight = np.random.default_rng(0).standard_normal((512, 256), np.float32)
    model = ckptio.Checkpoint({"layers.0.q_proj.weight": weight}).quantize(scheme)
    tensor = model["layers.0.q_proj.weight"].dequantize()
    for key in (np.s_[[500, 3, 130, 3]], np.s_[:, [255, 0, 7]]):
        assert np.array_equal(tensor[key].to_numpy(), tensor.to_numpy()[key])


def test_listed_rows_of_blocks(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    blocks = gguf.quantize(np.random.default_rng(0).standard_normal((50, 96), np.float32), kind)
    write_blocks(tmp_path / "m.gguf", kind.name, blocks)
    stored, rows = ckptio.open(tmp_path / "m.gguf").stored["w"], [40, 2, 9, 2]
    assert np.array_equal(stored[rows].to_numpy(raw=True), blocks[rows])
    assert np.array_equal(
        stored.dequantize()[rows][:, rows].to_numpy(), gguf.dequantize(blocks, kind)[rows][:, rows]
    )
    assert np.array_equal(
        stored[:, [*range(64, 96), *range(32)]].to_numpy(raw=True), blocks[:, np.r_[68:102, :34]]
    )
    with pytest.raises(ckptio.UnsupportedError, match="cut a block"):
        stored[:, rows]


def test_a_stored_plan_holds_the_list_and_checks_it(tmp_path):
    picked = ckptio.open(saved(tmp_path, w=(array := numbered(9, 7))))["w"][[7, 0, 3, 3]]
    text = ckptio.plan(ckptio.Checkpoint({"w": picked}), tmp_path / "out").to_json()
    ckptio.Plan.from_json(text).run()
    assert_same(ckptio.open(tmp_path / "out"), {"w": array[[7, 0, 3, 3]]})
    listed = json.dumps([0, 7, 0, 3, 3], separators=",:")
    for wrong in ("[0,8,0,3,3]", "[0,-1,0,3,3]", "[2,7,0,3,3]", '[0,"7",0,3,3]', "[0,7,0,3]", "[]"):
        with pytest.raises(ckptio.PlanError, match="damaged"):
            ckptio.Plan.from_json(text.replace(listed, wrong))


def test_a_display_of_listed_columns_reads_only_near_them(tmp_path, web):
    saved(tmp_path, w=numbered(1, 1_000_000))
    checkpoint = ckptio.open(web.url("m.safetensors"))
    html, _, nbytes = spent(checkpoint, checkpoint["w"][:, [900_001, 123, 500_003]]._repr_html_)
    assert nbytes <= 12 and ">123<" in html


def test_a_shuffle_in_little_memory_reads_each_row_once(tmp_path):
    checkpoint = ckptio.open(saved(tmp_path, w=(array := numbered(4096, 1024))))
    order = np.random.default_rng(0).permutation(4096)
    shuffled = ckptio.Checkpoint({"w": checkpoint["w"][order]})
    plan = ckptio.plan(shuffled, tmp_path / "out", memory="8MiB", fsync=False)
    assert spent(checkpoint, plan.run)[2] == array.nbytes
    assert_same(ckptio.open(tmp_path / "out"), {"w": array[order]})


@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize(("shape", "count"), [((512, 8192), 2), ((512, 8192), 64), ((3, 1200, 1024), 8)])
@pytest.mark.parametrize(
    "change", [lambda t: t, lambda t: t.transpose(*range(t.ndim - 2), -1, -2)], ids=["plain", "turned"]
)
def test_blocks_of_columns_share_a_pass(tmp_path, web, is_remote, shape, count, change):
    path, width = saved(tmp_path, w=(array := numbered(*shape))), shape[-1] // count
    checkpoint = ckptio.open(web.url(path.name) if is_remote else path)
    ours, theirs = (
        {f"b{n}": change(whole[..., n * width : (n + 1) * width]) for n in range(count)}
        for whole in (checkpoint["w"], array)
    )
    plan = ckptio.plan(ckptio.Checkpoint(ours), tmp_path / "out", fsync=False)
    for work in (plan.run, ckptio.Checkpoint(ours).to_numpy):
        found, requests, nbytes = spent(checkpoint, work)
        assert requests < 40 and nbytes == array.nbytes
    assert_same(found, theirs)
    assert_same(ckptio.open(tmp_path / "out"), theirs)


def test_thousands_of_short_rows_are_a_few_tasks(tmp_path, monkeypatch):
    checkpoint, tasks, submit = (
        ckptio.open(saved(tmp_path, w=(array := numbered(2000, 8192)))),
        [],
        Workers.submit,
    )
    monkeypatch.setattr(Workers, "submit", lambda *args: tasks.append(1) or submit(*args))
    for key in (np.s_[:, 5], np.s_[::-1, :256]):
        found, _, nbytes = spent(checkpoint, checkpoint["w"][key].to_numpy)
        assert np.array_equal(found, array[key]) and nbytes == found.nbytes
    assert len(tasks) < 10


def test_a_transpose_in_little_memory_reads_each_byte_once_where_rows_are_long(tmp_path):
    checkpoint = ckptio.open(saved(tmp_path, w=(array := numbered(512, 16384))))
    plan = ckptio.plan(
        ckptio.Checkpoint({"w": checkpoint["w"].T}), tmp_path / "out", memory="8MiB", fsync=False
    )
    assert spent(checkpoint, plan.run)[2] == array.nbytes
    assert_same(ckptio.open(tmp_path / "out"), {"w": array.T})


def test_each_member_of_a_stack_looks_at_one_tile(monkeypatch):
    arrays, looks, overlap = numbered(300, 2, 3), [], layout._overlap
    monkeypatch.setattr(layout, "_overlap", lambda *args: looks.append(1) or overlap(*args))
    assert np.array_equal([each.to_numpy() for each in ckptio.stack(arrays)], arrays)
    assert np.array_equal([ckptio.stack(arrays, 2)[..., 7].to_numpy()], arrays[7:8])
    assert len(looks) == 301 * 3
