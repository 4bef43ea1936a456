"""A copy of a network with new weights, and an optimizer whose steps do not depend on the units of its inputs."""

import copy
import re
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from doorjamb.defences.base import Suspect
from doorjamb.defences.repair.tensor_roles import LinearLayer, NetworkStructure, analyze_network, get_stored_tensors
from doorjamb.exceptions import InputError
from doorjamb.models.initialization import reset_tensor
from doorjamb.training.optimizers import Adam

# The standard deviations of the layers' initial outputs.
HIDDEN_STD, OUTPUT_STD = 0.5, 0.1
ELEMENTWISE_STEP_SCALE = 0.2
MIN_RELATIVE_STD = 1e-4  # of a feature's magnitude; a feature that varies less is constant


class StudentNetwork:
    """The architecture of `suspect.module`, initialised anew except for the first `kept_fraction` of its layers.

    Each layer is initialised, and takes Adam steps, as if its inputs were standardised. One learning rate therefore
    suits raw and normalised observations, and a frame's static background does not dominate the gradient.
    """

    def __init__(self, suspect: Suspect, kept_fraction: float = 0.0) -> None:
        self._suspect, self.module = suspect, copy.deepcopy(suspect.module).requires_grad_(False)
        self._tensors = get_stored_tensors(self.module)
        structure = analyze_network(self.module, suspect.tensor(suspect.clean[:2]))
        if not structure.weights:
            raise InputError("repair.method: rebuild needs a network with weights; use guard or subspace.")
        kept_depth = int(kept_fraction * structure.depth)
        self._reset_names = {name for name, use in structure.weights.items() if use.depth > kept_depth}
        self._reset_tensors(structure)
        self._step_scales: dict[str, Tensor] = {
            name: self._tensors[name].std(correction=0) if role == "kernel" else torch.tensor(ELEMENTWISE_STEP_SCALE)
            for name, (role, _) in structure.weights.items()
            if not role.startswith("running")
        }
        self._centred_layers: dict[str, tuple[LinearLayer, Tensor]] = {}
        self._output_scale = 1.0
        self._initialize_layers(self._sample_initial_inputs())
        self._adam, self._adam_states = Adam(), dict[str, dict[str, Tensor]]()
        for name in self._step_scales:
            self._adam_states[name] = self._adam.initialize_state(self._tensors[name].float().contiguous())
            self._tensors[name].requires_grad_()

    def _sample_initial_inputs(self) -> np.ndarray:
        suspect = self._suspect
        part = slice(64) if suspect.inputs.is_image else suspect.split_batches(1)[0]
        clean = suspect.clean[part]
        return clean if suspect.wandering is None else np.concatenate([clean, suspect.wandering[::4][part]])

    def _reset_tensors(self, structure: NetworkStructure) -> None:
        for name, tensor in self._tensors.items():
            if name in self._reset_names:
                role = structure.weights[name].role
                if role == "kernel":
                    nn.init.normal_(tensor, std=tensor[0].numel() ** -0.5 if tensor.dim() > 1 else OUTPUT_STD)
                else:
                    tensor.fill_(role in ("gain", "running_variance"))
            elif name not in structure.used_names and _is_layer_tensor(name, tensor):  # a critic or a target network
                reset_tensor(name, tensor)

    def _initialize_layers(self, inputs: np.ndarray) -> None:
        suspect, batch = self._suspect, self._suspect.tensor(inputs)
        for index in range(len(layers := analyze_network(self.module, batch).layers)):
            if layers[index].kernel_name in self._reset_names:
                self._initialize_layer(analyze_network(self.module, batch).layers[index])
        # An output has units that its last layer must produce, unless a later constant provides them.
        unit = float(suspect.outputs.span.mean() / 2) if suspect.outputs.continuous else 1 / suspect.logit_scale
        if (output_std := float(self.module(batch).std(0).mean())) > 0 and np.isfinite(unit):
            self._output_scale = OUTPUT_STD * unit / output_std
        for layer in analyze_network(self.module, batch).layers:
            if layer.is_last:
                self._initialize_layer(layer)

    def _initialize_layer(self, layer: LinearLayer) -> None:
        scale, is_constant = self._update_layer_statistics(layer)
        kernel = self._get_kernel(layer, self._tensors[layer.kernel_name])
        kernel.copy_(torch.randn_like(kernel) * scale * ~is_constant * (OUTPUT_STD if layer.is_last else HIDDEN_STD))
        if layer.kernel_name in self._centred_layers:
            self._tensors[layer.bias_name or ""].zero_()
            self._compensate_bias(layer.kernel_name, self._tensors[layer.kernel_name])

    @staticmethod
    def _get_kernel(layer: LinearLayer, tensor: Tensor) -> Tensor:
        """Return a view [units, features or channels, ...] of a tensor with the stored kernel's shape."""
        return tensor.T if layer.is_transposed else tensor

    def update_statistics(self, inputs: np.ndarray) -> None:
        """Measure the mean and the standard deviation of each layer's inputs, which change during training."""
        for layer in analyze_network(self.module, self._suspect.tensor(inputs)).layers:
            self._update_layer_statistics(layer)

    def _update_layer_statistics(self, layer: LinearLayer) -> tuple[Tensor, Tensor]:
        """Return the kernel magnitudes that give outputs of unit variance, and a mask of the constant inputs."""
        kernel, inputs = self._get_kernel(layer, self._tensors[layer.kernel_name]), layer.inputs.float()
        variance, mean = torch.var_mean(inputs * layer.kernel_factor, [0, *range(2, inputs.dim())], keepdim=True)
        if has_bias := bool(layer.bias_name and self._tensors[layer.bias_name].numel() == len(kernel)):
            self._centred_layers[layer.kernel_name] = layer, mean.to(kernel)
        else:
            variance = variance + mean.square()
        is_constant = variance <= (MIN_RELATIVE_STD * mean).square() + 1e-20
        typical_variance = variance[~is_constant].mean() if not is_constant.all() else variance.new_ones(())
        if layer.is_first and self._suspect.inputs.layout == "vector":  # each feature has its own units
            variance = torch.where(is_constant, typical_variance + mean.square(), variance)
        else:
            variance = typical_variance.expand_as(variance)
        output_scale = self._output_scale if layer.is_last else 1.0
        scale = (variance * kernel[0].numel()).rsqrt() * output_scale
        self._step_scales[layer.kernel_name] = self._get_kernel(layer, scale)
        if has_bias:
            self._step_scales[layer.bias_name or ""] = torch.tensor(ELEMENTWISE_STEP_SCALE * output_scale)
        return scale, is_constant

    def _compensate_bias(self, kernel_name: str, kernel_change: Tensor) -> None:
        """Change the bias so that `kernel_change` does not affect the layer's output for its mean input."""
        layer, mean = self._centred_layers[kernel_name]
        bias, change = self._tensors[layer.bias_name or ""], self._get_kernel(layer, kernel_change)
        change = change.flatten(2).sum(2) if change.dim() > 2 else change
        bias.sub_((change.to(mean) @ mean.flatten()).view_as(bias))

    def apply_gradient_step(self, loss: Tensor, learning_rate: float) -> None:
        """`learning_rate` is relative to the kernel magnitudes that give outputs of unit variance."""
        names = list(self._step_scales)
        results = torch.autograd.grad(loss, [self._tensors[name] for name in names], allow_unused=True)
        gradients = {name: result for name, result in zip(names, results, strict=True) if result is not None}
        with torch.no_grad():
            for name, gradient in gradients.items():
                gradient = gradient.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
                if name in self._centred_layers:
                    layer, mean = self._centred_layers[name]
                    bias_gradient = gradients[layer.bias_name or ""].reshape(-1, *[1] * (mean.dim() - 1))
                    self._get_kernel(layer, gradient).addcmul_(bias_gradient, mean, value=-1)
                change = torch.zeros_like(gradient)
                self._adam.step(change, gradient, self._adam_states[name], learning_rate)
                self._tensors[name].add_(change.mul_(self._step_scales[name]))
                if name in self._centred_layers:
                    self._compensate_bias(name, change)

    def export_module(self) -> nn.Module:
        """Return a copy of the suspect's module with the current weights."""
        module = copy.deepcopy(self._suspect.module)
        with torch.no_grad():
            for name, tensor in get_stored_tensors(module).items():
                tensor.copy_(self._tensors[name])
        return module


def _is_layer_tensor(name: str, tensor: Tensor) -> bool:
    """Distinguish a layer's tensors from statistics, and from a policy's log standard deviation."""
    return bool(re.search(r"(weight|bias|running_mean|running_var)$", name)) or (
        isinstance(tensor, nn.Parameter) and tensor.squeeze().dim() > 1
    )


class StraightThroughClipping(TorchFunctionMode):
    """Passes gradients through the clipping of actions, so that a mean beyond the wrong bound can return."""

    def __init__(self, action_count: int) -> None:
        super().__init__()
        self._action_count = action_count

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        is_clipping = getattr(function, "__name__", "").partition(".")[0] in ("clamp", "clip", "hardtanh")
        if is_clipping and args and result.requires_grad and result.shape[1:] == (self._action_count,):
            return result.detach() + (args[0] - args[0].detach())
        return result
