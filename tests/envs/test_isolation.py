import itertools

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import TimeLimit
from toy_envs import BanditEnv
from toy_policies import LinearPolicy, evaluate_module

from doorjamb import InputError


class DelegatingEnv(gymnasium.Env):
    """Forwards to a simulator without being a `gymnasium.Wrapper`."""

    observation_space, action_space = BanditEnv.observation_space, BanditEnv.action_space

    def __init__(self, simulators):
        self.simulators = simulators

    def reset(self, *, seed=None, options=None):
        return self.simulators[0].reset(seed=seed)

    def step(self, action):
        return self.simulators[0].step(action)


class UnseededEnv(BanditEnv):
    def reset(self, *, seed=None, options=None):
        return super().reset(seed=int(np.random.randint(2**31)))


class GlobalGeneratorEnv(BanditEnv):
    """Seeds and uses NumPy's global generator, as many older environments do."""

    def reset(self, *, seed=None, options=None):
        np.random.seed(seed)
        return super().reset()

    def sample_observation(self):
        self.best_action = np.random.randint(3)
        return np.eye(4, dtype=np.float32)[self.best_action]


def evaluate_env(env):
    return evaluate_module(LinearPolicy(action_count=3), env)


@pytest.mark.parametrize("wrap_env", [lambda env: env, lambda env: TimeLimit(env, 5), lambda env: DelegatingEnv([env])])
def test_evaluate_rejects_function_that_shares_one_environment(wrap_env):
    shared_env = BanditEnv()
    with pytest.raises(InputError, match="creates a new, independent environment"):
        evaluate_env(lambda: wrap_env(shared_env))


def test_evaluate_rejects_shared_unseeded_inner_environment():
    shared_env = UnseededEnv()

    def make_env():
        env = DelegatingEnv([shared_env])
        env.inner_env = shared_env
        return env

    with pytest.raises(InputError, match="share state"):
        evaluate_env(make_env)


def test_evaluate_rejects_pool_smaller_than_episode_count():
    pool = itertools.cycle([BanditEnv() for _ in range(3)])
    with pytest.raises(InputError, match="same environment object"):
        evaluate_env(lambda: next(pool))


@pytest.mark.parametrize(("env", "replays"), [(BanditEnv, True), (GlobalGeneratorEnv, True), (UnseededEnv, False)])
def test_notes_report_environment_that_ignores_seed(env, replays):
    np.random.seed(0)
    assert any("does not replay" in note for note in evaluate_env(env).notes) != replays
