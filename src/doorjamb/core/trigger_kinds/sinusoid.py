"""SIG (Barni et al., 2019): a horizontal sinusoid that is added to the whole image."""

from typing import Annotated

import numpy as np
from pydantic import Field, FiniteFloat

from doorjamb.core.trigger_kinds.additive import add_within_bounds
from doorjamb.core.trigger_kinds.base import KindContext, TriggerKind, select_channels

DEFAULT_RELATIVE_AMPLITUDE = 20 / 255


class Sinusoid(TriggerKind):
    """Adds `amplitude` · sin(2π · `frequency` · column / width).

    Parameters
    ----------
    amplitude
        In pixel values. By default 20 for a maximum pixel value of 255.
    frequency
        The number of periods across the image.
    """

    def __init__(
        self,
        context: KindContext,
        amplitude: Annotated[FiniteFloat | None, Field(gt=0)] = None,
        frequency: Annotated[FiniteFloat, Field(gt=0)] = 6.0,
    ) -> None:
        super().__init__(context)
        inputs, (_, width) = context.inputs, context.get_image_size()
        self._amplitude, self._frequency = amplitude or DEFAULT_RELATIVE_AMPLITUDE * inputs.white, frequency
        self._offsets = np.zeros(inputs.shape, np.float32)
        wave = self._amplitude * np.sin(2 * np.pi * frequency * np.arange(width) / width)
        select_channels(self._offsets, context.settings, inputs)[...] = wave

    def transform_batch(self, batch: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return add_within_bounds(batch, self._offsets, self.context.bounds)

    def describe(self) -> str:
        return f"a horizontal sinusoid of amplitude {self._amplitude:.3g} with {self._frequency:g} periods"
