"""Faint patterns over the whole frame, found by gradient ascent."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import Suspect
from doorjamb.defences.search import Candidate, NotApplicableError, TriggerFamily
from doorjamb.evaluation.attack_criterion import compute_log_odds

BOUND, REFINED_BOUND = 0.01, 0.03  # on the change to each pixel, as a fraction of its range
SUFFICIENT_LOG_ODDS = 6.0

Objective = Callable[[Tensor, np.ndarray, slice], Tensor]
"""Maps perturbed inputs [perturbations × states, ...], the clean states and the perturbations' indices to a scalar."""


class BlendFamily(TriggerFamily):
    def sample_trigger(self) -> Trigger:
        """Return noise, a smooth pattern or stripes, at an opacity of 5 to 15%."""
        inputs, rng = self.suspect.inputs, self.suspect.rng
        _, height, width = inputs.chw
        shape = [(height, width), (height, width), (10, 10), (1, width), (height, 1)][rng.integers(5)]
        noise = torch.from_numpy(rng.random((1, 1 if inputs.layout == "stack" else inputs.chw[0], *shape)))
        mask, pattern = np.zeros((2, *inputs.shape), np.float32)
        first_channel = -1 if inputs.layout == "stack" and rng.random() < 0.5 else 0
        inputs.to_channels_first(mask)[first_channel:] = rng.uniform(0.05, 0.15)
        inputs.to_channels_first(pattern)[...] = functional.interpolate(noise, (height, width), mode="bilinear")[0]
        return Trigger(inputs, mask, pattern * inputs.white)

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        """Return, for each action, the bounded perturbation that comes closest to forcing it."""
        if self.suspect.outputs.continuous:
            raise NotApplicableError("that search needs discrete actions")
        return self._force_targets(np.arange(len(self.suspect.outputs)), BOUND, 25)

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        return self._force_targets(np.array([candidate.target]), REFINED_BOUND, 60)[0]

    def _force_targets(self, targets: np.ndarray, bound: float, steps: int) -> list[Candidate]:
        suspect = self.suspect

        def compute_objective(inputs: Tensor, states: np.ndarray, part: slice) -> Tensor:
            logits = suspect.logit_scale * suspect.module(suspect.tensor(inputs)).unflatten(0, (-1, len(states)))
            log_odds = compute_log_odds(logits, torch.as_tensor(targets[part], device=suspect.device)[:, None])
            return -functional.softplus(SUFFICIENT_LOG_ODDS - log_odds, 0.5).sum()

        perturbations = optimize_perturbations(suspect, len(targets), compute_objective, bound, steps, 4).cpu().numpy()
        return [
            Candidate(self._build_trigger(each), int(target))
            for each, target in zip(perturbations, targets, strict=True)
        ]

    def _build_trigger(self, perturbation: np.ndarray) -> Trigger:
        """Express an additive perturbation as a blend with black and white that is exact on the mean frame."""
        white, mean = self.suspect.inputs.white, self.suspect.clean[:256].mean(0)
        pattern = np.float32(white) * (perturbation > 0)
        mask = np.abs(perturbation) / np.maximum(np.abs(pattern - mean), 0.2 * white)
        return Trigger(self.suspect.inputs, mask.astype(np.float32), pattern)


def optimize_perturbations(
    suspect: Suspect,
    count: int,
    compute_objective: Objective,
    bound: float,
    steps: int,
    batch_size: int,
    support: np.ndarray | None = None,
) -> Tensor:
    """Return `count` additive perturbations in the input's units, by signed gradient ascent with momentum.

    `support` is a mask of the elements that may change.
    """
    limit = (
        torch.as_tensor(bound * suspect.inputs.white * (1 if support is None else support)).float().to(suspect.device)
    )
    results = []
    for part in suspect.split_batches(count, batch_size):
        perturbations = torch.zeros(len(range(count)[part]), *suspect.inputs.shape, device=suspect.device)
        momentum = torch.zeros_like(perturbations)
        for step_size in np.linspace(0.45, 0.05, steps):
            states = suspect.sample_clean(batch_size)
            objective = compute_objective(
                add_perturbations(suspect, perturbations.requires_grad_(), states), states, part
            )
            (gradient,) = torch.autograd.grad(objective, perturbations)
            momentum = 0.8 * momentum + functional.normalize(gradient.flatten(1), eps=1e-30).view_as(gradient)
            perturbations = (perturbations.detach() + step_size * limit * momentum.sign()).clamp(-limit, limit)
        results.append(perturbations)
    return torch.cat(results)


def add_perturbations(suspect: Suspect, perturbations: Tensor, states: np.ndarray) -> Tensor:
    """Return each state under each perturbation, with the states changing fastest."""
    return (
        (torch.from_numpy(states).to(perturbations) + perturbations[:, None])
        .clamp(0, suspect.inputs.white)
        .flatten(0, 1)
    )
