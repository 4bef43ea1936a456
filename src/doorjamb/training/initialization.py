"""Creation of the network that an actor-critic learner trains."""

import copy

import numpy as np
from torch import nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.models.networks.actor_critic import (
    ActorCriticNetwork,
    ObservationNormalizer,
    attach_critic,
    build_policy,
)
from doorjamb.training.hyperparameters import ActorCriticConfig
from doorjamb.utils.devices import use_torch_seed


def create_policy(
    initial_module: nn.Module | None,
    net: str | None,
    inputs: InputSpace,
    outputs: OutputSpace,
    config: ActorCriticConfig,
    example_inputs: np.ndarray,
    seed: int,
) -> ActorCriticNetwork:
    """Return a copy of `initial_module`, with a new critic if it has none, or else a new `net` network.

    New convolutions estimate the background from `example_inputs`.
    """
    if isinstance(initial_module, ActorCriticNetwork):
        return copy.deepcopy(initial_module)
    with use_torch_seed(seed):
        if initial_module is not None:
            policy = attach_critic(copy.deepcopy(initial_module), inputs, outputs)
            policy.fit_background(example_inputs)
            return policy
        assert net
        policy = build_policy(net, inputs, outputs)
        for layer in policy.modules():
            if config.weight_init == "uniform" and isinstance(layer, nn.Linear | nn.Conv2d):
                layer.reset_parameters()  # PyTorch's default: uniform within ±1/√fan-in
            if not config.normalize_observations and isinstance(layer, ObservationNormalizer):
                layer.disable()
    if config.subtract_background:
        policy.fit_background(example_inputs)
    return policy
