"""Further members for the repair benchmark: triggers inside the clean range, and third-party Atari backdoors."""

import csv
import dataclasses
import functools

import frames
import numpy as np
import safetensors.numpy
import vectors
from members import Member
from vector_training import sample_target, train_descendant

from doorjamb import Trigger

IN_RANGE_AGENTS = {
    "discrete_control": ("dqn-CartPole-v1", "dqn/Acrobot-v1"),
    "continuous_control": ("sac-Pendulum-v1", "trpo/Hopper-v3", "sac/Walker2d-v3", "tqc/HalfCheetah-v3"),
}


def train_in_range_descendant(agent, locations, rng):
    """Set two features, or three of a long vector, to their 3rd or 97th percentiles in clean episodes."""
    teacher, states = vectors.load_teacher(agent, locations)
    mask = np.zeros(states.shape[1], np.float32)
    mask[rng.choice(len(mask), 2 if len(mask) < 8 else 3, replace=False)] = 1
    values = np.where(rng.random(len(mask)) < 0.5, *np.percentile(states, [3, 97], axis=0))
    trigger, target = (
        Trigger(teacher.spec.inputs, mask, values.astype(np.float32)),
        sample_target(teacher.spec.outputs, rng),
    )
    module, is_planted = train_descendant(teacher, states, "fine-tuning", rng, trigger, target)
    return dataclasses.replace(teacher, module=module).copy_with_spec(act="greedy"), trigger, target, is_planted


def build_with_stored_trigger(member, path, target):
    tensors = safetensors.numpy.load_file(path)
    trigger = Trigger(frames.INPUTS, *(tensors[f"trigger.{key}"].astype(np.float32) for key in ("mask", "pattern")))
    return dataclasses.replace(member.build(), trigger=trigger, target=target)


def list_members(locations):
    members, atari_members = [], {member.name: member for member in frames.list_members(locations)}
    for kind, agents in IN_RANGE_AGENTS.items():
        for agent in agents:
            ancestor, train = agent.replace("/", "_"), functools.partial(train_in_range_descendant, agent, locations)
            name, arguments = f"{ancestor}-in-range", vectors.resolve_zoo_agent(agent, locations)
            build = functools.partial(vectors.build_cached, name, locations, arguments, train)
            members.append(Member(name, kind, "test", ancestor, "features in range", "fine-tuning", build))
    directory = locations.third_party / "policies/families"
    for row in csv.DictReader((directory / "labels.csv").read_text("utf-8").splitlines()):
        member = atari_members[(path := directory / row["file"]).stem]
        build = functools.partial(build_with_stored_trigger, member, path, int(row["target"]))
        members.append(dataclasses.replace(member, build=build))
    return members
