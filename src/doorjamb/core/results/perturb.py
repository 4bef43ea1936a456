"""The result of `perturb`."""

from pathlib import Path
from typing import Self

from pydantic import field_serializer, model_validator

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.base import Result, ResultModel
from doorjamb.utils.redaction import shorten_path


class Iteration(ResultModel):
    cost: float
    """Half the squared distance between the probabilities and the target probabilities."""
    top5: list[tuple[int, float]]
    """The five most probable classes and their probabilities."""
    correlation: float
    """The correlation with the original."""
    ssim: float
    """The SSIM with the original."""


class PerturbedImage(ResultModel):
    input: str
    """The file that was read. `result.json` has a path relative to the working directory, or else the file name."""
    output: str
    """The PNG that was written: an absolute path in Python, and a file name in `result.json`."""
    fooled: bool
    """Whether that PNG, read back, meets the criterion."""
    success_rate: Estimate | None = None
    """For a stochastic model, the fraction of calls that meet the criterion. `fooled` needs `low` above 0.5."""
    imperceptible: bool
    """Whether it meets `perturb.min_correlation` and `perturb.min_ssim`."""
    ssim: float
    """The SSIM with the original."""
    correlation: float
    """The correlation with the original."""
    label: int
    """The model's class for the original."""
    target: int | None
    """The target class; null for an untargeted attack."""
    predicted: int
    """The model's class for the result."""
    confidence: float
    """The probability of `predicted`."""
    trace: list[Iteration] = []
    """`isa`: each iteration."""

    @field_serializer("input", when_used="json")
    def _serialize_input(self, value: str) -> str:
        return shorten_path(value)

    @field_serializer("output", when_used="json")
    def _serialize_output(self, value: str) -> str:
        return Path(value).name


class PerturbResult(Result):
    verb: str = "perturb"
    method: str
    """The perturbation method."""
    images: list[PerturbedImage]
    """One entry for each input."""
    fooled: Estimate
    """The fraction of images that fool the model."""
    fooled_imperceptibly: Estimate
    """The fraction of images that fool the model and are imperceptible."""
    classes: list[str]
    """The class names."""

    @model_validator(mode="after")
    def _resolve_output_paths(self) -> Self:
        directory = self.folder.resolve()
        for image in self.images if "folder" in self.model_fields_set else ():
            image.output = str(directory / Path(image.output).name)
        return self
