"""Operator behaviour that the cases in test_conformance.py do not cover."""

import numpy as np
import onnx
import pytest
import torch
from onnx.helper import make_graph, make_node
from torch import nn

from doorjamb import InputError
from doorjamb.models.graph import trace_module

INPUTS = np.random.default_rng(0).normal(0, 3, (2, 3, 5, 6)).astype(np.float32)
KERNEL = INPUTS[:, :, :3, :4] / 9
CHANNEL_VALUES = INPUTS[0, :, 0, 0]


def assert_outputs_close(module, expected, inputs=INPUTS):
    actual = module(torch.as_tensor(inputs))
    torch.testing.assert_close(actual, torch.as_tensor(expected), atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize(
    "steps",
    [
        [("Conv", ["x", KERNEL], {"auto_pad": "SAME_UPPER", "strides": [3, 3]})],
        [("Conv", ["x", KERNEL], {"auto_pad": "SAME_LOWER"})],
        [("Conv", ["x", KERNEL], {"pads": [1, 2, 1, 2], "dilations": [1, 2]})],
        [("ConvTranspose", ["x", KERNEL.swapaxes(0, 1)], {"pads": [1, 0, 2, 1], "strides": [2, 2]})],
        [("MaxPool", ["x"], {"auto_pad": "SAME_UPPER", "kernel_shape": [3, 3], "strides": [2, 2]})],
        [("AveragePool", ["x"], {"auto_pad": "SAME_UPPER", "kernel_shape": [3, 3], "strides": [2, 2]})],
        [("AveragePool", ["x"], {"kernel_shape": [2, 2], "pads": [0, 1, 1, 0], "count_include_pad": 1})],
        [("Pad", ["x", [0, 0, 1, 2, 0, 1, 3, 0], np.float32(7)], {})],
        [("Pad", ["x", [1, 2], "", [-2]], {"mode": "reflect"})],
        [("Pad", ["x", [0, 1, 2, 0, 0, 2, 1, 0]], {"mode": "edge"})],
        [("Slice", ["x", [-1, 4], [-(2**63), 0], [1, 3], [-1, -2]], {})],
        [("Split", ["x"], {"axis": 2, "num_outputs": 2, "outputs": ["a", "0"]})],
        [("Split", ["x", [1, 5]], {"axis": -1, "outputs": ["a", "0"]})],
        [("ReduceSum", ["x"], {"noop_with_empty_axes": 1})],
        [("ReduceL2", ["x", [1]], {}), ("ReduceMin", ["0", [2]], {}), ("ReduceLogSumExp", ["1", [3]], {"keepdims": 0})],
        [("Cast", ["x"], {"to": 9}), ("Cast", ["0"], {"to": 1})],
        [("Cast", ["x"], {"to": 7}), ("Max", ["0", 0], {}), ("Div", ["1", 2], {})],
        [("Mod", ["x", np.float32(2)], {"fmod": 1}), ("Clip", ["0"], {})],
        [("Selu", ["x"], {}), ("Mish", ["x"], {}), ("PRelu", ["x", INPUTS[0, 0, 0]], {}), ("Sum", ["0", "1", "2"], {})],
        [("Greater", ["x", np.float32(1)], {}), ("Not", ["0"], {}), ("Where", ["1", "x", np.float32(9)], {})],
        [("GroupNormalization", ["x", CHANNEL_VALUES[:1], CHANNEL_VALUES[1:2]], {"num_groups": 1})],
        [("InstanceNormalization", ["x", CHANNEL_VALUES, -CHANNEL_VALUES], {})],
        [("LRN", ["x"], {"size": 3, "alpha": 0.5})],
        [("Gather", ["x", [[-1, 0]]], {"axis": 2}), ("Tile", ["0", [1, 2, 1, 1, 1]], {})],
        [("TopK", ["x", [2]], {"axis": 2, "outputs": ["0", "indices"]})],
        [("Resize", ["x", "", np.float32([1, 1, 1.7, 0.6])], {})],
        [("Resize", ["x", "", "", [3, 11]], {"mode": "cubic", "axes": [2, 3]})],
        [("Resize", ["x", "", "", [2, 3]], {"mode": "linear", "axes": [2, 3], "antialias": 1})],
        [("Attention", ["x", "x", "x", INPUTS[0, 0, :, :5] > 0], {"softcap": 2.0})],
        [("RMSNormalization", ["x", INPUTS[0, 0]], {"axis": 2}), ("Attention", ["0", "0", "x"], {"is_causal": 1})],
    ],
    ids=lambda steps: "-".join(op_type for op_type, *_ in steps),
)
def test_operators_match_onnxruntime_and_can_be_traced(build_model, run_onnxruntime, steps):
    module = build_model(*steps, opset=23 if steps[-1][0] == "Attention" else 18).module
    (expected,) = run_onnxruntime(INPUTS)
    assert_outputs_close(module, expected)
    assert_outputs_close(trace_module(module, INPUTS.shape[1:], "model.onnx"), expected)


@pytest.mark.parametrize(
    ("step", "opset"),
    [
        (("Softmax", ["x"], {}), 11),
        (("LogSoftmax", ["x"], {}), 11),
        (("Clip", ["x"], {"min": -1.0}), 9),
        (("Pad", ["x"], {"pads": [0, 0, 1, 0, 0, 0, 0, 2], "value": 3.0}), 9),
        (("Slice", ["x"], {"starts": [1], "ends": [3], "axes": [2]}), 9),
        (("Upsample", ["x", np.float32([1, 1, 2, 1.5])], {"mode": "linear"}), 9),
        (("Resize", ["x", np.float32([1, 1, 2, 1.5])], {}), 10),
        (("ReduceMean", ["x"], {"axes": [2]}), 11),
        (("Unsqueeze", ["x"], {"axes": [-1, 1]}), 11),
    ],
)
def test_operators_of_earlier_opsets_match_onnxruntime(build_model, run_onnxruntime, step, opset):
    assert_outputs_close(build_model(step, opset=opset).module, run_onnxruntime(INPUTS)[0])


@pytest.mark.parametrize(("op_type", "pool_class"), [("MaxPool", nn.MaxPool2d), ("AveragePool", nn.AvgPool2d)])
@pytest.mark.parametrize("size", [2, 3])
def test_pooling_drops_windows_that_start_in_padding(build_model, op_type, pool_class, size):
    attributes = {"kernel_shape": [size] * 2, "strides": [2, 2], "pads": [1] * 4, "ceil_mode": 1}
    attributes |= {"count_include_pad": 1} if op_type == "AveragePool" else {}
    expected = pool_class(size, 2, 1, ceil_mode=True)(torch.tensor(INPUTS))
    assert_outputs_close(build_model((op_type, ["x"], attributes)).module, expected)


@pytest.mark.parametrize(("factor", "expected"), [(3, 7), (-3, -7)])
def test_integer_division_truncates_toward_zero(build_model, factor, expected):
    steps = ("Shape", ["x"], {}), ("Gather", ["0", 2], {}), ("Mul", ["1", factor], {}), ("Div", ["2", 2], {})
    assert_outputs_close(build_model(*steps, ("Cast", ["3"], {"to": 1})).module, expected)


def build_branch(*nodes):
    return make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])


