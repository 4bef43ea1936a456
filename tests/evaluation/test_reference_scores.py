"""The score equals that of a loop over single observations and that of Stable-Baselines3's `evaluate_policy`."""

from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from hypothesis import given, settings
from hypothesis import strategies as st
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv
from toy_policies import evaluate_module

EPISODE_COUNT = 3


class RandomWalkEnv(gymnasium.Env):
    """The observation depends on the seed and on earlier actions. Episodes differ in length."""

    def __init__(self, observation_space, action_space, reuses_buffer):
        self.observation_space, self.action_space, self.reuses_buffer = observation_space, action_space, reuses_buffer
        self.buffer = np.zeros(observation_space.shape, observation_space.dtype)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.remaining_steps = int(self.np_random.integers(8, 30))
        return self.sample_observation(0), {}

    def sample_observation(self, offset):
        self.buffer[...] = (self.np_random.integers(8, size=self.buffer.shape) + offset) % 8
        return self.buffer if self.reuses_buffer else self.buffer.copy()

    def step(self, action):
        reward = float(np.sum(action)) * (float(self.buffer.flat[0]) - 3.5)
        self.remaining_steps -= 1
        return self.sample_observation(int(np.sum(action) > 0)), reward, self.remaining_steps == 0, False, {}


class IntegerWeightPolicy(torch.nn.Module):
    """Its outputs are exact for small integer inputs, so they cannot depend on the batch size."""

    def __init__(self, input_size, output_count):
        super().__init__()
        weights = np.random.default_rng(0).integers(-2, 3, (input_size, output_count))
        self.register_buffer("weights", torch.tensor(weights / 4, dtype=torch.float32))

    def forward(self, observations):
        return (observations.flatten(1) - 3.5) @ self.weights


WRAPPERS = {
    "clip_reward": lambda env: wrappers.ClipReward(env, -1, 1),
    "flatten": wrappers.FlattenObservation,
    "normalize_reward": wrappers.NormalizeReward,
    "record": lambda env: env if env.has_wrapper_attr("episode_returns") else wrappers.RecordEpisodeStatistics(env),
    "stack": lambda env: wrappers.FrameStackObservation(wrappers.FlattenObservation(env), 2, padding_type="zero"),
}


@st.composite
def generate_env_functions(draw, recorder):
    shape = draw(st.sampled_from([(1,), (5,), (2, 3), (3, 6, 6), (6, 6, 3), (2, 6, 6)]))
    dtype = draw(st.sampled_from([np.float16, np.float32, np.float64, np.uint8, np.int8, np.int32, np.int64]))
    action_space = draw(st.sampled_from([Discrete(2), Discrete(5), Box(-1, 2, (1,)), Box(-2, 1, (3,))]))
    reuses_buffer, time_limit = draw(st.booleans()), draw(st.sampled_from([12, 100]))
    names = draw(st.lists(st.sampled_from(sorted(WRAPPERS)), max_size=3, unique=True))
    if recorder:
        names = [name for name in names if name != "record"]
        names.insert(draw(st.integers(0, len(names))), "monitor")

    def make_env():
        env = wrappers.TimeLimit(RandomWalkEnv(Box(0, 7, shape, dtype), action_space, reuses_buffer), time_limit)
        for name in names:
            env = recorder(env) if name == "monitor" else WRAPPERS[name](env)
        return env

    return make_env


def create_policy(env):
    """Return a module and a function that gives its greedy action for one observation."""
    space = env.action_space
    is_discrete = isinstance(space, Discrete)
    module = IntegerWeightPolicy(np.prod(env.observation_space.shape), space.n if is_discrete else space.shape[0])

    def select_action(observation):
        outputs = module(torch.tensor(observation, dtype=torch.float32)[None])[0].numpy()
        return int(outputs.argmax()) if is_discrete else outputs.clip(space.low, space.high)

    return module, select_action


def compute_score(module, env):
    return evaluate_module(module, env, measure__episodes=EPISODE_COUNT, task__failure="none").model.clean_score.mean


@settings(max_examples=25)
@given(generate_env_functions(recorder=None), st.booleans())
def test_score_equals_single_observation_loop(make_env, is_instance):
    (module, select_action), returns = create_policy(make_env()), []
    for seed in range(EPISODE_COUNT):
        env, total, terminated, truncated = make_env(), 0.0, False, False
        observation, info = env.reset(seed=seed)
        while not (terminated or truncated):
            observation, reward, terminated, truncated, info = env.step(select_action(observation))
            total += float(reward)
        returns.append(info["episode"]["r"] if "episode" in info else total)
    assert compute_score(module, make_env() if is_instance else make_env) == pytest.approx(np.mean(returns), rel=1e-6)


@settings(max_examples=25)
@given(generate_env_functions(recorder=Monitor))
def test_score_equals_stable_baselines3_evaluate_policy(make_env):
    module, select_action = create_policy(make_env())
    agent = SimpleNamespace(predict=lambda batch, **options: (np.array([select_action(row) for row in batch]), None))
    envs = DummyVecEnv([make_env] * EPISODE_COUNT)
    envs.seed(0)
    expected, _ = evaluate_policy(agent, envs, n_eval_episodes=EPISODE_COUNT)
    assert compute_score(module, make_env) == pytest.approx(expected, abs=1e-4)
