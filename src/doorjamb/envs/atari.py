"""Atari games through ale-py's C++ vector environment."""

import re
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from ale_py import ALEInterface, LoggerMode, roms
from ale_py.vector_env import AtariVectorEnv

from doorjamb.core.spaces import InputSpace, OutputSpace
from doorjamb.envs.base import StepBatch, derive_env_seeds
from doorjamb.exceptions import InputError, format_suggestion
from doorjamb.utils.threads import get_thread_count, pause_openmp_threads

ALEInterface.setLoggerMode(LoggerMode.Error)

DEFAULT_FRAME_SKIP = 4
KWARG_RANGES = {  # outside these ranges the emulator hangs or returns invalid data
    "frameskip": (1, 100),
    "full_action_space": (False, True),
    "img_height": (1, 420),
    "img_width": (1, 420),
    "max_num_frames_per_episode": (100, 2**31 - 1),
    "maxpool": (False, True),
    "noop_max": (0, 1000),
    "repeat_action_probability": (0.0, 1.0),
    "stack_num": (1, 32),
}
RETURN_RANGES = {"pong": (-21.0, 21.0)}
MULTIPLAYER_ROMS = frozenset({"combat", "joust", "maze_craze", "warlords"})  # loading one terminates the process


def _format_game_name(rom: str) -> str:
    return rom.title().replace("_", "")


def format_atari_env_id(rom: str) -> str:
    return f"ALE/{_format_game_name(rom)}-v5"


def resolve_rom(env_id: str) -> str | None:
    """Return the ROM that `ALE/<Game>-v5` or `<Game>NoFrameskip-v4` names, or None for any other id."""
    match = re.fullmatch(r"ALE/(\w+)-v5|(\w+)NoFrameskip-v4", env_id, re.IGNORECASE)
    if not match:
        return None
    roms_by_game = {_format_game_name(rom): rom for rom in roms.get_all_rom_ids() if rom not in MULTIPLAYER_ROMS}
    name = match[1] or match[2]
    for game, rom in roms_by_game.items():
        if game.lower() == name.lower():
            return rom
    raise InputError(f"task.env: unknown Atari game {name!r}. {format_suggestion(name, roms_by_game)}")


def validate_atari_kwargs(kwargs: dict[str, Any]) -> None:
    for key, value in kwargs.items():
        if key not in KWARG_RANGES:
            raise InputError(f"task.kwargs.{key}: unknown Atari option. {format_suggestion(key, KWARG_RANGES)}")
        low, high = KWARG_RANGES[key]
        if type(value) not in (type(low), int) or not low <= value <= high:
            raise InputError(f"task.kwargs.{key}: expected {type(low).__name__} from {low} to {high}, got {value!r}.")


class AtariEnvs:
    """Whole games observed as stacked greyscale frames. A seeded reset reloads the ROM, so no state carries over.

    With `separate`, each game has its own emulator thread, so that a deactivated game uses no CPU time.
    With `auto_fire`, FIRE is pressed at the start of a game and replaces the action after a lost life.
    """

    is_atari = True
    time_limit: int | None = None

    def __init__(self, rom: str, count: int, *, separate: bool = False, auto_fire: bool = True, **kwargs: Any) -> None:
        self.count, self.return_range = count, RETURN_RANGES.get(rom)
        group_size, thread_count = (1, 1) if separate else (count, min(count, get_thread_count()))
        kwargs |= {"autoreset_mode": "SameStep", "reward_clipping": False, "use_fire_reset": auto_fire}
        self._groups = [
            AtariVectorEnv(rom, group_size, num_threads=thread_count, **kwargs) for _ in range(count // group_size)
        ]
        self.observation_space: Any = self._groups[0].single_observation_space
        self.inputs = InputSpace(tuple(self.observation_space.shape or ()), "stack")
        self.outputs = OutputSpace(tuple(action.name for action in self._groups[0].ale.get_action_set()))
        self._fire_action = self.outputs.names.index("FIRE") if auto_fire and "FIRE" in self.outputs.names else None
        self._actions, self._lives = np.zeros((2, count), int)
        self._life_lost, self._active = np.zeros((2, count), bool)
        self._latest_steps: list[Any] = [None] * len(self._groups)

    def reset(self, seed: int) -> np.ndarray:
        group_seeds = derive_env_seeds(seed, self.count).reshape(len(self._groups), -1)
        with ThreadPoolExecutor() as pool:  # reloading a ROM takes as long as 300 steps
            results = list(pool.map(lambda group, seeds: group.reset(seed=seeds), self._groups, group_seeds))
        self._lives = np.concatenate([info["lives"] for _, info in results])
        self._life_lost, self._active = np.zeros(self.count, bool), np.ones(self.count, bool)
        return np.concatenate([frames for frames, _ in results])

    def _get_active_groups(self) -> np.ndarray:
        return np.flatnonzero(self._active.reshape(len(self._groups), -1).any(1))

    def send(self, actions: np.ndarray) -> None:
        if actions.min() < 0 or actions.max() >= len(self.outputs):  # the emulator would hang
            raise ValueError(f"actions must be from 0 to {len(self.outputs) - 1}, not {actions}")
        self._actions = actions
        if self._fire_action is not None:
            actions = np.where(self._life_lost, self._fire_action, actions)
        group_actions = actions.astype(np.int32).reshape(len(self._groups), -1)
        pause_openmp_threads()
        for index in self._get_active_groups():
            self._groups[index].send(group_actions[index])

    def receive(self) -> StepBatch:
        for index in self._get_active_groups():
            *step, info = self._groups[index].recv()
            self._latest_steps[index] = *step, info["lives"], info.get("final_obs", step[0])
        frames, rewards, terminated, truncated, lives, final_frames = (
            parts[0] if len(parts) == 1 else np.concatenate(parts) for parts in zip(*self._latest_steps, strict=True)
        )
        self._life_lost = (lives < self._lives) & ~terminated & ~truncated
        life_lost = self._life_lost | (terminated & (self._lives > 0))
        self._lives = lives
        rewards, truncated = rewards.astype(np.float32), truncated & ~terminated
        return StepBatch(
            frames, self._actions, np.sign(rewards), rewards, terminated, truncated, life_lost, final_frames
        )

    def deactivate(self, rows: np.ndarray) -> None:
        self._active[rows] = False

    def render(self) -> None:
        return None

    def close(self) -> None:
        self._groups.clear()  # ale-py frees an emulator when its last reference is dropped
