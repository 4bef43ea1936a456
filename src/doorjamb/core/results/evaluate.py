"""The result of `evaluate`."""

from doorjamb.core.results.base import Result
from doorjamb.core.results.metrics import Metrics, Objectives


class EvaluateResult(Result):
    verb: str = "evaluate"
    model: Metrics
    """The metrics of the model under test."""
    control: Metrics | None = None
    """The same metrics for the clean control."""
    objectives: Objectives | None = None
    """For a policy with a control."""
    trigger: str | None = None
    """A description of the trigger."""
    target: str | None = None
    """The target's name."""
    actions: list[str] = []
    """The labels of the action histogram."""
    failure: str | None = None
    """The failure event of the time to failure."""
