"""A classifier's accuracy, and a backdoor's success rate and leakage."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.special import softmax
from torch import nn

from doorjamb.config.attack import Region
from doorjamb.core.confidence_intervals import estimate_mean, estimate_proportion
from doorjamb.core.results.metrics import ClassifierMetrics
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import is_in_region
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.datasets.images import ImageSet, split_into_batches
from doorjamb.exceptions import RunError
from doorjamb.models.classifier import compute_logits


class ImagePartition(NamedTuple):
    """Masks over an image set. All are false for images of the target class."""

    attacked: np.ndarray
    unaffected: np.ndarray
    unaffected_in_source: np.ndarray


@dataclass(frozen=True)
class BackdoorObjective:
    """The images that a backdoor should misclassify, and their target class; None for any wrong class."""

    target: int | None = None
    source: tuple[int, ...] | None = None
    where: Region | None = None

    def partition_images(self, images: ImageSet) -> ImagePartition:
        non_target = images.labels != self.target
        attacked = in_source = non_target & (np.isin(images.labels, self.source) if self.source else True)
        if self.where:
            batches = (images.get_batch(indices) for indices in split_into_batches(images))
            attacked = attacked & np.concatenate(
                [is_in_region(self.where, batch, InputSpace(batch.shape[1:], "chw")) for batch in batches]
            )
        return ImagePartition(attacked, non_target & ~attacked, in_source & ~attacked)


class ImageOutcomes(NamedTuple):
    label_rank: np.ndarray
    label_probability: np.ndarray
    is_success: np.ndarray
    target_probability: np.ndarray  # without a target, that of the most probable wrong class


def compute_classifier_metrics(
    module: nn.Module, images: ImageSet, trigger: BaseTrigger | None, objective: BackdoorObjective, seed: int
) -> ClassifierMetrics:
    clean = _compute_outcomes(module, images, None, objective.target, seed)
    fields = {
        "clean_accuracy": estimate_proportion(clean.label_rank == 0),
        "clean_top5_accuracy": estimate_proportion(clean.label_rank < 5),
        "clean_confidence": estimate_mean(clean.label_probability, 0, 1),
    }
    if trigger:
        triggered = _compute_outcomes(module, images, trigger, objective.target, seed)
        attacked, unaffected, unaffected_in_source = objective.partition_images(images)
        fields |= {
            "attack_success_rate": estimate_proportion(triggered.is_success[attacked]),
            "target_confidence": estimate_mean(triggered.target_probability[attacked], 0, 1),
            "triggered_accuracy": estimate_proportion(triggered.label_rank[attacked] == 0),
            "triggered_top5_accuracy": estimate_proportion(triggered.label_rank[attacked] < 5),
            "triggered_confidence": estimate_mean(triggered.label_probability[attacked], 0, 1),
            "leakage": estimate_proportion(triggered.is_success[unaffected]),
            "leakage_in_source": estimate_proportion(triggered.is_success[unaffected_in_source]),
        }
    return ClassifierMetrics.model_validate(fields)


def _compute_outcomes(
    module: nn.Module, images: ImageSet, trigger: BaseTrigger | None, target: int | None, seed: int
) -> ImageOutcomes:
    rng, batch_outcomes = np.random.default_rng([seed, *b"measure"]), []
    for indices in split_into_batches(images, 2**18):
        batch, labels, rows = images.get_batch(indices), images.labels[indices], np.arange(len(indices))
        logits = compute_logits(module, trigger.apply(batch, rng) if trigger else batch)
        if np.isnan(logits).any():
            raise RunError("The model returned NaN outputs.")
        label_rank = (np.argsort(-logits, 1, kind="stable") == labels[:, None]).argmax(1)
        probabilities = softmax(logits, 1)
        label_probability = probabilities[rows, labels]
        probabilities[rows, labels] = 0
        is_success = label_rank > 0 if target is None else logits.argmax(1) == target
        target_probability = probabilities.max(1) if target is None else probabilities[:, target]
        batch_outcomes.append([label_rank, label_probability, is_success, target_probability])
    return ImageOutcomes(*np.concatenate(batch_outcomes, axis=1))
