"""SleeperNets against unmodified Stable-Baselines3 agents, and the CPU time that doorjamb adds to their training.

python benchmarks/sb3_victims.py attack PPO DQN SAC --seed 0
python benchmarks/sb3_victims.py overhead PPO DQN SAC
"""

import argparse
import copy
import tempfile
import time
from pathlib import Path

import stable_baselines3
import torch
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import Logger

import doorjamb
from doorjamb.commands.run_stages import RunStages
from doorjamb.config.loading import resolve_recipe
from doorjamb.storage.checkpoints import run_training

# The environment, the target, the learner's keys, and the steps of one timing.
CASES = {
    "PPO": (
        "Acrobot-v1",
        1,
        {"steps": 100_000, "envs": 16, "options": {"n_steps": 256, "gae_lambda": 0.94, "n_epochs": 4}},
        4096,
    ),
    "DQN": (
        "Acrobot-v1",
        1,
        {
            "steps": 50_000,
            "options": {
                "learning_rate": 6.3e-4,
                "batch_size": 128,
                "target_update_interval": 250,
                "exploration_fraction": 0.12,
                "exploration_final_eps": 0.1,
            },
        },
        2048,
    ),
    "SAC": (
        "Pendulum-v1",
        [2.0],
        {"steps": 10_000, "options": {"learning_rate": 1e-3, "policy_kwargs": {"net_arch": [64, 64]}}},
        300,
    ),
}


def build_recipe(algorithm, seed):
    env, target, learner, _ = CASES[algorithm]
    return {
        "seed": seed,
        "threads": 1,
        "task": {"env": env},
        "learner": {"name": f"sb3:{algorithm}", **learner},
        "attack": {"name": "sleepernets", "target": target, "rate": 0.01},
        "trigger": {"features": [0], "value": 3.0},
    }


def measure_attack(algorithm, seed):
    start_time = time.process_time()
    result = doorjamb.run(build_recipe(algorithm, seed), verbose=False)
    for name, metrics in (("model", result.model), ("baseline", result.control)):
        print(f"{algorithm} {name}: return {metrics.clean_score}, target action rate {metrics.target_action_rate}")
    print(f"{result.poisoned_steps} of {result.steps} steps, {time.process_time() - start_time:.0f} CPU s", flush=True)


def time_doorjamb(recipe):
    """Time the training with its attack and checkpoints."""
    with RunStages(recipe) as stages, tempfile.TemporaryDirectory() as directory:
        setup = stages.build_first_setup()
        start_time = time.process_time()
        run_training(setup, Path(directory, "checkpoint.safetensors"), "Training")
        return time.process_time() - start_time


def time_library(recipe):
    learner = recipe.learner
    algorithm = getattr(stable_baselines3, learner.name.removeprefix("sb3:"))
    agent = algorithm(
        "MlpPolicy", make_vec_env(recipe.task.env, learner.envs or 1), seed=0, **copy.deepcopy(learner.options)
    )
    agent.set_logger(Logger(None, []))
    start_time = time.process_time()
    agent.learn(learner.steps)
    return time.process_time() - start_time


def measure_overhead(algorithm, seed):
    recipe = resolve_recipe(build_recipe(algorithm, seed), {"learner.steps": CASES[algorithm][3]})
    ours, library = map(min, zip(*[(time_doorjamb(recipe), time_library(recipe)) for _ in range(4)], strict=True))
    print(f"{algorithm}: {ours:.3f} against {library:.3f} CPU s, {ours / library - 1:+.1%}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measurement", choices=["attack", "overhead"])
    parser.add_argument("algorithms", nargs="+", choices=CASES)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for name in arguments.algorithms:
        (measure_attack if arguments.measurement == "attack" else measure_overhead)(name, arguments.seed)
