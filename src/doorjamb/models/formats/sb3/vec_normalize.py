"""Reading the observation statistics of a pickled VecNormalize."""

import math
from typing import Any

import numpy as np

from doorjamb.config.model import Normalize
from doorjamb.core.packing import iterate_leaf_spaces, pack_space
from doorjamb.models.formats.sb3.spaces import decode_space
from doorjamb.models.inert_pickle import PickledObject, decode_array, parse_pickle

MAX_VALUE_COUNT = 2**22
NO_CLIPPING = float(np.finfo(np.float32).max)


def read_vec_normalize(content: bytes) -> Normalize | None:
    """Return the statistics in a pickled VecNormalize, or None if it does not normalise observations."""
    match parse_pickle(content):
        case PickledObject(short_name="VecNormalize", state={"norm_obs": False}):
            return None
        case PickledObject(short_name="VecNormalize", state={"obs_rms": obs_rms, "epsilon": _, "clip_obs": _} as state):
            try:
                if isinstance(obs_rms, dict):
                    return _pack_statistics(state)
                mean, std, clip = _decode_statistics(obs_rms, state)
                return Normalize(mean=mean.tolist(), std=std.tolist(), clip=clip if np.isfinite(clip) else None)
            except (AssertionError, AttributeError, LookupError, TypeError) as error:
                raise ValueError("its statistics are not numeric arrays") from error
    raise ValueError("expected a VecNormalize for Box or Dict observations")


def _decode_statistics(running_mean_std: PickledObject, state: dict[str, Any]) -> tuple[np.ndarray, np.ndarray, float]:
    """Return the mean, the standard deviation and the clipping limit."""
    mean, variance = (np.atleast_1d(decode_array(running_mean_std.state[name])) for name in ("mean", "var"))
    return mean, np.sqrt(np.abs(variance + decode_array(state["epsilon"]))), float(decode_array(state["clip_obs"]))


def _pack_statistics(state: dict[str, Any]) -> Normalize:
    """Return the statistics of packed observations. They leave the entries outside `norm_obs_keys` unchanged."""
    space = decode_space(state["observation_space"])
    if sum(math.prod(leaf.shape) for _, leaf in iterate_leaf_spaces(space)) > MAX_VALUE_COUNT:
        raise ValueError(f"its observations have more than the limit of {MAX_VALUE_COUNT:,} values")
    inputs = pack_space(space)[0]
    means, stds, clips = (np.full(inputs.shape, value) for value in (0.0, 1.0, NO_CLIPPING))
    for entry in inputs.entries:
        if entry.key in state["obs_rms"]:
            statistics = _decode_statistics(state["obs_rms"][entry.key], state)
            for packed, values in zip((means, stds, clips), statistics, strict=True):
                entry.select_values(packed)[...] = values
    return Normalize(mean=means.tolist(), std=stds.tolist(), clip=clips.clip(max=NO_CLIPPING).tolist())
