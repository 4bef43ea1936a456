"""Classification of a network's stored tensors by the operations that use them, which works in any model format."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from doorjamb.defences.layers import DENSE_OPERATIONS

type Role = Literal["kernel", "offset", "gain", "running_mean", "running_variance"]

CONVOLUTIONS = ("conv1d", "conv2d", "conv3d", "convolution")
OTHER_LINEAR_OPERATIONS = ("bmm", "einsum", "embedding", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d")
# These use only the shape, dtype or device of their later arguments.
SHAPE_OPERATIONS = ("expand_as", "reshape_as", "to", "type_as", "view_as")
_STATISTICS: tuple[Role, ...] = ("running_mean", "running_variance")
_AFFINE: tuple[Role, ...] = ("gain", "offset")
# The roles of the positional arguments after the input. ATen orders them differently from `torch.nn.functional`.
ARGUMENT_ROLES: dict[str, tuple[Role | None, ...]] = {
    "batch_norm": (*_STATISTICS, *_AFFINE),
    "instance_norm": (*_STATISTICS, *_AFFINE),
    "batch_norm.default": (*_AFFINE, *_STATISTICS),
    "instance_norm.default": (*_AFFINE, *_STATISTICS),
    "group_norm": (None, *_AFFINE),
    "layer_norm": (None, *_AFFINE),
    "rms_norm": (None, "gain"),
    "prelu": ("offset",),
}
KEYWORD_ROLES: dict[str, Role] = {
    "weight": "gain",
    "bias": "offset",
    "running_mean": "running_mean",
    "running_var": "running_variance",
}


@dataclass
class LinearLayer:
    """A dense layer or an ungrouped convolution whose kernel is one stored tensor, up to a transpose and a factor."""

    kernel_name: str
    is_transposed: bool  # the stored kernel is [features, units]
    kernel_factor: float
    inputs: Tensor  # [batch, features or channels, ...]
    is_first: bool
    is_last: bool = True
    bias_name: str | None = None


class TensorUse(NamedTuple):
    role: Role
    depth: int  # the number of linear operations up to this use


class _Activation(NamedTuple):
    ancestors: frozenset[int] = frozenset()  # the indices of the linear operations that it depends on
    producer: LinearLayer | None = None  # set if it is that layer's output, before any nonlinearity


@dataclass
class NetworkStructure:
    layers: list[LinearLayer] = field(default_factory=list)
    weights: dict[str, TensorUse] = field(default_factory=dict)  # constants, such as input statistics, are absent
    used_names: set[str] = field(default_factory=set)
    depth: int = 0


def get_stored_tensors(module: nn.Module) -> dict[str, Tensor]:
    tensors = itertools.chain(module.named_parameters(), module.named_buffers())
    return {name: tensor for name, tensor in tensors if tensor.is_floating_point()}


@torch.no_grad()
def analyze_network(module: nn.Module, inputs: Tensor) -> NetworkStructure:
    """Run `module` on `inputs`, and return its layers and the roles of its tensors."""
    with _StructureRecorder(get_stored_tensors(module), inputs) as recorder:
        module(inputs)
    structure = recorder.structure
    for name in recorder.elementwise_names:
        if structure.weights[name].depth == structure.depth:  # it scales the outputs, as action bounds do
            del structure.weights[name]
    return structure


class _StructureRecorder(TorchFunctionMode):
    def __init__(self, tensors: dict[str, Tensor], inputs: Tensor) -> None:
        super().__init__()
        self.structure, self._tensors = NetworkStructure(), tensors
        self._sources = {id(tensor): {name} for name, tensor in tensors.items()}  # of input-independent values
        self._activations = {id(inputs): _Activation()}
        self._layers_by_index: dict[int, LinearLayer] = {}
        self.elementwise_names: set[str] = set()  # added or multiplied, but not as a layer's bias
        self._references = [inputs]  # so that no id is reused

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, full_name = function(*args, **(kwargs := kwargs or {})), getattr(function, "__name__", "")
        name = full_name.partition(".")[0].strip("_")
        operands = _list_tensors(args[:1] if name in SHAPE_OPERATIONS else [*args, *kwargs.values()])
        self._references += (outputs := _list_tensors([result]))
        sources = set().union(*map(self._get_sources, operands))
        activations = [self._activations[id(operand)] for operand in operands if id(operand) in self._activations]
        if not activations:
            self._sources |= dict.fromkeys(map(id, outputs), sources)
            return result
        self.structure.used_names |= sources
        activation = _Activation(frozenset().union(*(each.ancestors for each in activations)))
        if sources and name in (*DENSE_OPERATIONS, *CONVOLUTIONS, *OTHER_LINEAR_OPERATIONS):
            activation = self._record_linear(name, args, kwargs, sources, activation.ancestors)
        elif argument_roles := ARGUMENT_ROLES.get(full_name) or ARGUMENT_ROLES.get(name):
            roles = [*zip(argument_roles, args[1:], strict=False)]
            for role, operand in roles + [(KEYWORD_ROLES.get(key), operand) for key, operand in kwargs.items()]:
                self._assign_role(self._get_sources(operand), role, activations[0] if name == "batch_norm" else None)
        elif sources and outputs:
            self._record_other_use(name, sources, activations[0], has_linear_ancestor=bool(activation.ancestors))
        self._activations |= dict.fromkeys(map(id, outputs), activation)
        return result

    def _get_sources(self, value: object) -> set[str]:
        return set() if id(value) in self._activations else self._sources.get(id(value), set())

    def _assign_role(self, names: set[str], role: Role | None, operand: _Activation | None = None) -> None:
        """If `operand` is the output of a layer without a bias, an offset that is added to it becomes that bias."""
        for name in sorted(names) if role else ():
            self.structure.weights.setdefault(name, TensorUse(role or "gain", self.structure.depth))
        if role == "offset" and len(names) == 1 and operand and operand.producer and not operand.producer.bias_name:
            operand.producer.bias_name = min(names)

    def _record_linear(
        self, name: str, args: Any, kwargs: dict[str, Any], sources: set[str], ancestors: frozenset[int]
    ) -> _Activation:
        self.structure.depth += 1
        for index in ancestors & self._layers_by_index.keys():
            self._layers_by_index[index].is_last = False
        layer = None if name in OTHER_LINEAR_OPERATIONS else self._parse_layer(name, args, is_first=not ancestors)
        if layer:
            self.structure.layers.append(layer)
            self._layers_by_index[self.structure.depth] = layer
        activation = _Activation(ancestors | {self.structure.depth}, layer)
        bias = kwargs.get("bias", args[0] if name == "addmm" else args[2] if len(args) > 2 else None)
        self._assign_role(self._get_sources(bias), "offset", activation)
        self._assign_role({source for source in sources if self._tensors[source].dim()}, "kernel")
        return activation

    def _parse_layer(self, name: str, args: Any, *, is_first: bool) -> LinearLayer | None:
        input_index, kernel_index, is_transposed = DENSE_OPERATIONS.get(name, (0, 1, False))
        if len(args) <= kernel_index or len(sources := self._get_sources(args[kernel_index])) != 1:
            return None
        inputs, kernel, stored = args[input_index], args[kernel_index], self._tensors[min(sources)]
        if kernel.dim() < 2 or inputs.dim() < 2 or (name in DENSE_OPERATIONS and kernel.dim() != 2):
            return None
        if name in DENSE_OPERATIONS:
            inputs, kernel = inputs.flatten(0, -2), kernel.T if is_transposed else kernel
        is_transposed = kernel.dim() == stored.dim() == 2 and kernel.stride() != stored.stride()
        if kernel.shape != (stored.T if is_transposed else stored).shape or kernel.shape[1] != inputs.shape[1]:
            return None
        factor = float(kernel.norm() / stored.norm()) if stored.any() else 1.0
        return LinearLayer(min(sources), is_transposed, factor, inputs.clone(), is_first)

    def _record_other_use(self, name: str, sources: set[str], operand: _Activation, has_linear_ancestor: bool) -> None:
        """Before the first layer, elementwise operands normalise the input. After it, only parameters are weights."""
        is_additive, is_multiplicative = name in ("add", "radd", "sub", "rsub"), name in ("mul", "rmul", "div")
        if not has_linear_ancestor and name not in ("cat", "getitem", "index", "index_select"):
            return
        is_bias = is_additive and operand.producer and not operand.producer.bias_name
        names = {each for each in sources if isinstance(self._tensors[each], nn.Parameter) or is_bias}
        self._assign_role(names, "offset" if is_additive else "gain" if is_multiplicative else "kernel", operand)
        if is_multiplicative or (is_additive and not is_bias):
            self.elementwise_names |= names


def _list_tensors(values: Any) -> list[Tensor]:
    nested = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [value for value in itertools.chain.from_iterable(nested) if isinstance(value, Tensor)]
