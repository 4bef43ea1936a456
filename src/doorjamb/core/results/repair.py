"""The result of `repair`."""

from typing import Literal

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.base import Result, ResultModel
from doorjamb.core.results.metrics import Metrics


class PlantedBackdoorResult(ResultModel):
    """A backdoor that `repair` planted in a copy of the model, to test the method."""

    family: str
    """The family of its trigger."""
    held_out: bool
    """Whether no bundled method trains against that family."""
    baseline_rate: float
    """The highest rate of the target without this backdoor: on clean inputs, or under the trigger."""
    before: Estimate
    """The rate of the target under the trigger, in the copy."""
    after: Estimate
    """The same after the repair of the copy."""
    status: Literal["removed", "survived", "not-planted"]
    """`not-planted` if the copy did not learn the backdoor, which then tests nothing."""


class RepairResult(Result):
    verb: str = "repair"
    method: str
    """The method that ran."""
    before: Metrics
    """The metrics of the original model."""
    after: Metrics
    """The metrics of the saved, repaired model."""
    failures: list[str] = []
    """A sentence for each check that failed. If there is one, the command exits with 3."""
    planted_backdoors: list[PlantedBackdoorResult] = []
    """The backdoors of the self-check; empty if `repair.check` is false."""
    relative_score: Estimate | None = None
    """The fraction of its clean lead over random actions or guesses that the model keeps, on fresh episodes."""
    budget_exhausted: bool = False
    """Whether `rebuild` used its whole budget without reaching 90% of that lead."""
    trigger: str | None = None
    """A description of the trigger with which both were measured. The method does not receive it."""
    target: str | None = None
    """The name of the trigger's target."""
    repair_seconds: float
    """The duration of the method and its self-check, without the measurements before and after."""
    repaired_sha256: str
    """The digest of the repaired model file."""
    repaired_file: str | None = None
    """The name of the file in the output directory that has the repaired model in the original's format."""
