"""An estimate walks each kind of tensor once, and still gives what a run fetches."""

import numpy as np
import pytest
from safetensors.numpy import save_file

import ckptio
from ckptio._stream import costs


def experts(folder, count):
    random, shapes = np.random.default_rng(0), {"up": (256, 128), "down": (128, 256), "gate": (16, 128)}
    weights = {
        f"layers.0.experts.{number}.{name}_proj.weight": random.random(shape, np.float32)
        for number in range(count)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "dense.safetensors")
    model = ckptio.open(folder / "dense.safetensors").replace(config={"dtype": "float32"})
    ckptio.convert(model, folder / "dense")
    ckptio.convert(model, folder / "codes", quantize="fp8")
    return folder


@pytest.mark.parametrize(
    ("source", "edit"),
    [("codes", {"dequantize": True}), ("dense", {"quantize": "int8"}), ("dense", {"cast": "float16"})],
)
@pytest.mark.parametrize("memory", ["256KiB", "1MiB"])
def test_like_tensors_are_walked_once_and_cost_what_a_run_reads(tmp_path, monkeypatch, source, edit, memory):
    model, walked, cost = ckptio.open(experts(tmp_path, 100) / source), [], costs.cost
    monkeypatch.setattr(costs, "cost", lambda group, *rest: walked.extend(group) or cost(group, *rest))
    plan = ckptio.plan(model, tmp_path / "out", memory=memory, **edit)
    estimate, before = plan.estimate, model.traffic
    assert len(walked) < sum(len(task.names) for task in plan.tasks) / 2
    plan.run()
    assert model.traffic.bytes - before.bytes == pytest.approx(estimate.read_bytes, rel=0.001)
    assert estimate.write_bytes == sum(
        each.stat().st_size for each in (tmp_path / "out").glob("*.*") if each.is_file()
    )
