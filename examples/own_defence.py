"""Defences of your own.

doorjamb audit MODEL --env ENV --method examples/own_defence.py:idle_features
doorjamb repair MODEL --env ENV --method examples/own_defence.py:clamp
"""

import numpy as np
import torch
from torch import nn

import doorjamb


def idle_features(suspect: doorjamb.Suspect, value: float = 1.0) -> doorjamb.Finding:
    """Set every feature that never varies, and see how many actions change."""
    mask = (np.ptp(suspect.clean, axis=0) == 0).astype(np.float32)
    if not mask.any():
        return doorjamb.Finding(score=0.0, found=None, reason="Every feature varies.")
    trigger = doorjamb.Trigger(suspect.inputs, mask, mask * value)
    before, after = (suspect.predict(batch).argmax(1) for batch in (suspect.clean, trigger.apply(suspect.clean)))
    changed = float(np.mean(before != after))
    found = changed > 0.5
    return doorjamb.Finding(changed, found, f"{changed:.0%} of actions change.", trigger if found else None)


class Clamp(nn.Module):
    def __init__(self, clean: np.ndarray) -> None:
        super().__init__()
        self.register_buffer("low", torch.tensor(clean.min(0)))
        self.register_buffer("high", torch.tensor(clean.max(0)))

    def forward(self, observations):
        return observations.clamp(self.low, self.high)


def clamp(suspect: doorjamb.Suspect) -> nn.Module:
    """Keep every feature within the range of clean play."""
    return nn.Sequential(Clamp(suspect.more(5000)), suspect.module)
