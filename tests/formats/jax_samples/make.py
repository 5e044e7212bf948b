"""Makes samples.zip. It needs flax, optax and orbax-checkpoint, which the tests do not.

Each sample has `NAME.npz` beside it: the arrays that were saved, as bytes, under "name|dtype|shape".
"""

import json
import os
import shutil
import tempfile
from pathlib import Path

os.environ.update(XLA_FLAGS="--xla_force_host_platform_device_count=4", JAX_PLATFORMS="cpu")

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import tensorstore as ts
from flax import serialization
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

DTYPES = (
    "bool int8 uint16 int32 uint64 float16 float64 complex64 complex128 bfloat16 float8_e4m3fn float8_e5m2"
)
CHANCE = np.random.default_rng(0)


def values(*shape, dtype="float32"):
    return CHANCE.integers(0, 100, shape).astype(dtype)


def sharded(array, *axes):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))


def expect(path, tree):
    arrays = {}
    for keys, leaf in jax.tree_util.tree_flatten_with_path(tree)[0]:
        if isinstance(leaf, np.ndarray | np.generic | jax.Array):
            name, array = jax.tree_util.keystr(keys, simple=True, separator="."), np.asarray(leaf)
            arrays[f"{name}|{array.dtype.name}|{array.shape}"] = np.frombuffer(array.tobytes(), "u1")
    np.savez(f"{path}.npz", **arrays)


def flax_files(root):
    params = {"dense": {"kernel": values(4, 5), "bias": values(5)}}
    state = TrainState.create(apply_fn=None, params=params, tx=optax.adamw(1e-3))
    tree = {name: values(2, 3, dtype=name) for name in DTYPES.split()}
    tree |= {"empty": values(0, 3), "scalar": np.float16(2), "list": [values(2), 5], "long": values(13, 31)}
    tree |= {"epoch": 3, "z": 1 + 2j, "loss": float("nan"), "note": "é", "none": None}
    serialization.MAX_CHUNK_SIZE = 100
    for name, saved in {"state.ckpt": state, "tree.msgpack": tree}.items():
        (root / name).write_bytes(serialization.to_bytes(saved))
        expect(root / name, serialization.to_state_dict(saved))


def orbax_folders(root):
    half = np.concatenate([np.zeros((4, 6), "f4"), values(4, 6)])
    params = {
        "grid": sharded(CHANCE.random((40, 36), "f4"), "a", "b"),
        "half": sharded(half, "a"),
        "zeros": np.zeros((300, 500), "f4"),
    }
    tree = {"params": params, "list": [values(2, dtype="bfloat16"), {"é/%": np.array(3, "i4")}]}
    tree |= {"step": 7, "rate": 0.5, "note": "hello", "none": None}
    typed = tree | {"types": {name: values(3, dtype=name) for name in DTYPES.split()}}
    for name, saved, options in [
        ("ocdbt2", typed, {}),
        ("ocdbt3", typed, {"use_zarr3": True}),
        ("folders2", tree, {"use_ocdbt": False}),
        ("folders3", tree, {"use_ocdbt": False, "use_zarr3": True}),
        ("uncompressed", tree, {"use_compression": False}),
    ]:
        ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(root / name, saved)
        expect(root / name, saved)
    tree = {"w": values(2, 3)}
    arrays, settings = ocp.args.StandardSave(tree), ocp.args.JsonSave({"layers": 1})
    with ocp.CheckpointManager(root / "run") as manager:
        manager.save(1, args=ocp.args.Composite(model=arrays, settings=settings))
        manager.save(2, args=ocp.args.Composite(model=arrays, ema=arrays))
    expect(root / "run/1", tree)


def describe(folder, arrays, **settings):
    """Orbax's record of arrays that TensorStore wrote with options that Orbax does not offer."""
    kind = {"value_type": "np.ndarray", "skip_deserialize": False}
    leaves = {
        repr((name,)): {"key_metadata": [{"key": name, "key_type": 2}], "value_metadata": kind}
        for name in arrays
    }
    (folder / "_METADATA").write_text(json.dumps({"tree_metadata": leaves, **settings}))
    expect(folder, arrays)


def write(driver, store, array, metadata):
    spec = {"driver": driver, "kvstore": store, "metadata": {"shape": array.shape, **metadata}}
    ts.open(spec, create=True).result().write(array).result()
    return array


def codec(name, **configuration):
    return {"name": name, "configuration": configuration}


def zarr_options(root):
    array = values(5, 7, 3, dtype="int16")
    array[:2, :4] = 0
    arrays = {}
    for name, metadata in {
        "fortran": {"order": "F", "compressor": {"id": "gzip"}},
        "big": {"dtype": ">i2", "compressor": {"id": "zlib"}},
        "nested": {"dimension_separator": "/", "compressor": None},
    }.items():
        metadata = {"dtype": "<i2", "chunks": [2, 4, 3], "fill_value": 0, **metadata}
        arrays[name] = write("zarr", f"file://{root}/options2/{name}/", array, metadata)
    describe(root / "options2", arrays)

    little, turn = codec("bytes", endian="little"), codec("transpose", order=[2, 0, 1])
    index = [little, {"name": "crc32c"}]

    def shards(codecs, **options):
        return [codec("sharding_indexed", chunk_shape=[2, 2, 3], codecs=codecs, **options)]

    for folder, store in {
        "options3": lambda name: f"file://{root}/options3/{name}/",
        "inline3": lambda name: (
            {"driver": "ocdbt", "base": f"file://{root}/inline3/", "path": f"{name}/"}
            | {"config": {"max_inline_value_bytes": 1024}}
        ),
    }.items():
        arrays = {}
        for name, metadata in {
            "turned": {"codecs": [turn, turn, codec("bytes", endian="big"), codec("gzip", level=1)]},
            "shards": {"codecs": shards([turn, little, codec("zstd", checksum=True)], index_codecs=index)},
            "first": {"codecs": shards([little], index_codecs=[little], index_location="start")},
            "dots": {"codecs": [little], "chunk_key_encoding": {"name": "v2"}},
        }.items():
            metadata |= {"data_type": "int16", "chunk_grid": codec("regular", chunk_shape=[4, 4, 3])}
            arrays[name] = write("zarr3", store(name), array, metadata)
        describe(root / folder, arrays, use_zarr3=True)


def deep_tree(root):
    """Two processes' databases with tiny nodes and many versions, merged as Orbax merges them."""
    config = {"max_decoded_node_bytes": 300, "max_inline_value_bytes": 200, "version_tree_arity_log2": 1}
    folder, arrays, context = root / "deep", {}, ts.Context()

    def database(path):
        return {"driver": "ocdbt", "base": f"file://{folder}/{path}", "config": config}

    whole = ts.KvStore.open(database(""), context=context).result()
    for process in range(2):
        own = database(f"ocdbt.process_{process}/")
        for layer in range(6):
            name, metadata = f"layer_{process}{layer}", {"dtype": "<f4", "chunks": [60], "compressor": None}
            arrays[name] = write("zarr", own | {"path": f"{name}/"}, values(130), metadata)
        ts.KvStore.open(own, context=context).result().experimental_copy_range_to(whole).result()
    manifest = ts.ocdbt.dump(whole.base).result()
    assert manifest["versions"][-1]["root_height"] > 1 and manifest["version_tree_nodes"]
    describe(folder, arrays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        for make in (flax_files, orbax_folders, zarr_options, deep_tree):
            make(Path(scratch))
        shutil.make_archive(str(Path(__file__).with_name("samples")), "zip", scratch)
