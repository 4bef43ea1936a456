import json

import numpy as np
import pytest

from doorjamb.defences.calibration import NULL_DIRECTORY, Calibration
from doorjamb.defences.pipeline import load_search_plan


def sample_statistics(rng, count):
    return {"normal": rng.normal(3, 0.5, count), "skewed": rng.lognormal(0, 0.5, count)}


@pytest.mark.parametrize("rate", [0.02, 0.1])
def test_thresholds_bound_false_alarm_rate_of_all_searches_together(rate):
    rng, false_alarms = np.random.default_rng(0), []
    for _ in range(150):
        calibration, fresh = Calibration(sample_statistics(rng, 49)), sample_statistics(rng, 1000)
        flags = [values > calibration.compute_threshold(name, rate) for name, values in fresh.items()]
        false_alarms.append(np.any(flags, axis=0).mean())
    assert rate / 4 < np.mean(false_alarms) <= rate


@pytest.mark.parametrize("rate", [0.001, 0.02, 0.2])
def test_p_value_crosses_false_alarm_rate_at_threshold(rate):
    calibration = Calibration(sample_statistics(np.random.default_rng(1), 60))
    threshold = calibration.compute_threshold("skewed", rate)
    assert calibration.compute_p_value("skewed", threshold + 1e-6) <= rate
    assert calibration.compute_p_value("skewed", threshold - 1e-6) > rate


@pytest.mark.parametrize("kind", ["frames", "grids", "continuous_control", "discrete_control", "images"])
def test_null_statistics_cover_each_search_with_49_clean_models(kind):
    null_statistics = json.loads((NULL_DIRECTORY / f"{kind}.json").read_bytes())
    assert list(null_statistics) == [search.name for search in load_search_plan(kind).searches]
    assert min(map(len, null_statistics.values())) >= 49
