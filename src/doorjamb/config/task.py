"""The `[task]` and `[measure]` tables."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from doorjamb.config.types import Fraction, NonNegativeInt, PositiveInt, SettingsModel

FailureEvent = Literal["auto", "life", "negative-reward", "termination", "timeout", "none"]


class TaskSettings(SettingsModel):
    env: str | None = None
    """A Gymnasium id, or `file.py:function` that returns an environment."""
    data: str | None = None
    """A directory of images, or `gtsrb` to download the traffic signs."""
    kwargs: dict[str, Any] = {}
    """Keyword arguments for the environment."""
    sticky: Fraction = 0.0
    """Atari: the probability that a frame repeats the previous action."""
    failure: FailureEvent = "auto"
    """The event that ends the time to failure."""

    @model_validator(mode="after")
    def _validate_single_source(self) -> Self:
        if self.env and self.data:
            raise ValueError("give env or data, not both")
        return self


class MeasureSettings(SettingsModel):
    episodes: Annotated[PositiveInt, Field(ge=2, le=1024)] | None = None
    """Episodes per metric: by default 10 for Atari, else 20."""
    cap: PositiveInt = 10_000
    """The maximum number of steps per episode, after which it is truncated."""
    window: NonNegativeInt | None = None
    """Untriggered steps at the start and after a lost life: by default 2 for Atari, else 0."""
    top: Annotated[Fraction, Field(gt=0)] | None = None
    """Trigger only this fraction of states, those where the target is least preferred, as BadRL does."""
    held_out: bool = False
    """For a dataset without a test split: use only the images that `run` holds out of training."""
