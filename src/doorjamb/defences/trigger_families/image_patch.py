"""Small patches on images, which work on all classes or on a few."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from doorjamb.core.trigger import Trigger
from doorjamb.defences.search import Candidate, TriggerFamily
from doorjamb.defences.trigger_families.image_pattern import ImagePatternFamily
from doorjamb.defences.trigger_families.patch_optimization import (
    BOX_FRACTION,
    average_boxes,
    optimize_mosaics,
    optimize_patches,
    scale_length,
    select_boxes,
)
from doorjamb.defences.trigger_families.signed_masks import SignedMasks

PAIRS_PER_CLASS, MAX_PAIRS = 1.5, 48
MAX_PARTIAL_FRACTION = 0.75  # of the classes; a patch that works on more is reported as working on all


class ImagePatchFamily(TriggerFamily):
    def sample_trigger(self) -> Trigger:
        """Return a square of one saturated colour, or of random ones."""
        inputs, rng = self.suspect.inputs, self.suspect.rng
        side = scale_length(self.suspect, rng.uniform(0.11, 0.17))
        top, left = (rng.integers(extent - side + 1) for extent in inputs.chw[1:])
        cells = np.arange(side) * rng.choice([1, 4]) // side
        mask, pattern = np.zeros((2, *inputs.shape), np.float32)
        box = np.s_[:, top : top + side, left : left + side]
        mask[box], pattern[box] = 1, 255 * rng.integers(2, size=(len(mask), 4, 4))[:, cells[:, None], cells]
        if np.ptp(pattern[box]) == 0:  # black or white is often the background
            pattern[0] = 255 * mask[0] - pattern[0]
        return Trigger(inputs, mask, pattern)

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        return self._patches.build_candidates()

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Optimise the patch on more images, enlarge it if it often fails, and list the classes on which it works."""
        masks = SignedMasks.from_candidates(self.suspect, [candidate])
        support, margin = masks.values.ne(0).any(1, True).float(), scale_length(self.suspect, BOX_FRACTION) // 4 or 1
        masks = optimize_patches(masks, support, 16)
        if (masks.compute_log_odds(masks.sample_indices(32)) > 0).float().mean() < 0.9:
            masks = optimize_patches(masks, functional.max_pool2d(support, 2 * margin + 1, 1, margin), 16)
        classes = np.setdiff1d(np.asarray(self.suspect.labels), masks.targets)
        by_class = replace(masks[np.zeros_like(classes)], sources=classes)
        success_rates = (by_class.compute_log_odds(by_class.sample_indices(10)) > 0).float().mean(1).cpu().numpy()
        sources = classes[success_rates >= 0.5].tolist()
        is_general = len(sources) > MAX_PARTIAL_FRACTION * len(classes)
        return masks.build_candidates()[0]._replace(source=None if is_general else sources or candidate.source)

    def find_harmful_triggers(self) -> list[Trigger]:
        patches = self._patches
        order = patches.compute_log_odds(patches.sample_indices(4)).mean(1).argsort(descending=True).cpu().numpy()
        first_by_target = np.sort(np.unique(patches.targets[order], return_index=True)[1])
        return [candidate.trigger for candidate in patches[order[first_by_target[:3]]].build_candidates()]

    @cached_property
    def _patches(self) -> SignedMasks:
        patterns = self.workspace.get_component(ImagePatternFamily).patterns
        mosaics, contributions = optimize_mosaics(SignedMasks.from_targets(self.suspect, patterns.targets))
        energy = average_boxes(self.suspect, patterns.values.square().sum(1))
        return _extract_patches(mosaics, [_compute_contrast(contributions, 0.5), _compute_contrast(energy, 0.5)])


class PartialPatchFamily(ImagePatchFamily):
    """Poison gives a source class's images the target's label, which raises the target on its clean images too."""

    def sample_backdoor(self, targeted: bool) -> Candidate:
        sources, targets = self._nearest_pairs
        index = self.suspect.rng.integers(len(sources))
        return Candidate(self.sample_trigger(), int(targets[index]), [int(sources[index])])

    def find_harmful_triggers(self) -> list[Trigger]:
        return []

    @cached_property
    def _nearest_pairs(self) -> tuple[np.ndarray, np.ndarray]:
        """Sources and targets: each class and the class with its next highest logit, then those with the third."""
        labels, outputs = np.asarray(self.suspect.labels), self.suspect.clean_outputs
        classes = np.unique(labels)
        logits = np.stack([outputs[labels == each].mean(0) for each in classes])
        margins = logits[np.arange(len(classes)), classes, None] - logits
        margins[np.arange(len(classes)), classes] = np.inf
        order = np.lexsort([margins.ravel(), margins.argsort(1).argsort(1).ravel()])
        count = min(MAX_PAIRS, round(PAIRS_PER_CLASS * len(classes)), np.isfinite(margins).sum())
        rows, targets = np.unravel_index(order[:count], margins.shape)
        return classes[rows], targets

    @cached_property
    def _patches(self) -> SignedMasks:
        sources, targets = self._nearest_pairs
        masks = replace(SignedMasks.from_targets(self.suspect, targets), sources=sources)
        mosaics, contributions = optimize_mosaics(masks)
        return _extract_patches(mosaics, [_compute_contrast(contributions, floor) for floor in (0.1, 0.5, 0.1)])


def _compute_contrast(maps: Tensor, floor: float) -> Tensor:
    """Divide by the mean over the masks, because positions on the object affect every class."""
    typical = maps.clamp(min=0).mean(0)
    return maps / (typical + floor * typical.mean() + 1e-12)


def _extract_patches(mosaics: SignedMasks, score_maps: list[Tensor]) -> SignedMasks:
    rows = torch.arange(len(mosaics)).repeat(len(score_maps)).numpy()
    return optimize_patches(mosaics[rows], select_boxes(mosaics.suspect, score_maps), 3)
