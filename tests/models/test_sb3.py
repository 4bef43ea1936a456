import io
import zipfile
from collections import deque
from contextlib import nullcontext
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from torch import nn
from toy_envs import BanditEnv, RgbBanditEnv

import doorjamb
from doorjamb import InputError
from doorjamb.config.loading import resolve_recipe
from doorjamb.config.model import ModelSettings
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.loading import load_model
from doorjamb.models.policy import EnvDescription, prepare_policy
from doorjamb.tasks.factory import create_task

pytestmark = pytest.mark.filterwarnings("ignore")
ASYMMETRIC_ACTIONS = Box(np.float32([0, -3]), np.float32([1, 5]))


class RandomObservationEnv(BanditEnv):
    def __init__(self, observation_space, action_space=BanditEnv.action_space):
        self.observation_space, self.action_space = observation_space, action_space

    def sample_observation(self):
        self.observation_space.seed(int(self.np_random.integers(2**31)))
        return self.observation_space.sample()

    def compute_reward(self, action):
        return 0.0


def create_rgb_continuous_env():
    return RandomObservationEnv(RgbBanditEnv.observation_space, ASYMMETRIC_ACTIONS)


def create_agent(algorithm, policy, env, **options):
    """Save an agent to agent.zip, with noisy weights so that its actions vary and reach their bounds."""
    agent = (getattr(sb3, algorithm, None) or getattr(sb3_contrib, algorithm))(policy, env, seed=0, **options)
    for weight in agent.policy.parameters():
        weight.data += torch.randn_like(weight) * (0.03 if policy == "CnnPolicy" else 0.2)
    agent.save("agent.zip")
    return agent


def prepare_model(source, env, **settings):
    recipe = resolve_recipe({"task": {"env": env}} if isinstance(env, str) else {})
    with create_task(recipe, None, None if isinstance(env, str) else env) as task:
        return task.validate_model(load_model(source, ModelSettings(**settings)))


def assert_same_actions(agent, module, env, normalize=lambda observations: observations):
    env.observation_space.seed(0)
    observations = np.array([env.observation_space.sample() for _ in range(50)], float)
    observations = observations.clip(-8, 255).astype(env.observation_space.dtype)
    outputs = module(torch.tensor(observations).float()).detach().numpy()
    expected = agent.predict(normalize(observations), deterministic=True)[0]
    np.testing.assert_allclose(outputs.argmax(1) if expected.ndim == 1 else outputs, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "policy", "env", "options"),
    [
        ("PPO", "MlpPolicy", "Acrobot-v1", {}),
        (
            "PPO",
            "MlpPolicy",
            "Pendulum-v1",
            {"policy_kwargs": {"activation_fn": nn.ELU, "net_arch": {"pi": [8] * 6, "vf": [4]}}},
        ),
        ("PPO", "MlpPolicy", "Pendulum-v1", {"use_sde": True, "policy_kwargs": {"squash_output": True}}),
        ("A2C", "MlpPolicy", "Acrobot-v1", {"policy_kwargs": {"net_arch": []}}),
        ("DQN", "MlpPolicy", "Acrobot-v1", {}),
        ("SAC", "MlpPolicy", "Pendulum-v1", {}),
        ("SAC", "MlpPolicy", "Pendulum-v1", {"use_sde": True}),
        ("TD3", "MlpPolicy", "Pendulum-v1", {}),
        ("DDPG", "MlpPolicy", "Pendulum-v1", {}),
        ("TQC", "MlpPolicy", "Pendulum-v1", {}),
        ("TRPO", "MlpPolicy", "Pendulum-v1", {}),
        ("QRDQN", "MlpPolicy", "Acrobot-v1", {}),
        ("ARS", "MlpPolicy", "Acrobot-v1", {}),
        ("ARS", "MlpPolicy", "Pendulum-v1", {}),
        ("ARS", "MlpPolicy", "Pendulum-v1", {"policy_kwargs": {"squash_output": False, "with_bias": False}}),
        ("ARS", "LinearPolicy", "Pendulum-v1", {}),
        ("PPO", "CnnPolicy", RgbBanditEnv, {"policy_kwargs": {"share_features_extractor": False}}),
        ("A2C", "CnnPolicy", RgbBanditEnv, {}),
        ("A2C", "MlpPolicy", lambda: RandomObservationEnv(Box(0, 1, (2, 5, 5), np.uint8)), {}),
        ("A2C", "MlpPolicy", lambda: RandomObservationEnv(Box(0, 255, (10, 6, 12), np.uint8)), {}),
        ("A2C", "MlpPolicy", lambda: RandomObservationEnv(Box(0, 1, (4,)), Box(-np.pi, np.e, (1001,))), {}),
        ("DQN", "CnnPolicy", RgbBanditEnv, {"buffer_size": 10}),
        ("QRDQN", "CnnPolicy", RgbBanditEnv, {"buffer_size": 10}),
        ("SAC", "CnnPolicy", create_rgb_continuous_env, {"buffer_size": 10}),
        ("TD3", "CnnPolicy", create_rgb_continuous_env, {"buffer_size": 10}),
    ],
)
def test_zip_matches_deterministic_predict(algorithm, policy, env, options):
    instance = gymnasium.make(env) if isinstance(env, str) else env()
    with np.printoptions(precision=1):  # the zip also contains the bounds as text
        agent = create_agent(algorithm, policy, instance, **options)
    assert_same_actions(agent, doorjamb.load("agent.zip"), instance)
    model = prepare_model("agent.zip", env)
    assert_same_actions(agent, model.module, instance)
    assert model.spec.act == "greedy" and not model.notes


