"""The result of `sweep`."""

from typing import Any, Literal

from doorjamb.core.results.base import ResultModel
from doorjamb.core.results.report import ComparisonResult


class SweepRun(ResultModel):
    settings: dict[str, Any]
    """The keys that the sweep varies, with this run's values."""
    folder: str
    """The run's directory, relative to the sweep's."""
    status: Literal["done", "failed"]
    """`done` or `failed`."""
    reused: bool = False
    """Whether an earlier call had finished the run."""
    finding: str = ""
    """The run's one-sentence summary."""
    error: str | None = None
    """The cause of the failure."""


class SweepResult(ComparisonResult):
    verb: str = "sweep"
    runs: list[SweepRun]
    """One for each point of the grid."""
