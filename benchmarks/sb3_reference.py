"""Stable-Baselines3, configured with the same networks, environments and epochs as doorjamb.

As a script it times `evaluate_policy`: python benchmarks/sb3_reference.py AGENT.zip ENV EPISODE_COUNT ENV_COUNT
"""

import functools
import sys
import time

import ale_py
import gymnasium
from stable_baselines3 import A2C, PPO
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecFrameStack
from torch import nn

gymnasium.register_envs(ale_py)


class NipsFeaturesExtractor(BaseFeaturesExtractor):
    def __init__(self, observation_space):
        super().__init__(observation_space, 256)
        layers = [nn.Conv2d(4, 16, 8, 4), nn.ReLU(), nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.Flatten()]
        self.layers = nn.Sequential(*layers, nn.Linear(2592, 256), nn.ReLU())

    def forward(self, frames):
        return self.layers(frames)


class TimerCallback(BaseCallback):
    """Measures the time from the first step to the last update, like `RunResult.train_seconds`."""

    def _on_training_start(self):
        self.start_time = time.perf_counter()

    def _on_step(self):
        return True

    def _on_training_end(self):
        self.elapsed_seconds = time.perf_counter() - self.start_time


def make_sb3_envs(env_id, env_count, vec_env_class):
    if vec_env_class is SubprocVecEnv and sys.platform == "linux":
        vec_env_class = functools.partial(SubprocVecEnv, start_method="fork")  # spawned workers would import PyTorch
    if env_id.endswith("NoFrameskip-v4"):
        return VecFrameStack(make_atari_env(f"ale_py:{env_id}", env_count, seed=0, vec_env_cls=vec_env_class), 4)
    return make_vec_env(env_id, env_count, seed=0, vec_env_cls=vec_env_class)


def build_sb3_agent(envs, learner):
    """Build an agent with the hyperparameters of `learner`, a doorjamb `[learner]` table with its defaults."""
    options = {"n_steps": learner.rollout, "seed": 0, "device": "cpu" if learner.net == "mlp" else "auto"}
    if learner.net == "nips":
        options["policy_kwargs"] = {"features_extractor_class": NipsFeaturesExtractor}
    if learner.name == "ppo":
        options |= {"n_epochs": learner.epochs, "batch_size": learner.envs * learner.rollout // learner.minibatches}
    return {"a2c": A2C, "ppo": PPO}[learner.name]("MlpPolicy" if learner.net == "mlp" else "CnnPolicy", envs, **options)


def measure_sb3_throughput(env_id, learner, step_count, vec_env_class):
    """Return the training steps per second."""
    envs, timer = make_sb3_envs(env_id, learner.envs, vec_env_class), TimerCallback()
    agent = build_sb3_agent(envs, learner).learn(step_count, callback=timer)
    envs.close()
    return agent.num_timesteps / timer.elapsed_seconds


def time_sb3_evaluation(agent_path, env_id, episode_count, env_count):
    """Return the seconds of `evaluate_policy`, with subprocesses only for Atari, where they are faster."""
    start_time = time.perf_counter()
    vec_env_class = SubprocVecEnv if env_count > 1 and "NoFrameskip" in env_id else DummyVecEnv
    envs = make_sb3_envs(env_id, env_count, vec_env_class)
    evaluate_policy(PPO.load(agent_path), envs, episode_count)
    envs.close()
    return time.perf_counter() - start_time


if __name__ == "__main__":
    print(time_sb3_evaluation(*sys.argv[1:3], *map(int, sys.argv[3:])))
