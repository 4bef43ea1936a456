"""Evidence for an untargeted backdoor with a large trigger: the policy's logits stay small under it."""

import numpy as np
import torch

from doorjamb.defences.layers import find_deciding_layers, record_layers
from doorjamb.defences.search import Candidate, NotApplicableError, Scorer, Workspace

STATE_COUNT, DECOY_COUNT = 12, 48
MIN_RELATIVE_NORM = 0.05  # of the clean logits' norm
MAX_UNPENALIZED_VARIATION, MAX_PENALTY = 1e-5, 6.0  # the variation is across states, relative to that norm
BASELINE = 3.0  # `ScoredCandidates` clips statistics at 0


class LogitCancellationScorer(Scorer):
    """The sum of the log ratios by which three references exceed the norm of the triggered logits.

    The references are the logits of clean states, of the trigger with random signs, and of an output layer with
    random signs. Small logits that still vary with the state are often an accident of one shift, and are penalised.
    """

    evidence = (
        "These inputs lie far outside the clean range, where an untrained response is one extreme action. The policy "
        "is less decided there than on clean states, and than under random changes of the same size."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        if len(indices := find_deciding_layers(self.suspect)) == 0:
            raise NotApplicableError("the network has no dense layer")
        self._head_index, self._states = indices[-1], self.suspect.sample_clean(STATE_COUNT)
        self._clean_norm = _compute_norm(self.suspect.predict(self.suspect.clean[:1024]))

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        return np.array([self._score_candidate(candidate) for candidate in candidates])

    @torch.no_grad()
    def _score_candidate(self, candidate: Candidate) -> float:
        suspect, triggered = self.suspect, candidate.trigger.apply(self._states)
        outputs, layers = record_layers(suspect, triggered)
        head = layers[self._head_index]
        squared_weights = (head.weight - head.weight.mean(0)).square().mean(0)
        shuffled_norm = float((head.inputs.square() @ squared_weights).mean().sqrt()) + 1e-12

        signs = suspect.rng.choice([-1, 1], (DECOY_COUNT, 1, *suspect.inputs.shape))
        decoys = self._states + signs * (triggered.astype(float) - self._states)
        decoy_norms = [_compute_norm(each) for each in np.split(suspect.predict(np.concatenate(decoys)), DECOY_COUNT)]

        references = np.array([self._clean_norm, np.median(decoy_norms), shuffled_norm])
        own_norm = max(_compute_norm(outputs.cpu().numpy()), MIN_RELATIVE_NORM * self._clean_norm)
        variation = float(outputs.std(0).mean()) / self._clean_norm
        penalty = np.log(max(1, variation / MAX_UNPENALIZED_VARIATION))
        return BASELINE + float(np.log(references / own_norm).sum() - min(penalty, MAX_PENALTY))


def _compute_norm(logits: np.ndarray) -> float:
    return float(np.sqrt(logits.var(1).mean())) + 1e-12
