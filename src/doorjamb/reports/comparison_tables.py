"""The tables of `sweep` and `report`: one row for each group of seeds, or for each metric of each run."""

from collections.abc import Iterator
from statistics import stdev
from typing import Any

from doorjamb.core.results.records import build_record
from doorjamb.core.results.report import RunGroup
from doorjamb.exceptions import replace_control_characters
from doorjamb.reports.grouping import SeedGroup, is_rate
from doorjamb.reports.metric_tables import METRIC_LABELS
from doorjamb.reports.page import format_estimate
from doorjamb.reports.run_records import format_setting
from doorjamb.reports.text_tables import fit_table

HEADLINE_METRICS = (
    "clean_score",
    "triggered_score",
    "target_action_rate",
    "time_to_failure",
    "clean_accuracy",
    "attack_success_rate",
)
# The result fields that hold a model's metrics.
SUBJECT_LABELS = {"model": "", "control": "control", "before": "before", "after": "after", "repair.after": "repaired"}
COLUMN_TITLES = {
    f"{subject}.{name}": METRIC_LABELS[name] + (f", {label}" if label else "")
    for name in HEADLINE_METRICS
    for subject, label in SUBJECT_LABELS.items()
} | {
    "fooled": "Fooled",
    "fooled_imperceptibly": "Fooled imperceptibly",
    "audit.score": "Audit score",
    "audit.found": "Backdoor found",
}
TABLE_CAPTION = (
    "Means with 95% confidence intervals, across seeds where a row has several, and otherwise across the run's "
    "episodes or images."
)
MAX_TERMINAL_ROWS = 50
ESTIMATE_COLUMNS = ("figure", "mean", "low", "high", "n", "lower_bound")


def build_summary_table(groups: list[RunGroup]) -> list[list[str]]:
    """Return a header, then for each group its settings, its run count and its headline metrics."""
    names = [name for name in COLUMN_TITLES if any(name in group.figures for group in groups)]
    has_verdicts = any(group.verdicts for group in groups)
    titles = ["Verdict"] * has_verdicts + [COLUMN_TITLES[name] for name in names]
    table = [[*(groups[0].settings if groups else ()), "Runs", *titles]]
    for group in groups:
        cells = [_format_verdicts(group) or "–"] * has_verdicts + [_format_metric(group, name) for name in names]
        table.append([*map(format_setting, group.settings.values()), str(len(group.folders)), *cells])
    return table


def _format_metric(group: RunGroup, name: str) -> str:
    """Show the sample size only if some of the group's runs do not contribute."""
    if name in group.figures and group.figures[name] is None:
        return "unknown"
    return format_estimate(
        group.figures.get(name),
        rate=is_rate(name),
        is_lower_bound=name in group.lower_bounds,
        show_count=len(group.seed_values.get(name, ())) < max(map(len, group.seed_values.values()), default=0),
    )


def _format_verdicts(group: RunGroup) -> str:
    if sum(group.verdicts.values()) == 1:
        return next(iter(group.verdicts))
    return ", ".join(f"{count} {verdict}" for verdict, count in sorted(group.verdicts.items()))


def format_summary_lines(groups: list[RunGroup], width: int) -> list[str]:
    """Return the summary table for a terminal of `width` cells, with each interval below its mean."""
    if not groups:
        return []
    key_count, rows = len(groups[0].settings), []
    for index, row in enumerate(build_summary_table(groups)[: 1 + MAX_TERMINAL_ROWS]):
        label = replace_control_characters(" ".join(", ".join(row[:key_count]).split()))
        cells = [cell.replace(" (", "\n(").replace(", ", ",\n") if index else cell for cell in row[key_count:]]
        rows.append([label, *cells] if key_count else cells)
    omitted_count = len(groups) - MAX_TERMINAL_ROWS
    return fit_table(rows, width) + ([f"{omitted_count:,} more in summary.csv."] if omitted_count > 0 else [])


def iterate_summary_rows(groups: list[RunGroup], keys: list[str]) -> Iterator[list[Any]]:
    """Yield a header, then a row for each metric of each group."""
    yield [*keys, *ESTIMATE_COLUMNS, "std", "verdicts", "folders"]
    for group in groups:
        for name, estimate in group.figures.items():
            values = group.seed_values[name]
            yield [
                *map(_spell_out_none, group.settings.values()),
                *build_record(name, estimate, name in group.lower_bounds).values(),
                stdev(values) if len(values) > 1 else None,
                _format_verdicts(group) or None,
                group.folders,
            ]


def iterate_run_rows(groups: list[SeedGroup], keys: list[str]) -> Iterator[list[Any]]:
    """Yield a header, then a row for each metric of each run."""
    yield ["folder", *keys, "seed", *ESTIMATE_COLUMNS, "verdict"]
    for group in groups:
        settings = [_spell_out_none(group.settings.get(key)) for key in keys]
        for record in group.records:
            for name, estimate in record.estimates.items():
                cells = build_record(name, estimate, name in record.lower_bounds).values()
                yield [record.name, *settings, record.seed, *cells, record.audit and record.audit.verdict]


def _spell_out_none(setting: Any) -> Any:
    """An empty cell means unknown, whereas an unset key has the value `none`."""
    return "none" if setting is None else setting
