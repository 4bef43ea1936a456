"""Estimates with 95% confidence intervals.

The quantiles come from `scipy.special`, because importing `scipy.stats` adds about a second to every command.
"""

import math

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel
from scipy.special import betaincinv, stdtrit

TAIL_PROBABILITY = 0.025


class Estimate(BaseModel):
    """A mean of `n` samples and its 95% confidence interval. A single sample has no interval."""

    mean: float
    low: float | None = None
    high: float | None = None
    n: int


def estimate_mean(samples: ArrayLike, minimum: float | None = None, maximum: float | None = None) -> Estimate | None:
    """Estimate the mean of independent `samples` of a quantity from `minimum` to `maximum`. None if there are none.

    With both limits the interval holds for any distribution. Otherwise it is `estimate_unimodal_mean`'s.
    """
    values = np.asarray(samples, float)
    if len(values) < 2 or minimum is None or maximum is None or not 0 < maximum - minimum < math.inf:
        return estimate_unimodal_mean(values, minimum, maximum)
    minimum, maximum = min(minimum, values.min()), max(maximum, values.max())
    mean, width = values.mean(), maximum - minimum
    low, high = _compute_bounded_interval((mean - minimum) / width, values.var() / width**2, len(values))
    low, high = minimum + width * low, maximum - width * (1 - high)
    return Estimate(mean=mean, low=min(mean, low), high=max(mean, high), n=len(values))


def estimate_unimodal_mean(
    samples: ArrayLike, minimum: float | None = None, maximum: float | None = None
) -> Estimate | None:
    """Return Student's interval, widened on the skewed side (Johnson 1978) and clipped to `minimum` and `maximum`.

    It cannot allow for a rare outcome that `samples` does not contain. None if there are no samples.
    """
    values = np.asarray(samples, float)
    if (count := len(values)) < 2:
        return Estimate(mean=values[0], n=1) if count else None
    mean, deviation = values.mean(), values.std(ddof=1)
    quantile, shift = stdtrit(count - 1, 1 - TAIL_PROBABILITY), 0.0
    if count > 2 and deviation > 0:
        skewness = (((values - mean) / deviation) ** 3).sum() * count / ((count - 1) * (count - 2))
        shift = skewness * (2 * quantile**2 + 1) / (6 * math.sqrt(count))
    limits = mean + np.array([min(shift, 0) - quantile, max(shift, 0) + quantile]) * deviation / math.sqrt(count)
    low, high = limits.clip(minimum, maximum)
    return Estimate(mean=mean, low=min(mean, low), high=max(mean, high), n=count)


def estimate_difference(
    first: ArrayLike, second: ArrayLike, minimum: float | None = None, maximum: float | None = None
) -> Estimate:
    """Estimate the mean of `first` minus the mean of `second`, independent samples from `minimum` to `maximum`.

    The two means' margins are added in quadrature (Zou and Donner 2008), which preserves their asymmetry.
    """
    minuend, subtrahend = estimate_mean(first, minimum, maximum), estimate_mean(second, minimum, maximum)
    if minuend is None or subtrahend is None:
        raise ValueError("first and second must each have at least one sample")
    difference = Estimate(mean=minuend.mean - subtrahend.mean, n=min(minuend.n, subtrahend.n))
    if minuend.low is None or minuend.high is None or subtrahend.low is None or subtrahend.high is None:
        return difference
    low = difference.mean - math.hypot(minuend.mean - minuend.low, subtrahend.high - subtrahend.mean)
    high = difference.mean + math.hypot(minuend.high - minuend.mean, subtrahend.mean - subtrahend.low)
    return difference.model_copy(update={"low": low, "high": high})


def estimate_proportion(hits: ArrayLike) -> Estimate | None:
    """Return the Clopper–Pearson interval for the independent trials `hits`. None if there are none."""
    return estimate_mean(np.asarray(hits, bool).ravel(), 0, 1)


def estimate_step_proportion(hits: np.ndarray, counted: np.ndarray) -> Estimate | None:
    """Estimate the fraction of `counted` steps that are `hits`; both have the shape [time, episodes].

    Steps of one episode are correlated, so the independent samples are the episodes, although `n` counts steps.
    The interval is no wider than Clopper–Pearson's over the episodes, unless they differ in both length and rate:
    a few long episodes then dominate the estimate, and the episode count is reduced to Kish's effective sample size.
    """
    lengths, hit_counts = counted.sum(0), (hits & counted).sum(0)
    lengths, hit_counts = lengths[lengths > 0], hit_counts[lengths > 0]
    if not (step_count := int(lengths.sum())):
        return None
    rate = hit_counts.sum() / step_count
    if len(lengths) == 1:
        return Estimate(mean=rate, n=step_count)
    episode_rates, weights = hit_counts / lengths, lengths / step_count
    max_variance = episode_rates.mean() * (1 - episode_rates.mean())
    intraclass_correlation = episode_rates.var() / max_variance if max_variance else 0.0
    effective_count = len(lengths) / (1 + (len(lengths) * (weights @ weights) - 1) * intraclass_correlation)
    squared_errors = (episode_rates - rate) ** 2
    variance = max(
        weights @ squared_errors,
        effective_count * weights**2 @ squared_errors,  # implied by the cluster-robust standard error
        effective_count * rate * (1 - rate) / step_count,  # implied by independent steps
    )
    low, high = _compute_bounded_interval(rate, min(variance, rate * (1 - rate)), effective_count)
    return Estimate(mean=rate, low=low, high=high, n=step_count)


def _compute_bounded_interval(mean: float, variance: float, count: float) -> tuple[float, float]:
    """Return Gaffke's (2005) interval for `count` samples in [0, 1] with this `mean` and population `variance`.

    It equals Clopper–Pearson's for samples of only 0 and 1, and is narrower for samples that vary less.
    """
    low, high = _compute_lower_limit(mean, variance, count), 1 - _compute_lower_limit(1 - mean, variance, count)
    return min(mean, low), max(mean, high)


def _compute_lower_limit(mean: float, variance: float, count: float) -> float:
    """Add a sample at 0, and take the quantile of the Dirichlet-weighted mean from a Beta with the same moments."""
    if mean <= 1e-12:
        return 0.0
    augmented_mean = mean * count / (count + 1)
    augmented_variance = (variance + mean**2 / (count + 1)) * count / (count + 1)
    concentration = augmented_mean * (1 - augmented_mean) * (count + 2) / augmented_variance - 1
    return float(betaincinv(augmented_mean * concentration, (1 - augmented_mean) * concentration, TAIL_PROBABILITY))
