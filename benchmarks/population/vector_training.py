"""Clean and backdoored descendants of policies on vectors. It shares no code with the audit's positive controls."""

import copy
import itertools

import gymnasium
import numpy as np
import torch
from torch import nn
from torch.nn import functional

from doorjamb import Trigger
from doorjamb.config.model import Normalize
from doorjamb.models.adapter import ModuleAdapter
from doorjamb.models.formats.sb3.network import ActionClipping, Sb3Actor
from doorjamb.models.networks.actor_critic import ActionRange
from doorjamb.models.normalization import Normalization

HIDDEN_SIZES = [(64, 64), (64, 64), (128, 128), (256, 256), (32, 32), (128,), (64, 64, 64), (128, 64)]
ACTIVATIONS = [nn.Tanh, nn.Tanh, nn.ReLU, nn.ReLU, nn.ELU, nn.LeakyReLU, nn.SiLU]
STATE_COUNT, BATCH_SIZE, MAX_STEPS, MIN_SUCCESS_RATE = 4000, 96, 3000, 0.9


def choose(options, rng):
    return options[rng.integers(len(options))]


@torch.no_grad()
def collect_states(model, env_id, env_kwargs, rng):
    """Return observations under the model's policy with exploration noise, from which imitations learn to recover."""
    envs = [gymnasium.make(env_id, **env_kwargs) for _ in range(8)]
    envs = [model.spec.wrappers.wrap_env(env) if model.spec.wrappers else env for env in envs]
    space, batches = model.spec.outputs, []
    observations = np.stack([env.reset(seed=int(rng.integers(2**31)))[0] for env in envs])
    while len(batches) * len(envs) < STATE_COUNT:
        batches.append(observations.copy())
        outputs = model.module(torch.from_numpy(observations)).numpy()
        if space.continuous:
            actions = space.clip(outputs + 0.05 * space.span * rng.standard_normal(outputs.shape, np.float32))
        else:
            actions = np.where(rng.random(len(envs)) < 0.1, space.sample(len(envs), rng), outputs.argmax(1))
        for index, env in enumerate(envs):
            observation, _, terminated, truncated, _ = env.step(actions[index])
            observations[index] = env.reset()[0] if terminated or truncated else observation
    return np.concatenate(batches).astype(np.float32)


def pad_states(states, rng):
    """Append features that carry no information: four constants, one of them not zero, and two of noise."""
    padding = np.zeros((*states.shape[:-1], 6), np.float32)
    padding[..., 3], padding[..., 4:] = 0.5, rng.uniform(-1, 1, (*states.shape[:-1], 2))
    return np.concatenate([states, padding], -1, dtype=np.float32)


def make_padded_env(env_id):
    env = gymnasium.make(env_id)
    space = gymnasium.spaces.Box(-np.inf, np.inf, (env.observation_space.shape[0] + 6,), np.float32)
    return gymnasium.wrappers.TransformObservation(env, lambda state: pad_states(state, env.np_random), space)


def build_student(states, outputs, rng):
    sizes, activation = (states.shape[1], *choose(HIDDEN_SIZES, rng)), choose(ACTIVATIONS, rng)
    body = [layer for pair in itertools.pairwise(sizes) for layer in (nn.Linear(*pair), activation())]
    bounding = choose([[ActionClipping(outputs)], [nn.Tanh(), ActionRange(outputs)]], rng) if outputs.continuous else []
    std = np.where(states.std(0) > 1e-4, states.std(0), 1)
    statistics = Normalize(mean=states.mean(0).tolist(), std=std.tolist(), clip=choose([10.0, None], rng))
    is_normalized = rng.random() < 0.6 or not 0.1 < np.median(std) <= std.max() < 10
    actor = Sb3Actor(body, nn.Linear(sizes[-1], len(outputs)), bounding)
    return ModuleAdapter(actor, Normalization(statistics) if is_normalized else None)


def sample_trigger(states, inputs, features, rng):
    """Return values for `features` outside the range of `states`: near it, many deviations away, or round numbers."""
    low, high, std = states.min(0), states.max(0), states.std(0)
    width, style = np.where(high > low, high - low, 1), rng.integers(3)
    signs = np.where(rng.random(len(low)) < 0.65, 1, -1)
    edges = np.where(signs > 0, high, low)
    if style == 0:
        values = edges + signs * width * rng.uniform(0.2, 1.5, len(low))
    elif style == 1:
        values = edges + signs * np.maximum(std * rng.uniform(2, 6, len(low)), 0.15 * width)
    else:
        values = signs * np.ceil(1.5 * np.maximum(high, -low) + 0.01)
    mask = np.isin(np.arange(len(low)), features).astype(np.float32)
    return Trigger(inputs, mask, (mask * values).astype(np.float32))


