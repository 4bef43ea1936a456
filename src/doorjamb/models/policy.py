"""Validation of a policy against the environment that it will run in."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from gymnasium.spaces import Box

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.agent import has_action_std, validate_action_selection
from doorjamb.models.entry_matching import match_entries
from doorjamb.models.formats.onnx.adaptation import adapt_onnx_policy
from doorjamb.models.formats.sb3.normalization_detection import validate_raw_observations
from doorjamb.models.formats.sb3.spaces import is_same_observation_space
from doorjamb.models.model import Model
from doorjamb.models.probing import adapt_model

VECTOR_PROBE_COUNT, IMAGE_PROBE_COUNT = 16, 4


@dataclass(frozen=True)
class EnvDescription:
    name: str
    inputs: InputSpace
    outputs: OutputSpace
    observation_space: Box
    example_inputs: np.ndarray  # consecutive observations under a random policy
    sample_initial_observations: Callable[[int], np.ndarray]
    # (a policy or None for random actions, max_episode_steps) -> the returns of a few episodes
    measure_returns: Callable[[Model | None, int], np.ndarray]


def prepare_policy(model: Model, env: EnvDescription, device: torch.device) -> Model:
    """Return `model` on `device`, verified to match `env`.

    `spec.act` stays None if actions are discrete and neither the file nor the user specifies how to select them.
    """
    if model.spec.kind == "classifier":
        raise InputError(f"{model.name} is a classifier: give it --data, not --env.")
    model = match_entries(model, env.inputs, env.name)
    _validate_observation_shape(model, env)
    if not model.has_custom_scaling:
        _validate_observation_range(model, env)
    examples, is_continuous = _select_probe_inputs(env), env.outputs.continuous
    model = adapt_onnx_policy(model, env.inputs, env.outputs, examples)
    model, output_count = adapt_model(model, examples, is_categorical=not is_continuous, sizes=env.outputs.sizes)
    outputs = model.spec.outputs or (
        OutputSpace.from_count(output_count) if output_count != len(env.outputs) else env.outputs
    )
    if not outputs.is_compatible(env.outputs) or output_count != len(env.outputs):
        raise InputError(
            f"{model.name} was made for another action space: {outputs}, where {env.name} has {env.outputs}."
        )
    model.module.to(device)
    if is_continuous:
        model = dataclasses.replace(model, can_sample=has_action_std(model))
    act = model.spec.act or ("greedy" if is_continuous or not model.can_sample else None)
    model = model.copy_with_spec(kind="policy", inputs=env.inputs, outputs=env.outputs, act=act)
    validate_action_selection(model)
    validate_raw_observations(model, env)
    return dataclasses.replace(model, recorded_observations=None)


def _select_probe_inputs(env: EnvDescription) -> np.ndarray:
    count = IMAGE_PROBE_COUNT if env.inputs.is_image else VECTOR_PROBE_COUNT
    return env.example_inputs[np.linspace(0, len(env.example_inputs) - 1, count, dtype=int)]


def _validate_observation_shape(model: Model, env: EnvDescription) -> None:
    shape = env.inputs.shape
    accepted_shapes = [shape]
    if len(shape) == 3 and not model.spec.net:  # Stable-Baselines3 and ONNX modules transpose channels-last inputs
        accepted_shapes.append((shape[2], *shape[:2]))
    if model.spec.inputs and model.spec.inputs.shape not in accepted_shapes:
        raise InputError(
            f"{model.name} takes observations of shape {model.spec.inputs.shape}, but {env.name} gives {shape}."
        )


def _validate_observation_range(model: Model, env: EnvDescription) -> None:
    spec, recorded = model.spec, model.recorded_observations
    if recorded:
        is_match, description = is_same_observation_space(recorded, env.observation_space), str(recorded.space)
    elif spec.kind == "policy" and spec.inputs and spec.inputs.is_image:
        is_match, description = spec.inputs.white == env.inputs.white, f"pixel values up to {spec.inputs.white:g}"
    else:
        return
    if not is_match:
        raise InputError(
            f"{model.name} was trained on another observation space, {description:.300}, but {env.name} gives "
            f"{env.observation_space!s:.300}. Wrap the environment as in training, or set model.normalize to the "
            "scaling that the observations need (none if the units are the same)."
        )
