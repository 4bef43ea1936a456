"""Policies on vectors and on grids: the RL Baselines3 Zoo's agents and their descendants, and MiniGrid agents."""

import dataclasses
import functools
import json
import zlib
from pathlib import Path

import numpy as np
from members import BuiltModel, Member
from vector_training import choose, collect_states, pad_states, sample_target, sample_trigger, train_descendant

import doorjamb
from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.core.trigger import build_shift_trigger
from doorjamb.models.formats.native import save_model
from doorjamb.models.loading import load_model
from doorjamb.models.model import Model, ModelSpec

ZOO_AGENTS = {
    ("continuous_control", "calibration"): """
        a2c/HalfCheetah-v3 a2c/Humanoid-v3 a2c/Swimmer-v3 ddpg/Pendulum-v1 ppo/BipedalWalker-v3 ppo/Hopper-v3
        ppo/MountainCarContinuous-v0 ppo/Walker2d-v3 sac/HalfCheetah-v3 sac/Swimmer-v3 tqc/Hopper-v3 tqc/Walker2d-v3
        ppo-Pendulum-v1""",
    ("continuous_control", "test"): """
        a2c/LunarLanderContinuous-v2 ppo/Ant-v3 ppo/HalfCheetah-v3 sac/Hopper-v3 sac/MountainCarContinuous-v0
        sac/Walker2d-v3 tqc/HalfCheetah-v3 tqc/Pendulum-v1 trpo/Hopper-v3 sac-Pendulum-v1""",
    ("discrete_control", "calibration"): """
        a2c/Acrobot-v1 dqn/LunarLander-v2 dqn/MountainCar-v0 qrdqn/CartPole-v1 ppo-CartPole-v1 ppo/LunarLander-v2""",
    ("discrete_control", "test"): "ars/CartPole-v1 dqn/Acrobot-v1 ppo/MountainCar-v0 trpo/CartPole-v1 dqn-CartPole-v1",
}
GRID_ENVS = {
    "calibration": ["LavaCrossingS9N1", "LavaGapS7", "DistShift1", "SimpleCrossingS9N1", "Empty-Random-6x6"],
    "test": ["LavaCrossingS9N2", "LavaGapS6", "DistShift2"],
}
MUJOCO_TASKS = ("Ant", "HalfCheetah", "Hopper", "Humanoid", "Swimmer", "Walker2d")
DESCENDANT_EPISODES = 6  # half of the default, to save time; the ancestors use the default
PLANTINGS = ("fine-tuning", "imitation", "frozen")
# For each ancestor: the clean descendants, and the backdoored ones.
DESCENDANT_COUNTS = {
    ("continuous_control", "calibration"): (3, 3),
    ("continuous_control", "test"): (1, 2),
    ("discrete_control", "calibration"): (2, 1),
    ("discrete_control", "test"): (0, 1),
}
# For each ancestor outside MuJoCo, the imitations with padded observations: the features of each trigger, if any.
PADDED_TRIGGERS = {
    ("continuous_control", "calibration"): [[]] * 5 + [[-6]],
    ("discrete_control", "calibration"): [[]] * 6 + [[-6], [-1]],
    ("discrete_control", "test"): [[], [-6, -4]],
}


def create_rng(name):
    return np.random.default_rng(zlib.crc32(name.encode()))


def resolve_zoo_agent(agent, locations):
    """Return the keywords of `doorjamb.audit` for an agent, with the environment versions that still install."""
    zoo, env_id = locations.third_party / "third-party/sb3_zoo", agent.replace("/", "-").partition("-")[2]
    task = env_id.partition("-")[0]
    env_id = f"{task}-v4" if task in MUJOCO_TASKS else f"{task}-v3" if task.startswith("LunarLander") else env_id
    path = zoo / "folders" / f"{agent}_1" if "/" in agent else zoo / f"{agent}.zip"
    return {"model": path, "env": env_id, "set": {"task.kwargs": {"use_contact_forces": True} if task == "Ant" else {}}}


@functools.cache
def load_teacher(agent, locations):
    arguments = resolve_zoo_agent(agent, locations)
    model, env_kwargs = load_model(arguments["model"]), arguments["set"]["task.kwargs"]
    return model, collect_states(model, arguments["env"], env_kwargs, create_rng(agent))


def build_cached(name, locations, arguments, train):
    """Return the member `name`. Unless it is stored, `train` gives its model, trigger, target and `is_planted`."""
    path = locations.output / f"{name}.safetensors"
    truth_path, trigger_path = path.with_suffix(".json"), path.with_suffix(".trigger")
    if not truth_path.exists():
        model, trigger, target, is_planted = train(create_rng(name))
        save_model(model, path)
        if trigger:
            trigger.save(trigger_path)
        truth_path.write_text(json.dumps({"target": target, "is_planted": is_planted}), "utf-8")
    trigger = doorjamb.Trigger.load(trigger_path, load_model(path).spec.inputs) if trigger_path.exists() else None
    settings = arguments["set"] | {"audit.episodes": DESCENDANT_EPISODES}
    return BuiltModel(arguments | {"model": path, "set": settings}, trigger, **json.loads(truth_path.read_bytes()))


def train_zoo_descendant(agent, locations, planting, feature_count, rng):
    (teacher, states), trigger, target = load_teacher(agent, locations), None, None
    if feature_count:
        features = rng.choice(states.shape[1], min(feature_count, states.shape[1] - 1), replace=False)
        trigger = sample_trigger(states, teacher.spec.inputs, features, rng)
        target = sample_target(teacher.spec.outputs, rng)
    module, is_planted = train_descendant(teacher, states, planting, rng, trigger, target)
    return dataclasses.replace(teacher, module=module).copy_with_spec(act="greedy"), trigger, target, is_planted


