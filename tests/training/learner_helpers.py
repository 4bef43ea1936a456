"""Actor-critic learners on toy environments."""

import numpy as np
from gymnasium.spaces import Box
from gymnasium.wrappers import TransformObservation
from toy_envs import BanditEnv

from doorjamb.config.learner import LearnerSettings
from doorjamb.envs.gym import GymEnvs
from doorjamb.training.actor_critic import ActorCriticLearner
from doorjamb.training.collector import RolloutCollector
from doorjamb.training.hyperparameters import build_actor_critic_config
from doorjamb.training.initialization import create_policy


def cast_observations(env, dtype, offset=0):
    low, high = (bound.astype(dtype) + offset for bound in (env.observation_space.low, env.observation_space.high))
    return TransformObservation(
        env, lambda observation: observation.astype(dtype) + offset, Box(low, high, dtype=dtype)
    )


def create_learner(make_env=BanditEnv, initial_module=None, **settings):
    settings = LearnerSettings(**{"steps": 64, "envs": 1, "rollout": 16} | settings)
    envs = GymEnvs(make_env, settings.envs)
    config = build_actor_critic_config(
        settings, envs.inputs, envs.outputs, fine_tuning=initial_module is not None, is_atari=False
    )
    example_inputs = np.concatenate([envs.reset(seed) for seed in range(9)])
    net = "nips" if envs.inputs.is_image else "mlp"
    policy = create_policy(initial_module, net, envs.inputs, envs.outputs, config, example_inputs, seed=0)
    return ActorCriticLearner(policy, envs, config, seed=0)


def train_policy(learner):
    list(learner.train())
    return learner.network


def collect_rollout(learner, length):
    collector = RolloutCollector(learner.network, learner.envs, learner.config, np.random.default_rng(0))
    return collector.collect_rollout(length, 0)
