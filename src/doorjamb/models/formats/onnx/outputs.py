"""Selection of the value that holds a graph's logits, Q-values or action means."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Literal

import numpy as np

from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.graph import Graph, Node
from doorjamb.models.formats.onnx.weights import LINEAR_OPERATORS

# In order of preference. The first three are ML-Agents' names, and the fourth is RLlib's.
_PREFERRED_NAMES = (
    "discrete_actions",
    "deterministic_continuous_actions",
    "continuous_actions",
    "action_dist_inputs",
    "logits",
)
_AUXILIARY_NAME = re.compile(r"(state_)?values?(_out|_estimate)?(:0)?|vf_preds|state_outs?(_\d+)?|recurrent_out")
_LAYOUT_OPERATORS = ("Cast", "Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")
_ACT_MODES: dict[str, Literal["greedy", "sample"]] = {"ArgMax": "greedy", "TopK": "greedy", "Multinomial": "sample"}


@dataclass(frozen=True)
class SelectedOutput:
    graph: Graph  # computes only that output
    act: Literal["greedy", "sample"] | None
    has_distribution: bool  # False for an ArgMax of values that may be Q-values
    notes: tuple[str, ...]


def select_output(graph: Graph) -> SelectedOutput:
    """Select an output and remove the choice of an action from its end."""
    name = _select_output_name(graph)
    notes = [f"Of the ONNX graph's outputs, {name!r} was used."] if name != graph.outputs[0] else []
    act, has_distribution = None, True
    if choice := _find_choice_node(name, graph):
        name, act = _find_logits(choice, graph), _ACT_MODES[choice.op_type]
        has_distribution = act == "sample" or name != choice.inputs[0]
    graph = graph.extract_subgraph([name])
    if noise_nodes := [node for node in graph.nodes if node.op_type in ("RandomNormal", "RandomNormalLike")]:
        graph, act = _replace_noise_with_mean(graph, noise_nodes), "greedy"
        notes.append("The ONNX graph adds Gaussian noise to its output; the noise was replaced with its mean.")
    return SelectedOutput(graph, act, has_distribution, tuple(notes))


def _select_output_name(graph: Graph) -> str:
    data_names = graph.find_dependents(graph.inputs)
    names = [name for name in graph.outputs if name in data_names] or graph.outputs
    if {"discrete_actions", "continuous_actions"}.issubset(names):
        raise InputError("it outputs both discrete_actions and continuous_actions; hybrid actions are not supported")
    if preferred_name := next((name for name in _PREFERRED_NAMES if name in names), None):
        return preferred_name
    first_name, *other_names = [name for name in names if not _AUXILIARY_NAME.fullmatch(name)] or names
    layer_outputs = _find_dependent_layer_outputs(graph, [first_name])
    if derived_names := graph.find_dependents(layer_outputs).intersection(other_names):
        raise InputError(
            f"its output is ambiguous: further layers compute {min(derived_names)!r} from the first, {first_name!r}. "
            "Export only the logits or action means, or name that output 'logits'"
        )
    return first_name


def _find_dependent_layer_outputs(graph: Graph, names: list[str]) -> list[str]:
    dependents = graph.find_dependents(names)
    layers = (node for node in graph.nodes if node.op_type in LINEAR_OPERATORS)
    return [node.outputs[0] for node in layers if not dependents.isdisjoint(node.inputs)]


def _find_choice_node(name: str, graph: Graph) -> Node | None:
    """Return the ArgMax, TopK or Multinomial over the last axis whose result `name` is, if there is one."""
    for node in reversed(graph.nodes):
        if name not in node.outputs:
            continue
        if node.op_type in _ACT_MODES:
            axis = node.attributes.get("axis", 0 if node.op_type == "ArgMax" else -1)
            return node if axis in (1, -1) and node.attributes.get("largest", 1) else None
        if node.op_type == "Concat" and len(node.inputs) > 1:
            if any(graph.producers.get(part, node).op_type in _ACT_MODES for part in node.inputs):
                raise InputError(f"it chooses {len(node.inputs)} discrete actions at once; only one is supported")
            break
        if node.op_type not in _LAYOUT_OPERATORS:
            break
        name = node.inputs[0]
    return None


def _find_logits(choice: Node, graph: Graph) -> str:
    """Return the input of `choice`, before any softmax: small probabilities round to zero."""
    name = choice.inputs[0]
    producer = graph.producers.get(name)
    if choice.op_type == "Multinomial":  # takes log-probabilities
        if not producer or producer.op_type != "Log":
            return name
        producer = graph.producers.get(producer.inputs[0])
        if producer and producer.op_type == "Reshape":  # from `torch.distributions.Categorical.sample`
            producer = graph.producers.get(producer.inputs[0])
    is_softmax = producer and producer.op_type == "Softmax" and producer.attributes.get("axis", -1) in (1, -1)
    return producer.inputs[0] if producer and is_softmax else name


def _replace_noise_with_mean(graph: Graph, noise_nodes: list[Node]) -> Graph:
    noise_names = [node.outputs[0] for node in noise_nodes]
    if _find_dependent_layer_outputs(graph, noise_names):
        raise InputError(f"it has {noise_nodes[0].op_type} before a linear layer; random layers are not supported")
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        if node.outputs[0] not in noise_names:
            nodes.append(node)
            continue
        shape_name = f"shape of {node.outputs[0]}"
        if node.inputs:
            nodes.append(Node("Shape", node.inputs, [shape_name], {}, node.conditions))
        else:
            constants[shape_name] = np.array(node.attributes["shape"], np.int64)
        mean = np.array(node.attributes.get("mean", 0), np.float32)
        nodes.append(Node("ConstantOfShape", [shape_name], node.outputs, {"value": mean}, node.conditions))
    return dataclasses.replace(graph, nodes=nodes, constants=constants)
