"""Construction of a Stable-Baselines3 agent from the values of a recipe."""

import importlib
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from stable_baselines3.common.logger import Logger
from stable_baselines3.common.noise import NormalActionNoise
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.on_policy_algorithm import OnPolicyAlgorithm
from stable_baselines3.common.utils import LinearSchedule
from stable_baselines3.common.vec_env import VecEnv

from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.models.formats.sb3.network import ACTIVATIONS
from doorjamb.training.sb3.config import Sb3Config
from doorjamb.training.sb3.spaces import is_cnn_space
from doorjamb.utils.user_code import translate_user_errors, validate_options

type Agent = OnPolicyAlgorithm | OffPolicyAlgorithm

SCHEDULE_OPTIONS = ("learning_rate", "clip_range", "clip_range_vf")


def create_agent(config: Sb3Config, env: VecEnv, seed: int, device: torch.device) -> Agent:
    """Call the algorithm's constructor, which seeds the global generators that its training then draws from."""
    algorithm = getattr(importlib.import_module(config.package), config.class_name)
    with translate_user_errors(f"learner.options for {config.name}"):
        options = _convert_options(config.options, env)
        policy = options.pop("policy", None) or _select_default_policy(env)
        agent = algorithm(policy, env, seed=seed, device=device, **validate_options(algorithm, options, "learner"))
    agent.set_logger(Logger(None, []))  # the default logger creates a temporary directory
    return agent


def _select_default_policy(env: VecEnv) -> str:
    space = env.observation_space
    if isinstance(space, Dict):
        return "MultiInputPolicy"
    return "CnnPolicy" if is_cnn_space(space) else "MlpPolicy"


def _convert_options(options: dict[str, Any], env: VecEnv) -> dict[str, Any]:
    """Build the arguments that TOML cannot express: linear schedules, action noise and the activation class."""
    converted = dict(options)
    for key in SCHEDULE_OPTIONS:
        if isinstance(value := options.get(key), str) and value.startswith("lin_"):
            converted[key] = LinearSchedule(float(value.removeprefix("lin_")), 0.0, 1.0)
    if (std := options.get("action_noise")) is not None:
        if not isinstance(std, int | float) or std < 0 or not isinstance(space := env.action_space, Box):
            raise InputError(
                f"learner.options.action_noise: expected the standard deviation of Gaussian noise on a continuous "
                f"action, not {std!r} for {env.action_space}."
            )
        converted["action_noise"] = NormalActionNoise(np.zeros(space.shape), np.full(space.shape, std))
    if "policy_kwargs" in options:  # the constructor modifies this table
        policy_options = converted["policy_kwargs"] = dict(options["policy_kwargs"])
        if (name := policy_options.get("activation_fn")) is not None:
            if name not in ACTIVATIONS:
                raise InputError(
                    f"learner.options.policy_kwargs.activation_fn: unknown activation {name!r}. "
                    f"{format_suggestion(str(name), ACTIVATIONS)}"
                )
            policy_options["activation_fn"] = getattr(torch.nn, name)
    return converted
