"""The state of a Stable-Baselines3 agent as named tensors, so that resuming loads no pickle."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from doorjamb.training.sb3.agent import Agent

SCALAR_ATTRIBUTES = ("num_timesteps", "_n_updates", "_episode_num", "_n_calls", "exploration_rate")
REPLAY_ARRAYS = ("observations", "next_observations", "actions", "rewards", "dones", "timeouts")
MAX_REPLAY_BYTES = 2**27  # so that writing a checkpoint takes a small part of the interval between two


def collect_agent_state(agent: Agent) -> dict[str, Tensor]:
    """Return the weights, the optimizer states and the counters."""
    tensors = {
        f"scalar/{name}": torch.from_numpy(np.array(getattr(agent, name)))
        for name in SCALAR_ATTRIBUTES
        if hasattr(agent, name)
    }
    for name, component in _iterate_components(agent):
        if isinstance(component, torch.optim.Optimizer):
            for index, state in component.state_dict()["state"].items():
                tensors |= {f"{name}/{index}/{key}": torch.as_tensor(value) for key, value in state.items()}
        elif isinstance(component, Tensor):
            tensors[name] = component
        else:
            tensors |= {f"{name}/{key}": tensor for key, tensor in component.state_dict().items()}
    return tensors


def restore_agent_state(agent: Agent, tensors: dict[str, Tensor]) -> None:
    for name in SCALAR_ATTRIBUTES:
        if hasattr(agent, name):
            setattr(agent, name, tensors[f"scalar/{name}"].item())
    for name, component in _iterate_components(agent):
        entries = {key.partition("/")[2]: tensor for key, tensor in tensors.items() if key.startswith(f"{name}/")}
        if isinstance(component, torch.optim.Optimizer):
            states: dict[int, dict[str, Tensor]] = {}
            for entry_name, tensor in entries.items():
                index, key = entry_name.split("/")
                states.setdefault(int(index), {})[key] = tensor
            component.load_state_dict(component.state_dict() | {"state": states})
        elif isinstance(component, Tensor):
            component.data.copy_(tensors[name])
        else:
            component.load_state_dict(entries)


def _iterate_components(agent: Agent) -> Iterator[tuple[str, Any]]:
    """Yield the modules, optimizers and tensors that `agent.save` writes, by their attribute paths."""
    state_dict_names, tensor_names = agent._get_torch_save_params()
    for name in (*state_dict_names, *tensor_names):
        yield name, operator.attrgetter(name)(agent)


def collect_replay_state(buffer: Any) -> dict[str, Tensor]:
    """Return the newest transitions that fit in `MAX_REPLAY_BYTES`, oldest first."""
    arrays = dict(_iterate_replay_arrays(buffer))
    max_length = MAX_REPLAY_BYTES // sum(array[0].nbytes for array in arrays.values())
    stored_length = buffer.size() - (buffer.full and buffer.optimize_memory_usage)  # one holds a next observation
    indices = np.arange(buffer.pos - min(stored_length, max_length), buffer.pos)
    return {name: torch.from_numpy(array[indices]) for name, array in arrays.items()}


def restore_replay_state(buffer: Any, tensors: dict[str, Tensor]) -> None:
    length = len(tensors["replay/rewards"])
    for name, array in _iterate_replay_arrays(buffer):
        array[:length] = tensors[name].numpy()
    buffer.pos, buffer.full = length % buffer.buffer_size, length == buffer.buffer_size
    if length:  # training resumes with new episodes, so the running ones are truncated
        is_running = buffer.dones[length - 1] == 0
        buffer.dones[length - 1, is_running] = 1
        buffer.timeouts[length - 1, is_running] = buffer.handle_timeout_termination


def _iterate_replay_arrays(buffer: Any) -> Iterator[tuple[str, np.ndarray]]:
    for name in REPLAY_ARRAYS:
        if isinstance(stored := getattr(buffer, name, None), dict):
            yield from ((f"replay/{name}/{key}", array) for key, array in stored.items())
        elif stored is not None:
            yield f"replay/{name}", stored
