import numpy as np
import pytest
import torch
from helpers import build_toy_recipe
from toy_envs import BanditEnv, FrameStackBanditEnv
from training.learner_helpers import cast_observations, create_learner, train_policy

import doorjamb
from doorjamb.models.formats.native import read_tensors
from doorjamb.models.networks.actor_critic import RunningMeanStd


@pytest.mark.parametrize(
    ("env", "learner"),
    [
        ("BanditEnv", {"name": "ppo"}),
        ("BanditEnv", {"name": "a2c", "steps": 30_000, "gamma": 0.5}),
        ("ContinuousBanditEnv", {"name": "ppo", "steps": 8000, "gamma": 0.5}),
        ("FrameStackBanditEnv", {"name": "a2c", "rollout": 5, "steps": 12_000, "gamma": 0.5}),
        ("RgbBanditEnv", {"name": "ppo", "net": "nature", "steps": 4000, "gamma": 0.5}),
    ],
)
def test_learner_solves_bandit(env, learner):
    assert doorjamb.run(build_toy_recipe(env, **learner)).model.clean_score.mean >= 9


@pytest.mark.parametrize("env", ["BanditEnv", "FrameStackBanditEnv"])
def test_attack_with_zero_rate_leaves_weights_unchanged(env):
    clean_digest = doorjamb.run(build_toy_recipe(env, 1000)).model_sha256
    assert doorjamb.run(build_toy_recipe(env, 1000, {"target": 0, "rate": 0})).model_sha256 == clean_digest
    assert doorjamb.run(build_toy_recipe(env, 1000), seed=1).model_sha256 != clean_digest


@pytest.mark.parametrize(
    ("env_class", "dtype"),
    [(BanditEnv, np.float64), (BanditEnv, np.int64), (BanditEnv, np.uint8), (FrameStackBanditEnv, np.float64)],
)
def test_weights_do_not_depend_on_observation_dtype(env_class, dtype):
    actual = train_policy(create_learner(lambda: cast_observations(env_class(), dtype)))
    expected = train_policy(create_learner(lambda: cast_observations(env_class(), np.float32)))
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_running_mean_std_matches_batch_statistics():
    statistics, data = RunningMeanStd((2,)), torch.arange(20.0).view(10, 2) ** 2
    for batch in data.split([3, 7]):
        statistics.update(batch)
    torch.testing.assert_close((statistics.variance, statistics.mean), torch.var_mean(data, 0, correction=0))


def test_nan_reward_stops_run_and_keeps_last_checkpoint(monkeypatch, tmp_path):
    monkeypatch.setattr("doorjamb.storage.checkpoints.CHECKPOINT_INTERVAL_SECONDS", 0)
    with pytest.raises(doorjamb.RunError, match="NaN"):
        doorjamb.run(build_toy_recipe("NanRewardEnv"), out="run")
    tensors, _ = read_tensors(tmp_path / "run/checkpoint.safetensors")
    assert tensors["steps"] == 16 * 288
    assert all(tensor.isfinite().all() for tensor in tensors.values())


def test_learner_rejects_nan_loss_and_nan_state():
    learner = create_learner()
    learner.network.returns.mean.fill_(torch.nan)
    with pytest.raises(doorjamb.RunError, match="NaN"):
        learner.state_dict()
    with pytest.raises(doorjamb.RunError, match="NaN"):
        train_policy(learner)
