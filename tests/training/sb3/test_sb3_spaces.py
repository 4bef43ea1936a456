import copy

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger
from toy_envs import BanditEnv
from training.sb3.sb3_helpers import build_sb3_recipe

from doorjamb.commands.run_stages import RunStages
from doorjamb.config.loading import resolve_recipe

VECTOR = Box(0, 1, (2,), np.float32)
FLAT_DICT = Dict(state=VECTOR, mode=Discrete(3))


class RandomObservationEnv(BanditEnv):
    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy((observation_space, action_space))

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        return super().reset(seed=seed)

    def sample_observation(self):
        return self.observation_space.sample()

    def compute_reward(self, action):
        return float(np.sum(action))


def train_agent(algorithm, spaces, target, rate, access="rollout"):
    attack = {"name": "sleepernets" if access == "rollout" else "trojdrl", "target": target, "rate": rate}
    recipe = build_sb3_recipe(
        algorithm, steps=64, attack=attack, **{"learning_starts": 16} if algorithm == "DQN" else {}
    )
    recipe = resolve_recipe(recipe | {"trigger": {"key": "state", "features": [0], "value": 5.0}}, {"task.env": None})
    with RunStages(recipe, lambda: RandomObservationEnv(*spaces)) as stages, stages.build_first_setup() as setup:
        setup.learner.run_updates(lambda progress: None)
    return setup, recipe.learner.options


@pytest.mark.parametrize(
    ("algorithm", "action_space", "target"),
    [(PPO, MultiDiscrete([2, 3]), [1, 2]), (PPO, MultiBinary(2), [1, 0]), (DQN, Discrete(3), 1)],
)
def test_dict_observations_give_weights_of_multi_input_policy(algorithm, action_space, target):
    setup, options = train_agent(algorithm.__name__, (FLAT_DICT, action_space), target, rate=0)
    envs = make_vec_env(lambda: RandomObservationEnv(FLAT_DICT, action_space), 2)
    expected = algorithm("MultiInputPolicy", envs, seed=0, **copy.deepcopy(options))
    expected.set_logger(Logger(None, []))
    expected.learn(64)
    torch.testing.assert_close(setup.learner.agent.policy.state_dict(), expected.policy.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("access", ["rollout", "strong"])
@pytest.mark.parametrize(
    ("algorithm", "action_space", "target"),
    [("PPO", MultiDiscrete([2, 3]), [1, 2]), ("PPO", MultiBinary(2), [1, 0]), ("DQN", Discrete(3), 1)],
)
def test_attack_edits_entry_of_dict_buffer(algorithm, action_space, target, access):
    setup, _ = train_agent(algorithm, (FLAT_DICT, action_space), target, rate=0.25, access=access)
    agent = setup.learner.agent
    buffer = agent.replay_buffer if algorithm == "DQN" else agent.rollout_buffer
    assert (buffer.observations["state"][..., 0] == 5).sum() == setup.poisoner.ledger.poisoned_steps == 16


def test_grid_entry_is_flattened_instead_of_given_to_cnn():
    space = Dict(state=VECTOR, grid=Box(0, 255, (7, 7, 3), np.uint8), mission=Text(4))
    setup, _ = train_agent("DQN", (space, Discrete(3)), 1, rate=0.25)
    model, packed = setup.get_model(), setup.env.example_inputs
    expected_actions = setup.learner.agent.predict(model.spec.inputs.unpack(packed), deterministic=True)[0]
    assert np.array_equal(model.module(torch.from_numpy(packed)).argmax(1), expected_actions)
