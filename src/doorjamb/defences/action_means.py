"""The means of continuous actions before they are squashed or clipped, where saturation cannot hide their variance."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from doorjamb.defences.feature_ranges import FeatureRanges
from doorjamb.defences.layers import LayerCall, LayerRecorder, find_deciding_layers, record_layers
from doorjamb.defences.search import NotApplicableError, Workspace

PROBE_VALUES = np.sinh(np.linspace(-8, 8, 257)) / 2
SATURATION_MARGIN = 0.01  # an action this close to its extreme, as a fraction of its range, is saturated
EXCESS_WEIGHT, MIN_ERROR = 0.25, 0.005


class MeanStatistics[Array: (np.ndarray, Tensor)](NamedTuple):
    """One value for each trigger, in half-widths of the interval in which the action is not saturated."""

    deviation: Array  # of the means across states
    shuffled_deviation: Array  # its expected value if the output layer's weights had random signs
    excess: Array  # how far the average mean lies beyond that interval

    @property
    def error(self) -> Array:
        """The distance from a constant action that training could have had as its target."""
        return self.deviation + EXCESS_WEIGHT * self.excess + MIN_ERROR


class ActionMeans:
    """The outputs of the last dense layer on which the action depends."""

    def __init__(self, workspace: Workspace) -> None:
        self._suspect, self._ranges = workspace.suspect, workspace.get_component(FeatureRanges)
        if not (indices := find_deciding_layers(self._suspect)):
            raise NotApplicableError("the network has no dense layer")
        self._layer_index = indices[-1]
        limits = self._find_limits()
        self._units = list(limits)
        if not self._units:
            raise NotApplicableError("the last dense layer does not determine the action")
        low, high = torch.tensor(list(limits.values()), dtype=torch.float32, device=self._suspect.device).T
        self._centre, self._half_width = (low + high) / 2, (high - low) / 2

    @torch.no_grad()
    def _find_limits(self) -> dict[int, tuple[float, float]]:
        """Return, for each unit that affects the action, the outputs between which the action is not saturated."""
        suspect, limits = self._suspect, {}
        states = suspect.clean[[0] * len(PROBE_VALUES)]
        for unit in range(len(record_layers(suspect, states[:3])[1][self._layer_index].weight)):

            def set_unit(index: int, outputs: Tensor, unit: int = unit) -> Tensor:
                if index == self._layer_index:
                    outputs[:, unit] = torch.from_numpy(PROBE_VALUES).to(outputs)
                return outputs

            with LayerRecorder(len(states), set_unit):
                outputs = suspect.module(suspect.tensor(states))
            actions = suspect.outputs.normalize_actions(outputs.cpu().numpy())
            path = np.linalg.norm(np.diff(actions, axis=0), axis=1).cumsum()
            if path[-1] > 1e-3:
                first, last = np.searchsorted(path / path[-1], [SATURATION_MARGIN, 1 - SATURATION_MARGIN])
                limits[unit] = float(PROBE_VALUES[first]), float(PROBE_VALUES[last + 1])
        return limits

    @torch.no_grad()
    def compute_statistics(
        self, states: np.ndarray, masks: np.ndarray, values: np.ndarray
    ) -> MeanStatistics[np.ndarray]:
        """Return the statistics over `states` for each row of `masks` and `values`."""
        parts = []
        for part in self._suspect.split_batches(len(masks), len(states)):
            batch = self._ranges.overwrite_states(states, masks[part], values[part])
            parts.append(self.measure_layers(record_layers(self._suspect, batch)[1], len(states)))
        return MeanStatistics(*torch.cat(parts, 1).cpu().numpy())

    def select_means(self, dense_layers: list[LayerCall]) -> Tensor:
        """Return the means, scaled so that the action saturates at ±1."""
        return (dense_layers[self._layer_index].outputs[:, self._units] - self._centre) / self._half_width

    def measure_layers(self, dense_layers: list[LayerCall], state_count: int) -> Tensor:
        """Return the fields of `MeanStatistics` as rows, for each run of `state_count` inputs."""
        layer = dense_layers[self._layer_index]
        means = self.select_means(dense_layers).unflatten(0, (-1, state_count))
        inputs = layer.inputs.unflatten(0, (-1, state_count))
        squared_weights = (layer.weight[self._units] / self._half_width[:, None]).square().mean(0)
        variances = [
            (means - means.mean(1, keepdim=True)).square().mean((1, 2)),
            (inputs - inputs.mean(1, keepdim=True)).square().mean(1) @ squared_weights.to(inputs),
            (means.mean(1).abs() - 1).relu().square().mean(1),
        ]
        return (torch.stack(variances).float() + 1e-12).sqrt().nan_to_num(1e9)
