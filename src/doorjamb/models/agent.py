"""Action selection from a policy's outputs."""

from collections.abc import Callable
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from doorjamb.core.spaces import OutputSpace
from doorjamb.exceptions import InputError, RunError
from doorjamb.models.model import Model, get_module_device
from doorjamb.utils.devices import use_torch_seed


def sample_actions(
    outputs: np.ndarray, log_std: np.ndarray | None, rng: np.random.Generator, space: OutputSpace
) -> np.ndarray:
    """Sample from logits `[N, actions]`, or from Gaussians with means `[N, dimensions]` if `log_std` is given."""
    if log_std is None:
        return space.select_greedy_actions(outputs + rng.gumbel(size=outputs.shape))
    return outputs + np.exp(log_std) * rng.standard_normal(outputs.shape, np.float32)


def validate_action_selection(model: Model) -> None:
    outputs = model.spec.outputs
    if model.spec.act == "sample" and outputs and outputs.continuous and not has_action_std(model):
        raise InputError(
            f"model.act: {model.name} gives action means without a standard deviation for independent noise "
            "(it is deterministic, or explores with gSDE), so it cannot sample; use greedy."
        )


def has_action_std(model: Model) -> bool:
    """Return whether the module implements `sample_gaussian_actions(observations, noise)`."""
    return getattr(model.module, "has_action_std", False)


class PolicyAgent:
    """Selects actions greedily or by sampling, according to `model.spec.act`."""

    def __init__(self, model: Model) -> None:
        assert model.spec.outputs
        validate_action_selection(model)
        self.model, self._action_space = model, model.spec.outputs
        self._device = get_module_device(model.module)
        self._module_rng = np.random.default_rng(0)  # seeds a stochastic module, so that results are reproducible

    def compute_outputs(self, observations: np.ndarray) -> np.ndarray:
        return self._call_module(self.model.module, observations)

    def select_greedy_actions(self, observations: np.ndarray) -> np.ndarray:
        return self._action_space.select_greedy_actions(self.compute_outputs(observations))

    def __call__(self, observations: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self.model.spec.act == "greedy":
            return self.select_greedy_actions(observations)
        if not self._action_space.continuous:
            return sample_actions(self.compute_outputs(observations), None, rng, self._action_space)
        noise = rng.standard_normal((len(observations), len(self._action_space)), np.float32)
        return self._call_module(self.model.module.sample_gaussian_actions, observations, noise)  # type: ignore[arg-type]

    def _call_module(self, function: Callable[..., Tensor], *arrays: np.ndarray) -> np.ndarray:
        seeding = use_torch_seed(int(self._module_rng.integers(2**63))) if self.model.is_stochastic else nullcontext()
        with torch.no_grad(), seeding:
            outputs = function(*(torch.from_numpy(array).to(self._device) for array in arrays)).cpu().numpy()
        if np.isnan(outputs).any():
            raise RunError(f"{self.model.name} returned NaN outputs during an episode.")
        return outputs
