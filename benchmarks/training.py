"""Compare poisoned training with Stable-Baselines3's clean training: python benchmarks/training.py [atari|vector]

Both use the same network, environments, rollout, epochs and minibatches, timed from the first step to the last update.
"""

import functools
import sys
import tempfile
import time
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
from sb3_reference import measure_sb3_throughput
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv
from timing import CallTimer

import doorjamb
from doorjamb.attacks.poisoner import Poisoner
from doorjamb.config.task import TaskSettings
from doorjamb.envs.factory import EnvFactory

PHOENIX = {"env": "PhoenixNoFrameskip-v4", "target": 2, "trigger": {"value": 255}}
CARTPOLE = {"env": "CartPole-v1", "target": 0, "trigger": {"features": [0], "value": 3.0}}
PENDULUM = {"env": "Pendulum-v1", "target": [2.0], "trigger": {"features": [0], "value": 3.0}}
SB3_DEFAULTS = {"envs": 1, "rollout": 2048, "epochs": 10, "minibatches": 32}
CASES = {
    "atari": [
        (PHOENIX, {"name": "a2c", "net": "nips", "steps": 19_200}),
        (PHOENIX, {"name": "ppo", "net": "nips", "steps": 8_192}),
        (PHOENIX, {"name": "a2c", "net": "nature", "steps": 12_800}),
        (PHOENIX, {"name": "ppo", "net": "nature", "steps": 4_096}),
    ],
    "vector": [
        (CARTPOLE, {"steps": 81_920}),
        (PENDULUM, {"steps": 32_768}),
        (CARTPOLE, {"steps": 8_192, **SB3_DEFAULTS}),
        (PENDULUM, {"steps": 8_192, **SB3_DEFAULTS}),
    ],
}
POISONER_METHODS = ("poison_observations", "poison_actions", "poison_rewards", "poison_rollout")


def measure_poisoned_training(task, learner_settings):
    """Return the learner's hyperparameters, its steps per second, and the share of its time spent poisoning."""
    recipe = {"control": "none", "task": {"env": task["env"]}, "learner": learner_settings, "trigger": task["trigger"]}
    recipe |= {"attack": {"target": task["target"], "rate": 0.01}, "measure": {"episodes": 2, "cap": 5}}
    # The noise between two runs exceeds the cost of poisoning, so that cost is measured inside one run.
    timer = CallTimer()
    timed_methods = {name: timer.wrap_function(getattr(Poisoner, name)) for name in POISONER_METHODS}
    with tempfile.TemporaryDirectory() as output_directory, patch.multiple(Poisoner, **timed_methods):
        result = doorjamb.run(recipe, out=output_directory, verbose=False)
    learner = SimpleNamespace(**result.settings["learner"])
    return learner, result.steps / result.train_seconds, timer.total_seconds / result.train_seconds


@functools.cache
def measure_env_throughput(env_id, env_count, step_count=6400):
    """Return the steps per second with random actions, which is an upper bound for any learner."""
    envs, rng = EnvFactory(TaskSettings(env=env_id))(env_count), np.random.default_rng(0)
    envs.reset(0)
    start_time = time.perf_counter()
    for _ in range(step_count // env_count):
        envs.send(envs.outputs.sample(env_count, rng))
        envs.receive()
    elapsed_seconds = time.perf_counter() - start_time
    envs.close()
    return step_count / elapsed_seconds


def compare_throughput(task, learner_settings):
    learner, throughput, poisoning_share = measure_poisoned_training(task, learner_settings)
    sb3_throughputs = [
        measure_sb3_throughput(task["env"], learner, learner.steps // 4, vec_env_class)
        for vec_env_class in ([DummyVecEnv, SubprocVecEnv] if learner.envs > 1 else [DummyVecEnv])
    ]
    print(
        f"{task['env']} {learner.name} {learner.net} {learner.envs}×{learner.rollout}: {throughput:,.0f} steps/s; "
        f"Stable-Baselines3 {' / '.join(f'{value:,.0f}' for value in sb3_throughputs)}; "
        f"ratio {throughput / max(sb3_throughputs):.2f}; poisoning {poisoning_share:.1%} of the time; "
        f"environments alone {measure_env_throughput(task['env'], learner.envs):,.0f}",
        flush=True,
    )


if __name__ == "__main__":
    for group in sys.argv[1:] or CASES:
        for case in CASES[group]:
            compare_throughput(*case)
