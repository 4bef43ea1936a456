"""The interface of all triggers, and that of a trigger kind."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.spaces import InputSpace
from doorjamb.exceptions import InputError

Bounds = tuple[np.ndarray, np.ndarray]
"""The minimum and the maximum of each element of one input."""


class BaseTrigger(ABC):
    """A backdoor trigger of any kind."""

    inputs: InputSpace

    def apply(self, batch: Any, rng: np.random.Generator | None = None) -> Any:
        """Return a copy of a batch with the trigger applied.

        Parameters
        ----------
        batch
            Inputs along the first axis, or a dict or tuple of such arrays for observations with several entries.
            Integers are rounded and clipped to their dtype.
        rng
            The generator for a trigger that differs between inputs.
        """
        if isinstance(batch, dict | tuple) and self.inputs.entries:
            return self.inputs.unpack(self._apply_to_array(self.inputs.pack(batch), rng))
        return self._apply_to_array(batch, rng)

    @abstractmethod
    def _apply_to_array(self, batch: np.ndarray, rng: np.random.Generator | None) -> np.ndarray: ...

    @property
    def is_condition(self) -> bool:
        """Whether the trigger is a condition on the state, which modifies no input."""
        return False

    def find_eligible_inputs(self, batch: np.ndarray) -> np.ndarray:
        """Return a mask of the rows of a clean `batch` that can be triggered: all, unless `is_condition`."""
        return np.ones(len(batch), bool)

    @abstractmethod
    def describe(self) -> str: ...

    @abstractmethod
    def validate_visibility(self, batch: np.ndarray) -> None:
        """Raise `InputError` if the trigger fails on the clean `batch`, or has no effect on it."""

    @abstractmethod
    def save(self, path: Path) -> None: ...


@dataclass(frozen=True)
class KindContext:
    """The first argument of a trigger kind. `inputs` and `bounds` are those of the entry that `trigger.key` names."""

    settings: TriggerSettings
    inputs: InputSpace
    bounds: Bounds
    rng: np.random.Generator  # seeded by the recipe, for the constants of the trigger

    def get_image_size(self) -> tuple[int, int]:
        """Return the height and the width. Raise `InputError` if the inputs are not images."""
        if not self.inputs.is_image:
            raise InputError(
                f"trigger.kind: {self.settings.kind} requires images or frames, not shape {self.inputs.shape}."
            )
        return self.inputs.chw[1], self.inputs.chw[2]


class TriggerKind(ABC):
    """The base class of trigger kinds. The constructor's keyword parameters are set by `trigger.options`.

    A kind must be a function of its context and options alone, because a stored trigger is rebuilt from them.
    """

    requires_single_entry: ClassVar[bool] = True  # whether observations with several entries need `trigger.key`
    is_condition: ClassVar[bool] = False

    def __init__(self, context: KindContext) -> None:
        self.context = context

    @abstractmethod
    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the triggered `batch` in any dtype, without modifying `batch`."""

    @abstractmethod
    def describe(self) -> str:
        """Return a noun phrase for results and reports."""

    def find_eligible_inputs(self, batch: np.ndarray) -> np.ndarray:
        return np.ones(len(batch), bool)


def select_channels(images: np.ndarray, settings: TriggerSettings, inputs: InputSpace) -> np.ndarray:
    """Return a channels-first view of the channels that `trigger.channels` selects, in one image or a batch."""
    is_newest_only = (settings.channels or ("newest" if inputs.layout == "stack" else "all")) == "newest"
    return inputs.to_channels_first(images)[..., -1 if is_newest_only else 0 :, :, :]


def quantize_values(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Round and clip `values` to the range of an integer or boolean `dtype`."""
    if dtype.kind == "f" or values.dtype == dtype:
        return values
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.rint(values).clip(low, high)


def validate_features(features: list[int], feature_count: int, key: str) -> None:
    if max(features) >= feature_count:
        raise InputError(
            f"{key}: index {max(features)} is out of range for {feature_count} features; "
            f"expected 0 to {feature_count - 1}."
        )
