"""Pipelines on Ray Data, from and to a bucket. test_ray_data.py runs this, and judges what it reports."""

import doctest
import json
import os
import pickle
import re
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import ray
from ray.data.expressions import col

import ckptio
from ckptio._integrations import ray_datasets
from ckptio._integrations.chunk_table import ChunkTable
from tests.support.isolation import assert_isolated
from tests.support.servers import s3_server
from tests.support.web import serving


def doubled(batch):
    # The first task ends last, which only a dataset that keeps its order survives.
    if batch["name"][0].as_py() == "embed.weight" and not batch["offset"][0].as_py():
        time.sleep(1)
    lists = batch["values"].combine_chunks()
    values = pa.LargeListArray.from_arrays(lists.offsets, pc.multiply(lists.values, np.float32(2)))
    return batch.set_column(batch.schema.get_field_index("values"), "values", values)


def failure(dataset, bucket, key, ckpt):
    """What `write` says, and what `open` says afterwards."""
    said = []
    for job in (
        lambda: ckptio.write(dataset, bucket.url(key), catalog=ckpt, max_shard_size="20MB"),
        lambda: ckptio.open(bucket.url(key)),
    ):
        try:
            job()
            said.append(None)
        except ckptio.Error as error:
            said.append(str(error))
    return said


def through_a_bucket(bucket, folder):
    ckpt = ckptio.open(bucket.upload(folder / "in", "in"))
    before = ckpt.traffic.bytes
    dataset = ckpt.to_ray(values="float32").map_batches(doubled, batch_format="pyarrow")
    dataset.context.execution_options.preserve_order = False
    ckptio.write(dataset, bucket.url("out"), catalog=ckpt.cast("float32"))
    yield "read_by_driver", ckpt.traffic.bytes - before
    ckptio.write(ckpt.to_ray(values="float32").map_batches(lambda b: b), bucket.url("numpy"), catalog=ckpt)
    for key in ("out", "numpy"):
        bucket.download(key, folder / key)
    yield "lost", failure(ckpt.to_ray().filter(expr=col("name") != "norm.weight"), bucket, "lost", ckpt)
    yield "repeated", failure(ckpt.to_ray().union(ckpt.to_ray().limit(1)), bucket, "repeated", ckpt)


def pushed_down(web):
    ckpt = ckptio.open(web.url("in"))
    is_mlp, has_data = col("name").str.contains("mlp"), col("data") != b""
    for name, query in {
        "count": lambda ds: ds.count(),
        "names": lambda ds: [row["name"] for row in ds.select_columns(["name"]).take_all()],
        "mlp": lambda ds: sum(len(row["data"]) for row in ds.filter(expr=is_mlp).take_all()),
        "none": lambda ds: ds.filter(expr=col("name") == "absent").take_all(),
        "on_data": lambda ds: len(ds.filter(expr=has_data).select_columns(["name"]).take_all()),
    }.items():
        web.log.clear()
        result = query(ckpt.to_ray())
        ranges = [map(int, re.findall(r"\d+", request.headers["Range"])) for request in web.log]
        yield name, [result, sum(last + 1 - first for first, last in ranges)]


def tasks_that_name(path):
    source = ray_datasets._CheckpointDatasource(ChunkTable.of(ckptio.open(path)._model, None, 1 << 20))
    tasks = [pickle.dumps(task.read_fn) for task in source.get_read_tasks(1)]
    return [sum(name in task for task in tasks) for name in (b"layers.0.mlp", b"norm.weight", b".weight")]


def example():
    """How many of the docstring's lines failed, and how many ran."""
    names = {"ckpt": ckptio.Checkpoint({"embed.weight": np.ones(3), "norm.weight": np.ones(3)})}
    found = doctest.DocTestParser().get_doctest(ckptio.Checkpoint.to_ray.__doc__, names, "to_ray", None, None)
    yield "example", doctest.DocTestRunner().run(found)


def main(folder):
    assert_isolated()
    with s3_server(folder / "s3") as s3, serving(folder) as web:
        os.environ |= s3.env | {"RAY_worker_niceness": "0"}
        ray.init(
            address="local",
            num_cpus=2,
            num_gpus=0,
            include_dashboard=False,
            _node_ip_address="127.0.0.1",
            object_store_memory=400 << 20,
        )
        try:
            ray.data.DataContext.get_current().enable_progress_bars = False
            found = dict([*through_a_bucket(s3.new_bucket(), folder), *pushed_down(web), *example()])
        finally:
            ray.shutdown()
    (folder / "outcome.json").write_text(json.dumps(found | {"tasks": tasks_that_name(folder / "in")}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
