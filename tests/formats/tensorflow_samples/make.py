"""Makes samples.zip beside this file. It needs TensorFlow, which the tests do not.

Each sample is a folder. expected.json has what TensorFlow itself reads from it.
"""

import hashlib
import json
import os
import shutil
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

v1, chance, expected = tf.compat.v1, np.random.default_rng(0), {}
COMMON = "float32 float64 float16 int8 int16 int32 int64 uint8 uint16 bool complex64 complex128"
NEWER = "bfloat16 uint32 uint64 float8_e4m3fn float8_e5m2"
QUANTISED = {"qint8": "int8", "quint8": "uint8", "qint32": "int32"}


def random(name, shape):
    dtype = tf.as_dtype(QUANTISED.get(name, name))
    raw = chance.integers(0, 2 if name == "bool" else 256, (*shape, dtype.size), np.uint8)
    return tf.bitcast(raw, name) if name in QUANTISED else tf.constant(raw.view(dtype.as_numpy_dtype)[..., 0])


def tensors(dtypes):
    shapes = {"scalar": (), "empty": (0, 3), 'a b/é"': (2, 1, 3)}
    found = {name: random(name, (3, 5)) for name in dtypes.split()}
    found |= {name: random("float32", shape) for name, shape in shapes.items()}
    return found | {"step": tf.constant(-7, tf.int64), "words": tf.constant(["one", "two"])}


def record(sample, prefix, known=()):
    """`known` has the tensors that were saved, for the types and slices that TensorFlow's reader refuses."""
    reader, found = tf.train.load_checkpoint(prefix), {}
    for name, dtype in reader.get_variable_to_dtype_map().items():
        if dtype not in (tf.string, tf.variant):
            try:
                array = np.asarray(reader.get_tensor(name))
            except (tf.errors.OpError, ValueError, TypeError, RuntimeError):
                array = np.asarray(known[name])
            digest = hashlib.sha256(array.tobytes()).hexdigest()
            found[name] = {
                "dtype": QUANTISED.get(dtype.name, dtype.name),
                "shape": array.shape,
                "sha256": digest,
            }
    expected[sample] = found


def plain():
    saved = tensors(f"{COMMON} {NEWER} {' '.join(QUANTISED)}")
    names = list(saved)
    tf.raw_ops.SaveV2(
        prefix="dtypes/m", tensor_names=names, shape_and_slices=[""] * len(names), tensors=[*saved.values()]
    )
    record("dtypes/m.index", "dtypes/m", saved)
    saved = tensors(f"{COMMON} {' '.join(QUANTISED)}")
    # These fill several blocks, and compress to little.
    saved |= {f"long{n}": tf.fill([70_000], n + 1.0) for n in range(2)}
    saved |= {"long_ids": tf.fill([140_000], 300), "zeros": tf.zeros([80_000])}
    os.mkdir("first")
    tf.raw_ops.Save(filename="first/m.ckpt", tensor_names=list(saved), data=[*saved.values()])
    record("first/m.ckpt", "first/m.ckpt", saved)


def partitioned(folder, version):
    """Slices on two devices, whose starts and lengths need one, two and three bytes in a key."""
    saved = {}
    with tf.Graph().as_default():
        for name, shape, axis in [("rows", (200, 3), 0), ("columns", (2, 9), 1), ("long", (17_000,), 0)]:
            devices = iter(["/cpu:0", "/cpu:1"] * 2)

            def placed(getter, *args, devices=devices, **options):
                with tf.device(next(devices)):
                    return getter(*args, **options)

            values = saved[name] = np.arange(np.prod(shape), dtype="f4").reshape(shape) % 251
            with tf.variable_creator_scope(placed):
                halves = v1.fixed_size_partitioner(2, axis)
                v1.get_variable(name, initializer=tf.constant(values), partitioner=halves)
        saver = v1.train.Saver(sharded=True, write_version=version)
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(v1.global_variables_initializer())
            os.mkdir(folder)
            prefix = saver.save(session, f"{folder}/modèle", global_step=5, write_meta_graph=False)
    record(folder, prefix, saved)


def objects():
    model = tf.Module()
    model.w, model.b = tf.Variable(random("float32", (40, 30))), tf.Variable([1.0, 2.0])
    model.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    model.table.insert(["a", "b"], tf.constant([1, 2], tf.int64))
    saved = tf.train.Checkpoint(model=model, data=iter(tf.data.Dataset.range(5)))
    saved.save("objects/ckpt")
    model.b.assign([3.0, 4.0])
    record("objects", saved.save("objects/ckpt"))
    options = tf.train.CheckpointOptions(
        experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(2000)
    )
    record("by_size", tf.train.Checkpoint(w=model.w, b=model.b).save("by_size/ckpt", options))
    tf.saved_model.save(model, "saved_model")
    record("saved_model", "saved_model/variables/variables")
    tf.saved_model.save(tf.Module(), "no_variables")
    record("no_variables", "no_variables/variables/variables")


if __name__ == "__main__":
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    archive = Path(__file__).resolve().with_name("samples")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        plain()
        partitioned("sliced", v1.train.SaverDef.V2)
        partitioned("first_sliced", v1.train.SaverDef.V1)
        objects()
        Path("expected.json").write_text(json.dumps(expected, sort_keys=True))
        shutil.make_archive(str(archive), "zip")
