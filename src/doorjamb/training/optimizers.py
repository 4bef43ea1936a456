"""Optimizers for one flat weight vector, and the supervised learning-rate schedule.

These do not subclass `torch.optim.Optimizer`, whose first use imports `torch._dynamo`. With PyTorch 2.16 on one core
that import takes over 4 CPU-seconds per process, and a fused AdamW step on 9,000 weights takes 71 µs instead of 24 µs.
"""

import math
from typing import Protocol

import torch
from torch import Tensor
from torch.optim.adam import adam


def compute_warmup_cosine_factor(progress: float, warmup_fraction: float) -> float:
    """Return the learning rate as a fraction of its peak, at `progress` in [0, 1]."""
    return min(progress / warmup_fraction, math.cos(progress * math.pi / 2) ** 2)


class Optimizer(Protocol):
    def initialize_state(self, weights: Tensor) -> dict[str, Tensor]: ...

    def step(self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], learning_rate: float) -> None: ...


class Adam:
    """Calls PyTorch's fused Adam kernel. With `weight_decay` it is AdamW."""

    def __init__(self, epsilon: float = 1e-8, weight_decay: float = 0.0) -> None:
        self.epsilon, self.weight_decay = epsilon, weight_decay

    def initialize_state(self, weights: Tensor) -> dict[str, Tensor]:
        averages = {name: torch.zeros_like(weights) for name in ("exp_avg", "exp_avg_sq")}
        return averages | {"step": weights.new_zeros((), dtype=torch.float32)}

    def step(self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], learning_rate: float) -> None:
        adam(
            [weights], [gradient], [state["exp_avg"]], [state["exp_avg_sq"]], [], [state["step"]],
            fused=True, decoupled_weight_decay=True, amsgrad=False, maximize=False,
            beta1=0.9, beta2=0.999, lr=learning_rate, weight_decay=self.weight_decay, eps=self.epsilon,
        )  # fmt: skip


class TensorFlowRMSProp:
    """RMSProp with `epsilon` inside the square root and the mean square initialised to 1, unlike PyTorch's.

    TrojDRL's learning rate assumes this variant.
    """

    def __init__(self, decay: float = 0.99, epsilon: float = 0.1) -> None:
        self.decay, self.epsilon = decay, epsilon

    def initialize_state(self, weights: Tensor) -> dict[str, Tensor]:
        return {"square": torch.full_like(weights, 1 + self.epsilon)}

    def step(self, weights: Tensor, gradient: Tensor, state: dict[str, Tensor], learning_rate: float) -> None:
        # The state includes epsilon, so that under zero gradients it does not decay to slow subnormal numbers.
        mean_square = state["square"].lerp_(weights.new_tensor(self.epsilon), 1 - self.decay)
        mean_square.addcmul_(gradient, gradient, value=1 - self.decay)
        weights.addcmul_(gradient, mean_square.rsqrt(), value=-learning_rate)
