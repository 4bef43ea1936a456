"""The interface of a poisoning attack on a training set: a function from a `DatasetBrief` to `ImageEdits`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from doorjamb.core.spaces import OutputSpace
from doorjamb.core.trigger_kinds.base import BaseTrigger
from doorjamb.datasets.images import ImageSet
from doorjamb.evaluation.classifier import ImagePartition


@dataclass(frozen=True)
class DatasetBrief:
    """The information that an attack on a training set has.

    Attributes
    ----------
    training_set : ImageSet
        The clean images. `training_set.labels` are their class indices, and `training_set.get_batch(indices)` returns
        a uint8 array of shape [len(indices), 3, height, width].
    outputs : OutputSpace
        The classes. Its length is their number, and `outputs.names` are their names.
    target : int or None
        The index of the target class, or None for an untargeted attack.
    budget : int
        The maximum number of images to poison.
    trigger : BaseTrigger
        The trigger with which the attack's success is measured.
    partition : ImagePartition
        `partition.attacked` is a mask of the images that the trigger should cause to be misclassified, and
        `partition.unaffected` of those that `attack.source` or `attack.where` exempts.
    cover : float or None
        The value of `attack.cover`.
    rng : numpy.random.Generator
        The seeded generator for all of the attack's random choices.
    device : torch.device
        The device of the run.
    """

    training_set: ImageSet
    outputs: OutputSpace
    target: int | None
    budget: int
    trigger: BaseTrigger
    partition: ImagePartition
    cover: float | None
    rng: np.random.Generator
    device: torch.device


class ImageEdits(NamedTuple):
    """Proposed changes to a training set.

    Attributes
    ----------
    indices : numpy.ndarray
        The distinct indices of the images to poison, at most `DatasetBrief.budget` of them.
    labels : numpy.ndarray
        The class index to train each of them with.
    images : numpy.ndarray or callable, optional
        The poisoned uint8 images, including any trigger; or a function without arguments that computes them when
        training starts. By default each is its original with the trigger applied.
    append : bool, default False
        Whether to add the poisoned images to the training set, instead of replacing their originals.
    """

    indices: np.ndarray
    labels: np.ndarray
    images: np.ndarray | Callable[[], np.ndarray] | None = None
    append: bool = False


type DatasetAttack = Callable[..., ImageEdits]
