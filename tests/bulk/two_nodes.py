"""A bulk run on a Ray cluster of two nodes, of which one is killed while it works. test_ray.py runs it."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from ray.cluster_utils import Cluster
from safetensors.numpy import save

from tests.support.isolation import assert_isolated
from tests.support.servers import s3_server
from tests.support.values import random_arrays

_RECIPE = """
import pathlib, time, ray
def recipe(model):
    if ray.get_runtime_context().get_node_id() == {node!r}:
        pathlib.Path({busy!r}).touch()
        time.sleep(600)
    while not pathlib.Path({busy!r}).exists():
        time.sleep(0.05)
    return model
"""


def main(folder):
    assert_isolated()
    with s3_server(folder / "s3") as s3:
        bucket, busy = s3.new_bucket(), folder / "busy"
        for number in range(8):
            bucket.put(f"in/r{number}/model.safetensors", save(random_arrays(seed=number)))
        bucket.put("in/broken.pt", b"not a checkpoint")
        # Nodes have their own credentials and modules; the driver gives them neither.
        os.environ |= s3.env | {"PYTHONPATH": str(folder)}
        node = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
        checks = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 1000}
        cluster = Cluster()
        try:
            cluster.add_node(**node, include_dashboard=False, _system_config=checks)
            doomed = cluster.add_node(**node)
            (folder / "stall.py").write_text(_RECIPE.format(node=doomed.node_id, busy=str(busy)))
            command = [sys.executable, "-m", "ckptio", "bulk", bucket.url("in"), bucket.url("out"), "--json"]
            command += ["--engine", "ray", "--address", cluster.address, "--max-shard-size", "1KiB"]
            with subprocess.Popen([*command, "--recipe", "stall:recipe"], stdout=subprocess.PIPE) as driver:
                while not busy.exists():
                    assert driver.poll() is None
                    time.sleep(0.05)
                cluster.remove_node(doomed, allow_graceful=False)
                summary = json.loads(driver.communicate()[0])
            greedy = subprocess.run([*command, "--memory", "900TB"], capture_output=True, text=True)
        finally:
            cluster.shutdown()
        gone = subprocess.run(command, capture_output=True, text=True)
        bucket.download("out", folder / "out")
    refusals = [[each.returncode, each.stderr] for each in (greedy, gone)]
    outcome = {"summary": summary, "status": driver.returncode, "refusals": refusals}
    (folder / "outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
