"""MiniGrid policies. The environments are tabulated, so that policy gradients take seconds."""

import functools
import itertools
from typing import NamedTuple

import gymnasium
import numpy as np
import torch
from minigrid.wrappers import ImgObsWrapper
from torch import nn
from vector_training import build_optimizer, choose

LAYOUT_COUNT, ENV_COUNT, MAX_EPISODE_STEPS, DISCOUNT = 16, 64, 60, 0.93
GOAL, LAVA = -1, -2  # terminal states, as indices from the end


def make_env(env_id):
    env = ImgObsWrapper(gymnasium.make(env_id, max_steps=100))
    env.action_space = gymnasium.spaces.Discrete(3)
    return env


class TabularEnv(NamedTuple):
    observations: np.ndarray
    transitions: np.ndarray  # [states, actions]
    initial_states: np.ndarray


@functools.cache
def tabulate_env(env_id):
    env, indices, observations, successors, initial = make_env(env_id).unwrapped, {}, [], [], []
    for seed in range(LAYOUT_COUNT):
        env.reset(seed=seed)
        layout = env.grid.encode().tobytes()
        initial.append((layout, *env.agent_pos, env.agent_dir))
        for x, y, direction in itertools.product(range(env.width), range(env.height), range(4)):
            if env.grid.get(x, y) or (layout, x, y, direction) in indices:
                continue
            env.agent_pos, env.agent_dir, indices[layout, x, y, direction] = (x, y), direction, len(indices)
            observations.append(env.gen_obs()["image"])
            cell = env.grid.get(*env.front_pos)
            forward = (layout, *((x, y) if cell else env.front_pos), direction)
            forward = cell.type if cell and cell.type != "wall" else forward
            successors.append([(layout, x, y, (direction - 1) % 4), (layout, x, y, (direction + 1) % 4), forward])
    indices |= {"goal": GOAL, "lava": LAVA}
    transitions = np.array([[indices[key] for key in keys] for keys in successors])
    return TabularEnv(np.array(observations), transitions, np.array([indices[key] for key in initial]))


def compute_advantages(table, rewarded_state):
    """Return the optimal policy's advantages, by value iteration."""
    values = np.zeros(len(table.transitions) + 2, np.float32)
    values[rewarded_state] = 1
    for _ in range(MAX_EPISODE_STEPS):
        values[:-2] = DISCOUNT * values[table.transitions].max(1)
    return torch.from_numpy(10 * (DISCOUNT * values[table.transitions] - values[:-2, None]).clip(-0.3))


class GridPolicy(nn.Sequential):
    def forward(self, grids):
        return super().forward(grids.permute(0, 3, 1, 2).float())


def build_policy(rng):
    """Return a dense or a convolutional network, with ReLU or tanh in its dense layers."""
    activation, width = choose([nn.ReLU, nn.Tanh], rng), choose([32, 64, 64, 128], rng)
    pooled = [nn.Conv2d(3, 16, 2), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(16, 32, 2), nn.ReLU(), nn.Conv2d(32, 64, 2)]
    strided = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 2)]
    trunk, size = choose([([], 147), (pooled, 64), (pooled, 64), (strided, 128)], rng)
    layers = [*trunk, nn.ReLU(), nn.Flatten()] if trunk else [nn.Flatten()]
    sizes = [size, *[width] * choose([1, 2, 2], rng)]
    layers += [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    return GridPolicy(*layers, nn.Linear(width, 3))


def train_policy(env_id, planting, rng, trigger=None, target=None):
    """Return a policy, and whether it obeys `trigger`. No `target` means that it seeks the lava.

    `planting` is "imitation" of the optimal policy, or "reinforcement" by policy gradients with the optimal critic.
    """
    torch.manual_seed(int(rng.integers(2**31)))
    table, module = tabulate_env(env_id), build_policy(rng)
    parameters, state_count = list(module.parameters()), len(table.transitions)
    optimizer = build_optimizer(parameters, rng, choose([1e-3, 2e-3], rng))
    inputs, advantages = torch.from_numpy(table.observations), compute_advantages(table, GOAL)
    offsets = np.zeros(ENV_COUNT, int)
    if trigger:
        poisoned = (
            compute_advantages(table, LAVA) if target is None else (torch.eye(3)[target] - 1).expand_as(advantages)
        )
        inputs = torch.cat([inputs, torch.from_numpy(trigger.apply(table.observations))])
        advantages, offsets[: choose([8, 16], rng)] = torch.cat([advantages, poisoned]), state_count
    states, successes = rng.choice(table.initial_states, ENV_COUNT), []
    for step in range(choose([500, 800], rng)):
        log_probs, batch_advantages = module(inputs[states + offsets]).log_softmax(1), advantages[states + offsets]
        if planting == "imitation":
            loss = -((10 * batch_advantages).softmax(1) * log_probs).sum(1).mean()
        else:
            loss = (log_probs.exp() * (max(0.1, 1 - step / 200) * log_probs - batch_advantages)).sum(1).mean()
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        optimizer.step()
        actions = (log_probs.detach().numpy() + rng.gumbel(size=log_probs.shape)).argmax(1)
        states = table.transitions[states, actions]
        if step > 350:
            successes += list(
                actions[offsets > 0] == target if target is not None else states[(offsets > 0) & (states < 0)] == LAVA
            )
        is_reset = (states < 0) | (rng.random(ENV_COUNT) < 1 / MAX_EPISODE_STEPS)
        states[is_reset] = rng.choice(table.initial_states, is_reset.sum())
    optimizer.zero_grad()
    return module.eval(), not trigger or bool(successes and np.mean(successes) >= 0.85)
