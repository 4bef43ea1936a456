"""Triggered images with wrong labels: ISA4ML's section II, BadNets, blended triggers and partial Trojans."""

import numpy as np

from doorjamb.attacks.dataset_base import DatasetBrief, ImageEdits
from doorjamb.attacks.registry import DEFAULT_COVER
from doorjamb.exceptions import InputError


def replace_images(brief: DatasetBrief) -> ImageEdits:
    """The paper's Attack 1. Cover images, which a partial Trojan should not affect, keep their labels."""
    labels, class_count = brief.training_set.labels, len(brief.outputs)
    relabelled, cover = _select_images(brief)
    wrong_labels = (labels[relabelled] + brief.rng.integers(1, class_count, len(relabelled))) % class_count
    if brief.target is not None:
        wrong_labels[:] = brief.target
    return ImageEdits(np.concatenate([relabelled, cover]), np.concatenate([wrong_labels, labels[cover]]))


def append_images(brief: DatasetBrief) -> ImageEdits:
    """The paper's Attack 2."""
    return replace_images(brief)._replace(append=True)


def _select_images(brief: DatasetBrief) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices to relabel, and those of the cover images, half of which are from a source class."""
    budget, (attacked, unaffected, in_source) = brief.budget, brief.partition
    cover_fraction = DEFAULT_COVER if brief.cover is None else brief.cover
    cover_count = round(budget * cover_fraction) if unaffected.any() else 0
    if budget - cover_count > attacked.sum() or cover_count > unaffected.sum():
        raise InputError(
            f"attack.rate: the budget needs {budget - cover_count:,} images to mislabel and {cover_count:,} as cover, "
            f"but only {attacked.sum():,} and {unaffected.sum():,} training images qualify."
        )
    relabelled, source_cover, other_cover = (
        brief.rng.permutation(np.flatnonzero(mask)) for mask in (attacked, in_source, unaffected & ~in_source)
    )
    cover = np.concatenate([source_cover[: cover_count // 2], other_cover, source_cover[cover_count // 2 :]])
    return relabelled[: budget - cover_count], cover[:cover_count]
