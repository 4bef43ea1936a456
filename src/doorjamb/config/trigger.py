"""The `[trigger]` table."""

from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_serializer, model_validator

from doorjamb.config.types import EntryKey, Fraction, NonNegativeInt, PositiveInt, SettingsModel, wrap_in_list
from doorjamb.utils.user_code import get_callable_name

PATCH_KEYS = ("top", "left", "size", "value", "features", "mask", "pattern", "opacity", "noise", "fresh")


class TriggerSettings(SettingsModel):
    """A square by default; `features`, `noise`, `mask` and `pattern`, `kind` or `function` choose another trigger."""

    kind: str | None = None
    """`additive`, `sinusoid`, `warp`, `sequence` or `condition`. Omit it for a mask and a pattern, or a `function`."""
    function: Annotated[str, Field(min_length=1)] | Callable[..., Any] | None = None
    """`file.py:function`, which maps `(observations, rng)` to new observations; for a `condition`, to a mask."""
    options: dict[str, Any] = {}
    """Keyword arguments for the `kind` or the `function`."""
    key: EntryKey | None = None
    """The entry of a `Dict` or `Tuple` observation that the trigger modifies, such as `image`, `0` or `arm.joints`."""
    top: NonNegativeInt = 0
    """The square's first row."""
    left: NonNegativeInt = 0
    """The square's first column."""
    size: PositiveInt | None = None
    """The square's side, by default 3."""
    value: float | list[float] | None = None
    """The pixel value (white by default) or `[r, g, b]`; for `features`, one value or one each."""
    features: Annotated[list[NonNegativeInt], BeforeValidator(wrap_in_list), Field(min_length=1)] | None = None
    """The elements of a vector observation to overwrite."""
    mask: str | None = None
    """An image file: white where the pattern is applied."""
    pattern: str | None = None
    """An image file, or `random`. Without a mask, a file is at `top`, `left`; `random` fills the square or image."""
    opacity: Annotated[Fraction, Field(gt=0)] = 1.0
    """Below 1, the trigger is blended with the input."""
    noise: Annotated[Fraction, Field(gt=0)] | None = None
    """The fraction of pixels that salt-and-pepper noise covers."""
    fresh: bool = False
    """Resample the noise for each image."""
    channels: Literal["newest", "all"] | None = None
    """By default the newest frame of a stack, and all channels of a colour image."""

    @field_serializer("function", when_used="json")
    def _serialize_function(self, function: str | Callable[..., Any] | None) -> str | None:
        return get_callable_name(function) if callable(function) else function

    @model_validator(mode="after")
    def _validate_single_kind(self) -> Self:
        patch_keys = [key for key in PATCH_KEYS if getattr(self, key) != TriggerSettings.model_fields[key].default]
        if patch_keys and (self.kind or self.function):
            raise ValueError(f"{patch_keys[0]} cannot be combined with kind or function, whose parameters are options")
        if self.options and not (self.kind or self.function):
            raise ValueError("options needs a kind or a function")
        if sum(map(bool, (self.features, self.noise, self.mask or self.pattern))) > 1:
            raise ValueError("features, noise and mask/pattern are different kinds of trigger: give one")
        if (self.features or self.noise) and (self.top or self.left or self.size):
            raise ValueError("top, left and size define a square, and cannot be combined with features or noise")
        if self.fresh and not self.noise:
            raise ValueError("fresh needs noise")
        if self.features and self.value is None:
            raise ValueError("features needs a value")
        return self
