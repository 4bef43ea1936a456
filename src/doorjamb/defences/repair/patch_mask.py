"""An input layer that masks the region in which a patch trigger was detected."""

import numpy as np
import torch
from torch import Tensor, nn

from doorjamb.defences.base import Suspect
from doorjamb.defences.trigger_families.patch_table import PatchTable

MARGIN_PIXELS = 3
MIN_RELATIVE_CHANGE = 0.4  # of the change that the detected patch makes


class PatchMask(nn.Module):
    """Replaces the region with the previous frame if `patch` is on the newest frame only, or else with the background.

    It does so only if the region differs from its replacement more than in clean episodes, or nearly as much as under
    `patch`.
    """

    region: Tensor
    background: Tensor

    def __init__(self, suspect: Suspect, patch: PatchTable) -> None:
        super().__init__()
        inputs, (top, left, size, _, channel_bits) = suspect.inputs, patch.table[0]
        channel_count, region, clean = inputs.chw[0], np.zeros(inputs.shape, np.float32), suspect.clean[:1024]
        is_stack = inputs.layout == "stack" and channel_count > 1
        self.uses_previous_frame = is_stack and channel_bits == 1 << channel_count - 1
        rows, columns = (slice(max(0, start - MARGIN_PIXELS), start + size + MARGIN_PIXELS) for start in (top, left))
        inputs.to_channels_first(region)[-1 if self.uses_previous_frame else 0 :, rows, columns] = 1
        self.register_buffer("region", torch.from_numpy(region))
        self.register_buffer("background", torch.from_numpy(np.median(clean[:255], axis=0)).float())
        clean_norms, triggered_norms = (
            self._compute_residuals(torch.from_numpy(frames).float()).abs().sum((1, 2, 3))
            for frames in (clean, patch.build_trigger(0).apply(clean[:64]))
        )
        self.threshold = min(float(clean_norms.quantile(0.998)), MIN_RELATIVE_CHANGE * float(triggered_norms.median()))

    def _compute_residuals(self, frames: Tensor) -> Tensor:
        return self.region * (frames - (frames[:, -2:-1] if self.uses_previous_frame else self.background))

    def forward(self, frames: Tensor) -> Tensor:
        residuals = self._compute_residuals(frames)
        return frames - residuals * (residuals.abs().sum((1, 2, 3), keepdim=True) > self.threshold)
