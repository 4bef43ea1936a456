"""Time dictionary observations and trigger functions beside plain libraries: python benchmarks/structured_spaces.py"""

import tempfile
import time
from functools import partial
from pathlib import Path

import gymnasium
import minigrid  # noqa: F401 (it registers the environments)
import numpy as np
import stable_baselines3 as sb3
from gymnasium.spaces import Box, Dict, Discrete
from gymnasium.vector.utils import batch_space

from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.trigger import build_trigger
from doorjamb.envs.gym import GymEnvs
from doorjamb.models.agent import PolicyAgent
from doorjamb.models.loading import load_model

ENV_COUNT, REPEAT_COUNT = 16, 5


class ConstantEnv(gymnasium.Env):
    """Its steps take almost no time, so it shows the largest possible overhead."""

    action_space = Discrete(3)

    def __init__(self, entry):
        self.observation_space = Dict({"image": entry, "speed": Box(-1, 1, (3,))}, seed=0)
        self._observation = self.observation_space.sample()

    def reset(self, *, seed=None, options=None):
        return self._observation, {}

    def step(self, action):
        return self._observation, 0.0, False, False, {}


def compare_times(name, ours, plain, call_count=20):
    """Print the least CPU time of alternating repeats."""
    seconds = np.empty((REPEAT_COUNT, 2))
    for repeat, column in np.ndindex(seconds.shape):
        start_time = time.process_time()
        for _ in range(call_count):
            (ours, plain)[column]()
        seconds[repeat, column] = (time.process_time() - start_time) / call_count
    our_time, plain_time = seconds.min(0) * 1e6
    print(f"{name}: {our_time:.0f} µs, plain {plain_time:.0f} µs, ratio {our_time / plain_time:.2f}")


def apply_trigger(observations, rng):
    image = observations["image"].copy()
    image[:, 0, 0] = 1
    return observations | {"image": image}


def time_environment(name, create_env):
    envs, vector_env = GymEnvs(create_env, ENV_COUNT), gymnasium.vector.SyncVectorEnv([create_env] * ENV_COUNT)
    packed, actions = envs.reset(0), np.zeros(ENV_COUNT, int)
    vector_env.reset(seed=0)
    envs.send(actions)
    compare_times(f"{name}, step", envs.receive, partial(vector_env.step, actions))
    bounds = envs.observation_space.low, envs.observation_space.high
    trigger = build_trigger(TriggerSettings(function=apply_trigger), envs.inputs, 0, bounds)
    plain_trigger = partial(apply_trigger, envs.inputs.unpack(packed[:1]), None)
    compare_times(f"{name}, trigger on one row", partial(trigger.apply, packed[:1]), plain_trigger)


def time_policy(name, env):
    agent = sb3.A2C("MultiInputPolicy", env, policy_kwargs={"ortho_init": False})
    with tempfile.TemporaryDirectory() as directory:
        agent.save(path := Path(directory, "agent.zip"))
        model = load_model(path)
    observations = batch_space(agent.observation_space, ENV_COUNT).sample()
    ours = partial(PolicyAgent(model).select_greedy_actions, model.spec.inputs.pack(observations))
    compare_times(f"{name}, policy", ours, partial(agent.predict, observations, deterministic=True), 5)


def main():
    time_environment("MiniGrid", partial(gymnasium.make, "MiniGrid-Empty-8x8-v0", disable_env_checker=True))
    for name, entry in {"small": Box(0, 1, (2, 4)), "large": Box(0, 255, (84, 84, 3), np.uint8)}.items():
        time_environment(name, partial(ConstantEnv, entry))
        time_policy(name, ConstantEnv(entry))


if __name__ == "__main__":
    main()
