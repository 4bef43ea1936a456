"""The `[model]` table."""

from typing import Literal

from doorjamb.config.types import (
    ImageSide,
    PositiveFloat,
    SettingsModel,
)


class Normalize(SettingsModel):
    mean: list[float] | list[list[float]] | list[list[list[float]]]
    """One value for each channel or feature, or an array with the shape of an observation."""
    std: list[PositiveFloat] | list[list[PositiveFloat]] | list[list[list[PositiveFloat]]]
    """The standard deviation, in the same form as `mean`."""
    clip: PositiveFloat | list[PositiveFloat] | None = None
    """The maximum absolute value after normalisation: one number, or one for each feature."""


class ModelSettings(SettingsModel):
    """Properties of a model that its file does not record."""

    act: Literal["sample", "greedy"] | None = None
    """How a policy selects an action from its output."""
    size: ImageSide | tuple[ImageSide, ImageSide] | None = None
    """A classifier's input size: one side, or `[height, width]`."""
    classes: list[str] | str | None = None
    """Class names: a list, `gtsrb`, or a text file with a name, or a number and a name, on each line."""
    normalize: Normalize | str | None = None
    """Input statistics: `{mean, std}`, a JSON file of those, a `vecnormalize.pkl`, `imagenet` or `none`."""
    weights: str | None = None
    """The state dict to load into the module that `file.py:function` returns."""
    control_normalize: Normalize | str | None = None
    """`normalize`, for the control."""
    control_weights: str | None = None
    """`weights`, for the control."""
