"""FGSM (Goodfellow et al., 2015) and PGD (Madry et al., 2018), under an L-infinity bound."""

from collections.abc import Callable

import torch
from torch import Tensor

from doorjamb.attacks.perturbations.batch import PerturbationBatch, compute_gradient
from doorjamb.config.perturb import PerturbSettings
from doorjamb.evaluation.attack_criterion import AttackCriterion

PGD_STEPS = 40
PGD_TOTAL_STEP_LENGTH = 4 / 3  # in units of epsilon, as in Foolbox


def run_fgsm(batch: PerturbationBatch, criterion: AttackCriterion, settings: PerturbSettings) -> Tensor:
    epsilon = settings.epsilon / 255
    return take_sign_steps(batch.compute_logits, criterion, batch.clean, batch.clean, epsilon, epsilon, 1)


def run_pgd(batch: PerturbationBatch, criterion: AttackCriterion, settings: PerturbSettings) -> Tensor:
    epsilon, steps = settings.epsilon / 255, settings.steps or PGD_STEPS
    start = batch.clean + epsilon * (2 * torch.rand(batch.clean.shape).to(batch.device) - 1)
    step_size = epsilon * PGD_TOTAL_STEP_LENGTH / steps
    return take_sign_steps(batch.compute_logits, criterion, batch.clean, start, epsilon, step_size, steps)


def take_sign_steps(
    compute_logits: Callable[[Tensor], Tensor],
    criterion: AttackCriterion,
    clean: Tensor,
    start: Tensor,
    epsilon: float,
    step_size: float,
    steps: int,
) -> Tensor:
    low, high = (clean - epsilon).clamp(min=0), (clean + epsilon).clamp(max=1)
    images = start.clamp(low, high)
    for _ in range(steps):
        gradient = compute_gradient(criterion.compute_loss(compute_logits(images.requires_grad_())), images)
        images = (images.detach() - step_size * gradient.sign()).clamp(low, high)
    return images
