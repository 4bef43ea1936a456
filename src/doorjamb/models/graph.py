"""Serialization of a module as a list of ATen operations from an allowlist, so that loading it runs no code."""

import operator
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from doorjamb.exceptions import InputError

# Allowed in addition to all pointwise operations. None reads a file, runs code or accesses unchecked memory.
_ALLOWED_OPERATIONS = frozenset(
    """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_max_pool2d addmm alias amax amin avg_pool1d avg_pool2d batch_norm
    bmm cat chunk contiguous conv1d conv2d conv_transpose2d convolution detach detach_ dropout dropout_ einsum elu elu_
    expand expand_as feature_dropout flatten flip gelu glu group_norm hardsigmoid hardsigmoid_ hardswish hardswish_
    hardtanh hardtanh_ index_select instance_norm layer_norm leaky_relu leaky_relu_ lift_fresh_copy linalg_vector_norm
    linear log_sigmoid log_softmax matmul max max_pool1d max_pool2d mean min mish mm movedim narrow numpy_T ones_like
    pad permute pixel_shuffle prelu relu6 relu6_ repeat reshape rms_norm scaled_dot_product_attention select selu silu
    silu_ slice softmax softplus split split_with_sizes squeeze stack std sum sym_size t to _to_copy transpose type_as
    unbind unflatten unsqueeze upsample_bilinear2d upsample_nearest2d var reshape_as zeros_like
    all any arange argmax argmin avg_pool3d clone constant_pad_nd conv3d conv_transpose1d cumsum embedding expand_copy
    full full_like gather index index_put logsumexp max_pool3d new_ones new_zeros one_hot ones prod repeat_interleave
    roll scalar_tensor scatter slice_scatter topk tril triu unfold upsample_bicubic2d zeros
    add_ sub_ mul_ div_ copy_ fill_ floor_divide conv_transpose3d masked_fill sort _softmax
    """.split()  # noqa: SIM905
)
_PYTHON_OPERATIONS: dict[str, Callable[..., Any]] = {
    "getitem": operator.getitem,
    "mul": operator.mul,
    "add": operator.add,
    "sub": operator.sub,
    "neg": operator.neg,
    "mod": operator.mod,
    "floordiv": operator.floordiv,
}
_REPLACEMENTS = {"view": "reshape", "view_as": "reshape_as"}  # view rejects channels-last tensors
_ASSERTION_NAMES = ("_assert", "sym_constrain")  # runtime assertions that export inserts

Program = dict[str, Any]


class SerializedGraph(nn.Module):
    """Runs a program on a copy of its input.

    The program's keys are `steps` (a list of `[name, operation, args, kwargs]`), `input`, `output`, `parameters` (the
    names of the trainable tensors) and, optionally, `input_dtype`.
    """

    def __init__(self, program: Program, tensors: dict[str, Tensor]) -> None:
        super().__init__()
        self.program, self._tensor_names = program, list(tensors)
        self.source_names: dict[str, str] = {}  # each tensor's name in the module that was traced; not stored
        for name, tensor in tensors.items():
            if name in program["parameters"]:
                self.register_parameter(name, nn.Parameter(tensor))
            else:
                self.register_buffer(name, tensor)
        self._operations = [_resolve_operation(step[1]) for step in program["steps"]]
        self._input_dtype = _CONSTANTS[program.get("input_dtype", "torch.float32")]

    def forward(self, inputs: Tensor) -> Tensor:
        inputs = inputs.to(self._input_dtype, copy=True)
        values = {name: getattr(self, name) for name in self._tensor_names} | {self.program["input"]: inputs}
        for operation, (name, _, args, kwargs) in zip(self._operations, self.program["steps"], strict=True):
            keywords = {key: _decode_argument(item, values, inputs.device) for key, item in kwargs.items()}
            values[name] = operation(*_decode_argument(args, values, inputs.device), **keywords)
        return values[self.program["output"]]

    def find_used_tensors(self) -> set[str]:
        arguments = [item for _, _, args, kwargs in self.program["steps"] for item in (*args, *kwargs.values())]
        return {item.get("value", "") for item in arguments if isinstance(item, dict)} & set(self._tensor_names)


