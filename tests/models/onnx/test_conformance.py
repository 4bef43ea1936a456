"""The interpreter against onnxruntime, on the operator test cases that ship with `onnx`."""

import contextlib
import dataclasses
import warnings

import numpy as np
import pytest
import torch
from onnx.backend.test.case.node import collect_testcases

from doorjamb import InputError
from doorjamb.models.formats.onnx.interpreter import GraphInterpreter
from doorjamb.models.formats.onnx.operators import MULTI_OUTPUT_OPERATORS, TENSOR_OPERATORS
from doorjamb.models.formats.onnx.parsing import parse_graph

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INPUT_DTYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64")


@pytest.fixture(scope="module")
def node_cases():
    random_state = np.random.get_state()  # the cases seed the global generator
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    np.random.set_state(random_state)
    return [
        case
        for case in cases
        if all(isinstance(value, np.ndarray | np.generic) for values in case.data_sets[0] for value in values)
        and all(value.dtype.name in INPUT_DTYPES for value in case.data_sets[0][0])
    ]


def run_interpreter(case, use_constants):
    """Return the outputs, with the case's inputs as constants of the graph (arrays) or as its inputs (tensors)."""
    graph = parse_graph(case.model)
    has_only_first_output = len(graph.nodes) == 1 and graph.nodes[0].op_type not in MULTI_OUTPUT_OPERATORS
    graph = graph.extract_subgraph(graph.outputs[:1] if has_only_first_output else graph.outputs)
    names = (value.name for value in case.model.graph.input)
    arrays = dict(zip(names, map(np.array, case.data_sets[0][0]), strict=True))
    if use_constants:
        return GraphInterpreter(dataclasses.replace(graph, inputs={}, constants=graph.constants | arrays))({})
    return GraphInterpreter(graph)({name: torch.tensor(array) for name, array in arrays.items()})


def are_outputs_equal(actual_outputs, expected_outputs):
    return all(
        actual.shape == expected.shape
        and str(actual.dtype) == f"torch.{expected.dtype}".replace("bfloat16", "float32").replace("float16", "float32")
        and np.allclose(actual.numpy(force=True), expected.astype(float), rtol=1e-3, atol=1e-5, equal_nan=True)
        for actual, expected in zip(actual_outputs, expected_outputs, strict=False)
    )


@pytest.mark.parametrize("use_constants", [False, True])
def test_interpreter_matches_or_refuses_every_node_case(node_cases, run_onnxruntime, use_constants):
    mismatched_names, matched_op_types, match_count = [], set(), 0
    for case in node_cases:
        try:
            actual_outputs = run_interpreter(case, use_constants)
        except InputError:
            continue
        inputs, expected_outputs = case.data_sets[0]
        with contextlib.suppress(Exception):  # where onnxruntime lacks the opset or kernel, use the case's outputs
            expected_outputs = run_onnxruntime(*inputs, source=case.model.SerializeToString())
        if are_outputs_equal(actual_outputs, expected_outputs):
            matched_op_types.update(node.op_type for node in case.model.graph.node)
            match_count += 1
        else:
            mismatched_names.append(case.name)
    assert not mismatched_names
    assert TENSOR_OPERATORS.keys() <= matched_op_types
    assert match_count >= 1150
