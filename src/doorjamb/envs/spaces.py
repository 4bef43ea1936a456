"""Conversion of Gymnasium spaces to `InputSpace` and `OutputSpace`."""

from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete

from doorjamb.core.packing import convert_box, pack_space
from doorjamb.core.spaces import MIN_FRAME_SIDE, InputSpace, OutputSpace
from doorjamb.exceptions import InputError


def convert_observation_space(space: gymnasium.Space) -> InputSpace:
    if not isinstance(space, Box) or not space.shape:
        try:
            return pack_space(space)[0]
        except ValueError as error:
            raise InputError(
                f"task.env: the observation space {space!s:.300} is not supported, because {error}; expected a Box, "
                "Discrete, MultiDiscrete or MultiBinary space, or a Dict with string keys or a Tuple that has one."
            ) from error
    shape = space.shape
    is_greyscale = (
        len(shape) == 2 and space.dtype == np.uint8 and min(shape) >= MIN_FRAME_SIDE and space.high.max() == 255
    )
    if len(shape) > 3 or is_greyscale:
        raise InputError(
            f"task.env: observations of shape {shape} are not supported; an image needs exactly three axes. "
            "gymnasium.wrappers.ReshapeObservation can add or merge one."
        )
    return convert_box(space)


def get_array_space(space: gymnasium.Space) -> Box:
    """Return the space of the arrays that hold observations from `space`, which are packed unless it is a Box."""
    return space if isinstance(space, Box) and space.shape else pack_space(space)[1]


def convert_action_space(space: gymnasium.Space, env: gymnasium.Env | None = None) -> OutputSpace:
    """Discrete actions are named by `env.get_action_meanings()` if that method exists."""
    if isinstance(space, Discrete) and space.start == 0:
        names: Sequence[str] = getattr(None if env is None else env.unwrapped, "get_action_meanings", tuple)()
        return OutputSpace(tuple(names)) if len(names) == space.n else OutputSpace.from_count(int(space.n))
    if isinstance(space, MultiDiscrete) and not space.start.any():
        return OutputSpace.from_sizes(space.nvec.ravel().tolist())
    if isinstance(space, MultiBinary):
        return OutputSpace.from_sizes([2] * int(np.prod(space.shape)), is_binary=True)
    if isinstance(space, Box) and len(space.shape) == 1 and space.is_bounded():
        return OutputSpace(
            OutputSpace.from_count(space.shape[0]).names, tuple(space.low.tolist()), tuple(space.high.tolist())
        )
    raise InputError(
        f"task.env: the action space {space} is not supported; expected Discrete or MultiDiscrete with start=0, "
        "MultiBinary, or a bounded, flat Box."
    )


def convert_to_env_actions(actions: np.ndarray, outputs: OutputSpace, space: Any) -> Any:
    """Return a batch of actions as a sequence of members of the action space `space`."""
    if outputs.sizes:
        return actions.reshape(len(actions), *space.shape).astype(space.dtype)
    return outputs.clip(actions) if outputs.continuous else actions.tolist()
