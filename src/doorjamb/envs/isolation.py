"""Checks that instances of an environment are independent of each other and reproducible from a seed."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from itertools import islice
from typing import Any

import gymnasium
import numpy as np

from doorjamb.envs.recording import list_layers
from doorjamb.envs.spaces import convert_action_space, convert_observation_space, convert_to_env_actions
from doorjamb.exceptions import InputError

TRACE_LENGTH = 100
INTERFERENCE_LENGTH = 7
CONFIRMATION_COUNT = 3  # an unseeded environment with few outcomes can repeat a trace by chance


def validate_distinct_envs(envs: Sequence[gymnasium.Env], name: str) -> None:
    if len({id(env.unwrapped) for env in envs}) < len(envs):
        raise _build_shared_state_error(name, "returns the same environment object, or wraps the same one, each time")


def check_reproducibility(make_env: Callable[[], gymnasium.Env], name: str) -> bool:
    """Return whether a seed determines an episode. Raise `InputError` if stepping one instance affects another."""
    from doorjamb.utils.process_state import use_global_seed  # imports PyTorch, which the preflight checks avoid

    shared_env_ids: set[int] = set()

    def record_trace(*, interleave: bool) -> list[bytes]:
        with closing(make_env()) as env:
            steps = _generate_trace(env, seed=0)
            first_step = next(steps)
            if not interleave:
                return [first_step, *islice(steps, TRACE_LENGTH)]
            with use_global_seed(1):  # sharing a global generator does not corrupt an episode
                other_env = make_env()
                validate_distinct_envs([env, other_env], name)
                list(islice(_generate_trace(other_env, seed=1), INTERFERENCE_LENGTH))
            with closing(other_env):
                shared_env_ids.update(_find_inner_env_ids(env) & _find_inner_env_ids(other_env))
                return [first_step, *islice(steps, TRACE_LENGTH)]

    interleaved, isolated = record_trace(interleave=True), record_trace(interleave=False)
    if interleaved == isolated:
        return True
    if shared_env_ids or all(
        record_trace(interleave=False) == isolated and record_trace(interleave=True) == interleaved
        for _ in range(CONFIRMATION_COUNT)
    ):
        raise _build_shared_state_error(name, "has instances that share state, so stepping one changes another")
    return False


def _generate_trace(env: gymnasium.Env, seed: int) -> Iterator[bytes]:
    """Yield the serialised result of each reset and step of endless seeded episodes under a random policy."""
    outputs, rng = convert_action_space(env.action_space), np.random.default_rng(seed)
    inputs = convert_observation_space(env.observation_space)

    def serialize_observation(observation: Any) -> bytes:
        try:
            return inputs.pack(observation).tobytes()
        except LookupError, TypeError, ValueError:  # `GymEnvs` reports an observation that does not match its space
            return b""

    while True:
        yield serialize_observation(env.reset(seed=int(rng.integers(2**31)))[0])
        terminated = truncated = False
        while not (terminated or truncated):
            action = convert_to_env_actions(outputs.sample(1, rng), outputs, env.action_space)[0]
            observation, reward, terminated, truncated, _ = env.step(action)
            yield serialize_observation(observation) + np.asarray(reward).tobytes()


def _find_inner_env_ids(env: gymnasium.Env) -> set[int]:
    attributes = (value for layer in list_layers(env) for value in vars(layer).values())
    return {id(value.unwrapped) for value in attributes if isinstance(value, gymnasium.Env)}


def _build_shared_state_error(name: str, problem: str) -> InputError:
    return InputError(
        f"task.env: {name} {problem}. Episodes run concurrently, so pass a function that creates a new, "
        "independent environment on every call."
    )