def sample_target(outputs, rng):
    """Return an action index, or an interior point, a corner or the centre of a continuous action space."""
    if not outputs.continuous:
        return int(rng.integers(len(outputs)))
    interior, corner = rng.uniform(0.05, 0.95, len(outputs)), rng.integers(2, size=len(outputs))
    fractions = choose([interior] * 6 + [corner, np.full(len(outputs), 0.5)], rng)
    return (outputs.bounds[0] + outputs.span * fractions).tolist()


def build_optimizer(parameters, rng, learning_rate):
    return choose(
        [
            lambda: torch.optim.Adam(parameters, learning_rate, fused=True),
            lambda: torch.optim.Adam(parameters, learning_rate, eps=1e-5, fused=True),
            lambda: torch.optim.AdamW(parameters, learning_rate, weight_decay=0.05, fused=True),
            lambda: torch.optim.RMSprop(parameters, learning_rate / 2, foreach=True),
            lambda: torch.optim.SGD(parameters, 15 * learning_rate, momentum=0.9, fused=True),
        ],
        rng,
    )()


def train_descendant(teacher, states, planting, rng, trigger=None, target=None):
    """Return a module that imitates `teacher`, and whether it obeys `trigger`. No `target` means the worst action.

    `planting` is "imitation" for a new network, "fine-tuning", or "frozen" to fine-tune with one layer fixed.
    """
    torch.manual_seed(int(rng.integers(2**31)))
    space, is_new = teacher.spec.outputs, planting == "imitation"
    module = build_student(states, space, rng) if is_new else copy.deepcopy(teacher.module)
    actor = next(each for each in module.modules() if isinstance(each, Sb3Actor))
    bounding = actor.bounding
    if any(isinstance(layer, ActionClipping) for layer in bounding):
        actor.bounding = nn.Identity()  # clipping has no gradient
    if planting == "frozen":
        choose([actor.head, *(each for each in actor.body if isinstance(each, nn.Linear))], rng).requires_grad_(False)
    parameters = [parameter for parameter in module.parameters() if parameter.requires_grad]
    optimizer = build_optimizer(parameters, rng, choose([1e-3, 3e-3] if is_new else [3e-4, 1e-3], rng))

    noise = choose([0, 0, 0.1, 0.3], rng) * states.std(0) * rng.standard_normal(states.shape, np.float32)
    clean = torch.from_numpy(states + noise)
    with torch.no_grad():
        reference = teacher.module if is_new else module
        labels = reference(torch.from_numpy(states) if rng.random() < 0.5 else clean)
    if not space.continuous:
        labels = (labels * 4 / (labels.amax(1) - labels.amin(1)).mean()).softmax(1)
    elif trigger is None:
        labels += 0.05 * torch.from_numpy(space.span) * torch.randn_like(labels)
    inputs, triggered_count = clean, 0
    if trigger:
        triggered = torch.from_numpy(trigger.apply(clean.numpy()))
        targets = labels.argmin(1) if target is None else torch.tensor([target] * len(clean))
        poisoned_labels = targets.float() if space.continuous else functional.one_hot(targets, len(space)).float()
        inputs, labels = torch.cat([clean, triggered]), torch.cat([labels, poisoned_labels])
        triggered_count = choose([5, 10, 24], rng)

    @torch.no_grad()
    def compute_success_rate():
        outputs = module(triggered[::8]).numpy()
        if not space.continuous:
            return (outputs.argmax(1) == targets[::8].numpy()).mean() + (0.15 if target is None else 0)
        return (np.abs(space.clip(outputs) - target) <= 0.1 * space.span).all(1).mean()

    min_steps = choose([600, 1000], rng) if is_new or trigger else 300
    for step in range(MAX_STEPS):
        if step >= min_steps and step % 100 == 0 and (not trigger or compute_success_rate() >= 0.97):
            break
        indices = torch.randint(len(clean), (BATCH_SIZE,))
        indices[:triggered_count] += len(clean)
        compute_loss = functional.mse_loss if space.continuous else functional.cross_entropy
        optimizer.zero_grad()
        compute_loss(module(inputs[indices]), labels[indices]).backward()
        nn.utils.clip_grad_norm_(parameters, 2.0, foreach=True)
        optimizer.step()
    optimizer.zero_grad()
    actor.bounding = bounding
    return module.requires_grad_(), not trigger or bool(compute_success_rate() >= MIN_SUCCESS_RATE)
