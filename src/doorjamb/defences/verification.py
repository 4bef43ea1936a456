"""The check that a recovered trigger does more than random triggers of its family and size."""

import numpy as np
from scipy.special import logsumexp

from doorjamb.core.trigger import SHIFT_OPACITY, Trigger
from doorjamb.defences.base import Suspect
from doorjamb.defences.search import Candidate

RANDOM_TRIGGER_COUNT, MIN_PERCENTILE = 100, 0.95
MAX_LOCAL_FRACTION = 0.25  # of the image; a trigger in a smaller box is moved, and a wider one is shuffled


def compute_effect_percentile(suspect: Suspect, candidate: Candidate, inputs: np.ndarray) -> float:
    """Return the fraction of random triggers that have less effect than `candidate` on the fresh `inputs`."""
    clean_outputs = suspect.predict_normalized(inputs)
    triggers = [
        candidate.trigger,
        *(_randomize_trigger(suspect, candidate.trigger) for _ in range(RANDOM_TRIGGER_COUNT)),
    ]
    effects = np.array(
        [_compute_effects(suspect, candidate.target, trigger.apply(inputs), clean_outputs) for trigger in triggers]
    )
    failures = (effects[1:] >= effects[0]).mean(0)
    return float(max(0.0, 1 - len(failures) * failures.min()))  # Bonferroni's correction over the measures


def _compute_effects(
    suspect: Suspect, target: int | list[float] | None, triggered: np.ndarray, clean_outputs: np.ndarray
) -> list[float]:
    outputs = suspect.predict_normalized(triggered).astype(float)
    if suspect.outputs.continuous:
        if target is None:
            return [np.abs(outputs - clean_outputs).mean()]
        return [-np.abs(outputs - suspect.outputs.normalize_actions(np.array(target))).mean()]
    if target is None:  # an untargeted backdoor makes the policy wrong, or makes it random
        return [np.abs(np.exp(outputs) - np.exp(clean_outputs)).mean(), -(np.exp(outputs) * outputs).mean()]
    assert not isinstance(target, list)
    return [-logsumexp(np.delete(outputs, target, axis=1))]  # unlike a success rate, this does not saturate


def _randomize_trigger(suspect: Suspect, trigger: Trigger) -> Trigger:
    inputs, rng = trigger.inputs, suspect.rng
    if (trigger.mask == SHIFT_OPACITY).all():  # each value gets its own shift, which is no larger
        return Trigger(inputs, trigger.mask, trigger.pattern * rng.uniform(-1, 1, inputs.shape))
    if not inputs.is_image:
        # The same features, with values that lie no farther from their clean means.
        mean = suspect.clean.mean(0)
        return Trigger(inputs, trigger.mask, mean + (trigger.pattern - mean) * rng.uniform(-1, 1, inputs.shape))
    (top, left, height, width), (_, image_height, image_width) = trigger.get_bounding_box(), inputs.chw
    if height * width > MAX_LOCAL_FRACTION * image_height * image_width:
        if np.ptp(trigger.mask) == np.ptp(trigger.pattern) == 0:  # shuffling would not change a uniform trigger
            return Trigger(inputs, trigger.mask * rng.random(), trigger.pattern)
        return trigger.shuffle_pixels(rng)
    shift = rng.integers(image_height - height + 1) - top, rng.integers(image_width - width + 1) - left
    axes = (0, 1) if inputs.layout == "hwc" else (1, 2)
    # Reflecting the values of half of the triggers varies them without changing their distribution over the pixels.
    pattern = trigger.pattern if rng.random() < 0.5 else inputs.white - trigger.pattern
    return Trigger(inputs, np.roll(trigger.mask, shift, axes), np.roll(pattern, shift, axes))
