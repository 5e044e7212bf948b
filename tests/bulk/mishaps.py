"""What befalls the runs on one Ray cluster, up to the loss of its head. test_ray.py runs it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
from ray.cluster_utils import Cluster
from safetensors.numpy import save_file

import ckptio
from ckptio._bulk.detached import ray_engine
from ckptio._bulk.engine import Lost
from tests.support.isolation import assert_isolated
from tests.support.values import random_arrays

_RECIPES = """
import os, pathlib, ray
from ckptio._core.workers import pause
HERE = pathlib.Path(__file__).parent

def stall(model):
    (HERE / "busy").touch()
    try:
        pause(600)
    finally:
        (HERE / "cancelled").touch()

def stall_off_the_head(model):
    if "STAYS" not in os.environ:
        stall(model)
    while not (HERE / "busy").exists():
        pause(0.05)
    return model

def stall_at_the_last(model):
    return stall(model) if model.url.endswith("r3") else model
"""
_NODE = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
_HEALTH = {"initial_delay_ms": 0, "period_ms": 500, "timeout_ms": 2000, "failure_threshold": 4}


def silence(node):
    """Stop its processes, which closes no connection."""
    for own in (psutil.Process(each[0].process.pid) for each in node.all_processes.values()):
        for process in (own, *own.children(recursive=True)):
            process.suspend()


def bulk(cluster, dest, *flags, mishap=None, env=()):
    """The exit status and the rows. The `mishap` is called with the process once a recipe has stalled."""
    Path("busy").unlink(missing_ok=True)
    Path("r.jsonl").write_text('{"source": "last night", "status": "converted"}\n')
    command = [sys.executable, "-m", "ckptio", "bulk", "in", dest, "--report", "r.jsonl", "--json", *flags]
    command += ["--engine", "ray", "--address", cluster.address]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | dict(env)) as driver:
        while mishap and not Path("busy").exists():
            assert driver.poll() is None
            time.sleep(0.05)
        if mishap:
            mishap(driver)
        printed = json.loads(driver.communicate()[0])
    rows = list(map(json.loads, Path("r.jsonl").read_text().splitlines()))
    assert rows == printed["jobs"]
    return driver.returncode, sorted((row["status"], row["error_type"], row["retryable"]) for row in rows)


def main():
    Path("recipes.py").write_text(_RECIPES)
    for number in range(4):
        Path(f"in/r{number}").mkdir(parents=True)
        save_file(random_arrays(seed=number), f"in/r{number}/model.safetensors")
    converted, interrupted = ("converted", None, None), ("failed", "Interrupted", True)
    cluster, health = Cluster(), {f"health_check_{name}": value for name, value in _HEALTH.items()}
    head = cluster.add_node(**_NODE, include_dashboard=False, _system_config=health, env_vars={"STAYS": "1"})

    # One run ends while another goes on, and neither takes over this process.
    handler, settings = signal.getsignal(signal.SIGTERM), {"engine": "ray", "address": cluster.address}
    first, second = (
        ckptio.convert_many([(f"in/r{n}", f"{dest}/r{n}") for n in range(4)], memory="8MiB", **settings)
        for dest in "ab"
    )
    reports = [next(first), next(second), *first, *second]
    assert [report.status for report in reports] == ["converted"] * 8
    assert signal.getsignal(signal.SIGTERM) == handler

    outcome = bulk(cluster, "c", "--recipe", "recipes:stall", mishap=lambda driver: driver.terminate())
    assert outcome == (130, [interrupted] * 4) and Path("cancelled").exists()

    node = cluster.add_node(**_NODE)
    outcome = bulk(cluster, "d", "--recipe", "recipes:stall_off_the_head", mishap=lambda _: silence(node))
    assert outcome == (0, [converted] * 4)

    # This node falls silent before the tasks that the busy head sends on have reached it.
    node = cluster.add_node(**_NODE | {"num_cpus": 3})
    with ExitStack() as stack:
        stack.callback((engine := ray_engine(4, 1 << 20, cluster.address)()).cancel)
        silence(node)
        pending, lost = {engine.submit(time.sleep, 1) for _ in range(4)}, 0
        while pending:
            for ticket, outcome in engine.wait():
                pending.remove(ticket)
                if isinstance(outcome, Lost):
                    lost += 1
                    pending.add(engine.submit(time.sleep, 0))
    assert lost

    flags = "--recipe", "recipes:stall_at_the_last", "--memory", "8MiB"
    patience = {"RAY_gcs_rpc_server_reconnect_timeout_s": "1"}
    status, rows = bulk(cluster, "f", *flags, mishap=lambda _: silence(head), env=patience)
    assert (status, len(rows), set(rows) - {converted}) == (2, 4, {interrupted})

    head.kill_all_processes(check_alive=False, allow_graceful=False)
    assert bulk(cluster, "g") == (2, [interrupted] * 4)


if __name__ == "__main__":
    assert_isolated()
    os.chdir(sys.argv[1])
    main()
    os._exit(0)  # Ray's exit hooks would wait for the stopped processes, which end with the namespace.
