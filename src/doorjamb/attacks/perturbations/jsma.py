"""The Jacobian-based saliency map attack (Papernot et al., 2016)."""

import math

import torch
from torch import Tensor

from doorjamb.attacks.perturbations.batch import PerturbationBatch, compute_gradient
from doorjamb.config.perturb import PerturbSettings
from doorjamb.evaluation.attack_criterion import AttackCriterion


def run_jsma(batch: PerturbationBatch, criterion: AttackCriterion, settings: PerturbSettings) -> Tensor:
    """Set the most salient pair of values to 1, until `criterion` is met or `settings.share` of them are changed.

    Probabilities sum to 1, so the most salient pair has the two largest gradients. The log-odds rank them alike.
    """
    images = batch.clean.clone()
    mask = batch.mask.expand_as(images).flatten(1) > 0
    is_free, max_changes = mask & (images.flatten(1) < 1), settings.share * mask.sum(1)
    rows = torch.arange(len(images), device=batch.device)
    for step in range(settings.steps or math.ceil(max_changes.max() / 2)):
        active_images, active_criterion = images[rows].requires_grad_(), criterion[rows]
        logits = batch.compute_logits(active_images, rows)
        gradient = compute_gradient(-active_criterion.compute_loss(logits), active_images)
        saliency = gradient.flatten(1).masked_fill(~is_free[rows], -math.inf)
        is_active = ~active_criterion.is_met(logits.detach()) & (2 * step < max_changes[rows])
        rows, pairs = rows[is_active], saliency[is_active].topk(2).indices
        if not len(rows):
            break
        images.flatten(1)[rows[:, None], pairs], is_free[rows[:, None], pairs] = 1, False
    return images
