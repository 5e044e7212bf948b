"""A bucket's life: scan, migration, changes at the source, preview, update and proof.

As a program it does that on a Ray cluster. test_nightly.py runs it in both ways.
"""

import io
import json
import os
import subprocess
import sys
from pathlib import Path

import torch
from safetensors.torch import load, save

from tests.support.isolation import assert_isolated
from tests.support.servers import s3_server


def weights(seed):
    random = torch.Generator().manual_seed(seed)
    return {f"layers.{n}.weight": torch.rand(16, 16, generator=random) for n in range(2)}


def pickled(value):
    torch.save(value, buffer := io.BytesIO())
    return buffer.getvalue()


def live(s3, *engine):
    bucket = s3.new_bucket()
    raw, out = bucket.url("raw"), bucket.url("out")

    def ckptio(*arguments, status=0):
        command = [sys.executable, "-m", "ckptio", *arguments, "--json"]
        done = subprocess.run(command, env=os.environ | s3.env, capture_output=True, text=True)
        assert done.returncode == status, (done.stdout, done.stderr)
        return json.loads(done.stdout)

    def bulk(*flags, status=0):
        options = ["--cast", "bfloat16", "--max-shard-size", "512", "--skip", "scratch/*"]
        summary = ckptio("bulk", raw, out, *options, *engine, *flags, status=status)
        return summary, {row["source"].removeprefix(f"{raw}/"): row for row in summary["jobs"]}

    def column(rows, name):
        return {path: row[name] for path, row in rows.items()}

    def versions():
        listed = s3.client.list_objects_v2(Bucket=bucket.name, Prefix="out/")["Contents"]
        return {each["Key"]: (each["ETag"], each["LastModified"]) for each in listed}

    repos = ["a/same", "a/readme", "a/retrained", "b/edited", "b/gone"]
    for seed, repo in enumerate(repos):
        bucket.put(f"raw/{repo}/pytorch_model.bin", pickled(weights(seed)))
        for name, text in {"config.json": b"{}", "README.md": b"old", "notes.txt": b"a"}.items():
            bucket.put(f"raw/{repo}/{name}", text)
    bucket.put("raw/scratch/cut.safetensors", save(weights(0))[:-9])
    bucket.put("raw/empty/config.json", b"{}")

    found = {row["source"].removeprefix(f"{raw}/"): row for row in ckptio("scan", raw)["repos"]}
    broken = dict.fromkeys(["scratch/cut.safetensors", "empty"], "broken")
    assert column(found, "status") == dict.fromkeys(repos, "ok") | broken
    assert found["a/same"]["pickles"] == ["pytorch_model.bin"]

    summary, rows = bulk("--verify")
    assert column(rows, "action") == dict.fromkeys(repos, "write")
    assert summary["passed_over"] == [f"{raw}/empty"]

    bucket.put("raw/a/readme/README.md", b"newer")
    s3.client.delete_object(Bucket=bucket.name, Key="raw/a/readme/notes.txt")
    bucket.put("raw/a/retrained/pytorch_model.bin", pickled(weights(9)))
    bucket.put("raw/b/edited/README.md", b"theirs")
    bucket.put("out/b/edited/README.md", b"ours")
    bucket.put("raw/c/new.pt", pickled(weights(8)))
    for key in bucket.keys("raw/b/gone/"):
        s3.client.delete_object(Bucket=bucket.name, Key=key)

    before = versions()
    summary, preview = bulk("--update", "--dry-run", status=1)
    assert versions() == before
    assert column(preview, "action") == {
        "a/same": "keep",
        "a/readme": "update",
        "a/retrained": "update",
        "b/edited": "refuse",
        "c/new.pt": "write",
    }
    # The config and the index are away while two files change, and are then written again.
    entries = [f"out/a/readme/{name}" for name in ("config.json", "model.safetensors.index.json")]
    assert preview["a/readme"]["would_write"] == 5 + sum(len(bucket.get(key)) for key in entries)
    assert preview["a/readme"]["would_delete"] == ["notes.txt"]
    assert (summary["planned"], summary["failed"], summary["orphans"]) == (4, 1, [f"{out}/b/gone"])

    _, rows = bulk("--update", "--verify", status=1)
    assert column(rows, "action") == column(preview, "action")
    assert column(rows, "bytes") == column(preview, "would_write") | {"b/edited": 0}
    assert (rows["b/edited"]["status"], rows["b/edited"]["error_type"]) == ("failed", "PlanError")
    assert bucket.get("out/b/edited/README.md") == b"ours"
    assert bucket.get("out/a/readme/README.md") == b"newer"
    after = versions()
    touched = {key for key in before if after.get(key) != before[key] and "/.ckptio/" not in key}
    assert {key for key in touched if "retrained" not in key} == {
        "out/a/readme/README.md",
        "out/a/readme/notes.txt",
        *entries,
    }
    shards = [load(bucket.get(key)) for key in bucket.keys("out/a/retrained/model-")]
    assert len(shards) == 2
    for name, tensor in (shards[0] | shards[1]).items():
        assert torch.equal(tensor, weights(9)[name].bfloat16())
    assert ckptio("diff", f"{raw}/a/retrained", f"{out}/a/retrained", "--cast", "bfloat16")["equal"]

    _, rows = bulk("--update", "--verify", "--skip", "b/edited")
    assert {(row["action"], row["requests"]) for row in rows.values()} == {("keep", 1)}
    assert versions() == after


if __name__ == "__main__":
    from ray.cluster_utils import Cluster

    assert_isolated()
    with s3_server(Path(sys.argv[1], "s3")) as server:
        os.environ |= server.env
        cluster, node = Cluster(), {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 80 << 20}
        try:
            cluster.add_node(**node, node_ip_address="127.0.0.1", include_dashboard=False)
            live(server, "--engine", "ray", "--address", cluster.address)
        finally:
            cluster.shutdown()
