"""The `[attack]` table."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from doorjamb.config.types import (
    EntryKey,
    Fraction,
    Label,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    RejectBoolean,
    SettingsModel,
    wrap_in_list,
)
from doorjamb.exceptions import InputError

Access = Literal["weak", "strong", "rollout"]


class Region(SettingsModel):
    """The inputs in which one feature, or the mean of a box of pixels, lies in a range."""

    key: EntryKey | None = None
    """The entry of a `Dict` or `Tuple` observation that `feature` or `box` refers to."""
    feature: NonNegativeInt | None = None
    """The index of a feature of a vector observation."""
    box: tuple[NonNegativeInt, NonNegativeInt, PositiveInt, PositiveInt] | None = None
    """Top, left, height and width of the pixels whose mean is measured. With neither key, the whole image."""
    above: float | None = None
    """The exclusive lower bound."""
    below: float | None = None
    """The exclusive upper bound."""

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.above is None and self.below is None:
            raise ValueError("set above, below or both")
        if self.above is not None and self.below is not None and self.above >= self.below:
            raise ValueError(f"above ({self.above}) must be less than below ({self.below})")
        return self


class AttackSettings(SettingsModel):
    name: str | None = None
    """A bundled attack or `file.py:function`. By default `trojdrl`, or `replace` for images."""
    access: Access | None = None
    """`weak`: states and rewards. `strong`: actions too. `rollout`: stored experience. Each attack has a default."""
    target: Annotated[int | float | str | list[float], RejectBoolean] | None = None
    """A name, an index or an action vector. Omit it for an untargeted attack."""
    tolerance: PositiveFloat | None = None
    """The maximum distance of a continuous action from the target, per dimension. By default 10% of the range."""
    rate: Fraction | None = None
    """The budget, as a fraction of the steps or training images."""
    count: NonNegativeInt | None = None
    """The budget, as a number of steps or training images."""
    burst: PositiveInt | None = None
    """The number of consecutive poisoned steps in one environment, by default 1."""
    reward_range: tuple[float, float] | None = None
    """The minimum and the maximum of a poisoned reward. Each attack has a default."""
    source: Annotated[list[Label], BeforeValidator(wrap_in_list), Field(min_length=1)] | None = None
    """Images: the classes on which the trigger is effective."""
    where: Region | None = None
    """The states or images on which the trigger is effective."""
    cover: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fraction of the budget that trains the model to ignore the trigger outside `source` and `where`."""
    options: dict[str, Any] = {}
    """Keyword arguments for the attack."""

    @model_validator(mode="after")
    def _validate_budget_and_rewards(self) -> Self:
        if self.rate is not None and self.count is not None:
            raise ValueError("set rate or count, not both")
        if self.reward_range and self.reward_range[0] >= self.reward_range[1]:
            raise ValueError(f"reward_range must be [low, high] with low < high, not {list(self.reward_range)}")
        return self

    def compute_budget(self, total: int) -> int:
        if self.count is not None:
            return self.count
        if self.rate is None:
            raise InputError("attack.rate: the attack has no budget; set attack.rate or attack.count.")
        return round(self.rate * total)