def _decode_argument(item: Any, values: dict[str, Any], device: torch.device) -> Any:
    """Resolve a stored argument. As a recursive closure, it would keep all activations in a reference cycle."""
    if isinstance(item, list):
        return [_decode_argument(each, values, device) for each in item]
    if not isinstance(item, dict):
        return item
    if "value" in item:
        return values[item["value"]]
    return device if "device" in item else _CONSTANTS[item["constant"]]


_CONSTANTS = {
    str(item): item for item in vars(torch).values() if type(item) in (torch.dtype, torch.memory_format, torch.layout)
}


def _apply_to_sizes(operation: Callable[..., Any], *sizes: Any) -> Any:
    """Apply a Python operator to bounded numbers only, because integers and sequences can grow without limit."""
    if not all(isinstance(each, torch.SymInt) or abs(each) < 2**62 for each in sizes):
        raise ValueError("a size is out of range")
    return operation(*sizes)


def _resolve_operation(name: str) -> Callable[..., Any]:
    if name in _PYTHON_OPERATIONS:
        return operator.getitem if name == "getitem" else partial(_apply_to_sizes, _PYTHON_OPERATIONS[name])
    _, base, overload = name.split(".")
    base = _REPLACEMENTS.get(base, base)
    operation = getattr(getattr(torch.ops.aten, base), overload)
    if base not in _ALLOWED_OPERATIONS and torch.Tag.pointwise not in operation.tags:
        raise ValueError(f"{base} is not a standard layer")
    return operation


def unfreeze_if_fully_frozen(module: nn.Module) -> None:
    """Unfreeze the parameters of a module frozen for inference. If only some are frozen, they are constants."""
    if not any(parameter.requires_grad for parameter in module.parameters()):
        for parameter in module.parameters():
            parameter.requires_grad_(parameter.is_floating_point())


def trace_module(
    module: nn.Module, shape: tuple[int, ...], name: str, input_dtype: torch.dtype = torch.float32
) -> SerializedGraph:
    """Trace `module`, which is in evaluation mode, for batches of any size. Its constants become buffers."""
    unfreeze_if_fully_frozen(module)
    example = torch.rand(3, *shape, generator=torch.Generator().manual_seed(0), dtype=input_dtype)
    try:
        exported = _export_module(module, example[:2].clone())
        stored, signature = exported.state_dict | exported.constants, exported.graph_signature
        tensors = {spec.arg.name: stored[spec.target].detach().clone() for spec in signature.input_specs if spec.target}
        steps = [
            [
                node.name,
                _encode_operation(node.target),
                _encode_argument(node.args),
                {key: _encode_argument(item) for key, item in node.kwargs.items()},
            ]
            for node in exported.graph.nodes
            if node.op == "call_function" and not any(word in str(node.target) for word in _ASSERTION_NAMES)
        ]
        program = {
            "steps": steps,
            "parameters": [
                key for key, target in signature.inputs_to_parameters.items() if stored[target].requires_grad
            ],
            "input": signature.user_inputs[0],
            "input_dtype": str(input_dtype),
            "output": signature.user_outputs[0],
        }
        graph = SerializedGraph(program, tensors)
        graph.source_names = {spec.arg.name: spec.target for spec in signature.input_specs if spec.target}
        with torch.no_grad():
            torch.testing.assert_close(graph(example), module(example.clone()), rtol=1e-3, atol=1e-3)
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name} cannot be stored without its source code: {reason}") from error
    return graph


def _export_module(module: nn.Module, example: Tensor) -> torch.export.ExportedProgram:
    export = partial(torch.export.export, module, (example,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    with warnings.catch_warnings(action="ignore"):
        try:
            return export()
        except Exception as error:
            if "specialized it to be a constant" not in str(error):
                raise
        return export(strict=True)  # only this slower mode keeps `len(batch)` symbolic


def _encode_operation(target: Any) -> str:
    return target.__name__ if target in _PYTHON_OPERATIONS.values() else str(target)


def _encode_argument(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_encode_argument(each) for each in item]
    if isinstance(item, torch.fx.Node):
        return {"value": item.name}
    if isinstance(item, torch.device):
        return {"device": None}
    return item if item is None or isinstance(item, int | float | str) else {"constant": str(item)}
