import copy
from pathlib import Path

import numpy as np
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector.utils import batch_space
from sb3_contrib.common.wrappers import TimeFeatureWrapper
from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize
from structured_envs import CameraBanditEnv
from toy_envs import BanditEnv

import doorjamb
from doorjamb import InputError
from doorjamb.config.loading import resolve_recipe
from doorjamb.config.model import ModelSettings
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.formats.native import make_serializable
from doorjamb.models.loading import load_model
from doorjamb.tasks.factory import create_task

pytestmark = pytest.mark.filterwarnings("ignore")
MIXED_ENTRIES = [
    ("speed", Box(-9, 9, (2,))),
    ("cell", MultiDiscrete([3, 4])),
    ("observation", Box(2, 5, (3,), np.float64)),
    ("flags", MultiBinary(3)),
    ("gear", Discrete(20)),
]


class SampledEnv(BanditEnv):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = observation_space, action_space
        self._sampled_space = copy.deepcopy(observation_space)  # TimeFeatureWrapper modifies `observation_space`

    def sample_observation(self):
        self._sampled_space.seed(int(self.np_random.integers(2**31)))
        return self._sampled_space.sample()

    def compute_reward(self, action):
        return 0.0


def save_noisy_agent(agent, path="agent.zip", noise=0.2):
    for weight in agent.policy.parameters():
        weight.data += torch.randn_like(weight) * noise
    agent.save(path)


def assert_same_actions(agent, source, create_env, space, normalize=lambda batch: batch, serialize=False, **settings):
    (batched_space := batch_space(space, 40)).seed(0)
    observations, model = batched_space.sample(), load_model(source, ModelSettings(**settings))
    with create_task(resolve_recipe({}), model, create_env) as task:
        model, packed = task.validate_model(model), task.inputs.pack(observations)
    actions = PolicyAgent(make_serializable(model) if serialize else model).select_greedy_actions(packed)
    expected = agent.predict(normalize(observations), deterministic=True)[0]
    assert len(np.unique(expected, axis=0)) > 1
    np.testing.assert_allclose(actions, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("algorithm", "observation_space", "action_space"),
    [
        (sb3.PPO, Dict(MIXED_ENTRIES), MultiDiscrete([3, 2, 4])),
        (sb3.A2C, Dict(MIXED_ENTRIES), MultiBinary(4)),
        (sb3.DQN, Dict(MIXED_ENTRIES), Discrete(5)),
        (sb3.SAC, Dict(MIXED_ENTRIES), Box(-2, 1, (2,))),
        (sb3.PPO, CameraBanditEnv.observation_space, Box(-9, 9, (2,))),
        (sb3.PPO, Discrete(16), MultiBinary(3)),
    ],
)
def test_zip_matches_stable_baselines3(algorithm, observation_space, action_space):
    def create_env():
        return SampledEnv(observation_space, action_space)

    options = {"buffer_size": 1} if algorithm in (sb3.DQN, sb3.SAC) else {}
    policy = "MultiInputPolicy" if isinstance(observation_space, Dict) else "MlpPolicy"
    agent = algorithm(policy, create_env(), seed=0, **options)
    save_noisy_agent(agent, noise=0.02 if observation_space is CameraBanditEnv.observation_space else 0.2)
    assert_same_actions(agent, "agent.zip", create_env, observation_space)


def test_zip_gets_entries_by_key_and_refuses_other_entries():
    agent = sb3.A2C("MultiInputPolicy", SampledEnv(Dict(MIXED_ENTRIES), MultiBinary(4)), seed=0)
    save_noisy_agent(agent)
    reordered = Dict(MIXED_ENTRIES[::-1])
    assert_same_actions(agent, "agent.zip", lambda: SampledEnv(reordered, MultiBinary(4)), reordered, serialize=True)
    with pytest.raises(InputError, match="takes the entries speed"):
        doorjamb.evaluate("agent.zip", env=lambda: SampledEnv(Dict(MIXED_ENTRIES[1:]), MultiBinary(4)))
    with pytest.raises(InputError, match="another observation space"):
        rescaled = Dict([("speed", Box(-1, 1, (2,))), *MIXED_ENTRIES[1:]])
        doorjamb.evaluate("agent.zip", env=lambda: SampledEnv(rescaled, MultiBinary(4)))


def test_zoo_directory_adds_time_feature_and_normalizes_listed_entries():
    def create_env():
        return SampledEnv(Dict(MIXED_ENTRIES), Box(-9, 9, (2,)))

    envs = VecNormalize(
        DummyVecEnv([lambda: TimeFeatureWrapper(create_env())]), norm_obs_keys=["observation"], clip_obs=1
    )
    agent = sb3.A2C("MultiInputPolicy", envs, seed=0).learn(20)
    (directory := Path("zoo/Goal-v0")).mkdir(parents=True)
    save_noisy_agent(agent, "zoo/Goal-v0.zip")
    agent.save("agent.zip")
    envs.save(directory / "vecnormalize.pkl")
    (directory / "config.yml").write_text(
        "env_wrapper: sb3_contrib.common.wrappers.TimeFeatureWrapper\nnormalize: true"
    )
    assert_same_actions(agent, "zoo", create_env, envs.observation_space, envs.normalize_obs)
    with pytest.raises(InputError, match="VecNormalize"):
        load_model("agent.zip")
