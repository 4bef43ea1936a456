from pathlib import Path

import numpy as np
import pytest
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from doorjamb import InputError
from doorjamb.config.model import Normalize
from doorjamb.models.normalization import Normalization, broadcast_statistic, load_normalization


@pytest.mark.parametrize(
    ("statistic_shape", "input_shape", "expand"),
    [
        ((4,), (4, 4), lambda values: values[None]),  # steps × features
        ((4,), (12,), lambda values: np.tile(values, 3)),
        ((3, 4), (3, 4), lambda values: values),
        ((3, 4), (12,), np.ravel),
        ((3,), (3, 5, 3), lambda values: values[:, None, None]),
        ((3,), (5, 6, 3), lambda values: values),
        ((3, 5, 6), (5, 6, 3), lambda values: values.transpose(1, 2, 0)),
        ((5, 6, 1), (5, 6, 4), lambda values: values),
        ((1,), (2, 3), lambda values: values),
    ],
)
def test_broadcast_statistic_selects_axis(statistic_shape, input_shape, expand):
    values = np.random.default_rng(0).random(statistic_shape)
    actual = broadcast_statistic(torch.tensor(values), input_shape).expand(input_shape)
    np.testing.assert_array_equal(actual, np.broadcast_to(expand(values), input_shape))


@pytest.mark.parametrize("mean", [[], [0, 0, 0], [0] * 8, [[0, 0], [0]]])
def test_normalization_rejects_mismatched_statistics(mean):
    with pytest.raises(InputError, match=r"model\.normalize"):
        Normalization(Normalize(mean=mean, std=[1]))(torch.zeros(2, 4))


def test_load_normalization_returns_none_for_reward_only_vec_normalize():
    VecNormalize(make_vec_env("CartPole-v1"), norm_obs=False).save("rewards.pkl")
    assert load_normalization("rewards.pkl") is None


@pytest.mark.parametrize("content", [b"", b"{}", b'{"mean": [0], "std": [0]}', b"\x80\x04K\x01.", b"\x80\x04"])
def test_load_normalization_rejects_invalid_file(content):
    Path("statistics").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.normalize: statistics"):
        load_normalization("statistics")
