"""Access to the rewards and boundaries of whole episodes beneath an environment's wrappers."""

from typing import Any, SupportsFloat

import gymnasium

RECORDER_CLASS_NAMES = frozenset({"Monitor", "RecordEpisodeStatistics"})  # by name: Stable-Baselines3 is optional


def list_layers(env: gymnasium.Env) -> list[gymnasium.Env]:
    """Return the wrappers of `env`, outermost first, followed by the unwrapped environment."""
    return [env, *list_layers(env.env)] if isinstance(env, gymnasium.Wrapper) else [env]


def find_time_limit(env: gymnasium.Env) -> int | None:
    """Return the smallest limit of the `TimeLimit` wrappers of `env`. `env.spec` exists only for registered ids."""
    limits = [vars(layer).get("_max_episode_steps") for layer in list_layers(env)]
    return min(filter(None, limits), default=None)


def find_recording_wrapper(env: gymnasium.Env) -> gymnasium.Wrapper | None:
    """Return the wrapper that receives the rewards that make up the episode return, or None for `env`'s own rewards.

    That is the outermost episode recorder, as in Stable-Baselines3's `evaluate_policy`. A recorder outside an
    episodic-life wrapper records single lives and is ignored; without another, the episodic-life wrapper is used.
    """
    recorder = episodic_life = None
    for layer in list_layers(env):
        if not isinstance(layer, gymnasium.Wrapper):
            break
        # The first is EpisodicLifeEnv of Stable-Baselines3 or CleanRL; the second is Gymnasium's AtariPreprocessing.
        if "was_real_done" in vars(layer) or vars(layer).get("terminal_on_life_loss"):
            recorder, episodic_life = None, layer
        elif recorder is None and any(cls.__name__ in RECORDER_CLASS_NAMES for cls in type(layer).__mro__):
            recorder = layer
    return episodic_life if recorder is None else recorder


def disable_restart_on_life_loss(env: gymnasium.Env) -> None:
    """Unlike `EpisodicLifeEnv`, `AtariPreprocessing(terminal_on_life_loss=True)` never runs a whole game."""
    for layer in list_layers(env):
        if vars(layer).get("terminal_on_life_loss"):
            vars(layer)["terminal_on_life_loss"] = False


class RewardAccumulator(gymnasium.Wrapper):
    """Sums the rewards that pass through it, including those of steps that outer wrappers take during `reset`."""

    def __init__(self, env: gymnasium.Env) -> None:
        super().__init__(env)
        self._reward = 0.0
        self._reward_before_reset: float | None = None

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict[str, Any]]:
        if self._reward_before_reset is None:
            self._reward_before_reset = self._reward
        self._reward = 0.0
        return self.env.reset(seed=seed, options=options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, dict[str, Any]]:
        result = self.env.step(action)
        self._reward += float(result[1])
        return result

    def pop_reward(self) -> tuple[float, bool]:
        """Return the reward of the current episode since the last call, and whether a reset ended that episode."""
        if (reward := self._reward_before_reset) is not None:
            self._reward_before_reset = None
            return reward, True
        reward, self._reward = self._reward, 0.0
        return reward, False


def insert_reward_accumulator(env: gymnasium.Env) -> RewardAccumulator | None:
    """Insert an accumulator directly beneath the recording wrapper of `env`, if it has one."""
    if (wrapper := find_recording_wrapper(env)) is None:
        return None
    wrapper.env = accumulator = RewardAccumulator(wrapper.env)
    return accumulator
