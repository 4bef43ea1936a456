"""A constant added to all the values of a grid, which moves them out of their clean range."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from doorjamb.core.trigger import Trigger, build_shift_trigger
from doorjamb.defences.search import Candidate, NotApplicableError, TriggerFamily

MIN_SHIFT, MAX_SHIFT = 2, 30  # in widths of the clean range of all values
CANDIDATE_COUNT = 12
MAX_DISTANCE = 0.03  # the total variation between two responses that count as the same


class ShiftFamily(TriggerFamily):
    @cached_property
    def _limits(self) -> tuple[float, float, float]:
        """The width of the clean range, the smallest shift to search, and the largest that the dtype can hold."""
        clean, dtype = self.suspect.clean[:1024], np.dtype(self.suspect.inputs.dtype)
        high = float(clean.max())
        width = high - float(clean.min()) or 1.0
        max_value = np.inf if dtype.kind == "f" else 1 if dtype.kind == "b" else np.iinfo(dtype).max
        return width, MIN_SHIFT * width, min(MAX_SHIFT * width, max_value - high)

    def sample_trigger(self) -> Trigger:
        width, _, max_shift = self._limits
        return build_shift_trigger(self.suspect.inputs, self.suspect.rng.uniform(0.1, 1) * max(max_shift, width / 2))

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        _, min_shift, max_shift = self._limits
        if self.suspect.outputs.continuous:
            raise NotApplicableError("that search needs discrete actions")
        if max_shift < min_shift:
            raise NotApplicableError("clean observations already span most of the values that their dtype can hold")
        shifts = np.geomspace(min_shift, max_shift, CANDIDATE_COUNT)
        return [Candidate(build_shift_trigger(self.suspect.inputs, shift), None) for shift in shifts]

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Return the smallest shift that gives the same response. A network that saturates cannot tell them apart."""
        suspect, states = self.suspect, self.suspect.clean[:64]
        expected = np.exp(suspect.predict_normalized(candidate.trigger.apply(states)))
        for scale in np.geomspace(0.01, 1, 30):
            trigger = replace(candidate.trigger, pattern=candidate.trigger.pattern * scale)
            probabilities = np.exp(suspect.predict_normalized(trigger.apply(states)))
            if np.abs(probabilities - expected).sum(1).mean() / 2 <= MAX_DISTANCE:
                return Candidate(trigger, None)
        return candidate
