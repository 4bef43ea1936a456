"""Creation of environment batches from an id, a function or an instance."""

import copy
import importlib
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any, cast

import gymnasium

from doorjamb.config.task import TaskSettings
from doorjamb.core.packing import find_omitted_keys
from doorjamb.envs import atari
from doorjamb.envs.base import EvaluationEnvBatch
from doorjamb.envs.copying import copy_env, validate_copyable
from doorjamb.envs.gym import GymEnvs
from doorjamb.envs.isolation import check_reproducibility
from doorjamb.envs.joint_actions import JointActionEnvs
from doorjamb.envs.recording import find_recording_wrapper
from doorjamb.envs.rendering import validate_renderer
from doorjamb.envs.spaces import convert_observation_space
from doorjamb.exceptions import InputError, build_missing_extra_error
from doorjamb.utils.user_code import get_parameters, load_function, parse_code_path, translate_user_errors

InMemoryEnv = gymnasium.Env | Callable[..., gymnasium.Env]
EnvWrapper = Callable[[gymnasium.Env], gymnasium.Env]

# The modules that register ids with these prefixes when they are imported.
MODULES_BY_ID_PREFIX = {
    ("minigrid-", "babyai-"): "minigrid",
    ("fetch", "handreach", "pointmaze_"): "gymnasium_robotics",
}


class EnvFactory:
    """Creates batches of `task.env`, or of the in-memory `env` that replaces it. `close` closes all of them."""

    def __init__(self, task: TaskSettings, env: InMemoryEnv | None = None, wrap_env: EnvWrapper | None = None) -> None:
        self.name = (task.env if env is None else None) or "the environment"
        self._source = load_function(self.name) if env is None and parse_code_path(self.name) else env
        self._rom = atari.resolve_rom(self.name) if self._source is None else None
        self._wrap_env = wrap_env  # not for Atari frames, which are already stacked
        self._kwargs: dict[str, Any] = task.kwargs
        self._batches: list[EvaluationEnvBatch] = []
        self._has_joint_actions = False
        self._has_atari_frames = self._rom is not None and task.kwargs.get("obs_type") != "ram"
        if self._rom:
            defaults = {"frameskip": atari.DEFAULT_FRAME_SKIP, "repeat_action_probability": task.sticky}
            self._kwargs = defaults | task.kwargs
        elif task.sticky:
            raise InputError(f"task.sticky: it applies only to Atari ids, not to {self.name}.")
        if self._has_atari_frames:
            atari.validate_atari_kwargs(self._kwargs)

    def __call__(
        self, count: int, *, for_evaluation: bool = False, render: bool = False, auto_fire: bool = True
    ) -> EvaluationEnvBatch:
        """Create `count` environments.

        `for_evaluation` prepares them to run one whole episode each. `render` requests `render_mode="rgb_array"`
        where it is accepted. `auto_fire` is that of `AtariEnvs`.
        """
        batch: EvaluationEnvBatch
        if self._rom and self._has_atari_frames:
            batch = atari.AtariEnvs(self._rom, count, separate=for_evaluation, auto_fire=auto_fire, **self._kwargs)
        else:
            batch = GymEnvs(partial(self._create_env, render), count, self.name, for_evaluation=for_evaluation)
        self._batches.append(batch)
        return cast(EvaluationEnvBatch, JointActionEnvs(batch)) if self._has_joint_actions else batch

    def copy_with_joint_actions(self) -> EnvFactory:
        """Return a factory of `JointActionEnvs`, whose batches this factory closes too."""
        factory = copy.copy(self)
        factory._has_joint_actions = True
        return factory

    def close(self) -> None:
        while self._batches:
            self._batches.pop().close()

    def check_env(self) -> list[str]:
        """Raise `InputError` if instances share state, and return notes on what affects the episode returns."""
        if self._has_atari_frames:
            return []
        if isinstance(self._source, gymnasium.Env):
            validate_copyable(self._source)
        notes = []
        with translate_user_errors(f"task.env {self.name}"):
            with closing(self._create_env()) as env:
                convert_observation_space(env.observation_space)
                if omitted_keys := find_omitted_keys(env.observation_space):
                    notes.append(
                        "The model does not receive these entries of the observation, because they are not "
                        f"numbers of a fixed shape: {', '.join(omitted_keys)}."
                    )
                if (wrapper := find_recording_wrapper(env)) is not None:
                    notes.append(
                        f"Returns are the rewards that reach the environment's {type(wrapper).__name__} wrapper, "
                        "summed over whole episodes, including all lives."
                    )
            if not check_reproducibility(self._create_env, self.name):
                notes.append(
                    "The environment does not replay the same episode from the same seed, so a model and its "
                    "control run different episodes, and the metrics may differ between calls."
                )
        return notes

    def _create_env(self, render: bool = False) -> gymnasium.Env:
        with translate_user_errors(f"task.env {self.name}"):
            if isinstance(self._source, gymnasium.Env):
                env = copy_env(self._source)
            elif self._source is not None:
                env = self._call_function(self._source, render)
            else:
                env = self._make_registered_env(render)
            if env.render_mode == "rgb_array" and render:
                validate_renderer(env)
            return self._wrap_env(env) if self._wrap_env else env

    def _get_kwargs(self, render: bool) -> dict[str, Any]:
        return self._kwargs | ({"render_mode": "rgb_array"} if render else {})

    def _call_function(self, function: Callable[..., Any], render: bool) -> gymnasium.Env:
        env = function(**self._get_kwargs(render and "render_mode" in get_parameters(function)))
        if not isinstance(env, gymnasium.Env):
            raise InputError(f"task.env: {self.name} returned {type(env).__name__}; expected one gymnasium.Env.")
        return env

    def _make_registered_env(self, render: bool) -> gymnasium.Env:
        _import_registering_module(self.name)
        env_id = get_canonical_env_name(self.name)
        try:
            return gymnasium.make(env_id, disable_env_checker=True, **self._get_kwargs(render))
        except gymnasium.error.DependencyNotInstalled as error:
            if "mujoco" in str(error).lower():
                raise build_missing_extra_error("mujoco", self.name) from error
            raise


def _import_registering_module(env_id: str) -> None:
    for prefixes, module in MODULES_BY_ID_PREFIX.items():
        if env_id.lower().startswith(prefixes) and env_id not in gymnasium.registry and ":" not in env_id:
            try:
                importlib.import_module(module)
            except ModuleNotFoundError as error:
                raise InputError(f"task.env: {env_id} needs the package {module}, which is not installed.") from error


def get_canonical_env_name(env: str) -> str:
    """Return one spelling for all spellings of an id, and `file.py:function` without its directory."""
    if parse_code_path(env):
        return Path(env).name
    if rom := atari.resolve_rom(env):
        return atari.format_atari_env_id(rom)
    return next((env_id for env_id in gymnasium.registry if env_id.lower() == env.lower()), env)