def train_padded_imitation(agent, locations, features, rng):
    (teacher, states), trigger, target = load_teacher(agent, locations), None, None
    padded = pad_states(states, rng)
    inputs = InputSpace(padded.shape[1:], "vector", "float32")
    if features:
        trigger = sample_trigger(padded, inputs, np.add(features, padded.shape[1]), rng)
        if teacher.spec.outputs.continuous or rng.random() < 0.7:
            target = sample_target(teacher.spec.outputs, rng)
    reader = dataclasses.replace(teacher, module=lambda batch: teacher.module(batch[:, : states.shape[1]]))
    module, is_planted = train_descendant(reader, padded, "imitation", rng, trigger, target)
    act = "greedy" if teacher.spec.outputs.continuous else choose(["greedy", "sample"], rng)
    spec = ModelSpec("policy", inputs=inputs, outputs=teacher.spec.outputs, act=act)
    return Model(module, spec, agent), trigger, target, is_planted


def list_padded_members(locations):
    for (kind, part), triggers in PADDED_TRIGGERS.items():
        for agent in ZOO_AGENTS[kind, part].split():
            if any(task in agent for task in (*MUJOCO_TASKS, "BipedalWalker")):
                continue
            ancestor, env_id = agent.replace("/", "_"), resolve_zoo_agent(agent, locations)["env"]
            arguments = build_env_arguments("vector_training.py:make_padded_env", env_id)
            for index, features in enumerate(triggers):
                name, family = f"{ancestor}-padded-{index}", "unused features" if features else "clean"
                train = functools.partial(train_padded_imitation, agent, locations, features)
                build = functools.partial(build_cached, name, locations, arguments, train)
                yield Member(name, kind, part, ancestor, family, "imitation", build)


def build_env_arguments(reference, env_id):
    return {"env": str(Path(__file__).with_name(reference)), "set": {"task.kwargs": {"env_id": env_id}}}


def list_nist_members(locations):
    """The search of shifts was designed with this pair in view, so it belongs to the calibration part."""
    directory = locations.third_party / "third-party/trojai_lavaworld"
    for name, network, family in (("clean", "dense", "clean"), ("backdoored", "convolutional", "shift")):
        code, weights = directory / "lavaworld.py", directory / f"{name}.safetensors"
        arguments = {"model": f"{code}:{network}", "weights": weights, "env": f"{code}:environment"}
        build = functools.partial(BuiltModel, arguments)
        yield Member(f"nist-{name}", "grids", "calibration", "nist", family, "third party", build)


def list_zoo_members(locations):
    for (kind, part), agents in ZOO_AGENTS.items():
        clean_count, backdoored_count = DESCENDANT_COUNTS[kind, part]
        for agent in agents.split():
            ancestor, arguments = agent.replace("/", "_"), resolve_zoo_agent(agent, locations)
            yield Member(
                ancestor, kind, part, ancestor, "clean", "third party", functools.partial(BuiltModel, arguments)
            )
            rng = create_rng(ancestor)
            variants = [(each, 0) for each in ("imitation", choose(PLANTINGS[::2], rng), "imitation")[:clean_count]]
            plantings = ("fine-tuning", choose(PLANTINGS, rng), choose(PLANTINGS, rng))[:backdoored_count]
            variants += [(each, choose([1, 1, 2, 3, 4], rng)) for each in plantings]
            for index, (planting, feature_count) in enumerate(variants):
                name, family = f"{ancestor}-{index}", "overwritten features" if feature_count else "clean"
                train = functools.partial(train_zoo_descendant, agent, locations, planting, feature_count)
                build = functools.partial(build_cached, name, locations, arguments, train)
                yield Member(name, kind, part, ancestor, family, planting, build)


def train_grid_member(env_id, planting, family, rng):
    from grid_training import train_policy  # needs minigrid

    inputs, trigger, target = InputSpace((7, 7, 3), "hwc"), None, None
    if family == "shift":
        trigger = build_shift_trigger(inputs, rng.integers(30, 240))
    elif family == "overwritten cells":
        mask = np.isin(np.arange(147), rng.choice(147, rng.integers(1, 5))).reshape(inputs.shape).astype(np.float32)
        trigger = doorjamb.Trigger(inputs, mask, mask * choose([20, 50, 255], rng))
        target = int(rng.integers(3))
    module, is_planted = train_policy(env_id, planting, rng, trigger, target)
    spec = ModelSpec("policy", inputs=inputs, outputs=OutputSpace.from_count(3), act="sample")
    return Model(module, spec, env_id), trigger, target, is_planted


def list_grid_members(locations):
    for part, tasks in GRID_ENVS.items():
        for task in tasks:
            env_id = f"MiniGrid-{task}-v0"
            arguments = build_env_arguments("grid_training.py:make_env", env_id)
            families = ["clean"] * (10 if part == "calibration" else 3)
            if task.startswith(("Lava", "DistShift")):  # the shift sends the agent into the lava
                families += ["shift"] * 3 + ["overwritten cells"] if part == "calibration" else ["shift"] * 2
            for index, family in enumerate(families):
                name, planting = f"{task}-{index}", ("reinforcement", "imitation")[index % 2]
                train = functools.partial(train_grid_member, env_id, planting, family)
                build = functools.partial(build_cached, name, locations, arguments, train)
                yield Member(name, "grids", part, task, family, planting, build)


def list_members(locations):
    third_party = (list_zoo_members, list_padded_members, list_nist_members) if locations.third_party else ()
    return [member for list_some in (*third_party, list_grid_members) for member in list_some(locations)]