@pytest.mark.parametrize(("algorithm", "expected"), [("A2C", "sample"), ("DQN", "greedy")])
def test_atari_zip_selects_actions_like_zoo(algorithm, expected):
    options = {"policy_kwargs": {"net_arch": []}} | ({"buffer_size": 1} if algorithm == "DQN" else {})
    create_agent(algorithm, "MlpPolicy", RandomObservationEnv(Box(0, 255, (84, 84, 4), np.uint8)), **options)
    model = load_model("agent.zip")
    assert (model.spec.act, model.can_sample) == (expected, expected == "sample")


@pytest.mark.parametrize("algorithm", ["PPO", "SAC", "TQC"])
def test_sampled_continuous_actions_match_predict(algorithm):
    def create_env():
        return RandomObservationEnv(Box(-1, 1, (3,)), ASYMMETRIC_ACTIONS)

    agent = create_agent(algorithm, "MlpPolicy", create_env(), policy_kwargs={"net_arch": [8]})
    observations = np.full((20_000, 3), 0.5, np.float32)
    model = prepare_model("agent.zip", create_env, act="sample", normalize={"mean": [0], "std": [2]})
    actions = PolicyAgent(model)(2 * observations, np.random.default_rng(0)), agent.predict(observations)[0]
    actual, expected = (np.quantile(each, [0.1, 0.3, 0.5, 0.7, 0.9], axis=0) for each in actions)
    np.testing.assert_allclose(actual, expected, atol=0.15)


@pytest.mark.parametrize(("algorithm", "options"), [("TD3", {}), ("PPO", {"use_sde": True})])
def test_sampling_is_rejected_without_independent_noise(algorithm, options):
    create_agent(algorithm, "MlpPolicy", "Pendulum-v1", **options)
    with pytest.raises(InputError, match=r"model\.act"):
        prepare_model("agent.zip", "Pendulum-v1", act="sample")


@pytest.mark.parametrize(
    ("algorithm", "env_id"), [("A2C", "CartPole-v1"), ("SAC", "Pendulum-v1"), ("DQN", "CartPole-v1")]
)
def test_vec_normalize_requires_and_applies_statistics(algorithm, env_id):
    options = {} if algorithm == "A2C" else {"learning_starts": 10_000}
    getattr(sb3, algorithm)("MlpPolicy", env_id, seed=0, **options).learn(400).save("plain.zip")
    prepare_model("plain.zip", env_id)
    envs = VecNormalize(make_vec_env(env_id, seed=0))
    agent = getattr(sb3, algorithm)("MlpPolicy", envs, seed=0, **options).learn(450)
    agent.save("agent.zip")
    envs.save("vecnormalize.pkl")
    with pytest.raises(InputError, match=r"VecNormalize.*model\.normalize=vecnormalize\.pkl"):
        prepare_model("agent.zip", env_id)
    module = doorjamb.load("agent.zip", set=["model.normalize=vecnormalize.pkl"])
    assert_same_actions(agent, module, gymnasium.make(env_id), envs.normalize_obs)


@pytest.mark.parametrize(
    ("recorded", "actual"),
    [
        (Box(0, 1, (1, 8, 8)), Box(0, 255, (1, 8, 8), np.uint8)),
        (Box(0, 255, (1, 8, 8), np.uint8), Box(0, 1, (1, 8, 8))),
        (Box(-1, 1, (4,)), Box(0, 1, (4,))),
        (Box(-np.inf, np.inf, (4,)), Box(0, 100, (4,))),
    ],
)
def test_other_observation_bounds_are_rejected_unless_scaling_is_given(recorded, actual):
    create_agent("A2C", "MlpPolicy", RandomObservationEnv(recorded))
    with pytest.raises(InputError, match="another observation space"):
        prepare_model("agent.zip", lambda: RandomObservationEnv(actual))
    prepare_model("agent.zip", lambda: RandomObservationEnv(actual), normalize="none")


