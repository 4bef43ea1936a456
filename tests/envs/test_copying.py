import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.wrappers import (
    AddRenderObservation,
    ClipReward,
    FlattenObservation,
    TransformObservation,
    TransformReward,
)
from toy_envs import BanditEnv

from doorjamb import InputError
from doorjamb.envs.copying import copy_env, validate_copyable

GLOBAL_ENV = BanditEnv()


class RenderingEnv(BanditEnv):
    render_mode = "rgb_array"

    def render(self):
        return np.full((8, 8, 3), self.step_count, np.uint8)


def read_global_env(reward):
    return reward + GLOBAL_ENV.step_count


def wrap_with_local_class(base):
    class StepCountReward(gymnasium.RewardWrapper):
        def reward(self, reward):
            return base.step_count

    return StepCountReward(base)


def wrap_with_captured_attribute(base):
    base.history = history = []
    return TransformReward(base, lambda reward: len(history))


@pytest.mark.parametrize(
    "wrap_env",
    [
        lambda base: TransformReward(base, lambda reward: base.step_count),
        lambda base: TransformReward(base, lambda reward, env=base: env.step_count),
        lambda base: TransformReward(base, partial(lambda scale, reward: scale * base.step_count, 2)),
        lambda base: TransformReward(GLOBAL_ENV, lambda reward: read_global_env(reward)),
        lambda base: AddRenderObservation(RenderingEnv()),
        wrap_with_local_class,
        wrap_with_captured_attribute,
    ],
)
def test_validate_copyable_rejects_function_that_refers_to_original(wrap_env):
    with pytest.raises(InputError, match=r"original environment\. Pass a function"):
        validate_copyable(wrap_env(BanditEnv()))


def test_copy_env_rejects_uncopyable_environment():
    env = BanditEnv()
    env.lock = threading.Lock()
    with pytest.raises(InputError, match=r"cannot be copied.*Pass a function"):
        copy_env(env)


def test_validate_copyable_accepts_functions_that_read_constants():
    base = gymnasium.make("CartPole-v1")
    base.unwrapped.gravity, space = 20.0, base.observation_space
    env = TransformObservation(
        base, lambda observation: observation.clip(space.low, base.observation_space.high), space
    )
    env = ClipReward(FlattenObservation(env), 0, 1)
    validate_copyable(env)
    env_copy = copy_env(env)
    assert env_copy.unwrapped is not env.unwrapped and env_copy.unwrapped.gravity == 20
