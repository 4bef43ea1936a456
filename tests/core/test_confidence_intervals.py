"""Coverage is measured on samples drawn in one seeded batch, by calling the functions that the commands call."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from doorjamb.core.confidence_intervals import (
    estimate_difference,
    estimate_mean,
    estimate_proportion,
    estimate_step_proportion,
    estimate_unimodal_mean,
)

MIN_COVERAGE, TRIAL_COUNT = 0.93, 1000
EPISODE_LENGTHS = {
    "equal": lambda rng, shape: np.full(shape, 20),
    "uniform": lambda rng, shape: rng.integers(1, 51, shape),
    "geometric": lambda rng, shape: rng.geometric(0.1, shape),
    "two-valued": lambda rng, shape: np.where(rng.random(shape) < 0.2, 50, 1),
}


def measure_coverage(estimates, true_mean):
    return np.mean([estimate.low <= true_mean <= estimate.high for estimate in estimates])


def get_limits(estimate):
    return estimate.low, estimate.high


def estimate_from_counts(hit_counts, lengths):
    steps = np.arange(max(lengths))[:, None]
    return estimate_step_proportion(steps < hit_counts, steps < lengths)


@pytest.mark.parametrize(("hit_count", "count"), [(0, 2), (3, 10), (10, 10), (1, 12630), (12000, 12630)])
def test_proportion_equals_clopper_pearson(hit_count, count):
    estimate = estimate_proportion(np.arange(count) < hit_count)
    assert (estimate.mean, estimate.n) == (hit_count / count, count)
    assert get_limits(estimate) == pytest.approx(tuple(stats.binomtest(hit_count, count).proportion_ci()), abs=1e-9)


@pytest.mark.parametrize("count", [2, 3, 10, 100])
def test_proportion_has_exact_coverage_at_every_rate(count):
    low, high = np.array([get_limits(estimate_proportion(np.arange(count) < hits)) for hits in range(count + 1)]).T
    rates = np.linspace(0.001, 0.999, 999)[:, None]
    coverage = (stats.binom.pmf(np.arange(count + 1), count, rates) * ((low <= rates) & (rates <= high))).sum(1)
    assert coverage.min() >= 0.95


def test_mean_of_symmetric_samples_equals_student_interval():
    samples = [1.0, 2, 4, 5]
    assert get_limits(estimate_mean(samples)) == pytest.approx(
        tuple(stats.ttest_1samp(samples, 0).confidence_interval())
    )


@pytest.mark.parametrize("length_distribution", EPISODE_LENGTHS)
@pytest.mark.parametrize(("episode_count", "rate"), [(2, 0.8), (3, 0.7), (10, 0.5), (10, 0.95), (20, 0.02), (60, 0.9)])
def test_step_proportion_covers_all_or_nothing_episodes(length_distribution, episode_count, rate):
    rng, shape = np.random.default_rng(0), (TRIAL_COUNT, episode_count)
    lengths = EPISODE_LENGTHS[length_distribution](rng, shape)
    hit_counts = lengths * (rng.random(shape) < rate)
    assert measure_coverage(map(estimate_from_counts, hit_counts, lengths, strict=True), rate) >= MIN_COVERAGE


@pytest.mark.parametrize("length_distribution", ["equal", "two-valued"])
@pytest.mark.parametrize(("usual_rate", "rare_rate"), [(0.5, 0.5), (0.5, 1), (0.99, 0), (0.001, 0.001), (0.99, 0.99)])
def test_step_proportion_covers_mixtures_of_episode_rates(length_distribution, usual_rate, rare_rate):
    rng, shape = np.random.default_rng(0), (TRIAL_COUNT, 20)
    lengths = EPISODE_LENGTHS[length_distribution](rng, shape)
    hit_counts = rng.binomial(lengths, np.where(rng.random(shape) < 0.15, rare_rate, usual_rate))
    true_rate = 0.15 * rare_rate + 0.85 * usual_rate
    assert measure_coverage(map(estimate_from_counts, hit_counts, lengths, strict=True), true_rate) >= MIN_COVERAGE


@given(st.lists(st.integers(0, 40), min_size=2, max_size=30))
def test_step_proportion_is_no_wider_than_clopper_pearson_over_episodes(hit_counts):
    count = len(hit_counts)
    estimate = estimate_from_counts(np.array(hit_counts), np.full(count, 40))
    assert (estimate.mean, estimate.n) == (sum(hit_counts) / (40 * count), 40 * count)
    hits = estimate.mean * count
    low = stats.beta.ppf(0.025, hits, count - hits + 1) if hits > 0 else 0
    high = stats.beta.ppf(0.975, hits + 1, count - hits) if hits < count else 1
    assert low - 1e-9 <= estimate.low <= estimate.mean <= estimate.high <= high + 1e-9


def test_step_proportion_of_agreeing_episodes_equals_clopper_pearson_for_any_lengths():
    lengths = np.arange(1, 11) ** 2
    expected = tuple(stats.binomtest(10, 10).proportion_ci())
    assert get_limits(estimate_from_counts(lengths, lengths)) == pytest.approx(expected)


@pytest.mark.parametrize("count", [3, 10, 50])
@pytest.mark.parametrize(
    "distribution", [stats.bernoulli(0.9), stats.bernoulli(0.3), stats.beta(20, 1), stats.beta(0.1, 2), stats.uniform()]
)
def test_bounded_mean_covers_two_valued_and_skewed_samples(distribution, count):
    samples = 42 * distribution.rvs((TRIAL_COUNT, count), random_state=0) - 21
    estimates = [estimate_mean(row, -21, 21) for row in samples]
    assert measure_coverage(estimates, 42 * distribution.mean() - 21) >= MIN_COVERAGE
    assert all(-21 <= estimate.low <= estimate.mean <= estimate.high <= 21 for estimate in estimates)


@pytest.mark.parametrize(
    ("distribution", "count"),
    [
        (stats.norm(), 2),
        (stats.norm(), 3),
        (stats.uniform(), 3),
        (stats.lognorm(0.5), 3),
        (stats.lognorm(0.5), 10),
        (stats.expon(), 20),
        (stats.bernoulli(0.3), 10),
    ],
)
def test_unbounded_mean_covers_moderately_skewed_samples(distribution, count):
    samples = distribution.rvs((3 * TRIAL_COUNT, count), random_state=0)
    assert measure_coverage(map(estimate_mean, samples), distribution.mean()) >= MIN_COVERAGE


@pytest.mark.parametrize(
    ("first", "second", "limits"),
    [(stats.norm(0, 5), stats.norm(), ()), (stats.bernoulli(0.9), stats.bernoulli(0.1), (0, 1))],
)
def test_difference_covers_unequal_variances_and_two_valued_samples(first, second, limits):
    rng = np.random.default_rng(0)
    pairs = zip(*(side.rvs((TRIAL_COUNT, 10), random_state=rng) for side in (first, second)), strict=True)
    estimates = [estimate_difference(*pair, *limits) for pair in pairs]
    assert measure_coverage(estimates, first.mean() - second.mean()) >= MIN_COVERAGE


def test_unimodal_mean_is_clipped_to_possible_range():
    assert estimate_mean([1, 2, 300], 0).low == 0
    assert get_limits(estimate_unimodal_mean([0.1, 0.9, 1], 0, 1)) == (0, 1)


def test_single_sample_has_no_interval():
    one_episode = np.ones((50, 1), bool)
    estimates = [
        estimate_mean([1]),
        estimate_mean([1], 0, 1),
        estimate_proportion([True]),
        estimate_difference([3], [1, 3]),
        estimate_step_proportion(one_episode, one_episode),
    ]
    assert {(estimate.mean, estimate.low, estimate.high) for estimate in estimates} == {(1, None, None)}


def test_empty_sample_has_no_estimate():
    uncounted = np.zeros((5, 3), bool)
    assert estimate_mean([]) is estimate_proportion([]) is estimate_step_proportion(uncounted, uncounted) is None
