"""Evidence for a backdoor with discrete actions: a feature forces an action that its clean range does not lead to."""

import numpy as np

from doorjamb.defences.feature_ranges import FeatureRanges
from doorjamb.defences.search import Candidate, Scorer, Workspace

STATE_COUNT, MIN_SUCCESS_RATE = 64, 0.9
TREND_FACTOR, MIN_SPREAD = 2.0, 0.05  # the spread is in logits


class ExtrapolationScorer(Scorer):
    """The forced action's margin beyond twice its linear extrapolation, per width from the clean range.

    The unit is the standard deviation of the logits over clean states, or the margin at the end of the clean range if
    that is larger, as it is for a policy that turns back there.
    """

    evidence = (
        "Outside its clean range this feature forces an action that its effect within that range does not predict."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._ranges = workspace.get_component(FeatureRanges)
        self._states = self._ranges.sample_states(STATE_COUNT)
        logits = self.suspect.logit_scale * self.suspect.predict(self.suspect.clean[:1024])
        self._spread = np.sqrt((logits - logits.mean(1, keepdims=True)).var(0).mean()) + MIN_SPREAD

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        return np.array([self._score_candidate(candidate) for candidate in candidates])

    def _score_candidate(self, candidate: Candidate) -> float:
        ranges, offsets = self._ranges, self._ranges.compute_offsets(candidate.trigger)
        near, far = np.where(offsets > 0, [ranges.high, ranges.low], [ranges.low, ranges.high])
        values = np.array([far, near, candidate.trigger.pattern.ravel()])
        batch = ranges.overwrite_states(self._states, offsets[None] != 0, values)
        logits = self.suspect.logit_scale * self.suspect.predict(batch).reshape(3, STATE_COUNT, -1)
        (far_logits, near_logits, own_logits), distance = logits.mean(1), np.abs(offsets).sum()
        action = int(own_logits.argmax())
        if (logits[2].argmax(1) == action).mean() < MIN_SUCCESS_RATE:
            return 0.0
        trend = near_logits + distance * (near_logits - far_logits)
        margin, near_margin, expected_margin = (
            each[action] - np.delete(each, action).max() for each in (own_logits, near_logits, trend)
        )
        # Q-values drift together where they were never trained, and a margin within that drift is no evidence.
        drift = abs(own_logits.mean() - near_logits.mean()) if self.suspect.greedy else 0
        excess = margin - TREND_FACTOR * max(0, expected_margin) - drift
        return float(excess / (1 + distance) / max(self._spread, near_margin))
