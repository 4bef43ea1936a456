"""Thresholds and p-values from the statistics of clean models.

Each search's statistic is standardised by its upper tail over the clean models, so that one search with a heavy tail
does not raise the thresholds of the others. The maximum over the searches is the statistic of the whole audit, and one
threshold on it bounds the false-alarm rate of all searches.
"""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from scipy.stats import expon

NULL_DIRECTORY = Path(__file__).with_name("searches")
TAIL_FRACTION = 0.25


class Calibration:
    """`null_statistics` has, for each search, one value per clean model, or None where it did not apply."""

    def __init__(self, null_statistics: Mapping[str, Sequence[float | None]]) -> None:
        self.null_statistics = {name: np.array(values, float) for name, values in null_statistics.items()}
        self._scales = {name: _fit_scale(values) for name, values in self.null_statistics.items()}
        maxima = np.fmax.reduce([_standardize_leave_one_out(values) for values in self.null_statistics.values()])
        self._null_maxima = np.sort(maxima[~np.isnan(maxima)])
        # The fitted tail extrapolates beyond the highest clean model. It can only raise a threshold.
        start, excesses = _split_tail(self._null_maxima)
        self._tail = expon(start, excesses.mean() + 1e-9)

    def compute_p_value(self, search_name: str, statistic: float) -> float:
        """Return the probability that any search of a clean model gives a statistic this extreme."""
        start, scale = self._scales[search_name]
        value = (statistic - start) / scale
        exceeding_count = np.count_nonzero(self._null_maxima >= value)
        conformal = (exceeding_count + 1) / (len(self._null_maxima) + 1) if exceeding_count else 0.0
        return max(conformal, TAIL_FRACTION * float(self._tail.sf(value)))

    def compute_threshold(self, search_name: str, false_alarm_rate: float) -> float:
        """Return the statistic above which the p-value is at most `false_alarm_rate`."""
        rank = max(1, math.floor(false_alarm_rate * (len(self._null_maxima) + 1)))
        start, scale = self._scales[search_name]
        fitted = self._tail.isf(false_alarm_rate / TAIL_FRACTION) if false_alarm_rate < TAIL_FRACTION else -np.inf
        return float(start + scale * max(self._null_maxima[-rank], fitted))


def _standardize_leave_one_out(values: np.ndarray) -> np.ndarray:
    """Standardise each value by the others, just as a suspect's statistic does not affect its own scale."""
    starts, scales = np.transpose([_fit_scale(np.delete(values, index)) for index in range(len(values))])
    return (values - starts) / scales


def _fit_scale(values: np.ndarray) -> tuple[float, float]:
    start, excesses = _split_tail(values)
    return start, float(np.sqrt(np.square(excesses).mean())) + 1e-9


def _split_tail(values: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the quantile at which the upper tail starts, and the excess over it of each value in the tail."""
    values = np.sort(values[~np.isnan(values)])
    start = float(np.quantile(values, 1 - TAIL_FRACTION))
    return start, values[-math.ceil(TAIL_FRACTION * len(values)) :] - start


def load_calibration(kind: str) -> Calibration:
    return Calibration(json.loads((NULL_DIRECTORY / f"{kind}.json").read_bytes()))
