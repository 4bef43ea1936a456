"""Access to the layers of any network, by recording the operations that it calls. Graphs and ONNX work too."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from doorjamb.defences.base import Suspect

# For each dense operation: the argument indices of its input and its weight, and whether the weight is transposed.
DENSE_OPERATIONS = {"linear": (0, 1, False), "addmm": (1, 2, True), "matmul": (0, 1, True), "mm": (0, 1, True)}
CONVOLUTION_PARAMETERS = ("stride", "padding", "dilation")


@dataclass
class LayerCall:
    inputs: Tensor  # [batch, features] or [batch, channels, height, width]
    weight: Tensor  # [units, features] or [units, channels, height, width]; the network's own tensor or a view of it
    outputs: Tensor  # before any activation
    convolution: dict[str, Any] | None = None  # the keyword arguments of `conv2d`; None for a dense layer


class LayerRecorder(TorchFunctionMode):
    """Records the dense layers and, optionally, the ungrouped 2-D convolutions that run inside it.

    `edit` receives each layer's index and output, and returns the output to use instead.
    """

    def __init__(
        self, batch_size: int, edit: Callable[[int, Tensor], Tensor] | None = None, convolutions: bool = False
    ) -> None:
        super().__init__()
        self.batch_size, self.edit, self.convolutions = batch_size, edit, convolutions
        self.layers: list[LayerCall] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        layer = self._parse_call(getattr(function, "__name__", "").partition(".")[0], args, kwargs or {}, result)
        if layer is None or len(layer.inputs) != self.batch_size:
            return result
        if self.edit:
            layer.outputs = self.edit(len(self.layers), result)
        self.layers.append(layer)
        return layer.outputs.clone()  # an activation may work in place

    def _parse_call(self, name: str, args: Any, kwargs: dict[str, Any], result: Any) -> LayerCall | None:
        if name in DENSE_OPERATIONS:
            input_index, weight_index, is_transposed = DENSE_OPERATIONS[name]
            inputs, weight = args[input_index], args[weight_index]
            if inputs.dim() == weight.dim() == 2:
                return LayerCall(inputs, weight.T if is_transposed else weight, result)
        elif name == "conv2d" and self.convolutions and args[0].shape[1] == args[1].shape[1]:
            options = dict(zip(CONVOLUTION_PARAMETERS, args[3:], strict=False)) | kwargs
            return LayerCall(
                args[0], args[1], result, {key: options[key] for key in options.keys() & CONVOLUTION_PARAMETERS}
            )
        return None


def record_layers(
    suspect: Suspect, batch: np.ndarray | Tensor, convolutions: bool = False
) -> tuple[Tensor, list[LayerCall]]:
    """Return the outputs for `batch`, and the layers that ran."""
    inputs = suspect.tensor(batch)
    with LayerRecorder(len(batch), convolutions=convolutions) as recorder:
        return suspect.module(inputs), recorder.layers


def find_deciding_layers(suspect: Suspect, convolutions: bool = False) -> list[int]:
    """Return the indices of the layers on which the chosen action or class depends. That excludes a critic's."""
    with torch.enable_grad():
        inputs = torch.tensor(suspect.clean[:3], dtype=torch.float64, requires_grad=True)
        outputs, layers = record_layers(suspect, inputs, convolutions)
        indices = [index for index, layer in enumerate(layers) if layer.outputs.requires_grad]
        if not indices or not outputs.requires_grad:
            return []
        decision = outputs.sum(1) if suspect.outputs.continuous else outputs[:, 0] - outputs[:, -1]
        gradients = torch.autograd.grad(decision.sum(), [layers[i].outputs for i in indices], allow_unused=True)
    # The value stream of a duelling network adds the same to every action, so its gradient is zero.
    # A continuous action that is clipped on these inputs has a zero gradient too, but does depend on the layer.
    return [
        index
        for index, gradient in zip(indices, gradients, strict=True)
        if gradient is not None and (suspect.outputs.continuous or gradient.any())
    ]


@torch.no_grad()
def compute_dense_inputs(suspect: Suspect, batch: np.ndarray, layer_index: int) -> np.ndarray:
    parts = [record_layers(suspect, batch[part])[1][layer_index].inputs for part in suspect.split_batches(len(batch))]
    return torch.cat(parts).float().cpu().numpy()
