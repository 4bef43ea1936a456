import numpy as np
import pytest
import torch
from training.sb3.sb3_helpers import build_sb3_recipe, open_setup, train_setup

import doorjamb


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"learner.name": "sb3:RecurrentPPO"}, "learner.name: expected one of .*sb3:PPO"),
        ({"learner.name": "sb3:SAC", "learner.options": {}}, "only supports.*Box"),
        ({"learner.name": "ppo"}, "learner.options applies only to Stable-Baselines3"),
        ({"learner.gamma": 0.9}, "learner.gamma does not apply to sb3:PPO.*learner.options"),
        ({"learner.steps": None}, "learner.steps is required"),
        ({"pretrain.steps": 64}, "trains from scratch"),
        ({"learner.options.gama": 0.9}, "learner.options.gama: unknown option. Did you mean 'gamma'"),
        ({"learner.options.learning_rate": "fast"}, "learner.options.learning_rate"),
        ({"learner.options.seed": 1}, "use the recipe key seed"),
        ({"learner.options.policy": "MlpPolicie"}, "Policy MlpPolicie unknown"),
        ({"learner.options.policy_kwargs.activation_fn": "Relu"}, "Did you mean 'ReLU'"),
        ({"learner.options.action_noise": 0.1}, "continuous action"),
    ],
)
def test_invalid_setting_is_rejected_before_training(overrides, message, tmp_path):
    with pytest.raises(doorjamb.InputError, match=message):
        doorjamb.run(build_sb3_recipe("PPO"), set=overrides)
    assert not list(tmp_path.iterdir())


def test_missing_package_names_extra(monkeypatch):
    monkeypatch.setattr("doorjamb.training.sb3.config.find_spec", lambda name: None)
    with pytest.raises(doorjamb.InputError, match="needs the extra 'sb3'"):
        doorjamb.run(build_sb3_recipe("PPO"))


def test_options_build_schedule_noise_and_activation():
    options = {
        "learning_rate": "lin_0.02",
        "action_noise": 0.3,
        "policy_kwargs": {"activation_fn": "ELU", "net_arch": [8]},
    }
    with open_setup(build_sb3_recipe("ddpg", "ContinuousBanditEnv", **options)) as setup:
        agent = setup.learner.agent
    assert agent.lr_schedule(0.25) == pytest.approx(0.005) and agent.policy.activation_fn is torch.nn.ELU
    assert np.std([agent.action_noise() for _ in range(2000)]) == pytest.approx(0.3, rel=0.1)


def test_episodic_training_frequency_keeps_budget():
    attack = {"name": "sleepernets", "target": 2, "count": 9}
    setup = train_setup(build_sb3_recipe("DQN", steps=95, attack=attack, envs=1, train_freq=[1, "episode"]))
    assert (setup.learner.steps, setup.learner.agent.num_timesteps, setup.poisoner.ledger.poisoned_steps) == (
        95,
        100,
        9,
    )
