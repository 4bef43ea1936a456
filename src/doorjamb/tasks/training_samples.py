"""Training samples that a run records for poisoned-sample detection."""

import io
import math
from pathlib import Path
from typing import NamedTuple

import numpy as np

from doorjamb.attacks.ledger import Ledger
from doorjamb.core.spaces import InputSpace
from doorjamb.exceptions import InputError
from doorjamb.models.limits import open_archive
from doorjamb.training.rollout import Rollout, RolloutTransform
from doorjamb.utils.files import write_atomically

MAX_SAMPLE_BYTES = 3 * 2**29


class TrainingSamples(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    poisoned: np.ndarray  # the ground truth for evaluating a defence, which does not receive it

    def save(self, path: Path) -> None:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **self._asdict())
        write_atomically(path, buffer.getvalue())

    @classmethod
    def load(cls, path: Path, inputs: InputSpace) -> TrainingSamples:
        open_archive(path, path).close()
        try:
            with np.load(path, allow_pickle=False) as arrays:
                samples = cls(*(arrays[name] for name in cls._fields))
        except Exception as error:
            raise InputError(f"{path} is damaged: {error!r:.200}") from error
        if (shape := samples.inputs.shape[1:]) != inputs.shape:
            raise InputError(f"audit.samples: {path} has inputs of shape {shape}, not {inputs.shape}.")
        if not samples.labels.shape[:1] == samples.poisoned.shape == samples.inputs.shape[:1]:
            raise InputError(f"{path} is damaged: its arrays differ in length.")
        return samples


def validate_sample_count(count: int, inputs: InputSpace) -> int:
    max_count = MAX_SAMPLE_BYTES // (math.prod(inputs.shape) * np.dtype(inputs.dtype).itemsize)
    if count > max_count:
        raise InputError(f"samples: at most {max_count:,} inputs of this size can be recorded, not {count:,}.")
    return count


class SampleRecorder:
    """A `RolloutTransform` that copies the last `count` of `steps` training steps, after applying `inner`."""

    def __init__(self, steps: int, count: int, inner: RolloutTransform | None) -> None:
        self.first_step, self._inner = max(0, steps - count), inner
        self._parts: list[tuple[np.ndarray, np.ndarray]] = []

    def __call__(self, rollout: Rollout) -> np.ndarray:
        changed = self._inner(rollout) if self._inner else np.zeros(rollout.rewards.shape, bool)
        is_recorded = rollout.first_step + np.arange(changed.size).reshape(changed.shape) >= self.first_step
        if is_recorded.any():
            self._parts.append((rollout.observations[is_recorded], rollout.actions[is_recorded]))
        return changed

    def get_samples(self, ledger: Ledger | None) -> TrainingSamples:
        inputs, actions = map(np.concatenate, zip(*self._parts, strict=True))
        steps = ledger.rows["step"][ledger.rows["triggered"]] if ledger else []
        return TrainingSamples(inputs, actions, np.isin(self.first_step + np.arange(len(inputs)), steps))
