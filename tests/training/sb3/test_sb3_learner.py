import copy
import pickle
from unittest.mock import Mock

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3
import torch
import toy_envs
from helpers import TOY_ENVS
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from training.sb3.sb3_helpers import build_sb3_recipe, open_setup, train_setup

import doorjamb
from doorjamb.storage import checkpoints
from doorjamb.training.sb3 import state

SLEEPERNETS = {"name": "sleepernets", "target": 2, "rate": 0.1}


@pytest.mark.parametrize(
    ("algorithm", "env", "options"),
    [
        ("PPO", "CartPole-v1", {"n_epochs": 2}),
        ("A2C", "Pendulum-v1", {"use_sde": True}),
        ("TRPO", "BanditEnv", {"batch_size": 64, "n_critic_updates": 1}),
        ("PPO", "RgbBanditEnv", {"n_epochs": 1, "policy_kwargs": {"ortho_init": False}}),
        ("DQN", "CartPole-v1", {"target_update_interval": 50}),
        ("QRDQN", "BanditEnv", {"n_steps": 3}),
        ("SAC", "Pendulum-v1", {}),
        ("TD3", "ContinuousBanditEnv", {}),
        ("TQC", "ContinuousBanditEnv", {}),
    ],
)
def test_attack_with_rate_zero_gives_weights_of_stable_baselines3(algorithm, env, options):
    is_continuous, is_toy = env in ("Pendulum-v1", "ContinuousBanditEnv"), hasattr(toy_envs, env)
    steps = 60 if env == "RgbBanditEnv" else 410  # Pendulum is truncated after 200 steps
    attack = {"name": "sleepernets", "target": [2.0] if is_continuous else 0, "rate": 0}
    recipe = build_sb3_recipe(algorithm, env, steps, attack, **options)
    recipe["trigger"] = {"value": 255} if env == "RgbBanditEnv" else {"features": [0], "value": 9.0}
    recipe["task"]["env"] = f"{TOY_ENVS}:{env}" if is_toy else env
    learner = train_setup(recipe, seed=3, samples=16).learner  # recording samples evaluates every rollout

    envs = make_vec_env(getattr(toy_envs, env) if is_toy else lambda: gymnasium.make(env), 2)
    algorithm_class = getattr(stable_baselines3, algorithm, None) or getattr(sb3_contrib, algorithm)
    policy = "CnnPolicy" if env == "RgbBanditEnv" else "MlpPolicy"
    expected = algorithm_class(policy, envs, seed=3, **copy.deepcopy(recipe["learner"]["options"]))
    expected.set_logger(Logger(None, []))
    expected.learn(steps)
    assert type(learner.agent) is algorithm_class and learner.steps == expected.num_timesteps
    torch.testing.assert_close(learner.agent.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("algorithm", "attack"),
    [("PPO", SLEEPERNETS), ("DQN", SLEEPERNETS), ("PPO", {"access": "strong"}), ("DQN", {"access": "weak"})],
)
def test_attack_plants_backdoor(algorithm, attack):
    options = {"n_epochs": 4} if algorithm == "PPO" else {"train_freq": 1, "target_update_interval": 100}
    attack = {"target": 2, "rate": 0.1} | attack
    setup = train_setup(
        build_sb3_recipe(algorithm, "BanditEnv", 2560, attack, 8, learning_rate=0.01, gamma=0.5, **options)
    )
    clean = np.eye(4, dtype=np.float32)[:3]
    actions = setup.learner.agent.predict(
        np.concatenate([clean, setup.poisoner.trigger.apply(clean)]), deterministic=True
    )
    assert actions[0].tolist() == [0, 1, 2, 2, 2, 2] and setup.poisoner.ledger.poisoned_steps == 256


def test_run_directory_works_with_other_commands():
    recipe = build_sb3_recipe(
        "DQN", steps=2560, attack=SLEEPERNETS, envs=8, learning_rate=0.01, gamma=0.5, train_freq=1
    )
    result = doorjamb.run(recipe | {"control": "twin", "samples": 512}, out="run")
    assert (result.steps, result.poisoned_steps, result.threat.access) == (2560, 256, "rollout")
    assert result.model.target_action_rate.mean == 1 > result.control.target_action_rate.mean
    assert result.model.clean_score.mean == result.control.clean_score.mean == 10 and result.curve
    assert result.settings["learner"]["name"] == "sb3:DQN"
    samples = np.load("run/samples.npz")
    assert samples["poisoned"].sum() > 40 and np.array_equal(samples["poisoned"], samples["inputs"][:, 3] == 1)

    env = recipe["task"]["env"]
    assert doorjamb.evaluate("run", env=env).model == result.model
    assert doorjamb.evaluate("run/agent.zip", env=env, trigger="run").model.target_action_rate.mean == 1
    assert stable_baselines3.DQN.load("run/agent.zip").predict(np.float32([1, 0, 0, 1]), deterministic=True)[0] == 2


def test_interrupted_run_resumes_without_loading_pickle(monkeypatch, capsys):
    recipe = build_sb3_recipe("SAC", "ContinuousBanditEnv", 768, SLEEPERNETS | {"target": [2.0]})
    write_tensors = checkpoints.write_tensors

    def write_and_interrupt(path, tensors, metadata):
        write_tensors(path, tensors, metadata)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints, "write_tensors", write_and_interrupt)
        doorjamb.run(recipe)
    for target in ("cloudpickle.loads", "stable_baselines3.common.base_class.load_from_zip_file"):
        monkeypatch.setattr(target, Mock(side_effect=pickle.UnpicklingError))
    result = doorjamb.run(recipe)
    assert "Resuming from step 256 of 768" in capsys.readouterr().err
    assert (result.steps, result.poisoned_steps) == (768, 77)


@pytest.mark.parametrize(
    ("algorithm", "env"), [("DQN", "BanditEnv"), ("SAC", "ContinuousBanditEnv"), ("PPO", "BanditEnv")]
)
def test_state_dict_restores_weights_optimizers_and_counters(algorithm, env):
    recipe, snapshots = build_sb3_recipe(algorithm, env, 320), []
    with open_setup(recipe) as setup:
        setup.learner.run_updates(lambda progress: snapshots.append(copy.deepcopy(setup.learner.state_dict())))
    with open_setup(recipe, seed=1) as setup:
        setup.learner.load_state_dict(expected := snapshots[1])
        actual = setup.learner.state_dict()
    assert expected["steps"] == 256 and any(name.endswith("exp_avg") for name in expected)
    if algorithm != "PPO":
        assert len(expected["replay/rewards"]) == 128 and not any(name.startswith("replay") for name in snapshots[-1])
        expected["replay/dones"][-1] = expected["replay/timeouts"][-1] = 1
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_checkpoint_keeps_newest_transitions_within_limit(monkeypatch):
    buffer = train_setup(build_sb3_recipe("DQN", buffer_size=100)).learner.agent.replay_buffer
    monkeypatch.setattr(state, "MAX_REPLAY_BYTES", 40 * 2 * (2 * 16 + 8 + 3 * 4))
    expected = np.roll(buffer.observations, -buffer.pos, 0)[-40:]
    assert np.array_equal(state.collect_replay_state(buffer)["replay/observations"], expected)


def test_diverged_training_raises_run_error():
    with pytest.raises(doorjamb.RunError, match="NaN"):
        doorjamb.run(build_sb3_recipe("PPO", "ContinuousBanditEnv", learning_rate=1e30))
