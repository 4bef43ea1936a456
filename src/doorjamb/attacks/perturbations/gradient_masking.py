"""Usable gradients for models that mask them by rounding, saturation or randomness (Athalye et al., 2018)."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

ROUNDING_FUNCTIONS = frozenset({"round", "floor", "ceil", "trunc", "fix"})
FLOOR_DIVISIONS = frozenset({"floor_divide", "__floordiv__"})
CAST_FUNCTIONS = frozenset({"to", "type", "byte", "char", "short", "int", "long"})
EXPECTATION_SAMPLES = 8


class StraightThroughMode(TorchFunctionMode):
    """Gives rounding, floor division and integer casts the gradient of their unrounded value.

    It also records the logits of the last softmax or sigmoid.
    """

    def __init__(self) -> None:
        super().__init__()
        self.raw_logits: Tensor | None = None

    def __torch_function__(
        self, func: Callable, types: Sequence[type], args: Sequence = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if not (args and isinstance(value := args[0], Tensor) and value.requires_grad and torch.is_grad_enabled()):
            return func(*args, **kwargs)
        if name.endswith("_") and name[:-1] in ROUNDING_FUNCTIONS:  # in place
            return value.add_((func(value.detach().clone(), *args[1:], **kwargs) - value).detach())
        output = func(*args, **kwargs)
        if name == "softmax":
            self.raw_logits = value
        elif name == "sigmoid" and value.dim() and value.numel() == len(value):
            self.raw_logits = functional.pad(value.reshape(-1, 1), (1, 0))
        elif name in FLOOR_DIVISIONS or kwargs.get("rounding_mode"):
            return _attach_gradient(output, value / args[1])
        elif name in ROUNDING_FUNCTIONS or (name in CAST_FUNCTIONS and _is_integer_tensor(output)):
            return _attach_gradient(output, value)
        return output


def _is_integer_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and not value.is_floating_point() and value.dtype != torch.bool


def _attach_gradient(output: Tensor, unrounded: Tensor) -> Tensor:
    return output.detach().to(unrounded) + (unrounded - unrounded.detach())


class StraightThroughModule(nn.Module):
    """Runs `inner` under `StraightThroughMode`, and bypasses a final softmax or sigmoid, which can saturate."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, images: Tensor) -> Tensor:
        with StraightThroughMode() as mode:
            logits = self.inner(images)
        if (raw := mode.raw_logits) is None or raw.shape != logits.shape:
            return logits
        return (
            raw.to(logits) if torch.allclose(raw.float().softmax(1), logits.float().softmax(1), atol=1e-2) else logits
        )


class ExpectationModule(nn.Module):
    """Averages the logits of a stochastic `inner` over several calls (expectation over transformation)."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, images: Tensor) -> Tensor:
        return torch.stack([self.inner(images) for _ in range(EXPECTATION_SAMPLES)]).mean(0)
