"""Separation of a graph's weights from its constants. ONNX stores both alike, so their use has to tell."""

import re
from collections.abc import Iterator

import numpy as np

from doorjamb.models.formats.onnx.graph import Graph, Node

LINEAR_OPERATORS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_WEIGHT_INPUT_INDICES = {
    "BatchNormalization": (1, 2),
    "Conv": (1, 2),
    "ConvTranspose": (1, 2),
    "Einsum": (0, 1),
    "Gemm": (0, 1, 2),
    "GroupNormalization": (1, 2),
    "InstanceNormalization": (1, 2),
    "LayerNormalization": (1, 2),
    "MatMul": (0, 1),
    "PRelu": (1,),
    "RMSNormalization": (1,),
}
_PARAMETER_NAME = re.compile(r"(weight|bias|gamma|beta|lambda|embed|token|layer_scale)[^./]*$", re.IGNORECASE)


def find_weight_names(graph: Graph) -> list[str]:
    """Return the names of the constants that are trainable weights.

    A weight is a kernel or bias of a layer, or a tensor that is named like a parameter and used between linear layers
    (an embedding, a class token, a layer scale). A tensor that has any other use as well is not a weight.
    """
    data_names = graph.find_dependents(graph.inputs)
    data_nodes = [node for node in graph.nodes if not data_names.isdisjoint(node.outputs)]
    hidden_names: set[str] = set()  # the values that a linear layer depends on
    for node in reversed(data_nodes):
        if node.op_type in LINEAR_OPERATORS or not hidden_names.isdisjoint(node.outputs):
            hidden_names.update(filter(None, node.inputs))
    layer_dependents = graph.find_dependents(node.outputs[0] for node in data_nodes if node.op_type in LINEAR_OPERATORS)
    weight_names: set[str] = set()
    frozen_names: set[str] = set()
    for node in data_nodes:
        for index, name in enumerate(node.data_inputs):
            if name in data_names:
                continue
            is_layer_input = index in _WEIGHT_INPUT_INDICES.get(node.op_type, ())
            is_affine = _is_bias(node, graph, data_names) or _is_group_norm_affine(node, graph, data_names)
            is_hidden = node.outputs[0] in hidden_names and (
                node.op_type == "Gather"
                or (node.op_type in ("Add", "Concat", "Mul") and node.outputs[0] in layer_dependents)
            )
            for source in _find_sources(name, graph):
                if _PARAMETER_NAME.search(source):
                    is_weight = is_layer_input or is_affine or is_hidden
                else:  # a normalisation without parameters is exported with unnamed ones and zeros
                    is_filler = (
                        node.op_type.endswith("Normalization") and np.isin(graph.constants[source], (0, 1)).all()
                    )
                    is_weight = is_affine or (is_layer_input and not is_filler)
                (weight_names if is_weight else frozen_names).add(source)
    weight_names = (weight_names - frozen_names) & graph.tensor_sources.keys()
    # Most exporters store weights as initializers, and literals as Constant nodes. Paddle uses those for everything.
    weight_names = {name for name in weight_names if graph.tensor_sources[name] == "initializer"} or weight_names
    return [name for name in graph.constants if name in weight_names]


def _is_bias(node: Node, graph: Graph, data_names: set[str]) -> bool:
    """Return whether `node` adds to the output of a linear layer that has a kernel and no bias."""
    layers = [graph.producers[name] for name in node.inputs if name in data_names and name in graph.producers]
    return node.op_type == "Add" and any(
        layer.op_type in LINEAR_OPERATORS and len(layer.inputs) == 2 and not data_names.issuperset(layer.inputs)
        for layer in layers
    )


def _is_group_norm_affine(node: Node, graph: Graph, data_names: set[str]) -> bool:
    """Return whether `node` is the Mul or Add in PyTorch's export of GroupNorm before opset 21."""
    op_types = ["Add", "Mul", "Reshape", "InstanceNormalization"]
    for op_type in op_types[node.op_type == "Mul" : -1]:
        producers = [graph.producers[name] for name in node.inputs if name in data_names and name in graph.producers]
        if node.op_type != op_type or len(producers) != 1:
            return False
        node = producers[0]
    return node.op_type == op_types[-1]


def _find_sources(name: str, graph: Graph) -> Iterator[str]:
    """Yield the floating-point, non-scalar constants that the input-independent value `name` is derived from."""
    pending_names, visited_names = [name], set()
    while pending_names:
        if (name := pending_names.pop()) in visited_names:
            continue
        visited_names.add(name)
        if (array := graph.constants.get(name)) is not None:
            if array.dtype.kind == "f" and array.ndim:
                yield name
        elif node := graph.producers.get(name):
            pending_names += node.data_inputs if node.op_type in ("Add", "Concat", "Mul") else node.data_inputs[:1]
