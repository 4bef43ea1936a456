"""`rebuild`: train new weights to imitate the suspect on clean inputs, which carry no information about a backdoor."""

import dataclasses
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from doorjamb.config.types import PositiveFloat, PositiveInt
from doorjamb.defences.base import Suspect
from doorjamb.defences.repair.augmentations import build_family_augmentation
from doorjamb.defences.repair.distillation import compute_student_losses
from doorjamb.defences.repair.return_monitor import MonitoredSuspect, ReturnComparison
from doorjamb.defences.repair.student_network import StraightThroughClipping, StudentNetwork
from doorjamb.defences.repair.teacher_batches import Batch, iterate_image_batches, iterate_rollout_batches
from doorjamb.exceptions import RunError
from doorjamb.training.optimizers import compute_warmup_cosine_factor

WARMUP_FRACTION, STATISTICS_INTERVAL = 0.04, 100
# Training stops at this fraction of the suspect's lead over a random policy, if one standard error less is acceptable.
TARGET_RELATIVE_RETURN, MIN_RELATIVE_RETURN = 0.95, 0.9


@dataclass(frozen=True)
class RebuildConfig:
    batch_size: int
    learning_rate: float
    # For each cycle of the learning rate: its number of updates, and the weight of the augmented inputs. That weight
    # falls, because ignoring some triggers means ignoring part of the task.
    cycles: tuple[tuple[int, float], ...]
    augmented_fraction: float = 1 / 3
    replay_ratio: int = 6

    def fit_to_budget(self, steps: int) -> RebuildConfig:
        """Shorten or extend the cycles to `steps` training inputs in total."""
        cycles, remaining = [], max(1, steps // self.batch_size)
        for index, (update_count, weight) in enumerate(self.cycles):
            if index == len(self.cycles) - 1 or remaining < 2 * update_count:
                cycles.append((remaining, weight))
                break
            cycles.append((update_count, weight))
            remaining -= update_count
        return dataclasses.replace(self, cycles=tuple(cycles))


VECTOR_CONFIG = RebuildConfig(256, 0.08, ((1500, 0.3), (3000, 0.05), (6000, 0.01), (18_000, 0.003)), 1 / 4, 48)
FRAME_CONFIG = RebuildConfig(96, 0.01, ((800, 1.0), (3200, 1.0), (5000, 0.3), (12_000, 0.1), (30_000, 0.03)))
CLASSIFIER_UPDATES_PER_CLASS, CLASSIFIER_UPDATE_RANGE = 60, (800, 20_000)
CLASSIFIER_KEPT_FRACTION = 0.5


def get_rebuild_config(suspect: Suspect) -> RebuildConfig:
    if not suspect.is_policy:
        update_count = int(np.clip(CLASSIFIER_UPDATES_PER_CLASS * len(suspect.outputs), *CLASSIFIER_UPDATE_RANGE))
        return RebuildConfig(64, 0.02, ((update_count, 1.0),))
    return FRAME_CONFIG if suspect.inputs.is_image or suspect.inputs.has_frames else VECTOR_CONFIG


def rebuild_model(
    suspect: MonitoredSuspect, steps: PositiveInt | None = None, learning_rate: PositiveFloat | None = None
) -> nn.Module:
    """`steps` is the budget of training inputs. A policy stops earlier once it matches the suspect's return.

    Without `suspect.monitor`, as for a classifier or a separate self-check, training has one cycle.
    """
    config = get_rebuild_config(suspect)
    config = config.fit_to_budget(steps) if steps else config
    trainer = StudentTrainer(suspect, dataclasses.replace(config, learning_rate=learning_rate or config.learning_rate))
    if not (monitor := suspect.monitor):
        return next(trainer.iterate_cycles())
    best: tuple[ReturnComparison, nn.Module] | None = None
    for module in trainer.iterate_cycles():
        comparison = monitor.compare_returns(module)
        mean, standard_error = comparison.relative_mean, comparison.standard_error
        if not best or mean + standard_error >= best[0].relative_mean:  # within the noise, longer training is better
            best = comparison, module
        if mean >= max(TARGET_RELATIVE_RETURN, MIN_RELATIVE_RETURN + standard_error):
            best = comparison, module
            break
    assert best
    monitor.latest, monitor.is_budget_exhausted = best[0], best[0].relative_mean < MIN_RELATIVE_RETURN
    return best[1]


class StudentTrainer:
    def __init__(self, suspect: Suspect, config: RebuildConfig) -> None:
        self._suspect, self._config = suspect, config
        self._student = StudentNetwork(suspect, 0.0 if suspect.is_policy else CLASSIFIER_KEPT_FRACTION)
        self._augmentation = build_family_augmentation(suspect)
        self._batches: Iterator[Batch] = (
            iterate_rollout_batches(suspect, self._student.module, config.batch_size, config.replay_ratio)
            if suspect.is_policy
            else iterate_image_batches(suspect, config.batch_size)
        )

    def iterate_cycles(self) -> Iterator[nn.Module]:
        """Yield a copy of the student after each cycle."""
        config, completed_count = self._config, 0
        total_count = sum(update_count for update_count, _ in config.cycles)
        for update_count, augmented_weight in config.cycles:
            for index in range(update_count):
                factor = compute_warmup_cosine_factor((index + 0.5) / update_count, WARMUP_FRACTION)
                inputs, expected = next(self._batches)
                if completed_count % STATISTICS_INTERVAL == 0 or completed_count in (10, 20, 40):
                    self._student.update_statistics(inputs)
                self._train_batch(inputs, expected, config.learning_rate * factor, augmented_weight)
                self._suspect.report((completed_count := completed_count + 1) / total_count)
            yield self._student.export_module()

    def _train_batch(self, inputs: np.ndarray, expected: np.ndarray, learning_rate: float, weight: float) -> None:
        suspect, augmented_count = self._suspect, int(self._config.augmented_fraction * len(inputs))
        augmented_losses, clean_losses = compute_student_losses(
            suspect,
            self._call_student,
            self._augmentation,
            inputs,
            torch.from_numpy(expected).to(suspect.device),
            augmented_count,
        )
        loss = (weight * augmented_losses.log1p().sum() + clean_losses.sum()) / len(inputs)
        if not loss.isfinite():
            raise RunError("rebuild stopped: the loss became NaN or infinite. Reduce repair.options.learning_rate.")
        self._student.apply_gradient_step(loss, learning_rate)

    def _call_student(self, inputs: torch.Tensor) -> torch.Tensor:
        space = self._suspect.outputs
        with StraightThroughClipping(len(space)) if space.continuous else nullcontext():
            return self._student.module(inputs)