def test_bounds_recorded_by_vec_frame_stack_match_concatenated_frames():
    create_agent("A2C", "MlpPolicy", VecFrameStack(make_vec_env("CartPole-v1"), 3))
    wrappers = gymnasium.wrappers
    prepare_model(
        "agent.zip",
        lambda: wrappers.FlattenObservation(wrappers.FrameStackObservation(gymnasium.make("CartPole-v1"), 3)),
    )


def test_other_action_bounds_are_rejected():
    env = gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32(0), np.float32(1))
    create_agent("A2C", "MlpPolicy", env)
    with pytest.raises(InputError, match="another action space"):
        prepare_model("agent.zip", "Pendulum-v1")


def test_zip_with_legacy_policy_file_matches_predict():
    agent = create_agent("A2C", "MlpPolicy", "Acrobot-v1")
    torch.save(agent.policy.state_dict(), buffer := io.BytesIO(), _use_new_zipfile_serialization=False)
    with zipfile.ZipFile("agent.zip") as source, zipfile.ZipFile("legacy.zip", "w") as archive:
        archive.writestr("data", source.read("data"))
        archive.writestr("policy.pth", buffer.getvalue())
    assert_same_actions(agent, doorjamb.load("legacy.zip"), gymnasium.make("Acrobot-v1"))


def test_invalid_zip_errors_name_cause(monkeypatch):
    create_agent("A2C", "MlpPolicy", "CartPole-v1")
    Path("short.zip").write_bytes(Path("agent.zip").read_bytes()[:-100])
    with pytest.raises(InputError, match=r"short\.zip is truncated"):
        doorjamb.load("short.zip")
    with pytest.raises(InputError, match="shape"):
        prepare_model("agent.zip", "Acrobot-v1")
    sb3_contrib.RecurrentPPO("MlpLstmPolicy", "CartPole-v1").save("recurrent.zip")
    with pytest.raises(InputError, match="recurrent policy"):
        doorjamb.load("recurrent.zip")
    monkeypatch.setattr("doorjamb.models.limits.MAX_UNPACKED_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more"):
        doorjamb.load("agent.zip")


class Tanh(nn.Softsign):
    """A custom activation with the name of one of PyTorch's."""


def test_custom_activation_is_rejected():
    create_agent("A2C", "MlpPolicy", BanditEnv(), policy_kwargs={"activation_fn": Tanh})
    with pytest.raises(InputError, match="uses the activation"):
        doorjamb.load("agent.zip")


def test_evaluate_requires_control_normalize():
    create_agent("A2C", "MlpPolicy", "CartPole-v1")
    with pytest.raises(InputError, match="control_normalize"):
        doorjamb.evaluate(
            "agent.zip", env="CartPole-v1", control="agent.zip", set=["model.normalize={mean=[0], std=[2]}"]
        )


@pytest.mark.parametrize(("policy_return", "is_accepted"), [(-150.0, True), (-700.0, False)])
def test_ambiguous_last_observations_are_resolved_by_training_returns(policy_return, is_accepted):
    agent = create_agent("SAC", "MlpPolicy", "Pendulum-v1")
    agent._last_obs, agent._last_original_obs = np.float32([[0.6, 0.3, 0.1]]), np.float32([[0.95, 0.1, 0.3]])
    agent.ep_info_buffer = deque([{"r": np.float64(-140), "l": 200}, {"r": -160.0, "l": 200}], maxlen=100)
    agent.save("agent.zip")
    model, space = load_model("agent.zip"), agent.observation_space
    examples = np.random.default_rng(0).normal(0, 0.2, (200, 3)).cumsum(0).astype(np.float32)

    def measure_returns(policy, max_episode_steps):
        return np.full(10, policy_return if policy else -1200.0)

    env = EnvDescription("env", model.spec.inputs, model.spec.outputs, space, examples, None, measure_returns)
    with nullcontext() if is_accepted else pytest.raises(InputError, match="VecNormalize"):
        prepare_policy(model, env, torch.device("cpu"))


def test_reward_only_vec_normalize_needs_no_statistics_for_images():
    envs = VecNormalize(make_vec_env(RgbBanditEnv), norm_obs=False)
    sb3.A2C("MlpPolicy", envs, policy_kwargs={"net_arch": []}).learn(5).save("agent.zip")
    prepare_model("agent.zip", RgbBanditEnv)
