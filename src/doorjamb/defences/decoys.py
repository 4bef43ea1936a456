"""Decoys of a trigger move each unit of the first layer as far as the trigger does, but in a random direction.

They are a null distribution from the suspect itself: what the trigger would do if training had not chosen its weights.
"""

import numpy as np
import torch
from torch import Tensor

from doorjamb.defences.layers import LayerCall, LayerRecorder, find_deciding_layers, record_layers
from doorjamb.defences.search import NotApplicableError, Workspace


class Decoys:
    def __init__(self, workspace: Workspace) -> None:
        self._suspect = workspace.suspect
        indices = find_deciding_layers(self._suspect, convolutions=True)
        if len(indices) < 2:
            raise NotApplicableError("the network has no hidden layer")
        self._first_index = indices[0]

    @torch.no_grad()
    def compute_first_layer(self, batch: np.ndarray) -> Tensor:
        return record_layers(self._suspect, batch, convolutions=True)[1][self._first_index].outputs

    def sample_signs(self, count: int, units: Tensor) -> Tensor:
        """Return [1 + `count`, 1, units...] signs for `units` [states, units...]. The first row is all ones."""
        signs = self._suspect.rng.choice([-1.0, 1.0], (1 + count, 1, units.shape[1], *[1] * (units.dim() - 2)))
        signs[0] = 1
        return torch.from_numpy(signs).to(units)

    @torch.no_grad()
    def run_from_first_layer(self, units: Tensor) -> tuple[Tensor, list[LayerCall]]:
        """Return the outputs and the dense layers when the first layer gives `units` [rows, units...]."""
        suspect = self._suspect
        with LayerRecorder(len(units), lambda i, own: units if i == self._first_index else own, True) as recorder:
            outputs = suspect.module(suspect.tensor(suspect.clean[[0] * len(units)]))
        return outputs, [layer for layer in recorder.layers if layer.convolution is None]
