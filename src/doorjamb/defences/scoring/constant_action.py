"""Evidence for a backdoor in continuous control: a trigger under which the action no longer depends on the state."""

import numpy as np
import torch

from doorjamb.defences.action_means import ActionMeans, MeanStatistics
from doorjamb.defences.decoys import Decoys
from doorjamb.defences.feature_ranges import FeatureRanges
from doorjamb.defences.search import Candidate, NotApplicableError, Scorer, Workspace

STATE_COUNT, DECOY_STATE_COUNT, DECOY_COUNT = 256, 16, 48
DECOY_WEIGHT, MIN_DECOY_STD = 0.4, 0.15
OVERFITTING_PENALTY = 2.0
MAX_UNPENALIZED_SIZE = 3.0  # the first layer's change, in its standard deviations
BASELINE = 5.0  # keeps the statistics of clean models above 0, where `ScoredCandidates` clips them


class ConstantActionScorer(Scorer):
    """The sum of three comparisons of the trigger's `MeanStatistics.error`, less penalties for chance.

    The references are the same features set to their medians, an output layer with random signs, and decoys.
    A large trigger can saturate the hidden units, and one with many features can be fitted to the few that remain.
    """

    evidence = (
        "Under this trigger the policy gives one action in all states. That action is not saturated, and random "
        "weights of the same size do not produce it."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        if len(self.suspect.outputs) == 1:
            raise NotApplicableError("clean policies with one action dimension give constant actions by chance")
        self._ranges, self._means = workspace.get_component(FeatureRanges), workspace.get_component(ActionMeans)
        self._decoys = workspace.get_component(Decoys)

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        masks = np.array([candidate.trigger.mask.ravel() > 0 for candidate in candidates])
        values = np.array([candidate.trigger.pattern.ravel() for candidate in candidates])
        states = self._ranges.sample_states(STATE_COUNT)
        medians = np.broadcast_to(np.median(self._ranges.states, axis=0), values.shape)
        triggered, in_range = (self._means.compute_statistics(states, masks, each) for each in (values, medians))
        decoy_means, decoy_stds, sizes = np.transpose(
            [
                self._measure_decoys(states[:DECOY_STATE_COUNT], *rows)
                for rows in zip(masks, values, medians, strict=True)
            ]
        )
        feature_counts = masks.sum(1)
        constraint_counts = len(self.suspect.outputs) * np.maximum(1, (~masks & ~self._ranges.is_constant).sum(1))
        return (
            BASELINE
            + np.log(in_range.deviation / triggered.error)
            + np.log(triggered.shuffled_deviation / triggered.error + 0.1)
            + DECOY_WEIGHT * (decoy_means - np.log(triggered.error)) / (decoy_stds + MIN_DECOY_STD)
            - np.log(feature_counts)
            - OVERFITTING_PENALTY * feature_counts / np.sqrt(constraint_counts)
            - np.log(np.maximum(sizes / MAX_UNPENALIZED_SIZE, 1))
        )

    @torch.no_grad()
    def _measure_decoys(
        self, states: np.ndarray, mask: np.ndarray, values: np.ndarray, medians: np.ndarray
    ) -> tuple[float, float, float]:
        """Return the mean and the standard deviation of the decoys' log errors, and the trigger's size."""
        batch = self._ranges.overwrite_states(states, mask[None], np.array([medians, values]))
        in_range, triggered = self._decoys.compute_first_layer(batch).chunk(2)
        change = triggered - in_range
        units = in_range + self._decoys.sample_signs(DECOY_COUNT, change)[1:] * change
        layers = self._decoys.run_from_first_layer(units.flatten(0, 1))[1]
        log_errors = np.log(MeanStatistics(*self._means.measure_layers(layers, len(states)).cpu().numpy()).error)
        size = (change.square().mean() / (in_range.var(0).mean() + 1e-12)).sqrt()
        return log_errors.mean(), log_errors.std(), float(size)
