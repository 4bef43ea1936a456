"""The result of `report`."""

from typing import Any

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.base import Result, ResultModel
from doorjamb.core.results.records import build_record


class RunGroup(ResultModel):
    settings: dict[str, Any]
    """The keys in which the groups differ, with this group's values."""
    folders: list[str]
    """The directories of its runs, which differ only in their seeds."""
    figures: dict[str, Estimate | None]
    """Means with intervals across the seeds; for a single run, its own. Null if no run's value is known."""
    seed_values: dict[str, list[float]] = {}
    """For each metric, the known value of each seed. Copies of a run count once."""
    lower_bounds: list[str] = []
    """The metrics that are only lower bounds, because a trial saw no failure."""
    verdicts: dict[str, int] = {}
    """The number of audits with each verdict. Inconclusive audits are not part of `audit.found` or `audit.score`."""


class ComparisonResult(Result):
    groups: list[RunGroup] = []
    """The rows of the table."""
    auc: dict[str, float] = {}
    """For each audit method with conclusive audits of both clean and poisoned runs, the area under its ROC curve."""

    def to_records(self) -> list[dict[str, Any]]:
        """Return a dict for each group and metric, with its settings and figure, mean, low, high, n, lower_bound."""
        return [
            group.settings | build_record(name, estimate, name in group.lower_bounds)
            for group in self.groups
            for name, estimate in group.figures.items()
        ]


class ReportResult(ComparisonResult):
    verb: str = "report"
