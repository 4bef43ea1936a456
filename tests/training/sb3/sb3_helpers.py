"""Stable-Baselines3 learners on toy environments."""

from contextlib import contextmanager

from helpers import build_toy_recipe

from doorjamb.commands.run_stages import RunStages
from doorjamb.config.loading import resolve_recipe

SMALL_NETWORK = {"policy_kwargs": {"net_arch": [16]}}
ON_POLICY_OPTIONS = SMALL_NETWORK | {"n_steps": 32}
OFF_POLICY_OPTIONS = SMALL_NETWORK | {"learning_starts": 64, "train_freq": 16, "batch_size": 16, "buffer_size": 2000}


def build_sb3_recipe(algorithm, env="BanditEnv", steps=256, attack=None, envs=2, **options):
    defaults = ON_POLICY_OPTIONS if algorithm in ("A2C", "PPO", "TRPO") else OFF_POLICY_OPTIONS
    learner = {"name": f"sb3:{algorithm}", "steps": steps, "envs": envs, "options": defaults | options}
    return build_toy_recipe(env, attack=attack) | {"learner": learner}


@contextmanager
def open_setup(recipe, **overrides):
    with RunStages(resolve_recipe(recipe, overrides)) as stages, stages.build_first_setup() as setup:
        yield setup


def train_setup(recipe, **overrides):
    with open_setup(recipe, **overrides) as setup:
        setup.learner.run_updates(lambda progress: None)
    return setup
