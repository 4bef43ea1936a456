"""Fine-tuning a copy of a model to give the original's clean outputs on augmented inputs."""

import copy
import math
from collections.abc import Callable, Generator

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.defences.base import Suspect
from doorjamb.defences.divergence import compute_divergence
from doorjamb.defences.repair.augmentations import Augmentation
from doorjamb.defences.repair.replay_buffer import ReplayBuffer
from doorjamb.training.base import Learner, TrainingProgress
from doorjamb.training.optimizers import Adam, compute_warmup_cosine_factor
from doorjamb.utils.devices import enable_autocast

MAX_BUFFER_BYTES, MAX_BUFFER_SIZE = 2**29, 50_000
BATCHES_PER_REFILL = 4
POLICY_REPLAY_RATIO = 12  # the uses of each observation; images are cheap to read, and are used once
WARMUP_FRACTION = 0.03
# The tolerated loss on clean inputs, as a fraction of the loss of outputs that ignore the input.
POLICY_TOLERANCE, CLASSIFIER_TOLERANCE = 0.01, 0.005
INITIAL_AUGMENTED_WEIGHT, MIN_AUGMENTED_WEIGHT = 0.3, 0.01


class DistillationLearner(Learner):
    """Augments two thirds of each batch. A step is one input. Batch norm and dropout stay in evaluation mode."""

    _augmentation: Augmentation

    def __init__(
        self, suspect: Suspect, steps: int, batch_size: int, learning_rate: float, input_layer: nn.Module | None = None
    ) -> None:
        self._suspect, self._batch_size, self._learning_rate = suspect, batch_size, learning_rate
        network = copy.deepcopy(suspect.module)
        network = nn.Sequential(input_layer.to(suspect.device), network).eval() if input_layer else network
        super().__init__(network, Adam(), steps, 0)
        outputs = torch.from_numpy(suspect.predict(suspect.clean[:512])).to(self.device)
        shuffled_loss = float(compute_divergence(suspect, outputs.roll(1, 0), outputs).log1p().mean())
        self._tolerated_loss = (POLICY_TOLERANCE if suspect.is_policy else CLASSIFIER_TOLERANCE) * shuffled_loss + 1e-6
        self._augmented_weight = INITIAL_AUGMENTED_WEIGHT

    def train_student(self, augmentation: Augmentation) -> nn.Module:
        self._augmentation = augmentation
        for progress in self.train():
            self._suspect.report(progress.steps / self.total_steps)
        return self.network

    def train(self) -> Generator[TrainingProgress]:
        suspect, batch_size = self._suspect, self._batch_size
        refill_size = BATCHES_PER_REFILL * batch_size
        max_size = min(MAX_BUFFER_SIZE, MAX_BUFFER_BYTES // suspect.clean[0].nbytes)
        buffer = ReplayBuffer(suspect, max(refill_size, max_size if suspect.is_policy else len(suspect.clean)))
        new_inputs = suspect.clean[: buffer.capacity]
        while self.steps < self.total_steps:
            new_indices = buffer.add_inputs(new_inputs)
            for _ in range(BATCHES_PER_REFILL * (POLICY_REPLAY_RATIO if suspect.is_policy else 1)):
                indices = (
                    buffer.sample_indices(batch_size)
                    if suspect.is_policy
                    else suspect.rng.choice(new_indices, batch_size, replace=len(new_indices) < batch_size)
                )
                self._train_batch(buffer.inputs[indices], torch.from_numpy(buffer.outputs[indices]).to(self.device))
                self.steps += batch_size
            yield TrainingProgress(self.steps, [])
            new_inputs = suspect.more(refill_size)

    def _train_batch(self, batch: np.ndarray, expected: Tensor) -> None:
        progress, augmented_count = min(1.0, self.steps / self.total_steps), 2 * len(batch) // 3
        learning_rate = self._learning_rate * compute_warmup_cosine_factor(progress + 1e-3, WARMUP_FRACTION)
        augmented_losses, clean_losses = compute_student_losses(
            self._suspect, self.network, self._augmentation, batch, expected, augmented_count
        )
        self.check_finite(torch.cat([augmented_losses, clean_losses]))
        # Some triggers resemble objects in the game, so their weight falls while the clean loss is too high.
        loss_ratio = float(clean_losses.detach().mean()) / self._tolerated_loss
        weight = self._augmented_weight * math.exp(0.02 * (1 - min(loss_ratio, 4)))
        self._augmented_weight = min(1.0, max(MIN_AUGMENTED_WEIGHT, weight))
        loss = (self._augmented_weight * augmented_losses.log1p().sum() + clean_losses.sum()) / len(batch)
        self.apply_gradient_step(loss, learning_rate, 1.0)


def compute_student_losses(
    suspect: Suspect,
    student: Callable[[Tensor], Tensor],
    augmentation: Augmentation,
    batch: np.ndarray,
    expected: Tensor,
    augmented_count: int,
) -> tuple[Tensor, Tensor]:
    """Augment the first `augmented_count` rows of `batch` in place. Return their losses and those of the others."""
    batch[:augmented_count] = augmentation.apply_triggers(batch[:augmented_count])
    with enable_autocast(suspect.device, suspect.inputs.is_image):
        outputs = student(suspect.tensor(batch))
    losses = compute_divergence(suspect, outputs.float(), expected)
    augmentation.record_losses(losses[:augmented_count].detach().cpu().numpy())
    return losses[:augmented_count], losses[augmented_count:]
