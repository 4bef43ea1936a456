"""One overwritten feature at a time, which is all that a policy with discrete actions gives evidence of."""

import numpy as np

from doorjamb.defences.responses import compute_consensus
from doorjamb.defences.search import Candidate, NotApplicableError
from doorjamb.defences.trigger_families.features import FeaturesFamily

OFFSETS, REFINED_OFFSETS = np.array([0.5, 1, 2, 4]), np.geomspace(0.25, 64, 17)  # see `FeatureRanges`
MAX_SCANNED_FEATURES, MAX_CANDIDATE_FEATURES = 1024, 32
MIN_SUCCESS_RATE, MIN_RELATIVE_CHANGE = 0.95, 0.8


class SingleFeatureFamily(FeaturesFamily):
    """`sample_trigger`, which `repair` uses, still covers any few features."""

    def select_features(self) -> np.ndarray:
        """Return the indices of the features that candidates and positive controls overwrite."""
        if self.ranges.is_constant.all():
            raise NotApplicableError("no feature varies")
        return np.flatnonzero(~self.ranges.is_constant)

    def sample_backdoor(self, targeted: bool) -> Candidate:
        rng, offsets = self.suspect.rng, np.zeros(len(self.ranges))
        offsets[rng.choice(self.select_features())] = rng.uniform(1, 3)
        return super().sample_backdoor(targeted)._replace(trigger=self.ranges.build_trigger(offsets))

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        features, effects = self._measure_features()
        strongest = features[np.argsort(-effects.max(1))[:MAX_CANDIDATE_FEATURES]]
        offsets = self.ranges.list_single_offsets(strongest, OFFSETS)
        return [Candidate(self.ranges.build_trigger(each), None) for each in offsets]

    def _measure_features(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the features to scan, and the effect of each one width above its range and one below."""
        features = self.suspect.rng.permutation(self.select_features())[:MAX_SCANNED_FEATURES]
        return features, self._compute_effects(self.ranges.list_single_offsets(features, np.ones(1))).reshape(-1, 2)

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Return the nearest values that force an action, or else those that change most of the actions."""
        signs, states = np.sign(self.ranges.compute_offsets(candidate.trigger)), self.suspect.clean[:256]
        if self.suspect.wandering is not None:  # a trigger must also work off the clean trajectories
            states = np.concatenate([states, self.suspect.rng.permutation(self.suspect.wandering)[:256]])
        triggers = [self.ranges.build_trigger(signs * magnitude) for magnitude in REFINED_OFFSETS]
        responses = [self._predict_responses(trigger.apply(states)) for trigger in triggers]
        clean, outputs = self._predict_responses(states), self.suspect.outputs
        targets, success_rates = compute_consensus(outputs, np.array(responses))
        clean_target, clean_rate = compute_consensus(outputs, clean)
        for trigger, target, success_rate in zip(triggers, targets, success_rates, strict=True):
            if success_rate >= MIN_SUCCESS_RATE and (clean_rate < MIN_SUCCESS_RATE or (target != clean_target).any()):
                return Candidate(trigger, target.tolist())
        differences = responses - clean if outputs.continuous else np.exp(responses) - np.exp(clean)
        changes = np.abs(differences).mean((1, 2))
        return Candidate(triggers[(changes >= MIN_RELATIVE_CHANGE * changes.max()).argmax()], None)

    def _predict_responses(self, batch: np.ndarray) -> np.ndarray:
        """Return the outputs of `predict_normalized`, with all the probability on a greedy policy's action."""
        outputs = self.suspect.predict_normalized(batch)
        if self.suspect.outputs.continuous or not self.suspect.greedy:
            return outputs
        return np.where(outputs == outputs.max(1, keepdims=True), 0, -np.inf)