@pytest.mark.parametrize("width", [1, 6])
def test_if_runs_only_the_branch_that_a_shape_selects(build_model, run_onnxruntime, width):
    branches = {
        "then_branch": build_branch(
            make_node("Constant", [], ["axes"], value_ints=[3]), make_node("Squeeze", ["x", "axes"], ["y"])
        ),
        "else_branch": build_branch(make_node("Neg", ["x"], ["y"])),
    }
    steps = ("Shape", ["x"], {"start": 3}), ("Equal", ["0", [1]], {}), ("If", ["1"], branches)
    module, inputs = build_model(*steps, shape=(-1, 3, 5, -1)).module, INPUTS[..., :width]
    (expected,) = run_onnxruntime(inputs)
    assert_outputs_close(module, expected, inputs)
    assert_outputs_close(trace_module(module, inputs.shape[1:], "model.onnx"), expected, inputs)


IDENTITY_BRANCHES = dict.fromkeys(("then_branch", "else_branch"), build_branch(make_node("Identity", ["x"], ["y"])))


@pytest.mark.parametrize(
    ("step", "opset", "message"),
    [
        (("Relu", ["x"], {"domain": "custom"}), 18, "operators custom.Relu"),
        (("Relu", ["x"], {}), 6, "opset 6"),
        (("Relu", ["x"], {"slope": 2.0}), 18, "unsupported attribute 'slope'"),
        (("Conv", ["x", KERNEL], {"padding": 1}), 18, "unsupported attribute 'padding'"),
        (("Relu", ["missing"], {}), 18, "reads 'missing'"),
        (("Add", ["x", np.uint32(1)], {}), 18, "UINT32"),
        (("MaxPool", ["x"], {"kernel_shape": [2, 2], "outputs": ["a", "0"]}), 18, "only the first output of MaxPool"),
        (("AveragePool", ["x"], {"kernel_shape": [2, 2], "dilations": [2, 2]}), 19, r"dilations=\[2, 2\]"),
        (("Dropout", ["x", np.float32(0.5), True], {}), 18, r"call eval\(\)"),
        (("If", ["x"], IDENTITY_BRANCHES), 18, "depends on the input's values"),
        (("LSTM", ["x", KERNEL, KERNEL], {}), 18, "recurrent"),
    ],
)
def test_unsupported_node_is_refused_with_cause(build_model, step, opset, message):
    with pytest.raises(InputError, match=message):
        build_model(step, opset=opset).module(torch.tensor(INPUTS))
