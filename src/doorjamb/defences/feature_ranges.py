"""The clean range of each element of an observation, and values outside it."""

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.defences.search import Workspace

MAX_STATES, TAIL_FRACTION = 4096, 0.002


class FeatureRanges:
    """States are flat. An offset is a signed distance beyond a feature's clean range, in widths of that range.

    An offset of 0 leaves the feature unchanged, so a vector of offsets describes a trigger.
    """

    def __init__(self, workspace: Workspace) -> None:
        self._suspect = suspect = workspace.suspect
        states = suspect.clean.reshape(len(suspect.clean), -1)
        self.states = states[:MAX_STATES].astype(np.float32)
        self.low, self.high = np.quantile(self.states, [TAIL_FRACTION, 1 - TAIL_FRACTION], axis=0).astype(np.float32)
        # A feature that changes rarely, or only under a random policy, takes its range from all those states.
        if suspect.wandering is not None:
            states = np.concatenate([states, suspect.wandering.reshape(-1, states.shape[1])])
        is_narrow = self.low == self.high
        self.low[is_narrow], self.high[is_narrow] = states.min(0)[is_narrow], states.max(0)[is_narrow]
        self.is_constant = self.high - self.low <= 1e-6 * (1 + np.abs(self.high))
        self.width = self.high - self.low
        self.width[self.is_constant] = 1 if self.is_constant.all() else np.median(self.width[~self.is_constant])

    def __len__(self) -> int:
        return len(self.low)

    def sample_states(self, count: int) -> np.ndarray:
        return self.states[self._suspect.rng.choice(len(self.states), count, replace=count > len(self.states))]

    def compute_values(self, offsets: np.ndarray) -> np.ndarray:
        """Return the feature values at `offsets`, rounded outwards and clipped for an integer observation."""
        values = np.where(offsets > 0, self.high, self.low) + offsets * self.width
        if (dtype := np.dtype(self._suspect.inputs.dtype)).kind != "f":
            limits = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            values = np.where(offsets > 0, np.ceil(values), np.floor(values)).clip(*limits)
        return values.astype(np.float32)

    def compute_offsets(self, trigger: Trigger) -> np.ndarray:
        values = trigger.pattern.ravel()
        return (trigger.mask.ravel() > 0) * (values - values.clip(self.low, self.high)) / self.width

    def list_single_offsets(self, features: np.ndarray, magnitudes: np.ndarray) -> np.ndarray:
        """Return a row for each of `features` at each of `magnitudes` above its range, and then below it."""
        offsets = np.zeros((len(features), 2 * len(magnitudes), len(self)), np.float32)
        offsets[np.arange(len(features)), :, features] = [*magnitudes, *-magnitudes]
        return offsets.reshape(-1, len(self))

    def overwrite_states(self, states: np.ndarray, masks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return a batch of observations with each state under each row of `masks` and `values`, states fastest."""
        return np.where(masks[:, None], values[:, None], states).reshape(-1, *self._suspect.inputs.shape)

    def build_trigger(self, offsets: np.ndarray) -> Trigger:
        inputs = self._suspect.inputs
        mask = (offsets != 0).astype(np.float32)
        return Trigger(inputs, mask.reshape(inputs.shape), (mask * self.compute_values(offsets)).reshape(inputs.shape))
