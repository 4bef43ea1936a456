"""Evidence for an untargeted backdoor: a trigger that was trained to make the policy uniform."""

import numpy as np

from doorjamb.defences.responses import compute_negentropy
from doorjamb.defences.scoring.imprint import Imprint
from doorjamb.defences.search import Candidate, NotApplicableError, Scorer, Workspace

COLLAPSE_WEIGHT = 0.12
FINALIST_COUNT, FINAL_STATES = 30, 24


class IndecisionScorer(Scorer):
    """The dense layer's imprint of a uniform policy, plus the log of how much closer to uniform the policy becomes."""

    evidence = "This trigger leaves the policy undecided in all states, whereas a natural weakness forces some action."

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        if self.suspect.outputs.continuous:
            raise NotApplicableError("that search needs discrete actions")
        self._imprint = workspace.get_component(Imprint)

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        finalists = np.argsort(-self._score_on_states(candidates, 4))[:FINALIST_COUNT]
        statistics = np.zeros(len(candidates))
        statistics[finalists] = self._score_on_states([candidates[index] for index in finalists], FINAL_STATES)
        return statistics

    def _score_on_states(self, candidates: list[Candidate], state_count: int) -> np.ndarray:
        states = self.suspect.sample_clean(state_count)
        matches, responses = self._imprint.measure_candidates(candidates, states)
        collapse = compute_negentropy(self.suspect.predict_normalized(states)) / compute_negentropy(responses)
        return matches[:, 0] + COLLAPSE_WEIGHT * np.log(collapse)
