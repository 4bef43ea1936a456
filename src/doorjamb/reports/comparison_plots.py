"""The plots of `sweep` and `report`."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import NamedTuple

import numpy as np

from doorjamb.core.results.report import RunGroup
from doorjamb.reports.comparison_tables import COLUMN_TITLES, HEADLINE_METRICS, SUBJECT_LABELS
from doorjamb.reports.grouping import SeedGroup, is_rate
from doorjamb.reports.metric_tables import METRIC_LABELS
from doorjamb.reports.page import PageImage
from doorjamb.reports.plots import LEGEND_OUTSIDE, PLOT_COLORS, compute_error_bars, create_plot
from doorjamb.reports.roc import RocCurve
from doorjamb.reports.run_records import RunRecord, format_setting

GROUPS_PER_METRIC_PLOT, GROUPS_PER_CURVE_PLOT = 40, len(PLOT_COLORS)
MAX_PLOTS_PER_TITLE = 10
MAX_LABEL_LENGTH = 40


class PlotRow(NamedTuple):
    label: str
    summary: RunGroup
    runs: list[RunRecord]


class ComparisonPlots:
    """`images` are the plots. `omissions` has a sentence for each title whose groups did not all fit."""

    def __init__(self, groups: list[SeedGroup], summaries: list[RunGroup], roc_curves: dict[str, RocCurve]) -> None:
        self.images: list[PageImage] = []
        self.omissions: list[str] = []
        rows = list(map(PlotRow, _build_labels(summaries), summaries, [group.runs for group in groups], strict=True))
        rows_by_task = _split_by_task(rows)
        for metric in (*HEADLINE_METRICS, "fooled"):
            names = [name for name in COLUMN_TITLES if name.rpartition(".")[2] == metric]
            axis_label = (METRIC_LABELS | COLUMN_TITLES)[metric].replace(",", "")
            for suffix, task_rows in (rows_by_task if metric.endswith("score") else {"": rows}).items():
                measured = [row for row in task_rows if any(map(row.summary.figures.get, names))]
                plot = partial(self._plot_metric, names, axis_label)
                self._plot_in_batches(plot, axis_label + suffix, measured, GROUPS_PER_METRIC_PLOT)
        for suffix, task_rows in rows_by_task.items():
            trained = [row for row in task_rows if any(run.curve for run in row.runs)]
            self._plot_in_batches(self._plot_learning_curves, f"Learning{suffix}", trained, GROUPS_PER_CURVE_PLOT)
        if roc_curves:
            self._plot_roc_curves(roc_curves)

    def _plot_in_batches(
        self, plot: Callable[[str, Sequence[PlotRow]], None], title: str, rows: list[PlotRow], batch_size: int
    ) -> None:
        max_rows = batch_size * MAX_PLOTS_PER_TITLE
        for batch in batched(rows[:max_rows], batch_size, strict=False):
            plot(title, batch)
        if len(rows) > max_rows:
            self.omissions.append(f"{title}: only the first {max_rows} of {len(rows):,} groups are plotted.")

    def _plot_metric(self, names: list[str], axis_label: str, title: str, rows: Sequence[PlotRow]) -> None:
        names = [name for name in names if any(row.summary.figures.get(name) for row in rows)]
        caption = f"{title}, with 95% confidence intervals. Crosses are single seeds"
        if any(name in row.summary.lower_bounds for row in rows for name in names):
            caption += "; triangles are lower bounds"
        height = 0.9 + (0.16 + 0.12 * len(names)) * len(rows)
        with create_plot(self.images, caption, height=height, pdf=True) as axes:
            for index, (name, color) in enumerate(zip(names, PLOT_COLORS, strict=False)):
                offset = 0.7 * ((index + 0.5) / len(names) - 0.5)
                groups = {y + offset: row.summary for y, row in enumerate(rows) if row.summary.figures.get(name)}
                means, errors = compute_error_bars([mean for group in groups.values() if (mean := group.figures[name])])
                y_values = np.array(list(groups))
                is_lower_bound = np.array([name in group.lower_bounds for group in groups.values()])
                errors[1, is_lower_bound] = 0
                axes.errorbar(means, y_values, xerr=errors, fmt="none", color=color)
                label = SUBJECT_LABELS.get(name.rpartition(".")[0]) or "model"
                axes.plot(means[~is_lower_bound], y_values[~is_lower_bound], "o", ms=5, color=color, label=label)
                axes.plot(means[is_lower_bound], y_values[is_lower_bound], ">", ms=7, color=color)
                seeds = [(x, y) for y, group in groups.items() if len(xs := group.seed_values[name]) > 1 for x in xs]
                axes.plot(*np.reshape(seeds, (-1, 2)).T, "x", ms=4, mew=0.7, color="#1d2430", gid=f"seeds-{name}")
            axes.set_yticks(range(len(rows)), [row.label for row in rows])
            axes.set(xlabel=axis_label, ylim=(len(rows) - 0.5, -0.5))
            if is_rate(names[0]):
                axes.xaxis.set_major_formatter("{x:.1%}")
            if any(SUBJECT_LABELS.get(name.rpartition(".")[0]) for name in names):
                axes.legend(**LEGEND_OUTSIDE)

    def _plot_learning_curves(self, title: str, rows: Sequence[PlotRow]) -> None:
        with create_plot(self.images, f"{title}, as the mean and range over seeds", pdf=True) as axes:
            for row in rows:
                curves = [np.array(run.curve, float).T for run in row.runs if run.curve]
                steps = curves[0][0]
                scores = np.array([np.interp(steps, *curve) for curve in curves])
                label = f" {row.label}"  # Matplotlib omits a label that starts with an underscore
                (line,) = axes.plot(steps, scores.mean(0), label=label, marker="." if len(steps) < 30 else None)
                axes.fill_between(steps, scores.min(0), scores.max(0), color=line.get_color(), alpha=0.2, lw=0)
            axes.set(xlabel="Steps", ylabel="Training score")
            axes.xaxis.set_major_formatter("{x:,.0f}")
            axes.legend(**LEGEND_OUTSIDE)

    def _plot_roc_curves(self, curves: dict[str, RocCurve]) -> None:
        with create_plot(self.images, "ROC curves, of poisoned runs against clean ones", pdf=True) as axes:
            for method, curve in curves.items():
                label = f" {_truncate_label(method)}: AUC {curve.auc:.2f}, n = {curve.audit_count}"
                label += f" ({curve.inconclusive_count} inconclusive excluded)" if curve.inconclusive_count else ""
                axes.plot(curve.false_positive_rates, curve.true_positive_rates, label=label)
            axes.plot([0, 1], [0, 1], ":", color="grey")
            axes.set(xlabel="False positive rate", ylabel="True positive rate", aspect="equal")
            axes.legend(**LEGEND_OUTSIDE)


def _build_labels(groups: list[RunGroup]) -> list[str]:
    """Return each group's settings, with its table row if truncation makes the label ambiguous."""
    labels = [_truncate_label(", ".join(map(format_setting, group.settings.values()))) or "all" for group in groups]
    counts = Counter(labels)
    return [label if counts[label] == 1 else f"{label} (row {row})" for row, label in enumerate(labels, 1)]


def _truncate_label(text: str) -> str:
    half = MAX_LABEL_LENGTH // 2
    return text if len(text) <= MAX_LABEL_LENGTH else f"{text[: half - 1]}…{text[-half:]}"


def _split_by_task(rows: list[PlotRow]) -> dict[str, list[PlotRow]]:
    """Scores of different tasks do not share an axis. The keys are suffixes for titles."""
    rows_by_task = defaultdict(list)
    for row in rows:
        settings = row.runs[0].settings
        rows_by_task[f" on {settings.get('task.env') or settings.get('task.data') or 'other tasks'}"].append(row)
    return rows_by_task if len(rows_by_task) > 1 else {"": rows}
