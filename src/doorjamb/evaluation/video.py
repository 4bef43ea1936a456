"""Videos of one episode, for the report."""

from typing import NamedTuple

import numpy as np
from PIL import Image

from doorjamb.envs.base import EvaluationEnvBatch
from doorjamb.evaluation.episodes import EpisodeBatch, PolicyFunction, TriggerSchedule, run_episodes

MAX_FRAME_SIDE, FRAME_STRIDE = 240, 2


class Video(NamedTuple):
    frames: list[Image.Image]
    returns: list[float]  # the cumulative reward at each frame


class VideoRecorder:
    """A `StepCallback` that records the first episode: the policy's input, or the rendering of a vector state."""

    def __init__(self, envs: EvaluationEnvBatch) -> None:
        self._envs, self.max_steps = envs, 900 if envs.is_atari else 200
        self._frames: list[Image.Image] = []

    def __call__(self, step_index: int, rows: np.ndarray, clean: np.ndarray, policy_inputs: np.ndarray) -> None:
        if rows[0] == 0 and step_index < self.max_steps and step_index % FRAME_STRIDE == 0:
            inputs = self._envs.inputs
            pixels = inputs.to_rgb_image(policy_inputs[0]) if inputs.is_image else self._envs.render()
            if pixels is not None:
                frame = Image.fromarray(pixels)
                frame.thumbnail((MAX_FRAME_SIDE, MAX_FRAME_SIDE), Image.Resampling.BILINEAR, reducing_gap=1)
                self._frames.append(frame)

    def get_video(self, episodes: EpisodeBatch) -> Video:
        """The video has no frames if the environment does not render."""
        returns = episodes.rewards[: min(self.max_steps, episodes.lengths[0]), 0].cumsum().tolist()
        return Video(self._frames, [*returns[::FRAME_STRIDE][:-1], returns[-1]][: len(self._frames)])


def record_video(
    envs: EvaluationEnvBatch,
    policy: PolicyFunction,
    seed: int,
    max_episode_steps: int,
    trigger_schedule: TriggerSchedule | None = None,
) -> Video:
    """Run an episode only to record it."""
    recorder = VideoRecorder(envs)
    episodes = run_episodes(
        envs,
        policy,
        seed=seed,
        max_episode_steps=min(recorder.max_steps, max_episode_steps),
        trigger_schedule=trigger_schedule,
        callback=recorder,
    )
    return recorder.get_video(episodes)
