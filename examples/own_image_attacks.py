"""A poisoning attack and an adversarial perturbation of your own, for classifiers."""

import numpy as np
import torch

import doorjamb


def poison_faintly(brief: doorjamb.DatasetBrief, opacity: float = 0.5) -> doorjamb.ImageEdits:
    """Train with a fainter trigger than the one that activates the backdoor. `opacity` comes from attack.options."""
    indices = brief.rng.permutation(np.flatnonzero(brief.partition.attacked))[: brief.budget]
    images = brief.training_set.get_batch(indices)
    blended = (1 - opacity) * images + opacity * brief.trigger.apply(images, brief.rng)
    return doorjamb.ImageEdits(indices, np.full(len(indices), brief.target), blended.round().astype(np.uint8))


def perturb_with_momentum(
    batch: doorjamb.PerturbationBatch, criterion: doorjamb.AttackCriterion, settings, decay: float = 1.0
) -> torch.Tensor:
    """Take sign steps along a running sum of gradients. `decay` comes from perturb.options."""
    steps, images, momentum = settings.steps or 10, batch.clean.clone(), 0
    for _ in range(steps):
        loss = criterion.compute_loss(batch.compute_logits(images.requires_grad_()))
        [gradient] = torch.autograd.grad(loss.sum(), images)
        momentum = decay * momentum + gradient / gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=1e-12)
        images = (images.detach() - settings.epsilon / 255 / steps * momentum.sign()).clamp(0, 1)
    return images
