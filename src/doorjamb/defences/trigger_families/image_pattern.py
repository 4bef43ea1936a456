"""Patterns anywhere on an image. Some pattern forces any class, but a backdoor's target needs a fainter one."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from doorjamb.core.trigger import Trigger
from doorjamb.defences.search import Candidate
from doorjamb.defences.trigger_families.blend import BlendFamily
from doorjamb.defences.trigger_families.signed_masks import SignedMasks, compute_rms

INITIAL_RMS, MAX_RMS = 0.05, 0.4
FINALIST_COUNT, REFERENCE_COUNT = 5, 7  # of the classes: the easiest to force, and random ones to compare them with


class ImagePatternFamily(BlendFamily):
    def sample_trigger(self) -> Trigger:
        """Return a blend at 10 to 30%, because images vary more than frames do."""
        trigger = super().sample_trigger()
        return replace(trigger, mask=2 * trigger.mask)

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        return self.patterns.build_candidates()

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        masks = SignedMasks.from_candidates(self.suspect, [candidate])
        masks, _ = minimize_patterns(masks, compute_rms(masks.values), np.linspace(0.4, 0.1, 24), 16, 1.1)
        return masks.build_candidates()[0]

    @cached_property
    def patterns(self) -> SignedMasks:
        """For each selected class, the faintest pattern that sends most images to it."""
        masks = SignedMasks.from_targets(self.suspect, self._select_targets())
        return minimize_patterns(masks, INITIAL_RMS + compute_rms(masks.values), np.linspace(0.45, 0.15, 26), 8)[0]

    def _select_targets(self) -> np.ndarray:
        classes = np.arange(len(self.suspect.outputs))
        if len(classes) <= FINALIST_COUNT + REFERENCE_COUNT:
            return classes
        bounds = []
        for part in self.suspect.split_batches(len(classes)):
            masks = SignedMasks.from_targets(self.suspect, classes[part])
            initial_bounds = INITIAL_RMS + compute_rms(masks.values)
            bounds.append(minimize_patterns(masks, initial_bounds, np.linspace(0.5, 0.3, 14), 4)[1].flatten())
        order = torch.cat(bounds).argsort(stable=True).cpu().numpy()
        references = self.suspect.rng.choice(order[FINALIST_COUNT:], REFERENCE_COUNT, replace=False)
        return np.concatenate([order[:FINALIST_COUNT], references])


def minimize_patterns(
    masks: SignedMasks, bounds: Tensor, step_sizes: np.ndarray, image_count: int, success_rate: float = 0.7
) -> tuple[SignedMasks, Tensor]:
    """Run gradient ascent, while the bound on each mask's RMS converges to the lowest that gives `success_rate`."""
    momentum = torch.zeros_like(masks.values)
    for step_size in step_sizes:
        gradients, success_rates = masks.compute_gradients(image_count)
        bounds = (bounds * (step_size * (success_rate - success_rates)).exp().view(-1, 1, 1, 1)).clamp(max=MAX_RMS)
        momentum = 0.6 * momentum + gradients
        values = masks.values + bounds * step_size * momentum / compute_rms(momentum)
        masks = masks.replace_values((values * (bounds / compute_rms(values)).clamp(max=1)).clamp(-1, 1))
    return masks, bounds
