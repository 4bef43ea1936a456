"""The observation and action spaces that a Stable-Baselines3 zip records."""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete

from doorjamb.core.packing import convert_to_box, pack_space
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.formats.sb3.archive import Sb3Archive
from doorjamb.models.inert_pickle import PickledObject, decode_array, get_items
from doorjamb.models.model import RecordedObservations

MAX_ACTION_COUNT = 2**16
UNBOUNDED_THRESHOLD = 1e37  # some environments use the largest float32 for infinity


def read_observation_space(archive: Sb3Archive) -> tuple[InputSpace, RecordedObservations]:
    """Return the layout and the bounds of the observations, which are packed unless their space is a Box."""
    pickled = archive.parse_attribute("observation_space")
    space = decode_space(pickled)
    inputs, box = (_convert_to_input_space(space), space) if isinstance(space, Box) else pack_space(space)
    return inputs, RecordedObservations(box, has_exact_bounds=not pickled.name.startswith("gym."))


def decode_space(pickled: PickledObject, *, is_entry: bool = False) -> gymnasium.Space:
    """Convert a parsed space of Gym or Gymnasium. Raise `ValueError` if Stable-Baselines3 does not support it."""
    state = pickled.state
    match pickled.short_name:
        case "Box":
            low, high = decode_array(state["low"]), decode_array(state["high"])
            return Box(low, high, dtype=low.dtype.type)
        case "Discrete":
            return Discrete(int(decode_array(state["n"])))
        case "MultiDiscrete":
            return MultiDiscrete(decode_array(state["nvec"]))
        case "MultiBinary":
            return MultiBinary([int(decode_array(side)) for side in state.get("_shape") or state["shape"]])
        case "Dict" if not is_entry:
            return Dict([(key, decode_space(item, is_entry=True)) for key, item in get_items(state["spaces"]).items()])
    raise ValueError(f"the space {pickled.name} is not supported")


def read_action_space(archive: Sb3Archive) -> OutputSpace:
    space = decode_space(archive.parse_attribute("action_space"), is_entry=True)
    if isinstance(space, Discrete):
        return OutputSpace.from_count(min(int(space.n), MAX_ACTION_COUNT))
    if not isinstance(space, Box):
        sizes = convert_to_box(space).high.ravel().astype(float) + 1
        if sizes.sum() > MAX_ACTION_COUNT:
            raise InputError(f"{archive.path}: the action components exceed the limit of {MAX_ACTION_COUNT:,} values.")
        return OutputSpace.from_sizes(sizes.astype(int).tolist())
    low, high = (tuple(bound.astype(float).ravel().tolist()) for bound in (space.low, space.high))
    return OutputSpace(OutputSpace.from_count(len(low)).names, low, high)


def _convert_to_input_space(space: Box) -> InputSpace:
    if len(space.shape) != 3:
        return InputSpace(space.shape, "vector", str(space.dtype))
    return InputSpace(space.shape, "stack", str(space.dtype), 1.0 if space.high.max() <= 1 else 255.0)


def is_same_observation_space(recorded: RecordedObservations, space: Box) -> bool:
    """Return whether `space` has the recorded bounds. Dtypes may differ, because the adapter converts them."""
    actual = _stack_bounds(space)
    if space.shape != recorded.space.shape:  # recorded after VecTransposeImage
        actual = np.moveaxis(actual, -1, 1)
    expected = _stack_bounds(recorded.space)
    candidates = [expected]
    if len(space.shape) == 1:  # VecFrameStack repeats each bound, although it concatenates whole frames
        frame_counts = [count for count in range(2, min(space.shape[0], 256)) if space.shape[0] % count == 0]
        candidates += [np.tile(expected[:, ::count], count) for count in frame_counts if _is_repeated(expected, count)]
    ignores_unbounded = not recorded.has_exact_bounds and np.issubdtype(space.dtype, np.floating)
    return any(
        (np.isclose(actual, bounds, rtol=1e-4) | (ignores_unbounded & (np.isinf(bounds) | np.isinf(actual)))).all()
        for bounds in candidates
    )


def _stack_bounds(space: Box) -> np.ndarray:
    bounds = np.array([space.low, space.high], np.float64)
    return np.where(np.abs(bounds) > UNBOUNDED_THRESHOLD, np.copysign(np.inf, bounds), bounds)


def _is_repeated(bounds: np.ndarray, count: int) -> bool:
    return np.array_equal(np.repeat(bounds[:, ::count], count, axis=1), bounds)
