"""A trigger that is spread over several steps, for a policy that observes a stack of them."""

import dataclasses
from typing import Annotated

import numpy as np
from pydantic import Field

from doorjamb.config.trigger import TriggerSettings
from doorjamb.config.types import PositiveInt
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import build_patch_trigger
from doorjamb.core.trigger_kinds.base import KindContext, TriggerKind
from doorjamb.exceptions import InputError

STEP_KEYS = ("top", "left", "size", "value", "features", "opacity", "noise")  # none names a file or code


class Sequence(TriggerKind):
    """Applies one patch to each of the newest frames of a stack, as a policy sees them when the sequence is complete.

    Parameters
    ----------
    steps
        A table of `STEP_KEYS` for each step, oldest first.
    frames
        The number of frames that are concatenated along the last axis. By default the first axis is time.
    """

    def __init__(
        self,
        context: KindContext,
        steps: Annotated[list[TriggerSettings] | None, Field(min_length=2, max_length=256)] = None,
        frames: PositiveInt | None = None,
    ) -> None:
        super().__init__(context)
        if steps is None:
            raise InputError("trigger.options.steps is required: give a list with a trigger table for each step.")
        frame_inputs, self._frame_indices = _split_frames(context.inputs, frames)
        if len(steps) > len(self._frame_indices):
            raise InputError(
                f"trigger.options.steps: {len(steps)} steps exceed the {len(self._frame_indices)} frames of an "
                "observation."
            )
        if unsupported_keys := sorted({key for step in steps for key in step.model_fields_set} - set(STEP_KEYS)):
            raise InputError(
                f"trigger.options.steps: a step accepts {', '.join(STEP_KEYS)}, not {unsupported_keys[0]}."
            )
        self._triggers = [build_patch_trigger(step, frame_inputs, int(context.rng.integers(2**31))) for step in steps]

    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        triggered = batch.reshape(len(batch), -1).copy()
        for trigger, indices in zip(self._triggers, self._frame_indices[-len(self._triggers) :], strict=True):
            triggered[:, indices] = trigger.apply(triggered[:, indices])
        return triggered.reshape(batch.shape)

    def describe(self) -> str:
        return f"a sequence of {len(self._triggers)} steps ({'; '.join(each.describe() for each in self._triggers)})"


def _split_frames(inputs: InputSpace, frame_count: int | None) -> tuple[InputSpace, np.ndarray]:
    """Return the space of one frame, and for each frame the indices of its values in a flattened observation."""
    indices = np.arange(np.prod(inputs.shape)).reshape(inputs.shape)
    if frame_count is not None:
        if not inputs.shape or inputs.shape[-1] % frame_count:
            raise InputError(f"trigger.options.frames: {frame_count} does not divide the last axis of {inputs.shape}.")
        frame_indices = np.array(np.split(indices, frame_count, axis=-1))
    elif len(inputs.shape) > 1 and inputs.layout != "hwc":
        frame_indices = indices[:, None] if inputs.is_image else indices
    else:
        raise InputError(
            f"trigger.kind: a policy has no memory, so a sequence requires stacked observations, not shape "
            f"{inputs.shape}. Wrap the environment in gymnasium.wrappers.FrameStackObservation, or set "
            "trigger.options.frames if frames are concatenated along the last axis."
        )
    return dataclasses.replace(inputs, shape=frame_indices.shape[1:]), frame_indices
