"""A trigger that adds a constant offset to the input."""

from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from doorjamb.config.types import NonNegativeInt
from doorjamb.core.trigger_kinds.base import Bounds, KindContext, TriggerKind, select_channels, validate_features
from doorjamb.exceptions import InputError


class Additive(TriggerKind):
    """Adds `offset` to each value, and clips the sum to the bounds of the space.

    Parameters
    ----------
    offset
        One number, or one for each feature of a vector or each modified channel of an image.
    features
        The elements of a vector to modify. By default all.
    random_signs
        Whether each value gets the offset with its own random sign, which is fixed by the seed.
    """

    def __init__(
        self,
        context: KindContext,
        offset: FiniteFloat | list[FiniteFloat] | None = None,
        features: Annotated[list[NonNegativeInt] | None, Field(min_length=1)] = None,
        random_signs: bool = False,
    ) -> None:
        super().__init__(context)
        if offset is None:
            raise InputError("trigger.options.offset is required: set the number to add, in the input's units.")
        inputs, values = context.inputs, np.atleast_1d(offset)
        self._offsets = np.zeros(inputs.shape)
        if inputs.is_image:
            if features:
                raise InputError("trigger.options.features is for vectors, not for images.")
            channels = select_channels(self._offsets, context.settings, inputs)
            channels[...] = _validate_length(values, len(channels), "channel")[:, None, None]
        else:
            indices = features or list(range(self._offsets.size))
            validate_features(indices, self._offsets.size, "trigger.options.features")
            self._offsets.flat[indices] = _validate_length(values, len(indices), "feature")
        if random_signs:
            self._offsets *= np.where(context.rng.random(inputs.shape) < 0.5, -1, 1)
        amount = ("±" if random_signs else "") + ", ".join(f"{value:g}" for value in values)
        self._description = f"an offset of {amount} on {f'features {features}' if features else 'all values'}"

    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return add_within_bounds(batch, self._offsets, self.context.bounds)

    def describe(self) -> str:
        return self._description


def add_within_bounds(batch: np.ndarray, offsets: np.ndarray, bounds: Bounds) -> np.ndarray:
    """Return `batch + offsets`, clipped to `bounds`. A clean value outside them is not moved farther out."""
    return (batch + offsets).clip(np.minimum(bounds[0], batch), np.maximum(bounds[1], batch))


def _validate_length(offsets: np.ndarray, count: int, unit: str) -> np.ndarray:
    if len(offsets) not in (1, count):
        raise InputError(f"trigger.options.offset: expected one number, or one for each of {count} {unit}(s).")
    return offsets
