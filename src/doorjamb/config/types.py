"""Field types and the base class of all recipe tables."""

from typing import Annotated, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator


def wrap_in_list(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _reject_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _collect_literals(annotation: object) -> list[str]:
    """Return the strings of every `Literal` in a type."""
    if isinstance(annotation, str):
        return [annotation]
    return [literal for argument in get_args(annotation) for literal in _collect_literals(argument)]


MAX_IMAGE_SIDE = 4096
RejectBoolean = BeforeValidator(_reject_boolean)
PositiveInt = Annotated[int, Field(ge=1), RejectBoolean]
NonNegativeInt = Annotated[int, Field(ge=0), RejectBoolean]
Fraction = Annotated[float, Field(ge=0, le=1), RejectBoolean]
PositiveFloat = Annotated[float, Field(gt=0), RejectBoolean]
NonNegativeFloat = Annotated[float, Field(ge=0), RejectBoolean]
Label = Annotated[int | str, RejectBoolean]
EntryKey = Annotated[str, Field(coerce_numbers_to_str=True)]
ImageSide = Annotated[PositiveInt, Field(le=MAX_IMAGE_SIDE)]


class SettingsModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, str_min_length=1, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _normalize_literal_case(cls, value: object, info: ValidationInfo) -> object:
        literals = _collect_literals(cls.model_fields[info.field_name or ""].annotation)
        return value.lower() if isinstance(value, str) and value.lower() in literals else value
