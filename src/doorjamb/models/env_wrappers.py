"""Environment wrappers that a policy was trained with, and that it needs in order to run."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Annotated, Any, SupportsFloat

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict
from pydantic import Field

from doorjamb.core.packing import NUMERIC_SPACES, replace_nested_value
from doorjamb.core.spaces import get_nested_value
from doorjamb.exceptions import InputError

MAX_FRAME_STACK = 256
TIME_FEATURE_KEY = "observation"  # the entry of a Dict observation that gets the time feature
DEFAULT_MAX_EPISODE_STEPS = 1000  # sb3-contrib's value for an environment without a time limit


@dataclass(frozen=True)
class EnvWrappers:
    """The wrappers that a model's files specify. It is stored in model headers."""

    observation_size: int  # the number of values in a wrapped observation
    time_feature: bool = False
    frame_stack: Annotated[int, Field(ge=1, le=MAX_FRAME_STACK)] = 1
    padding: tuple[float, ...] | None = None  # the flattened frame that precedes an episode; None for zeros

    def wrap_env(self, env: gymnasium.Env) -> gymnasium.Env:
        """Apply the wrappers to `env`, unless its observations already have the wrapped size."""
        space = env.observation_space
        if isinstance(space, Dict):
            return self._wrap_dict_env(env, space)
        if not isinstance(space, Box) or (size := math.prod(space.shape)) == self.observation_size:
            return env
        frame_size = size + self.time_feature
        if (
            frame_size * self.frame_stack != self.observation_size
            or (self.time_feature and len(space.shape) != 1)
            or (self.padding and len(self.padding) != frame_size)
        ):
            raise InputError(
                f"task.env: observations of shape {space.shape} do not give the model's {self.observation_size} inputs "
                f"with time_feature={self.time_feature} and frame_stack={self.frame_stack}."
            )
        env = TimeFeature(env) if self.time_feature else env
        return FrameConcatenation(env, self.frame_stack, self.padding) if self.frame_stack > 1 else env

    def _wrap_dict_env(self, env: gymnasium.Env, space: Dict) -> gymnasium.Env:
        """A mismatch that remains is reported when the entries are compared with the model's."""
        if (
            sum(math.prod(entry.shape or ()) for entry in space.values() if isinstance(entry, NUMERIC_SPACES))
            == self.observation_size
        ):
            return env
        if self.frame_stack > 1:
            raise InputError(
                f"task.env: the environment must apply frame_stack={self.frame_stack} to Dict observations itself."
            )
        entry = space.spaces.get(TIME_FEATURE_KEY)
        return TimeFeature(env) if isinstance(entry, Box) and len(entry.shape) == 1 else env


class TimeFeature(gymnasium.Wrapper):
    """Appends the remaining fraction of the time limit, like sb3-contrib's `TimeFeatureWrapper`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._path = (TIME_FEATURE_KEY,) if isinstance(env.observation_space, Dict) else ()
        space = get_nested_value(env.observation_space, self._path)
        self._dtype = space.dtype
        extended = Box(self._append_value(space.low, 0), self._append_value(space.high, 1), dtype=space.dtype)
        self.observation_space = replace_nested_value(env.observation_space, self._path, extended)
        self._horizon = (env.spec and env.spec.max_episode_steps) or DEFAULT_MAX_EPISODE_STEPS
        self._step_count = 0

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        observation, info = self.env.reset(**kwargs)
        self._step_count = 0
        return self._add_feature(observation, 1), info

    def step(self, action: Any) -> tuple[np.ndarray, SupportsFloat, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._step_count += 1
        remaining_fraction = 1 - self._step_count / self._horizon
        return self._add_feature(observation, remaining_fraction), reward, terminated, truncated, info

    def _add_feature(self, observation: Any, value: float) -> Any:
        extended = self._append_value(get_nested_value(observation, self._path), value)
        return replace_nested_value(observation, self._path, extended)

    def _append_value(self, observation: Any, value: float) -> np.ndarray:
        return np.concatenate([observation, [value]], dtype=self._dtype, casting="unsafe")


class FrameConcatenation(gymnasium.ObservationWrapper):
    """Concatenates the last `frame_count` observations, newest last, like Stable-Baselines3's `VecFrameStack`."""

    def __init__(self, env: gymnasium.Env, frame_count: int, padding: tuple[float, ...] | None) -> None:
        super().__init__(env)
        space: Any = env.observation_space
        dtype = np.result_type(space.dtype, np.float32) if padding else space.dtype
        self._axis = 0 if is_sb3_image_space(space) and np.argmin(space.shape) == 0 else -1
        self._padding = np.resize(padding or 0, space.shape).astype(dtype)
        self._frames: deque[np.ndarray] = deque(maxlen=frame_count)
        low, high = (np.concatenate([bound] * frame_count, self._axis) for bound in (space.low, space.high))
        self.observation_space = Box(low.astype(dtype), high.astype(dtype), dtype=dtype.type)
        self._frame_count = frame_count

    def reset(self, **kwargs: Any) -> tuple[np.ndarray, dict[str, Any]]:
        self._frames.extend([self._padding] * self._frame_count)
        return super().reset(**kwargs)

    def observation(self, observation: Any) -> np.ndarray:
        self._frames.append(np.array(observation, self._padding.dtype))
        return np.concatenate(self._frames, self._axis)


def is_sb3_image_space(space: Box) -> bool:
    """Return whether Stable-Baselines3 treats observations from `space` as images."""
    return len(space.shape) == 3 and space.dtype == np.uint8 and not space.low.any() and bool((space.high == 255).all())
