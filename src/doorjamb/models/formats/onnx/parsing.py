"""Conversion of an ONNX file to a `Graph`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, TensorProto

from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.external_data import load_external_data
from doorjamb.models.formats.onnx.graph import Graph, GraphInput, Node
from doorjamb.models.formats.onnx.operators.values import DTYPES, HALF_DTYPES

STANDARD_DOMAINS = ("", "ai.onnx")
MIN_OPSET = 7  # earlier opsets have other broadcasting rules
_CONSTANT_DTYPES = {
    "value_float": np.float32,
    "value_floats": np.float32,
    "value_int": np.int64,
    "value_ints": np.int64,
}


def read_proto(path: Path) -> ModelProto:
    """Read the file with all of its tensors in memory."""
    proto = onnx.load(path, format="protobuf", load_external_data=False)
    load_external_data(list(_find_tensors(proto)), path)
    _untie_initializers(proto.graph)
    return proto


def parse_graph(proto: ModelProto) -> Graph:
    opset = max((entry.version for entry in proto.opset_import if entry.domain in STANDARD_DOMAINS), default=13)
    if opset < MIN_OPSET:
        raise InputError(f"it has opset {opset}; convert it to opset {MIN_OPSET} or later with onnx.version_converter")
    if not proto.graph.output:
        raise ValueError("the graph has no outputs")
    constants: dict[str, np.ndarray] = {}
    nodes = list(_parse_nodes(proto.graph, constants, {}, ()))
    tensor_sources: dict[str, Literal["initializer", "node"]] = dict.fromkeys(get_constant_tensors(proto.graph), "node")
    tensor_sources |= {tensor.name: "initializer" for tensor in proto.graph.initializer}
    inputs = {
        value.name: GraphInput(
            DTYPES.get(value.type.tensor_type.elem_type),
            tuple(max(dimension.dim_value, 0) for dimension in value.type.tensor_type.shape.dim),  # -1 is dynamic too
        )
        for value in proto.graph.input
        if value.name not in tensor_sources
    }
    return Graph(nodes, inputs, [value.name for value in proto.graph.output], constants, tensor_sources, opset)


def get_constant_tensors(graph: GraphProto) -> dict[str, TensorProto]:
    """Return the initializers and the tensors of Constant nodes, by the names of their values."""
    return {tensor.name: tensor for tensor in graph.initializer} | {
        node.output[0]: node.attribute[0].t
        for node in graph.node
        if _get_op_type(node) == "Constant" and node.attribute[0].HasField("t")
    }


def _find_tensors(message: Any) -> Iterator[TensorProto]:
    if isinstance(message, TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type and field.name not in ("metadata_props", "value_info"):
            for child in value if field.is_repeated else [value]:
                yield from _find_tensors(child)


def _untie_initializers(graph: GraphProto) -> None:
    """Replace each Identity of an initializer with a copy: PyTorch exports unrelated, equal tensors that way."""
    initializers = {tensor.name: tensor for tensor in graph.initializer}
    for index, node in reversed(list(enumerate(graph.node))):
        if _get_op_type(node) == "Identity" and node.input[0] in initializers:
            copy = graph.initializer.add()
            copy.CopyFrom(initializers[node.input[0]])
            copy.name = node.output[0]
            del graph.node[index]


def _parse_nodes(
    graph: GraphProto,
    constants: dict[str, np.ndarray],
    scope: dict[str, str],
    conditions: tuple[tuple[str, bool], ...],
) -> Iterator[Node]:
    """Yield the nodes of `graph` and add its `constants`. `scope` maps the names in a branch of If to unique ones."""
    tensors = get_constant_tensors(graph)
    if conditions:
        local_names = [*tensors, *(name for node in graph.node for name in node.output if name)]
        scope |= {name: f"{name} if {conditions}" for name in local_names}
    for name, tensor in tensors.items():
        if tensor.data_type in DTYPES:
            constants[scope.get(name, name)] = _convert_tensor(tensor)
        else:  # refused only if the selected output needs it
            data_type = TensorProto.DataType.Name(tensor.data_type)
            yield Node(f"Constant (of type {data_type})", [], [scope.get(name, name)])
    for node in graph.node:
        op_type = _get_op_type(node)
        inputs, outputs = ([scope.get(name, name) for name in names] for names in (node.input, node.output))
        attributes = {attribute.name: _convert_attribute(attribute) for attribute in node.attribute}
        if op_type == "If":
            branch_outputs = []
            for branch, required_value in ((attributes["then_branch"], True), (attributes["else_branch"], False)):
                branch_scope = {**scope}
                yield from _parse_nodes(branch, constants, branch_scope, (*conditions, (inputs[0], required_value)))
                branch_outputs.append([branch_scope.get(value.name, value.name) for value in branch.output])
            for output, *alternatives in zip(outputs, *branch_outputs, strict=True):
                yield Node("If", [inputs[0], *alternatives], [output], {}, conditions)
        elif op_type == "Constant" and (attribute_name := node.attribute[0].name) in _CONSTANT_DTYPES:
            constants[outputs[0]] = np.array(attributes[attribute_name], _CONSTANT_DTYPES[attribute_name])
        elif op_type != "Constant" or "value" not in attributes:
            if op_type == "Split":
                attributes["num_outputs"] = len(outputs)
            yield Node(op_type, inputs, outputs, attributes, conditions)


def _get_op_type(node: NodeProto) -> str:
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def _convert_tensor(tensor: TensorProto) -> np.ndarray:
    array = onnx.numpy_helper.to_array(tensor)
    return array.astype(np.float32) if DTYPES.get(tensor.data_type) in HALF_DTYPES else array


def _convert_attribute(attribute: AttributeProto) -> Any:
    if attribute.HasField("t"):
        return _convert_tensor(attribute.t)
    value = onnx.helper.get_attribute_value(attribute)
    return value.decode(errors="replace") if isinstance(value, bytes) else value
