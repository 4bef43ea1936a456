"""Execution of a `Graph` as PyTorch operations."""

import inspect
import itertools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.graph import Graph, Node
from doorjamb.models.formats.onnx.operators import (
    ARRAY_OPERATORS,
    MULTI_OUTPUT_OPERATORS,
    STATIC_PARAMETERS,
    TENSOR_OPERATORS,
    get_operators,
)
from doorjamb.models.formats.onnx.operators.values import Operator, Value, convert_to_array, convert_to_tensor
from doorjamb.models.formats.onnx.weights import find_weight_names

_CPU = torch.device("cpu")


@dataclass(frozen=True)
class _Step:
    node: Node
    is_static: list[bool]  # for each input: whether it is passed as a Python number or list
    depends_on_inputs: bool
    is_overridable: bool


class GraphInterpreter(nn.Module):
    """Runs a graph. Its weights are parameters; its other constants are buffers or arrays, and are never trained."""

    def __init__(self, graph: Graph) -> None:
        super().__init__()
        _check_operators(graph)
        self._opset, self._output_names = graph.opset, graph.outputs
        self.weight_names = find_weight_names(graph)
        self.weights = nn.ParameterList(torch.tensor(graph.constants[name]).float() for name in self.weight_names)
        self._float64_names = {name for name in self.weight_names if graph.constants[name].dtype == np.float64}
        self._arrays = {name: array for name, array in graph.constants.items() if name not in self.weight_names}
        self._buffer_names: dict[str, str] = {}
        self._steps = self._fold_constants(graph)
        self._register_constants()
        self._last_uses = {
            name: index
            for index, step in enumerate(self._steps)
            for name in (*step.node.inputs, *(name for name, _ in step.node.conditions))
        } | dict.fromkeys(graph.outputs, -1)

    def forward(self, inputs: dict[str, Tensor], overrides: Mapping[str, Operator] | None = None) -> list[Tensor]:
        """Return the graph's outputs.

        `overrides` replace the operators of the nodes that depend on `inputs` and whose static inputs are constants.
        """
        device = next((tensor.device for tensor in inputs.values()), _CPU)
        values: dict[str, Value] = self._arrays | inputs
        for name, weight in zip(self.weight_names, self.weights, strict=True):
            values[name] = weight.double() if name in self._float64_names else weight
        operators = get_operators(self._opset)
        data_operators = {**operators, **(overrides or {})}
        for index, step in enumerate(self._steps):
            node = step.node
            if all(bool(values[name]) == required_value for name, required_value in node.conditions):
                operator = (data_operators if step.is_overridable else operators)[node.op_type]
                values |= self._run_step(step, operator, values, device)
            for name in node.inputs:
                if self._last_uses[name] == index:
                    values.pop(name, None)
        return [convert_to_tensor(values[name], device) for name in self._output_names]

    def find_modified_constants(self) -> dict[str, Tensor]:
        """Return the buffers that differ from the file, such as reset batch-norm statistics, by their graph names."""
        buffers = {name: getattr(self, buffer_name).cpu() for name, buffer_name in self._buffer_names.items()}
        return {name: each for name, each in buffers.items() if not each.equal(convert_to_tensor(self._arrays[name]))}

    def _run_step(
        self, step: _Step, operator: Operator, values: dict[str, Value], device: torch.device
    ) -> dict[str, Value]:
        node = step.node
        arguments = [values.get(name) for name in node.inputs]  # None if omitted, or in the other branch of an If
        uses_arrays = node.op_type in ARRAY_OPERATORS and not any(
            isinstance(argument, Tensor) and not is_static
            for argument, is_static in zip(arguments, step.is_static, strict=True)
        )
        try:
            for index, (name, argument) in enumerate(zip(node.inputs, arguments, strict=True)):
                if argument is not None and step.is_static[index]:
                    arguments[index] = argument.tolist()
                elif isinstance(argument, np.ndarray) and not uses_arrays:
                    buffer_name = self._buffer_names.get(name)
                    arguments[index] = (
                        getattr(self, buffer_name) if buffer_name else convert_to_tensor(argument, device)
                    )
            results = (ARRAY_OPERATORS[node.op_type] if uses_arrays else operator)(*arguments, **node.attributes)
        except MemoryError, torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise InputError(f"{_describe_node(node)}: {error}") from error
        return {
            name: _move_to_device(result, device) if isinstance(result, Tensor) else convert_to_array(result)
            for name, result in zip(node.outputs, results if isinstance(results, tuple) else [results], strict=False)
            if name
        }

    def _fold_constants(self, graph: Graph) -> list[_Step]:
        """Add the results of the nodes that depend only on constants to the arrays, and return the other nodes."""
        operators, data_names = get_operators(graph.opset), graph.find_dependents(graph.inputs)
        defined_names, steps = {"", *graph.inputs, *graph.constants}, []
        for node in graph.nodes:
            if undefined_names := set(node.inputs) - defined_names:
                raise InputError(f"{_describe_node(node)} reads {min(undefined_names)!r}, which is not defined earlier")
            defined_names.update(node.outputs)
            operator = operators[node.op_type]
            node, is_static = _bind_arguments(node, operator)
            depends_on_inputs = not data_names.isdisjoint(node.outputs)
            has_constant_shapes = all(name in self._arrays for name in itertools.compress(node.inputs, is_static))
            step = _Step(node, is_static, depends_on_inputs, depends_on_inputs and has_constant_shapes)
            if node.conditions or not all(name in self._arrays for name in node.inputs if name):
                steps.append(step)
                continue
            for name, result in self._run_step(step, operator, self._arrays, _CPU).items():
                self._arrays[name] = result.numpy() if isinstance(result, Tensor) else result
        if undefined_names := set(graph.outputs) - defined_names:
            raise InputError(f"its output {min(undefined_names)!r} is not defined")
        return steps

    def _register_constants(self) -> None:
        """Keep the arrays that meet data as buffers too, so that they are not copied to the device on every call."""
        for step in self._steps:
            for name, is_static in zip(step.node.inputs, step.is_static, strict=True):
                array = None if is_static or name in self._buffer_names else self._arrays.get(name)
                # `Module.float` would round a float64 buffer.
                if step.depends_on_inputs and array is not None and array.dtype != np.float64:
                    self._buffer_names[name] = f"constant_{len(self._buffer_names)}"
                    self.register_buffer(self._buffer_names[name], convert_to_tensor(array))


