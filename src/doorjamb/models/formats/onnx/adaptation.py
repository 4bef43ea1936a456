"""The conventions of an ONNX model that depend on its task: pixel range, axis order and the scale of actions.

Both functions configure the model's `OnnxModule` in place, and return models of other formats unchanged.
"""

import re

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.formats.onnx.inputs import TO_CHANNELS_FIRST, TO_CHANNELS_LAST
from doorjamb.models.formats.onnx.module import OnnxModule, find_onnx_module
from doorjamb.models.model import Model
from doorjamb.models.probing import adapt_model

# Exporters name initializers after the attributes of the module.
_RLLIB_WEIGHT_NAME = re.compile(r"(^|\.)(pi\.net\.|_logits\._model\.)")
_RLLIB_SAC_WEIGHT_NAME = re.compile(r"(^|\.)pi_encoder\.")
_SB3_ACTOR_WEIGHT_NAME = re.compile(r"(^|\.)(actor\.mu|latent_pi|mu\.\d+)\.")


class ActionScaling(nn.Module):
    """Maps the first `len(space)` outputs from [-1, 1] to the bounds of `space`, after a tanh if `is_squashed`."""

    center: Tensor
    radius: Tensor

    def __init__(self, space: OutputSpace, *, is_squashed: bool = False) -> None:
        super().__init__()
        self.is_squashed = is_squashed
        self.register_buffer("center", torch.tensor(space.bounds[0] + space.span / 2))
        self.register_buffer("radius", torch.tensor(space.span / 2))

    def forward(self, outputs: Tensor) -> Tensor:
        means = outputs[:, : len(self.center)]
        return self.center + self.radius * (means.tanh() if self.is_squashed else means)


def adapt_onnx_classifier(model: Model) -> Model:
    """Scale images from 0..1 to 0..255 if the graph takes that range, unless `model.normalize` is set."""
    module = find_onnx_module(model.module)
    if module is None or not module.input.takes_byte_range or model.has_custom_scaling:
        return model
    module.input_scale = 255
    return model.copy_with_note("The ONNX graph takes pixel values in 0..255, so it was given images in that range.")


def adapt_onnx_policy(model: Model, inputs: InputSpace, outputs: OutputSpace, examples: np.ndarray) -> Model:
    """Make the module take observations as `inputs` describes them, and return actions within `outputs`."""
    module = find_onnx_module(model.module)
    if module is None:
        return model
    if len(inputs.shape) == len(module.input.shape) == 3:
        for permutation in (None, TO_CHANNELS_FIRST if inputs.layout == "hwc" else TO_CHANNELS_LAST):
            shape = [inputs.shape[axis - 1] for axis in permutation[1:]] if permutation else inputs.shape
            if all(declared in (0, size) for declared, size in zip(module.input.shape, shape, strict=True)):
                module.input_permutation = permutation
                model = model.copy_with_spec(inputs=inputs)
                break
    if _is_rllib_export(module) and not module.interpreter.weight_names:
        raise InputError(
            f"{model.name} has no weights: RLlib's export_model omits the action head of SAC and similar algorithms. "
            "Export the module that computes the actions."
        )
    return _adapt_continuous_actions(model, module, outputs, examples) if outputs.continuous else model


def _adapt_continuous_actions(model: Model, module: OnnxModule, outputs: OutputSpace, examples: np.ndarray) -> Model:
    module.output_transform = nn.Identity()
    _, output_count = adapt_model(model, examples, is_categorical=False)
    has_unit_bounds = set(outputs.low or ()) == {-1} and set(outputs.high or ()) == {1}
    if output_count == 2 * len(outputs):
        if not _is_rllib_export(module):
            raise InputError(
                f"{model.name} has {output_count} outputs, but the action space is {outputs}. If they are means and "
                "log standard deviations, export only the action, scaled to those bounds."
            )
        scaling = ActionScaling(outputs, is_squashed=_has_weight(module, _RLLIB_SAC_WEIGHT_NAME))
        note = "The ONNX graph outputs RLlib's means and log standard deviations. The means were used, "
        note += "after a tanh, and " if scaling.is_squashed else "and "
        note += "scaled from [-1, 1] to the action bounds, as with RLlib's default normalize_actions=True."
    elif output_count != len(outputs) or module.output_op_type != "Tanh" or has_unit_bounds:
        return model
    elif _has_weight(module, _SB3_ACTOR_WEIGHT_NAME):
        scaling = ActionScaling(outputs)
        note = "The actions were scaled from [-1, 1] to the action bounds, as Stable-Baselines3's predict does."
    else:
        return model.copy_with_note(f"The ONNX graph's actions are in [-1, 1], and were not scaled to {outputs}.")
    if not scaling.radius.isfinite().all():
        raise InputError(f"{model.name} outputs actions in [-1, 1], which cannot be scaled to {outputs}.")
    module.output_transform = scaling
    return model.copy_with_note(note)


def _is_rllib_export(module: OnnxModule) -> bool:
    has_output_name = not {"action_dist_inputs", "state_outs"}.isdisjoint(module.original_output_names)
    return has_output_name or _has_weight(module, _RLLIB_WEIGHT_NAME)


def _has_weight(module: OnnxModule, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(name) for name in module.interpreter.weight_names)
