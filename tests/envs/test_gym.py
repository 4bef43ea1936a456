from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box
from gymnasium.wrappers import NormalizeReward, TransformObservation, TransformReward
from helpers import build_toy_recipe
from toy_envs import BanditEnv
from toy_policies import LinearPolicy, evaluate_module

import doorjamb
from doorjamb.envs.gym import GymEnvs


class CorruptedStep(gymnasium.Wrapper):
    """Replaces the observation or the reward of the `step_index`-th step since construction."""

    def __init__(self, step_index=7, **replacements):
        super().__init__(BanditEnv())
        self.remaining_steps, self.replacements = step_index, replacements

    def step(self, action):
        observation, reward, *rest = self.env.step(action)
        self.remaining_steps -= 1
        replacements = self.replacements if self.remaining_steps == 0 else {}
        return replacements.get("observation", observation), replacements.get("reward", reward), *rest


INVALID_STEPS = [
    ({"observation": np.full(4, np.nan)}, doorjamb.RunError, "a NaN observation"),
    ({"observation": np.full(4, np.inf)}, doorjamb.RunError, "an infinite observation"),
    ({"reward": np.nan}, doorjamb.RunError, "a NaN reward"),
    ({"reward": -np.inf}, doorjamb.RunError, "an infinite reward"),
    ({"observation": np.zeros(1)}, doorjamb.InputError, r"an observation of shape \(1,\)"),
]


@pytest.mark.parametrize("step_index", [7, 10])
@pytest.mark.parametrize(("replacements", "error_type", "message"), INVALID_STEPS)
def test_evaluate_attributes_invalid_step_to_environment(replacements, error_type, message, step_index):
    with pytest.raises(error_type, match=f"task.env: the environment returned {message}"):
        evaluate_module(LinearPolicy(action_count=3), partial(CorruptedStep, step_index, **replacements))


@pytest.mark.parametrize(("replacements", "error_type", "message"), INVALID_STEPS[::2])
def test_run_attributes_invalid_step_to_environment(replacements, error_type, message):
    recipe = build_toy_recipe(steps=256, attack={"target": 2, "rate": 0.5}, envs=1, rollout=128) | {"task": {}}
    with pytest.raises(error_type, match=f"task.env: the environment returned {message}"):
        doorjamb.run(recipe, env=partial(CorruptedStep, 151, **replacements))


def test_reset_rejects_fractional_observation_in_integer_space():
    envs = GymEnvs(lambda: TransformObservation(BanditEnv(), lambda x: x / 2, Box(0, 255, (4,), np.uint8)), 1)
    with pytest.raises(doorjamb.InputError, match="uint8, cannot represent"):
        envs.reset(0)


@pytest.mark.parametrize(("dtype", "offset"), [(np.float64, 1.7e9), (np.int64, 2**40), (np.uint8, 200)])
def test_observations_keep_dtype_and_are_copied_from_shared_buffer(dtype, offset):
    buffer = np.zeros(4, dtype)

    def write_buffer(observation):
        buffer[:] = observation.astype(dtype) + offset
        return buffer

    envs = GymEnvs(lambda: TransformObservation(BanditEnv(), write_buffer, Box(0, offset + 1, (4,), dtype)), 6)
    observations = envs.reset(0)
    envs.send(np.zeros(6, int))
    assert observations.dtype == envs.receive().observations.dtype == dtype
    assert (observations - offset == [BanditEnv().reset(seed=seed)[0] for seed in range(6)]).all()


def test_model_and_control_start_from_new_environments():
    def make_env():
        return NormalizeReward(gymnasium.make("CartPole-v1"))

    result = evaluate_module(LinearPolicy(), make_env, control=LinearPolicy(), measure__cap=50)
    assert result.model.clean_score == result.control.clean_score
    assert not any("replay" in note for note in result.notes)


def test_episode_return_keeps_float64_precision():
    result = evaluate_module(LinearPolicy(action_count=3), lambda: TransformReward(BanditEnv(), lambda _: 2**24 + 1))
    assert result.model.clean_score.mean == 10 * (2**24 + 1)
