import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx.helper import make_graph, make_model, make_node, make_opsetid, make_tensor_value_info

from doorjamb.config.model import ModelSettings
from doorjamb.models.formats.onnx.loading import load_onnx_model


@pytest.fixture
def build_model():
    """Return a function that writes model.onnx and loads it.

    A step is (op_type, inputs, attributes). An input is "x", an earlier step's index as a string, or a constant,
    whose name is "<step index>.<input index>".
    """

    def build_from_steps(*steps, opset=18, shape=(-1, 3, 5, 6), data_type=onnx.TensorProto.FLOAT, outputs=None):
        nodes, initializers = [], []
        for step_index, (op_type, inputs, attributes) in enumerate(steps):
            names = [value if isinstance(value, str) else f"{step_index}.{index}" for index, value in enumerate(inputs)]
            initializers += [
                onnx.numpy_helper.from_array(np.array(value), name)
                for value, name in zip(inputs, names, strict=True)
                if value is not name
            ]
            nodes.append(make_node(op_type, names, **{"outputs": [str(step_index)], **attributes}))
        graph_outputs = [onnx.ValueInfoProto(name=name) for name in outputs or [str(len(steps) - 1)]]
        graph = make_graph(nodes, "test", [make_tensor_value_info("x", data_type, shape)], graph_outputs, initializers)
        onnx.save(make_model(graph, opset_imports=[make_opsetid("", opset)], ir_version=10), "model.onnx")
        return load_onnx_model(Path("model.onnx"), ModelSettings())

    return build_from_steps


@pytest.fixture
def export_model():
    """Return a function that exports a module to model.onnx with the TorchScript exporter, and loads it."""

    def export_module(module, *example_inputs, dynamic_batch=True, input_names=("x",), **options):
        dynamic_axes = {name: {0: "batch"} for name in input_names} if dynamic_batch else None
        options |= {"input_names": list(input_names), "dynamic_axes": dynamic_axes}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(module.eval(), example_inputs, "model.onnx", dynamo=False, **options)
        return load_onnx_model(Path("model.onnx"), ModelSettings())

    return export_module


@pytest.fixture
def run_onnxruntime():
    """Return a function that computes all outputs of a file or a serialised model, given its inputs in order."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4

    def run_session(*inputs, source="model.onnx"):
        session = onnxruntime.InferenceSession(source, options)
        names = (value.name for value in session.get_inputs())
        return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))

    return run_session


@pytest.fixture(autouse=True)
def _seed_torch():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield
