"""ONNX models with raw, typed and external data, and a subgraph."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper


def graph_of(tensors: list, nodes: list = ()) -> onnx.GraphProto:
    return helper.make_graph(nodes, "graph", [], [], tensors)


def save(path: Path, arrays: dict, **options: object) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    tensors = [numpy_helper.from_array(array, name) for name, array in arrays.items()]
    onnx.save(helper.make_model(graph_of(tensors)), path, **options)
    return path


def write(folder: Path) -> list[Path]:
    arrays = {"w": np.arange(6, dtype="f4").reshape(2, 3), "ids": np.arange(3)}
    options = {"save_as_external_data": True, "location": "data", "size_threshold": 0}
    external = save(folder / "external.onnx", arrays, **options)
    typed = [
        helper.make_tensor("shape", onnx.TensorProto.INT64, [3], [-1, 300, 2]),
        helper.make_tensor("scale", onnx.TensorProto.FLOAT, [], [0.5]),
        helper.make_tensor("words", onnx.TensorProto.STRING, [1], [b"a"]),
    ]
    branch = graph_of([numpy_helper.from_array(arrays["w"], "inner")])
    node = helper.make_node("If", ["x"], ["y"], then_branch=branch, else_branch=branch)
    model = helper.make_model(graph_of(typed, [node]))
    helper.set_model_props(model, {"author": "nobody"})
    onnx.save(model, folder / "typed.onnx")
    return [save(folder / "inline.onnx", arrays), external, folder / "typed.onnx"]
