"""Selection of a graph's observation or image input, and what the graph reveals about its format."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.graph import Graph, GraphInput, Node
from doorjamb.models.formats.onnx.operators.values import DTYPES

TO_CHANNELS_FIRST, TO_CHANNELS_LAST = (0, 3, 1, 2), (0, 2, 3, 1)
_CHANNEL_COUNTS = (1, 3, 4)
_ACTION_MASK_NAME = re.compile(r"action_masks?(:0)?")
_STATE_NAME = re.compile(r"state_in|recurrent_in|memor(y|ies)|hidden")
_LAYOUT_OPERATORS = ("Concat", "Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


@dataclass(frozen=True)
class SelectedInput:
    name: str
    dtype: torch.dtype  # to cast inputs to
    fixed_batch_size: int  # 0 if dynamic
    shape: tuple[int, ...]  # without the batch axis; 0 stands for a dynamic size
    is_channels_last: bool
    takes_byte_range: bool  # whether pixel values are in 0..255
    action_masks: dict[str, GraphInput]


def select_input(graph: Graph) -> SelectedInput:
    """Describe the only input that is not an action mask. `graph` must not have unused inputs."""
    action_masks = {name: value for name, value in graph.inputs.items() if _ACTION_MASK_NAME.fullmatch(name)}
    names = [name for name in graph.inputs if name not in action_masks]
    if len(names) > 1 and (state_names := [name for name in names if _STATE_NAME.search(name)]):
        raise InputError(f"it is a recurrent network (input {state_names[0]!r}), which is not supported")
    if len(names) != 1:
        raise InputError(f"its output depends on {len(names)} inputs, {names}; expected one observation or image")
    name, graph_input = names[0], graph.inputs[names[0]]
    if graph_input.dtype is None:
        raise InputError(f"its input {name!r} has an unsupported data type; expected a float, integer or bool tensor")
    if not all(mask.dtype and mask.shape and all(mask.shape[1:]) for mask in action_masks.values()):
        raise InputError(f"its inputs {list(action_masks)} must declare their data type and the number of actions")
    chain = list(_follow_input(name, graph))
    fixed_batch_size, *shape = graph_input.shape or (0,)
    return SelectedInput(
        name,
        _select_dtype(graph_input.dtype, chain),
        fixed_batch_size,
        tuple(shape),
        _is_channels_last(shape, chain),
        not graph_input.dtype.is_floating_point or _rescales_bytes(chain, graph),
        action_masks,
    )


def _follow_input(name: str, graph: Graph) -> Iterator[Node]:
    """Yield the nodes that the input passes through, until the first layer or branch."""
    for _ in range(32):
        if len(consumers := graph.find_consumers(name)) != 1:
            return
        yield (node := consumers[0])
        if node.op_type not in (*_LAYOUT_OPERATORS, "Add", "Cast", "Div", "Mul", "Sub"):
            return
        name = node.outputs[0]


def _select_dtype(declared_dtype: torch.dtype, chain: list[Node]) -> torch.dtype:
    """Keep floats where the graph starts by casting to floats, because integers have no gradient."""
    first_node = next((node for node in chain if node.op_type not in _LAYOUT_OPERATORS), None)
    dtype = declared_dtype
    if first_node and first_node.op_type == "Cast" and dtype != torch.bool and not dtype.is_floating_point:
        target_dtype = DTYPES.get(first_node.attributes["to"], dtype)
        dtype = target_dtype if target_dtype.is_floating_point else dtype
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point else dtype


def _is_channels_last(shape: list[int], chain: list[Node]) -> bool:
    if len(shape) != 3:
        return False
    layout_nodes = [node for node in chain if node.op_type in ("Conv", "Flatten", "Reshape", "Transpose")]
    if layout_nodes and layout_nodes[-1].op_type == "Conv":
        permutations = [tuple(node.attributes.get("perm", ())) for node in layout_nodes[:-1]]
        if permutations in ([], [TO_CHANNELS_FIRST]):
            return bool(permutations)
    return shape[0] != 3 if shape[2] == 3 else shape[2] in _CHANNEL_COUNTS and shape[0] not in _CHANNEL_COUNTS


def _rescales_bytes(chain: list[Node], graph: Graph) -> bool:
    """Return whether the first arithmetic is a standard preprocessing step for pixel values in 0..255."""
    node = next((node for node in chain if node.op_type not in (*_LAYOUT_OPERATORS, "Cast")), None)
    constant = next((graph.constants[name] for name in node.inputs if name in graph.constants), None) if node else None
    if node is None or constant is None or not 1 <= constant.size <= 3:
        return False
    match node.op_type:
        case "Div":
            return any(np.allclose(constant, divisor, rtol=0.01) for divisor in (255, 127.5))
        case "Mul":
            return any(np.allclose(constant, 1 / divisor, rtol=0.01) for divisor in (255, 127.5))
        case "Sub" | "Add":  # mean pixel values
            means = constant if node.op_type == "Sub" else -constant
            return bool(((means > 64) & (means < 192)).all())
    return False
