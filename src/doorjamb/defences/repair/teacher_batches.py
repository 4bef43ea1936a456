"""Batches of clean inputs with the teacher's outputs."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import nn

from doorjamb.defences.base import Suspect
from doorjamb.defences.repair.replay_buffer import ReplayBuffer
from doorjamb.models.agent import sample_actions
from doorjamb.training.supervised import augment_images

ENV_COUNT, RANDOM_ACTION_RATE = 16, 0.03
STUDENT_ENVS, TEACHER_ENVS = np.s_[::2], np.s_[1::2]
RANGE_MARGIN = 0.1  # in widths of the range
MAX_BUFFER_BYTES, MAX_BUFFER_SIZE = 2**30, 100_000
STEPS_PER_ROLLOUT, WARMUP_BATCHES = 8, 200
MAX_MIXUP_WEIGHT, CORRECTED_MARGIN = 0.5, 2.0  # the margin is in logits

type Batch = tuple[np.ndarray, np.ndarray]


class TeacherRange:
    """The range of each feature in the teacher's own episodes.

    A failing student leaves it, and the teacher's outputs out there may be those of the backdoor.
    """

    def __init__(self, clean: np.ndarray) -> None:
        self._low, self._high = clean.min(0).astype(float), clean.max(0).astype(float)

    def update_and_test(self, observations: np.ndarray) -> np.ndarray:
        """Extend the range with the teacher's rows, and return a mask of the rows that lie in it."""
        np.minimum(self._low, observations[TEACHER_ENVS].min(0), out=self._low)
        np.maximum(self._high, observations[TEACHER_ENVS].max(0), out=self._high)
        margin = RANGE_MARGIN * (self._high - self._low)
        is_inside = (observations >= self._low - margin) & (observations <= self._high + margin)
        return is_inside.reshape(len(observations), -1).all(1)


def iterate_rollout_batches(
    teacher: Suspect, student: nn.Module, batch_size: int, replay_ratio: int
) -> Iterator[Batch]:
    """Sample from episodes in which, after a warm-up, `student` controls half of the environments (DAgger).

    Each observation is sampled `replay_ratio` times on average.
    """
    assert teacher.envs
    envs, rng, batch_count = teacher.envs(ENV_COUNT), teacher.rng, 0
    capacity = max(ENV_COUNT, min(MAX_BUFFER_SIZE, MAX_BUFFER_BYTES // teacher.clean[0].nbytes))
    buffer = ReplayBuffer(teacher, capacity)
    buffer.add_inputs(teacher.clean[:capacity])
    feature_range = None if teacher.inputs.is_image or teacher.inputs.has_frames else TeacherRange(teacher.clean)
    observations = envs.reset(int(rng.integers(2**31)))
    while True:
        for _ in range(STEPS_PER_ROLLOUT):
            outputs = teacher.predict(observations)
            is_familiar = feature_range.update_and_test(observations) if feature_range else np.ones(ENV_COUNT, bool)
            buffer.add_inputs(observations[is_familiar], outputs[is_familiar])
            if batch_count >= WARMUP_BATCHES:
                with torch.no_grad():
                    outputs[STUDENT_ENVS] = student(teacher.tensor(observations[STUDENT_ENVS])).cpu().numpy()
            envs.send(_select_actions(teacher, outputs))
            observations = envs.receive().observations
        for _ in range(max(1, STEPS_PER_ROLLOUT * ENV_COUNT * replay_ratio // batch_size)):
            indices, batch_count = buffer.sample_indices(batch_size), batch_count + 1
            yield buffer.inputs[indices], buffer.outputs[indices]


def _select_actions(teacher: Suspect, outputs: np.ndarray) -> np.ndarray:
    """Half of the environments take some random actions. The others reach the late states of long episodes."""
    space, rng = teacher.outputs, teacher.rng
    actions = (
        outputs
        if space.continuous
        else outputs.argmax(1)
        if teacher.greedy
        else sample_actions(outputs, None, rng, space)
    )
    is_random = (rng.random(ENV_COUNT) < RANDOM_ACTION_RATE) & (np.arange(ENV_COUNT) < ENV_COUNT // 2)
    actions[is_random] = space.sample(int(is_random.sum()), rng)
    return space.clip(actions)


def iterate_image_batches(teacher: Suspect, batch_size: int) -> Iterator[Batch]:
    """Sample transformed images, which make the most of a small clean set.

    The last quarter of a batch has the teacher's errors corrected, and the quarter before it consists of mixtures.
    """
    assert teacher.labels is not None
    rng, quarter = teacher.rng, batch_size // 4
    while True:
        indices = rng.integers(len(teacher.clean), size=quarter)
        originals = np.concatenate([teacher.more(batch_size - quarter), teacher.clean[indices]])
        images = augment_images(torch.from_numpy(originals) / 255)
        images[-2 * quarter : -quarter].lerp_(images[:quarter], MAX_MIXUP_WEIGHT * torch.rand(quarter, 1, 1, 1))
        batch = images.mul_(255).round_().byte().numpy()
        logits, labels = teacher.predict(batch), teacher.labels[indices]
        wrong_rows = np.flatnonzero(logits[-quarter:].argmax(1) != labels)
        logits[-quarter:][wrong_rows, labels[wrong_rows]] = logits[-quarter:][wrong_rows].max(1) + CORRECTED_MARGIN
        yield batch, logits
