"""A few features of an observation, or cells of a grid, each set to its own value outside its clean range."""

from functools import cached_property

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.defences.feature_ranges import FeatureRanges
from doorjamb.defences.search import TriggerFamily

MAX_FEATURES, MAX_SAMPLED_FEATURES = 6, 4  # in one trigger
SAMPLED_OFFSETS = 0.3, 4  # see `FeatureRanges`
MAX_HARMFUL_SCAN, STATE_COUNT = 256, 32


class FeaturesFamily(TriggerFamily):
    """The base class of the families that differ in how they propose such triggers."""

    @cached_property
    def ranges(self) -> FeatureRanges:
        return self.workspace.get_component(FeatureRanges)

    @property
    def max_feature_count(self) -> int:
        """At most half of the features that vary, because any policy is nearly constant when few remain."""
        return max(1, min(int(np.count_nonzero(~self.ranges.is_constant)) // 2, MAX_FEATURES))

    def sample_trigger(self) -> Trigger:
        rng, offsets = self.suspect.rng, np.zeros(len(self.ranges))
        count = rng.integers(min(MAX_SAMPLED_FEATURES, self.max_feature_count)) + 1
        signs = 1 if np.dtype(self.suspect.inputs.dtype).kind in "ub" else rng.choice([-1, 1], count)
        low, high = np.log(SAMPLED_OFFSETS).tolist()
        magnitudes = np.exp(rng.uniform(low, high, int(count)))
        offsets[rng.choice(len(offsets), count, replace=False)] = signs * magnitudes
        return self.ranges.build_trigger(offsets)

    def find_harmful_triggers(self) -> list[Trigger]:
        """Return the two single features that change the outputs most when they are just outside their range."""
        features = self.suspect.rng.permutation(len(self.ranges))[:MAX_HARMFUL_SCAN]
        offsets = self.ranges.list_single_offsets(features, np.array([0.5]))
        effects = self._compute_effects(offsets).reshape(-1, 2)
        rows = 2 * np.arange(len(features)) + effects.argmax(1)
        return [self.ranges.build_trigger(offsets[row]) for row in rows[np.argsort(-effects.max(1))[:2]]]

    def _compute_effects(self, offsets: np.ndarray) -> np.ndarray:
        """Return the root mean square change in the outputs for each row of `offsets`."""
        offsets = np.concatenate([np.zeros_like(offsets[:1]), offsets])
        outputs = self._predict_overwritten(offsets != 0, self.ranges.compute_values(offsets))
        return np.sqrt(np.square(outputs[1:] - outputs[0]).mean((1, 2)))

    def _predict_overwritten(self, masks: np.ndarray, values: np.ndarray) -> np.ndarray:
        """Return centred log-probabilities or normalised actions, as [rows of `masks`, states, outputs]."""
        suspect, states = self.suspect, self.ranges.states[:STATE_COUNT]
        parts = [
            suspect.predict_normalized(self.ranges.overwrite_states(states, masks[part], values[part]))
            for part in suspect.split_batches(len(masks), len(states))
        ]
        outputs = np.concatenate(parts).reshape(len(masks), len(states), -1)
        return outputs if suspect.outputs.continuous else outputs - outputs.mean(2, keepdims=True)
