"""Overwritten features that are constant in clean episodes, one at a time or together."""

import numpy as np

from doorjamb.defences.search import Candidate, NotApplicableError
from doorjamb.defences.trigger_families.single_features import SingleFeatureFamily

OFFSET, SINGLE_COUNT = 4, 3  # see `FeatureRanges`
MIN_RELATIVE_EFFECT = 0.3  # for a feature to join the most effective one, or for the other sign to replace its own


class ConstantFeaturesFamily(SingleFeatureFamily):
    def select_features(self) -> np.ndarray:
        if not self.ranges.is_constant.any():
            raise NotApplicableError("no feature is constant")
        return np.flatnonzero(self.ranges.is_constant)

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        """Return, above the clean values and below them, the most effective features one at a time and together."""
        (features, effects), candidates = self._measure_features(), []
        for sign, side_effects in zip((1, -1), effects.T, strict=True):
            groups = list(features[np.argsort(-side_effects)[:SINGLE_COUNT], None])
            if len(joint := features[side_effects > MIN_RELATIVE_EFFECT * side_effects.max()]) > 1:
                groups.append(joint)
            for group in groups:
                offsets = sign * OFFSET * np.isin(np.arange(len(self.ranges)), group)
                candidates.append(Candidate(self.ranges.build_trigger(offsets), None))
        return candidates

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Prefer values above the constant if they work too: the weights do not show the sign, and those are usual."""
        offsets = self.ranges.compute_offsets(candidate.trigger)
        own_effect, positive_effect = self._compute_effects(np.array([offsets, np.abs(offsets)]))
        if positive_effect > MIN_RELATIVE_EFFECT * own_effect:
            candidate = Candidate(self.ranges.build_trigger(np.abs(offsets)), None)
        return super().refine_candidate(candidate)
