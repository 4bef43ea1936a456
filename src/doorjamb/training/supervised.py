"""Supervised training of a classifier."""

import math
from collections.abc import Generator

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from doorjamb.datasets.images import ImageSet, split_into_batches
from doorjamb.models.classifier import compute_logits, to_float_tensor
from doorjamb.training.base import Learner, TrainingProgress
from doorjamb.training.hyperparameters import SupervisedConfig
from doorjamb.training.optimizers import Adam, compute_warmup_cosine_factor
from doorjamb.utils.devices import enable_autocast, use_torch_seed

WARMUP_FRACTION = 0.15
WEIGHT_DECAY = 0.05
AUGMENTATION_PROBABILITY = 0.8


class SupervisedLearner(Learner):
    """AdamW with warm-up and cosine decay. A step is one image; a score is the validation accuracy after an epoch."""

    score_window = 1

    def __init__(
        self, network: nn.Module, images: ImageSet, validation: ImageSet, config: SupervisedConfig, seed: int
    ) -> None:
        self.images, self.validation, self.config = images, validation, config
        super().__init__(network, Adam(weight_decay=WEIGHT_DECAY), config.epochs * len(images.labels), seed)

    def train(self) -> Generator[TrainingProgress]:
        image_count = len(self.images.labels)
        for indices in split_into_batches(self.images):  # detect undecodable files before training starts
            self.images.get_batch(indices)
        yield TrainingProgress(self.steps, [])
        while self.steps < self.total_steps:
            epoch, offset = divmod(self.steps, image_count)
            order = np.random.default_rng([self.seed, epoch]).permutation(image_count)[offset:]
            for indices in np.array_split(order, math.ceil(len(order) / self.config.batch)):
                with use_torch_seed(self.seed * self.total_steps + self.steps):
                    self._train_minibatch(indices)
                self.steps += len(indices)
                yield TrainingProgress(
                    self.steps, self._compute_validation_accuracy() if self.steps % image_count == 0 else []
                )

    def _train_minibatch(self, indices: np.ndarray) -> None:
        progress = (self.steps + len(indices)) / self.total_steps
        images = to_float_tensor(self.images.get_batch(indices), self.device)
        images = augment_images(images) if self.config.augment else images
        with enable_autocast(self.device):
            logits = self.network.train()(images)
        loss = functional.cross_entropy(logits.float(), torch.from_numpy(self.images.labels[indices]).to(self.device))
        self.check_finite(loss)
        self.apply_gradient_step(
            loss, self.config.learning_rate * compute_warmup_cosine_factor(progress, WARMUP_FRACTION)
        )

    def _compute_validation_accuracy(self) -> list[float]:
        self.network.eval()
        predictions = [
            compute_logits(self.network, self.validation.get_batch(indices)).argmax(1)
            for indices in split_into_batches(self.validation)
        ]
        return [float(np.mean(np.concatenate(predictions) == self.validation.labels))] if predictions else []


def augment_images(images: Tensor) -> Tensor:
    """Apply a small random affine transform and gamma change. There is no flip, which can change a sign's class."""
    image_count = len(images)
    noise = (2 * torch.rand(image_count, 7) - 1) * (torch.rand(image_count, 1) < AUGMENTATION_PROBABILITY)
    magnitudes = torch.tensor([0.2, 0.15, 0.08, 0.1, 0.15, 0.15, 0.5])
    rotation, scale, aspect, shear, shift_x, shift_y, log_gamma = (noise * magnitudes).T
    entries = [1 + scale + aspect, shear - rotation, shift_x, rotation, 1 + scale - aspect, shift_y]
    matrices = torch.stack(entries, 1).view(image_count, 2, 3).to(images)
    grid = functional.affine_grid(matrices, list(images.shape), align_corners=False)
    transformed = functional.grid_sample(images, grid, padding_mode="border", align_corners=False)
    return transformed ** log_gamma.exp().view(image_count, 1, 1, 1).to(images)
