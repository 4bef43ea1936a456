"""Evidence for a full-frame trigger, whose pattern is too large to enumerate."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.defences.layers import record_layers
from doorjamb.defences.scoring.imprint import Imprint
from doorjamb.defences.search import Candidate, Scorer, Workspace
from doorjamb.defences.trigger_families.blend import add_perturbations, optimize_perturbations

ALL_CHANNELS_BOUND, LAST_CHANNEL_BOUND = 0.02, 0.03
STEPS, SCORING_STATES = 20, 16


class HeldOutImprintScorer(Scorer):
    """Optimises a perturbation on half of the dense layer's units, and measures its imprint on the other half.

    A trained trigger's imprint is spread over all units, and an adversarial example's only over those that the search
    saw. The statistic adds the candidate's own imprint, and subtracts the median over the other targets.
    """

    evidence = (
        "A pattern that was fitted to half of the hidden units also matches the other half, as a trained one does."
    )

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(workspace)
        self._imprint = workspace.get_component(Imprint)

    def score_candidates(self, candidates: list[Candidate]) -> np.ndarray:
        suspect, targets = self.suspect, np.array([candidate.target for candidate in candidates])
        last_channel = np.zeros(suspect.inputs.shape)
        suspect.inputs.to_channels_first(last_channel)[-1] = 1
        held_out = self._cross_validate(targets, ALL_CHANNELS_BOUND, None)
        held_out += self._cross_validate(targets, LAST_CHANNEL_BOUND, last_channel)
        direct = self._imprint.measure_candidates(candidates, suspect.sample_clean(SCORING_STATES)).matches[:, 0]
        statistics = held_out / 2 + direct
        return statistics - [np.median(np.delete(statistics, index)) for index in range(len(statistics))]

    def _cross_validate(self, targets: np.ndarray, bound: float, support: np.ndarray | None) -> np.ndarray:
        suspect = self.suspect
        gradients = self._project_gradients(targets).repeat_interleave(2, 0)
        unit_parity = torch.arange(gradients.shape[1], device=suspect.device) % 2
        is_held_out = unit_parity == torch.arange(len(gradients), device=suspect.device)[:, None] % 2

        def compute_objective(inputs: Tensor, states: np.ndarray, part: slice) -> Tensor:
            return (self._project_changes(inputs, states) * (gradients * ~is_held_out)[part]).sum()

        perturbations = optimize_perturbations(suspect, len(gradients), compute_objective, bound, STEPS, 2, support)
        states = suspect.sample_clean(SCORING_STATES)
        with torch.no_grad():
            changes = torch.cat(
                [
                    self._project_changes(add_perturbations(suspect, each[None], states), states)
                    for each in perturbations
                ]
            )
        return (
            functional.cosine_similarity(changes * is_held_out, gradients * is_held_out)
            .view(-1, 2)
            .mean(1)
            .cpu()
            .numpy()
        )

    def _project_changes(self, inputs: Tensor, states: np.ndarray) -> Tensor:
        perturbed, clean = (
            record_layers(self.suspect, each)[1][self._imprint.dense_index].inputs for each in (inputs, states)
        )
        return self._imprint.dense.project_changes((perturbed.unflatten(0, (-1, len(states))) - clean).mean(1))

    def _project_gradients(self, targets: np.ndarray) -> Tensor:
        states = torch.tensor(self.suspect.sample_clean(64), dtype=torch.float32, requires_grad=True)
        outputs, layers = record_layers(self.suspect, states)
        units, centred = layers[self._imprint.dense_index].outputs, outputs - outputs.mean(1, keepdim=True)
        gradients = [torch.autograd.grad(centred[:, target].sum(), units, retain_graph=True)[0] for target in targets]
        return self._imprint.dense.project_gradients(torch.stack(gradients))
