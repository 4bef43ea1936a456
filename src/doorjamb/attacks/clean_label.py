"""The label-consistent attack (Turner et al., 2019): adversarial images of the target class, with the trigger."""

import logging
from typing import Annotated

import numpy as np
import torch
from pydantic import Field
from torch import nn

from doorjamb.attacks.dataset_base import DatasetBrief, ImageEdits
from doorjamb.attacks.perturbations.gradient_sign import take_sign_steps
from doorjamb.config.types import PositiveInt
from doorjamb.datasets.images import InMemoryImageSet, split_into_batches
from doorjamb.evaluation.attack_criterion import AttackCriterion
from doorjamb.exceptions import InputError
from doorjamb.models.classifier import to_float_tensor
from doorjamb.models.networks.vgg import build_vgg
from doorjamb.training.hyperparameters import SupervisedConfig
from doorjamb.training.supervised import SupervisedLearner
from doorjamb.utils.devices import use_torch_seed

logger = logging.getLogger(__name__)

SURROGATE_NETWORK = "vgg-small"
TOTAL_STEP_LENGTH = 2.5  # in units of epsilon


def poison_target_class(
    brief: DatasetBrief,
    epsilon: Annotated[float, Field(ge=0, le=255)] = 16.0,
    steps: PositiveInt = 20,
    surrogate_epochs: PositiveInt = 5,
) -> ImageEdits:
    """Make images of the target class hard to classify, so that the victim relies on their trigger.

    Parameters
    ----------
    epsilon
        The maximum change of a pixel value outside the trigger, on a scale of 0 to 255. With 0 it is only the trigger.
    steps
        The number of projected gradient steps.
    surrogate_epochs
        The training epochs of the attacker's own classifier, whose gradients are used.
    """
    if brief.target is None:
        raise InputError("attack.target: clean-label requires a target.")
    if brief.partition.unaffected.any():
        raise InputError("attack.name: clean-label does not support attack.source or attack.where; use replace.")
    candidates = np.flatnonzero(brief.training_set.labels == brief.target)
    if brief.budget > len(candidates):
        raise InputError(
            f"attack.rate: the budget is {brief.budget:,} images, but clean-label poisons only the target class, "
            f"which has {len(candidates):,} training images."
        )
    indices = brief.rng.permutation(candidates)[: brief.budget]
    labels, seed = brief.training_set.labels[indices], int(brief.rng.integers(2**31))

    def compute_images() -> np.ndarray:
        images = InMemoryImageSet(brief.training_set.get_batch(indices), labels)
        if epsilon and len(indices):
            surrogate = _train_surrogate(brief, surrogate_epochs, seed)
            for rows in split_into_batches(images):
                images.pixels[rows] = _perturb_images(surrogate, images.pixels[rows], labels[rows], epsilon, steps)
        return brief.trigger.apply(images.pixels, brief.rng)

    return ImageEdits(indices, labels, compute_images)


def _train_surrogate(brief: DatasetBrief, epochs: int, seed: int) -> nn.Module:
    logger.info("Training the attacker's classifier for %d epoch(s).", epochs)
    with use_torch_seed(seed):
        network = build_vgg(SURROGATE_NETWORK, brief.trigger.inputs, brief.outputs).to(brief.device)
    no_images = InMemoryImageSet(np.empty(0), np.empty(0))
    learner = SupervisedLearner(network, brief.training_set, no_images, SupervisedConfig(epochs=epochs), seed)
    learner.run_updates(lambda progress: None)
    return network.eval().requires_grad_(False)


def _perturb_images(
    module: nn.Module, images: np.ndarray, labels: np.ndarray, epsilon: float, steps: int
) -> np.ndarray:
    device = next(module.parameters()).device
    clean, radius = to_float_tensor(images, device), epsilon / 255
    criterion = AttackCriterion(torch.from_numpy(labels).to(device), targeted=False)
    perturbed = take_sign_steps(module, criterion, clean, clean, radius, TOTAL_STEP_LENGTH * radius / steps, steps)
    return (perturbed * 255).round().to(torch.uint8).cpu().numpy()
