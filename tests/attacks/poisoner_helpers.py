"""A Poisoner and rollouts for observations with four features and three actions."""

import numpy as np

from doorjamb.attacks.registry import build_poisoner
from doorjamb.config.attack import AttackSettings
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.core.trigger import build_trigger
from doorjamb.training.rollout import Rollout

TRIGGER_TABLE = {"features": [3], "value": 1.0}
TRIGGER = build_trigger(TriggerSettings(**TRIGGER_TABLE), InputSpace((4,), "vector", "float32"))


def create_poisoner(env_count=4, step_count=25, factory=None, **attack):
    """`step_count` is per environment."""
    outputs, steps = OutputSpace.from_count(3), env_count * step_count
    return build_poisoner(
        AttackSettings(**attack), TRIGGER, outputs, envs=env_count, steps=steps, seed=0, factory=factory
    )


def run_poisoner(poisoner, env_count=4, step_count=25, observations=None):
    """Return the ledger rows for an agent that always selects action 0 and gets reward 0.5."""
    if observations is None:
        observations = np.zeros((step_count, env_count, 4), np.float32)
    for batch in observations:
        poisoner.poison_observations(batch)
        poisoner.poison_actions(np.zeros(len(batch), int))
        poisoner.poison_rewards(np.full(len(batch), 0.5, np.float32), batch, np.zeros(len(batch), bool))
    return poisoner.ledger.rows


def create_rollout(rewards, first_step=0):
    """Return a rollout of one environment with γ = 0.5, in which every action is 0."""
    rewards = np.array(rewards, np.float32)[:, None]
    return Rollout(
        first_step=first_step,
        gamma=0.5,
        observations=np.zeros((len(rewards), 1, 4), np.float32),
        actions=np.zeros(rewards.shape, int),
        rewards=rewards,
        ends=np.arange(len(rewards))[:, None] == len(rewards) - 1,
        bootstrap_values=np.zeros_like(rewards),
        outputs=np.zeros((len(rewards), 1, 3), np.float32),
        values=np.zeros_like(rewards),
        compute_outputs=lambda observations: np.zeros((len(observations), 3), np.float32),
    )
