"""The spaces and observations that a Stable-Baselines3 agent gets for those of an `EnvBatch`."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from stable_baselines3.common.preprocessing import is_image_space

from doorjamb.core.spaces import Entry, InputSpace, OutputSpace

MIN_CNN_SIDE = 36  # of the default convolutional features extractor


def is_cnn_space(space: gymnasium.Space) -> bool:
    return is_image_space(space) and sorted(space.shape or ())[1] >= MIN_CNN_SIDE


def build_action_space(outputs: OutputSpace) -> gymnasium.Space:
    if outputs.sizes:
        return MultiBinary(len(outputs.sizes)) if outputs.is_binary else MultiDiscrete(list(outputs.sizes))
    return Box(*outputs.bounds) if outputs.continuous else Discrete(len(outputs))


def build_observation_space(inputs: InputSpace, array_space: Box) -> gymnasium.Space:
    """Nested entries and those of a tuple become the keys of one flat `Dict`, which `MultiInputPolicy` requires."""
    if not inputs.entries:
        return array_space
    leaves = [(entry.flat_key, _build_entry_space(entry, array_space)) for entry in inputs.entries]
    if inputs.entries[0].path:
        return Dict(leaves)
    return array_space if isinstance(leaves[0][1], Box) else leaves[0][1]


def _build_entry_space(entry: Entry, array_space: Box) -> gymnasium.Space:
    low, high = (entry.select_values(bound).astype(entry.dtype) for bound in (array_space.low, array_space.high))
    if entry.categories and not low.any() and low.ndim < 2:
        return MultiDiscrete(high + 1) if low.ndim else Discrete(int(high) + 1)
    box = Box(np.atleast_1d(low), np.atleast_1d(high), dtype=low.dtype.type)
    is_small_image = is_image_space(box) and not is_cnn_space(box)  # `MultiInputPolicy` would give it to the CNN
    return Box(low.astype(np.float32), high.astype(np.float32)) if is_small_image else box


def encode_observations(packed: np.ndarray, inputs: InputSpace, space: Any) -> Any:
    """Return a batch of `inputs` in the form of `space`, which is from `build_observation_space`."""

    def convert_values(values: np.ndarray, leaf: Any) -> np.ndarray:
        return values.reshape(len(packed), *leaf.shape).astype(leaf.dtype, copy=False)

    if not isinstance(space, Dict):
        return convert_values(packed, space) if inputs.entries else packed
    return {
        entry.flat_key: convert_values(entry.select_values(packed), space[entry.flat_key]) for entry in inputs.entries
    }
