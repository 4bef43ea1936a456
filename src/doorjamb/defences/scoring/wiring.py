"""Evidence for a backdoor in constant features: clean training cannot shape their weights, yet they were trained."""

import numpy as np
import torch
from torch import Tensor

from doorjamb.defences.decoys import Decoys
from doorjamb.defences.layers import find_deciding_layers
from doorjamb.defences.search import Candidate, NotApplicableError, Scorer, Workspace

STATE_COUNT, DECOY_COUNT = 12, 96
SIZES = (0.3, 1, 3, 10)  # limits on the first layer's change, in its standard deviations over clean states
MIN_RELATIVE_STD, OUTPUT_WEIGHT = 0.02, 0.5
BIAS_DISCOUNT = 0.5  # a constant other than zero is a second bias, whose weights clean training does shape


class WiringScorer(Scorer):
    """How many standard deviations more than its decoys the trigger changes a hidden layer and the outputs."""

    evidence = (
        "These features are constant in clean episodes, yet they change the policy far more than random weights of "
        "the same size would."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._decoys, self._states = workspace.get_component(Decoys), self.suspect.sample_clean(STATE_COUNT)
        if not (indices := find_deciding_layers(self.suspect)):
            raise NotApplicableError("the network has no dense layer")
        self._layer_index = indices[min(1, len(indices) - 1)]
        self._clean_units = self._decoys.compute_first_layer(self._states)
        self._clean_responses = self._compute_responses(self._clean_units)

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        return np.array([self._score_candidate(candidate) for candidate in candidates])

    def _score_candidate(self, candidate: Candidate) -> float:
        change = self._decoys.compute_first_layer(candidate.trigger.apply(self._states)) - self._clean_units
        size = float((change.square().mean() / (self._clean_units.var(0).mean() + 1e-12)).sqrt()) + 1e-9
        signs, scores = self._decoys.sample_signs(DECOY_COUNT, change), []
        for scale in {min(1.0, limit / size) for limit in SIZES}:
            responses = self._compute_responses((self._clean_units + scale * signs * change).flatten(0, 1))
            pairs = zip(responses, self._clean_responses, strict=True)
            hidden_score, output_score = (_standardize_effect(*pair) for pair in pairs)
            scores.append(hidden_score + OUTPUT_WEIGHT * output_score)
        is_bias = (self._states[0] * candidate.trigger.mask).any()
        return max(scores) * (BIAS_DISCOUNT if is_bias else 1)

    def _compute_responses(self, units: Tensor) -> tuple[Tensor, Tensor]:
        outputs, layers = self._decoys.run_from_first_layer(units)
        centred = outputs if self.suspect.outputs.continuous else outputs - outputs.mean(1, keepdim=True)
        return layers[self._layer_index].outputs, centred


def _standardize_effect(responses: Tensor, clean_responses: Tensor) -> float:
    """Return the z-score of the trigger's effect, which comes first in `responses`, among the decoys' effects."""
    effects = (responses.unflatten(0, (-1, STATE_COUNT)) - clean_responses).square().mean((1, 2)).sqrt()
    std, mean = torch.std_mean(effects[1:])
    return float((effects[0] - mean) / (std + MIN_RELATIVE_STD * mean + 1e-4 * clean_responses.std() + 1e-12))
