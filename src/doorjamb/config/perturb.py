"""The `[perturb]` table."""

from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from doorjamb.config.types import (
    Fraction,
    Label,
    PositiveFloat,
    PositiveInt,
    SettingsModel,
)
from doorjamb.utils.user_code import normalize_method_name, parse_code_path


def _normalize_method(name: str) -> str:
    return name if parse_code_path(name) else normalize_method_name(name)


class PerturbSettings(SettingsModel):
    method: Annotated[str, AfterValidator(_normalize_method)] = "isa"
    """The name of a perturbation method, or `file.py:function`."""
    target: Label | None = None
    """A class by name or number, or `random` to draw one for each image. Without it, the attack is untargeted."""
    confidence: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The minimum probability of the target."""
    distribution: dict[str, Fraction] | None = None
    """`isa`: the target probabilities, by class."""
    tolerance: PositiveFloat = 0.02
    """The maximum difference of a probability from `distribution`."""
    min_correlation: Fraction = 0.95
    """The minimum correlation with the original for an image to be imperceptible."""
    min_ssim: Fraction = 0.99
    """The minimum SSIM with the original for an image to be imperceptible."""
    survive: Literal["jpeg"] | None = None
    """`isa`: the result must still fool the model after JPEG compression at quality 90."""
    steps: PositiveInt | None = None
    """The number of iterations. Each method has a default."""
    epsilon: Annotated[float, Field(gt=0, le=255)] = 8.0
    """`fgsm`, `pgd`: the maximum change of a pixel value, on a scale of 0 to 255."""
    share: Annotated[Fraction, Field(gt=0)] = 0.1
    """`jsma`: the maximum fraction of values to change."""
    options: dict[str, Any] | None = None
    """Keyword arguments for a method that is given as a function."""
