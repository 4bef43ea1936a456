"""The base class of all learners: gradient steps, progress and checkpoint state."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator
from contextlib import closing
from typing import NamedTuple

import torch
from torch import Tensor, nn

from doorjamb.exceptions import RunError
from doorjamb.models.graph import unfreeze_if_fully_frozen
from doorjamb.training.flat_parameters import FlatParameters
from doorjamb.training.optimizers import Optimizer


class TrainingProgress(NamedTuple):
    steps: int
    scores: list[float]  # episode returns or validation accuracies since the previous update


type ProgressCallback = Callable[[TrainingProgress], object]


class ResumableLearner(ABC):
    """A training that a run can write checkpoints of."""

    network: nn.Module
    seed: int
    steps: int
    total_steps: int
    score_window = 20  # the number of recent scores in the displayed average

    @abstractmethod
    def run_updates(self, report_progress: ProgressCallback) -> None:
        """Train from `steps` to `total_steps`, reporting once after set-up and then between updates."""

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Return the weights, the optimizer state and the step count. Raise `RunError` if any is not finite."""

    @abstractmethod
    def load_state_dict(self, tensors: dict[str, Tensor]) -> None: ...

    def check_finite(self, value: Tensor) -> None:
        if not value.isfinite().all():
            raise RunError(f"Training stopped: the loss became NaN or infinite after step {self.steps:,}.")


class Learner(ResumableLearner):
    """Trains the parameters of `network` that require gradients, or all of them if none does."""

    def __init__(self, network: nn.Module, optimizer: Optimizer, total_steps: int, seed: int) -> None:
        self.network, self.total_steps, self.seed = network, total_steps, seed
        unfreeze_if_fully_frozen(network)
        if not any(getattr(module, "requires_default_layout", False) for module in network.modules()):
            network.to(memory_format=torch.channels_last)  # convolutions are twice as fast in this layout
        self._parameters = FlatParameters(network)
        self._optimizer, self._optimizer_state = optimizer, optimizer.initialize_state(self._parameters.weights)
        self.device, self.steps = self._parameters.weights.device, 0

    @abstractmethod
    def train(self) -> Generator[TrainingProgress]:
        """Train from `steps` to `total_steps`, yielding once after set-up and then after every update."""

    def run_updates(self, report_progress: ProgressCallback) -> None:
        with closing(self.train()) as updates:
            for progress in updates:
                report_progress(progress)

    def apply_gradient_step(self, loss: Tensor, learning_rate: float, max_norm: float | None = None) -> None:
        gradient = self._parameters.compute_gradient(loss)
        if max_norm:
            gradient.div_((gradient.dot(gradient).sqrt() / max_norm).clamp(min=1))
        self._optimizer.step(self._parameters.weights, gradient, self._optimizer_state, learning_rate)
        self._parameters.update_copies()

    def state_dict(self) -> dict[str, Tensor]:
        tensors = {f"network.{name}": tensor for name, tensor in self.network.state_dict().items()}
        tensors |= {f"optimizer.{name}": tensor for name, tensor in self._optimizer_state.items()}
        for tensor in (self._parameters.weights, *self._optimizer_state.values()):
            self.check_finite(tensor)
        for tensor in self.network.buffers():  # a constant such as an attention mask may be infinite
            self.check_finite(tensor.masked_fill(tensor.isinf(), 0))
        return tensors | {"steps": torch.tensor(self.steps)}

    def load_state_dict(self, tensors: dict[str, Tensor]) -> None:
        weights, optimizer_state = (
            {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            for prefix in ("network.", "optimizer.")
        )
        self.network.load_state_dict(weights)
        for name, tensor in self._optimizer_state.items():
            tensor.copy_(optimizer_state[name])
        self.steps = int(tensors["steps"])
