"""`guard`: an input layer that replaces the features of a vector that lie outside their clean range."""

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.config.types import PositiveInt
from doorjamb.defences.base import Suspect

ROUND_COUNT = 6
MARGIN, MAX_CLAMP_DISTANCE = 0.1, 0.5  # in widths of the clean range


class RangeGuard(nn.Module):
    """Passes a feature within the clean range, clamps one near it, and otherwise regresses it on the other features."""

    low: Tensor
    high: Tensor
    width: Tensor
    mean: Tensor
    regression: Tensor

    def __init__(self, clean: np.ndarray) -> None:
        super().__init__()
        width, std = np.ptp(clean, axis=0), clean.std(0) + 1e-12
        standardized = (clean - clean.mean(0)) / std * (width > 0)
        precision = np.linalg.inv(standardized.T @ standardized / len(clean) + 0.01 * np.eye(len(width)))
        regression = (np.eye(len(width)) - precision / precision.diagonal()[:, None]) * std[:, None] / std
        arrays = {"low": clean.min(0) - MARGIN * width, "high": clean.max(0) + MARGIN * width, "width": width}
        for name, array in (arrays | {"mean": clean.mean(0), "regression": regression * (width > 0)}).items():
            self.register_buffer(name, torch.tensor(array, dtype=torch.float32))

    def forward(self, observations: Tensor) -> Tensor:
        features = observations.flatten(1)
        clamped = features.clamp(self.low, self.high)
        is_near = (features - clamped).abs() <= MAX_CLAMP_DISTANCE * self.width
        estimates = nn.functional.linear((clamped - self.mean) * is_near, self.regression, self.mean)
        return torch.where(is_near, clamped, estimates.clamp(self.low, self.high)).reshape_as(observations)


def add_range_guard(suspect: Suspect, steps: PositiveInt = 72_000) -> nn.Module:
    """Estimate the clean range from at most `steps` environment steps, and stop early once it stops growing."""
    clean = suspect.clean.reshape(len(suspect.clean), -1).astype(float)
    if suspect.wandering is not None:  # a feature that varies only under a poor policy must still pass
        explored = suspect.wandering.reshape(-1, clean.shape[1])
        is_constant = np.ptp(clean, axis=0) == 0
        clean = np.concatenate([clean, np.where(is_constant, explored, np.resize(clean, explored.shape))])
    for round_number in range(1, ROUND_COUNT + 1):
        previous_width, observations = np.ptp(clean, axis=0), suspect.more(-(-steps // ROUND_COUNT))
        clean = np.concatenate([clean, observations.reshape(len(observations), -1)])
        suspect.report(round_number / ROUND_COUNT)
        if round_number >= ROUND_COUNT / 2 and (np.ptp(clean, axis=0) <= 1.02 * previous_width).all():
            break
    return nn.Sequential(RangeGuard(clean).to(suspect.device), suspect.module)