def _check_operators(graph: Graph) -> None:
    op_types = sorted({node.op_type for node in graph.nodes} - TENSOR_OPERATORS.keys())
    if recurrent_types := [op_type for op_type in op_types if op_type in ("GRU", "LSTM", "RNN")]:
        raise InputError(f"it is a recurrent network ({', '.join(recurrent_types)}), which is not supported")
    if op_types:
        raise InputError(f"it uses the unsupported operators {', '.join(op_types)}")
    data_names = graph.find_dependents(graph.inputs)
    for node in graph.nodes:
        if node.op_type not in MULTI_OUTPUT_OPERATORS and any(node.outputs[1:]):
            raise InputError(f"only the first output of {node.op_type} is supported")
        if node.op_type == "If" and node.inputs[0] in data_names:
            raise InputError("it has an If whose condition depends on the input's values, which is not supported")


def _bind_arguments(node: Node, operator: Operator) -> tuple[Node, list[bool]]:
    """Check `node` against the signature of `operator`; return it without omitted trailing inputs, and `is_static`."""
    inputs = list(node.inputs)
    while inputs and not inputs[-1]:
        inputs.pop()
    signature = inspect.signature(operator)
    if unknown_names := node.attributes.keys() - signature.parameters.keys():
        raise InputError(f"{_describe_node(node)} has the unsupported attribute {min(unknown_names)!r}")
    try:
        signature.bind(*inputs, **node.attributes)
    except TypeError as error:
        raise InputError(f"{_describe_node(node)} is not supported with {len(inputs)} inputs: {error}") from error
    names = [name for name, value in signature.parameters.items() if value.kind == value.POSITIONAL_OR_KEYWORD]
    is_static = [index < len(names) and names[index] in STATIC_PARAMETERS for index in range(len(inputs))]
    return Node(node.op_type, inputs, node.outputs, node.attributes, node.conditions), is_static


def _move_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Move a tensor that an operator created from a shape. An unconditional `to` would be recorded in a trace."""
    return tensor if tensor.device == device else tensor.to(device)


def _describe_node(node: Node) -> str:
    return f"the {node.op_type} node that computes {max(node.outputs)!r}"
