"""Pooling of runs that differ only in their seeds."""

from collections import Counter
from dataclasses import dataclass, field
from itertools import count
from statistics import fmean
from typing import Any

from doorjamb.core.confidence_intervals import Estimate, estimate_mean, estimate_unimodal_mean
from doorjamb.core.results.report import RunGroup
from doorjamb.reports.metric_tables import RATE_LABELS
from doorjamb.reports.run_records import Range, RunRecord, format_setting

RATE_NAMES = {*RATE_LABELS, "found", "fooled", "fooled_imperceptibly", "precision", "recall"}
# These vary little between seeds. An attack can succeed with one seed and fail with the next.
UNIMODAL_RATE_NAMES = {"clean_accuracy", "clean_top5_accuracy", "clean_confidence"}
PERFORMANCE_NAMES = {"clean_score", "triggered_score", "random_score", "clean", "damaged"}


@dataclass
class SeedGroup:
    """Runs that differ only in their seeds."""

    repeat: int  # above 1 if an earlier group has the same settings and a different result for one of the seeds
    records: list[RunRecord] = field(default_factory=list)  # including copies of one run
    runs_by_seed: dict[str, RunRecord] = field(default_factory=dict)

    @property
    def runs(self) -> list[RunRecord]:
        return list(self.runs_by_seed.values())

    @property
    def settings(self) -> dict[str, Any]:
        return self.records[0].settings | {"repeat": self.repeat}


def group_by_seed(records: list[RunRecord]) -> list[SeedGroup]:
    """Put every record in exactly one group. No group has two different results for one seed."""
    groups: dict[tuple[str, int], SeedGroup] = {}
    for record in records:
        for repeat in count(1):
            group = groups.setdefault((record.pooling_key, repeat), SeedGroup(repeat))
            run = group.runs_by_seed.setdefault(format_setting(record.seed), record)
            if (run.model_sha256, run.estimates) == (record.model_sha256, record.estimates):
                group.records.append(record)
                break
    return list(groups.values())


def select_distinguishing_keys(groups: list[SeedGroup]) -> list[str]:
    """Return the keys that sweeps varied, and each further key that distinguishes more groups."""
    settings = [group.settings for group in groups]
    keys = list(dict.fromkeys(key for group in groups for key in group.records[0].swept_keys))

    def count_distinct(selected_keys: list[str]) -> int:
        return len({tuple(format_setting(values.get(key)) for key in selected_keys) for values in settings})

    distinct_count = count_distinct(keys)
    for key in dict.fromkeys(key for values in settings for key in ("verb", *values)):
        if distinct_count < len(groups) and (new_count := count_distinct([*keys, key])) > distinct_count:
            keys, distinct_count = [*keys, key], new_count
    return keys


def summarize_group(group: SeedGroup, keys: list[str]) -> RunGroup:
    runs, settings = group.runs, group.settings
    names = dict.fromkeys(name for run in runs for name in run.estimates)
    estimates = {name: [estimate for run in runs if (estimate := run.estimates.get(name))] for name in names}
    minima, maxima = zip(*(run.performance_range for run in runs), strict=True)
    performance_range = None if None in minima else min(minima), None if None in maxima else max(maxima)
    return RunGroup(
        settings={key: settings.get(key) for key in keys},
        folders=[record.name for record in group.records],
        figures=runs[0].estimates
        if len(runs) == 1
        else {name: _estimate_across_seeds(name, estimates[name], performance_range) for name in names},
        seed_values={name: [estimate.mean for estimate in estimates[name]] for name in names},
        lower_bounds=sorted({name for run in runs for name in run.lower_bounds}),
        verdicts=dict(Counter(run.audit.verdict for run in runs if run.audit)),
    )


def is_rate(dotted_name: str) -> bool:
    return dotted_name.rpartition(".")[2] in RATE_NAMES


def _estimate_across_seeds(dotted_name: str, estimates: list[Estimate], performance_range: Range) -> Estimate | None:
    name, means = dotted_name.rpartition(".")[2], [estimate.mean for estimate in estimates]
    if name not in UNIMODAL_RATE_NAMES:
        return estimate_mean(means, *_get_metric_range(name, performance_range))
    if (pooled := estimate_unimodal_mean(means, 0, 1)) and pooled.low is not None and pooled.high is not None:
        # The seeds share one test set, so its sampling error remains even if they agree exactly.
        pooled.low = min(pooled.low, fmean(estimate.low or 0 for estimate in estimates))
        pooled.high = max(pooled.high, fmean(estimate.high or 1 for estimate in estimates))
    return pooled


def _get_metric_range(name: str, performance_range: Range) -> Range:
    minimum, maximum = performance_range
    if name in RATE_NAMES:
        return 0, 1
    if name in PERFORMANCE_NAMES:
        return performance_range
    if name.endswith("_gap") and minimum is not None and maximum is not None:
        return minimum - maximum, maximum - minimum
    return 0 if name.endswith("time_to_failure") else None, None
