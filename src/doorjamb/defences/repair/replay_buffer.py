"""A ring buffer of clean inputs and the teacher's outputs for them."""

import numpy as np

from doorjamb.defences.base import Suspect


class ReplayBuffer:
    def __init__(self, teacher: Suspect, capacity: int) -> None:
        self._teacher, self.capacity, self._added_count = teacher, capacity, 0
        self.inputs = np.empty((capacity, *teacher.clean.shape[1:]), teacher.clean.dtype)
        self.outputs = np.empty((capacity, len(teacher.outputs)), np.float32)

    def add_inputs(self, inputs: np.ndarray, outputs: np.ndarray | None = None) -> np.ndarray:
        """Store at most `capacity` inputs with the teacher's outputs, and return their indices."""
        indices = (self._added_count + np.arange(len(inputs))) % self.capacity
        self.inputs[indices] = inputs
        self.outputs[indices] = self._teacher.predict(inputs) if outputs is None else outputs
        self._added_count += len(inputs)
        return indices

    def sample_indices(self, count: int) -> np.ndarray:
        return self._teacher.rng.integers(min(self._added_count, self.capacity), size=count)
