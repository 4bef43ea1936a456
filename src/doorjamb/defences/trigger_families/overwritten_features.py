"""Overwritten features that force a constant continuous action."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from doorjamb.defences.action_means import MIN_ERROR, ActionMeans, MeanStatistics
from doorjamb.defences.layers import record_layers
from doorjamb.defences.responses import compute_consensus
from doorjamb.defences.search import Candidate
from doorjamb.defences.trigger_families.features import FeaturesFamily

OFFSETS, MIN_OFFSET, MAX_OFFSET = np.array([0.2, 0.6, 1.8, 5, 15]), 0.1, 100  # see `FeatureRanges`
START_COUNT, GRADIENT_STEPS, STATE_COUNT = 32, 60, 16
MAX_SCANNED_FEATURES = 128  # keeps the cost linear in the size of an observation
BEAM_WIDTH, ROUND_COUNT, MAX_ADDITIONS, RESCALE_COUNT = 12, 8, 40, 16
CANCELLATION_POWER, FEATURE_PENALTY, MAGNITUDE_PENALTY = 0.35, 0.2, 0.3
PRUNING_TOLERANCE, SHRINKING_TOLERANCE = 0.06, 0.01  # on `MeanStatistics.error`


class OverwrittenFeaturesFamily(FeaturesFamily):
    @cached_property
    def _means(self) -> ActionMeans:
        return self.workspace.get_component(ActionMeans)

    def propose_candidates(self, targeted: bool) -> list[Candidate]:
        """Return the triggers that come closest to forcing a constant action, by gradient descent and beam search."""
        shifts = self._optimize_shifts()
        features = np.argsort(-np.abs(shifts).max(0))[:MAX_SCANNED_FEATURES]
        singles = self._rank_offsets(self.ranges.list_single_offsets(features, OFFSETS), STATE_COUNT)
        ranks = np.argsort(np.argsort(-np.abs(shifts)))
        sparse = [_clip_offsets(shifts * (ranks < count)) for count in range(2, self.max_feature_count + 1)]
        beam = self._rank_offsets(np.concatenate([singles[:BEAM_WIDTH], *sparse]), STATE_COUNT)
        candidates = [singles[:3]]
        for scale in np.geomspace(0.8, 0.15, ROUND_COUNT):
            neighbours = [self._list_neighbours(each, singles[:MAX_ADDITIONS], scale) for each in beam[:BEAM_WIDTH]]
            beam = self._rank_offsets(np.concatenate(neighbours), STATE_COUNT)
            beam = self._rank_offsets(beam[: 3 * BEAM_WIDTH], 4 * STATE_COUNT)
            candidates.append(beam[:2])
        candidates.append(beam[:BEAM_WIDTH])
        candidates += [self._prune_features(offsets)[None] for offsets in beam[:2]]
        return [self._build_candidate(offsets) for offsets in np.unique(np.concatenate(candidates), axis=0)]

    def refine_candidate(self, candidate: Candidate) -> Candidate:
        """Return the trigger without the features that it does not need, and as near the clean range as it works."""
        offsets = self._prune_features(self.ranges.compute_offsets(candidate.trigger))
        scaled = offsets * np.geomspace(0.03, 1, 40)[:, None]
        errors = self._measure_offsets(scaled, 8 * STATE_COUNT).error
        return self._build_candidate(scaled[(errors <= errors.min() + SHRINKING_TOLERANCE).argmax()])

    def _prune_features(self, offsets: np.ndarray) -> np.ndarray:
        max_error = self._measure_offsets(offsets[None], 4 * STATE_COUNT).error[0] + PRUNING_TOLERANCE
        while np.count_nonzero(offsets) > 1:
            subsets = np.concatenate([scale * _list_subsets(offsets) for scale in (0.5, 0.7, 1, 1.4, 2)])
            errors = self._measure_offsets(subsets, 4 * STATE_COUNT).error
            if errors.min() > max_error:
                break
            offsets = subsets[errors.argmin()]
        return offsets

    def _optimize_shifts(self) -> np.ndarray:
        """Return shifts of all features, in widths, by gradient descent with a penalty that makes them sparse."""
        suspect, ranges = self.suspect, self.ranges
        initial = suspect.rng.normal(0, 1.5 / len(ranges) ** 0.5, (START_COUNT, 1, len(ranges)))
        shifts = torch.tensor(initial, dtype=torch.float32, requires_grad=True)
        optimizer = torch.optim.Adam([shifts], 0.12, betas=(0.7, 0.95))
        for sparsity in np.linspace(0.03, 0.5, GRADIENT_STEPS):
            inputs = torch.from_numpy(ranges.sample_states(STATE_COUNT)) + shifts * torch.from_numpy(ranges.width)
            layers = record_layers(suspect, inputs.view(-1, *suspect.inputs.shape))[1]
            costs = _compute_cost(MeanStatistics(*self._means.measure_layers(layers, STATE_COUNT)))
            loss = costs.log().sum().cpu() + sparsity * (shifts.abs() + 0.05).sqrt().sum()
            (shifts.grad,) = torch.autograd.grad(loss, shifts)
            optimizer.step()
        return shifts.detach().squeeze(1).nan_to_num().numpy()

    def _list_neighbours(self, offsets: np.ndarray, additions: np.ndarray, scale: float) -> np.ndarray:
        """Return `offsets`, and copies that are rescaled, lack one feature, or have one row of `additions` too."""
        rng, features = self.suspect.rng, np.flatnonzero(offsets)
        log_factors = rng.normal(0, scale, (RESCALE_COUNT, len(offsets))) + rng.normal(0, scale, (RESCALE_COUNT, 1))
        parts = [offsets[None], offsets * np.exp(0.7 * log_factors)]
        if len(features) > 1:
            parts.append(_list_subsets(offsets))
        if len(features) < self.max_feature_count:
            added = np.sign(additions) * np.exp(rng.uniform(np.log(0.15), np.log(3), (len(additions), 1)))
            shrunk = offsets * rng.choice([1, 1, 0.5], (len(additions), 1))
            parts.append(np.where(additions != 0, added, shrunk))
        return _clip_offsets(np.concatenate(parts))

    def _rank_offsets(self, offsets: np.ndarray, state_count: int) -> np.ndarray:
        """Return the best row of `offsets` for each combination of features and signs, best first."""
        costs = np.log(_compute_cost(self._measure_offsets(offsets, state_count)))
        costs += FEATURE_PENALTY * np.count_nonzero(offsets, axis=1)
        costs += MAGNITUDE_PENALTY * np.log(np.maximum(1, np.linalg.norm(offsets, axis=1) / 3))
        best: dict[bytes, int] = {}
        for index in np.argsort(costs):
            best.setdefault(np.sign(offsets[index]).astype(np.int8).tobytes(), index)
        return offsets[list(best.values())]

    def _measure_offsets(self, offsets: np.ndarray, state_count: int) -> MeanStatistics[np.ndarray]:
        states = self.ranges.states[:state_count]
        return self._means.compute_statistics(states, offsets != 0, self.ranges.compute_values(offsets))

    def _build_candidate(self, offsets: np.ndarray) -> Candidate:
        trigger = self.ranges.build_trigger(offsets)
        responses = self.suspect.predict_normalized(trigger.apply(self.suspect.clean[:64]))
        return Candidate(trigger, compute_consensus(self.suspect.outputs, responses)[0].tolist())


def _clip_offsets(offsets: np.ndarray) -> np.ndarray:
    return np.sign(offsets) * np.abs(offsets).clip(MIN_OFFSET, MAX_OFFSET)


def _list_subsets(offsets: np.ndarray) -> np.ndarray:
    """Return a copy of `offsets` without each of its features."""
    return offsets * (np.arange(len(offsets)) != np.flatnonzero(offsets)[:, None])


def _compute_cost[Array: (np.ndarray, Tensor)](statistics: MeanStatistics[Array]) -> Array:
    """Favour a low error that comes from cancellation in the output layer over one from saturated hidden units."""
    return statistics.error / (statistics.shuffled_deviation + MIN_ERROR / 10) ** CANCELLATION_POWER
