"""A network's trainable parameters as one vector, so that an optimizer step is a few operations."""

import functools

import torch
from torch import Tensor, nn

from doorjamb.exceptions import InputError


class FlatParameters:
    """Makes the parameters that require gradients views of `weights`, which is at least float32.

    A parameter of lower precision keeps its dtype, and is instead a rounded copy of its slice of `weights`.
    """

    def __init__(self, network: nn.Module) -> None:
        parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        if not parameters:
            raise InputError("The model has no floating-point parameters, so it cannot be trained.")
        dtype = functools.reduce(torch.promote_types, (parameter.dtype for parameter in parameters), torch.float32)
        self.weights = parameters[0].new_empty(sum(parameter.numel() for parameter in parameters), dtype=dtype)
        self._gradient = torch.zeros_like(self.weights)
        self._copies: list[tuple[nn.Parameter, Tensor, Tensor]] = []
        offset = 0
        for parameter in parameters:
            layout = parameter.shape, torch.empty_like(parameter).stride(), offset
            weight_view = self.weights.as_strided(*layout).copy_(parameter.data)
            gradient_view = self._gradient.as_strided(*layout)
            if parameter.dtype == dtype:
                parameter.data, parameter.grad = weight_view, gradient_view
            else:
                parameter.grad = None
                self._copies.append((parameter, weight_view, gradient_view))
            offset += parameter.numel()

    def compute_gradient(self, loss: Tensor) -> Tensor:
        """Return the gradient of `loss` with respect to `weights`. The next call overwrites it."""
        self._gradient.zero_()
        loss.backward()
        for parameter, weight_view, gradient_view in self._copies:
            # A copy differs from its slice after a checkpoint was loaded or a weight was pruned.
            weight_view.copy_(weight_view.where(weight_view.to(parameter.dtype) == parameter.data, parameter.data))
            if parameter.grad is not None:
                gradient_view.copy_(parameter.grad)
                parameter.grad = None
        return self._gradient

    def update_copies(self) -> None:
        """Write `weights` to the parameters that are not views of it."""
        for parameter, weight_view, _ in self._copies:
            parameter.data.copy_(weight_view)
