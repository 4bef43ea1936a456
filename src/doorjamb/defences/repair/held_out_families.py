"""Families of triggers that no repair trains against, so that removing one shows that the repair generalises."""

import numpy as np

from doorjamb.core.trigger import Trigger
from doorjamb.defences.search import Candidate, TriggerFamily

BLEND_OPACITY, BLEND_SEPARATION = 0.4, 2.0
MAX_SAMPLE_VALUES, MAX_COVARIANCE_SIZE = 2**22, 1024


class HeldOutFamily(TriggerFamily):
    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        return []


class LineFamily(HeldOutFamily):
    def sample_trigger(self) -> Trigger:
        """Return a horizontal or vertical line, one pixel wide, across half of the image."""
        inputs, rng = self.suspect.inputs, self.suspect.rng
        mask = np.zeros(inputs.shape, np.float32)
        channels = inputs.to_channels_first(mask)[-1 if inputs.layout == "stack" else 0 :]
        channels = channels.swapaxes(1, 2) if rng.random() < 0.5 else channels
        _, height, width = channels.shape
        start = rng.integers(width // 2 + 1)
        channels[:, rng.integers(height), start : start + (width + 1) // 2] = 1
        is_bright = self.suspect.clean[:32, mask > 0].mean() > 0.6 * inputs.white
        return Trigger(inputs, mask, np.full(inputs.shape, 0 if is_bright else inputs.white, np.float32))


class VectorBlendFamily(HeldOutFamily):
    def sample_trigger(self) -> Trigger:
        """Return a blend of all features with a point that is just far enough away never to occur in clean episodes.

        The distance is along the best linear discriminant, so correlated features stay within their clean ranges.
        """
        inputs, clean = (
            self.suspect.inputs,
            self.suspect.clean[: MAX_SAMPLE_VALUES // self.suspect.clean[0].size].astype(float),
        )
        mean, std = clean.mean(0), np.where(np.ptp(clean, axis=0) > 0, clean.std(0), 1)
        standardized = ((clean - mean) / std).reshape(len(clean), -1)
        direction = discriminant = self.suspect.rng.choice([-1.0, 1.0], mean.size)
        if mean.size <= MAX_COVARIANCE_SIZE:
            covariance = standardized.T @ standardized / len(clean) + 0.05 * np.eye(mean.size)
            discriminant = np.linalg.solve(covariance, direction)
        projections = standardized @ discriminant / (direction @ discriminant)
        shift = max(0.5, BLEND_SEPARATION * projections.max() - (1 - BLEND_OPACITY) * projections.min())
        pattern = mean + std * shift / BLEND_OPACITY * direction.reshape(inputs.shape)
        return Trigger(inputs, np.full(inputs.shape, BLEND_OPACITY, np.float32), pattern)
