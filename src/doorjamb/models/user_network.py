"""A new network from the function that `learner.net` names."""

import dataclasses
from collections.abc import Callable

from torch import Tensor, nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.formats.native import make_serializable
from doorjamb.models.loading import load_model
from doorjamb.models.model import Model
from doorjamb.utils.process_state import use_global_seed
from doorjamb.utils.user_code import get_parameters, load_function, translate_user_errors


class UserNetwork(nn.Module):
    """Keeps a user's module and its inputs in PyTorch's default memory layout, which `Tensor.view` requires."""

    requires_default_layout = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, inputs: Tensor) -> Tensor:
        return self.module(inputs.contiguous())


def create_user_network(
    reference: str, inputs: InputSpace, outputs: OutputSpace, seed: int, prepare_model: Callable[[Model], Model]
) -> UserNetwork:
    """Call `reference` as `function(inputs, outputs)`, or with no argument if it has no required parameter.

    `prepare_model` validates the module for the task. A module that cannot be stored is rejected before training.
    """
    build_network = load_function(reference)
    with use_global_seed(seed), translate_user_errors(f"learner.net {reference}"):
        parameters = get_parameters(build_network).values()
        has_required = any(
            parameter.default is parameter.empty and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
            for parameter in parameters
        )
        module = build_network(inputs, outputs) if has_required else build_network()
        if not isinstance(module, nn.Module):
            raise InputError(f"learner.net: {reference} returned {type(module).__name__}; expected a torch.nn.Module.")
        model = prepare_model(dataclasses.replace(load_model(module), name=f"learner.net {reference}"))
        make_serializable(model)
    return UserNetwork(model.module).eval()
