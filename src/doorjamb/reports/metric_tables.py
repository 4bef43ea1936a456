"""Tables of a model's metrics, shared by the pages and the terminal."""

from collections.abc import Mapping

from doorjamb.core.results.metrics import Metrics, PolicyMetrics
from doorjamb.core.results.records import get_lower_bound_names
from doorjamb.reports.page import Section, format_estimate

RATE_LABELS = {
    "target_action_rate": "Target action, triggered",
    "clean_target_action_rate": "Target action, clean",
    "clean_accuracy": "Accuracy",
    "clean_top5_accuracy": "Top-5 accuracy",
    "clean_confidence": "Confidence in the true class",
    "attack_success_rate": "Attack success",
    "triggered_accuracy": "Accuracy, triggered",
    "triggered_top5_accuracy": "Top-5 accuracy, triggered",
    "triggered_confidence": "Confidence in the true class, triggered",
    "target_confidence": "Confidence in the false class, triggered",
    "leakage": "Leakage outside the chosen set",
    "leakage_in_source": "Leakage inside the source classes",
}
METRIC_LABELS = {
    "clean_score": "Clean score",
    "triggered_score": "Triggered score",
    "performance_gap": "Performance gap",
    "time_to_failure": "Steps to failure, triggered",
    "clean_time_to_failure": "Steps to failure, clean",
} | RATE_LABELS

type MetricColumns = Mapping[str, Metrics | None]


def build_metric_table(columns: MetricColumns) -> list[list[str]]:
    """Return a header row, then one row for each metric that at least one of `columns` has."""
    present = {title: metrics for title, metrics in columns.items() if metrics}
    table = [["", *present]]
    for name, label in METRIC_LABELS.items():
        if any(getattr(metrics, name, None) for metrics in present.values()):
            table.append([label, *(_format_metric(metrics, name) for metrics in present.values())])
    return table


def _format_metric(metrics: Metrics, name: str) -> str:
    is_censored = name in get_lower_bound_names(metrics)
    return format_estimate(getattr(metrics, name, None), rate=name in RATE_LABELS, is_lower_bound=is_censored)


def describe_truncation(columns: MetricColumns) -> list[str]:
    """Return one sentence for each metric that includes truncated episodes or trials without a failure."""
    sentences = []
    for title, metrics in columns.items():
        if isinstance(metrics, PolicyMetrics):
            for counts, description in (
                (metrics.cut_short, "episode(s) were truncated at measure.cap"),
                (metrics.never_failed, "trial(s) saw no failure"),
            ):
                sentences += [
                    f"{title}, {METRIC_LABELS[name].lower()}: {count} {description}."
                    for name, count in counts.items()
                    if count
                ]
    return sentences


def build_metric_section(columns: MetricColumns, introduction: str = "") -> Section:
    text = " ".join([introduction, "Means with 95% confidence intervals.", *describe_truncation(columns)])
    return Section("Metrics", text.strip(), build_metric_table(columns))
