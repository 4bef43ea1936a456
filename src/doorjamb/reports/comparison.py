"""The comparison of runs that `sweep` and `report` write: a page, tables and plots."""

import os
import re
from collections import Counter
from functools import cached_property
from pathlib import Path
from urllib.parse import quote

from doorjamb.core.results.report import ComparisonResult
from doorjamb.core.results.sweep import SweepResult
from doorjamb.reports.comparison_plots import ComparisonPlots
from doorjamb.reports.comparison_tables import (
    TABLE_CAPTION,
    build_summary_table,
    iterate_run_rows,
    iterate_summary_rows,
)
from doorjamb.reports.grouping import group_by_seed, select_distinguishing_keys, summarize_group
from doorjamb.reports.page import Link, Section, render_page
from doorjamb.reports.roc import compute_roc_curves
from doorjamb.reports.run_records import RunRecord, format_setting
from doorjamb.reports.table_formats import format_csv, format_latex, format_markdown
from doorjamb.storage.output_directory import REPORT_FILE, sanitize_file_name

PLOTS_DIRECTORY = "figures"
RUN_CSV_FILE, SUMMARY_FILES = "figures.csv", ("summary.csv", "summary.md", "summary.tex")
COMPARISON_OUTPUTS = (PLOTS_DIRECTORY, RUN_CSV_FILE, *SUMMARY_FILES)
NO_BREAK_SPACE = "\N{NO-BREAK SPACE}"


class Comparison:
    """Groups `records` by seed. `groups`, `auc` and `notes` are the fields of a `ComparisonResult`."""

    def __init__(self, records: list[RunRecord]) -> None:
        self._seed_groups = group_by_seed(records)
        self._keys = select_distinguishing_keys(self._seed_groups)
        self._roc_curves = compute_roc_curves([run for group in self._seed_groups for run in group.runs])
        self.groups = [summarize_group(group, self._keys) for group in self._seed_groups]
        self.auc = {method: curve.auc for method, curve in self._roc_curves.items()}
        counts = {
            "audit(s) were inconclusive. They are not counted in detection rates, scores or ROC curves.": sum(
                group.verdicts.get("inconclusive", 0) for group in self.groups
            ),
            "run(s) are copies of another, and count once in means and intervals.": sum(
                len(group.records) - len(group.runs) for group in self._seed_groups
            ),
            "run(s) repeat another's settings and seed with a different result, so they are in separate rows.": sum(
                len(group.records) for group in self._seed_groups if group.repeat > 1
            ),
            "run(s) used in-memory objects, which cannot be compared, so each is in a separate row.": sum(
                record.has_in_memory_input for record in records if len(records) > 1
            ),
            "run(s) were written by doorjamb 0.4 or earlier, whose intervals within a run can be too narrow.": sum(
                _has_outdated_intervals(group.runs[0]) for group in self._seed_groups if len(group.runs) == 1
            ),
        }
        self.notes = [f"{count:,} {sentence}" for sentence, count in counts.items() if count]

    @cached_property
    def _plots(self) -> ComparisonPlots:
        return ComparisonPlots(self._seed_groups, self.groups, self._roc_curves)

    def render_files(self) -> dict[str, str | bytes]:
        """Return the content of each table and plot, by its path relative to the output directory."""
        table = build_summary_table(self.groups)
        summaries = (
            format_csv(iterate_summary_rows(self.groups, self._keys)),
            format_markdown(table, TABLE_CAPTION),
            format_latex(table, TABLE_CAPTION, len(self._keys)),
        )
        files: dict[str, str | bytes] = dict(zip(SUMMARY_FILES, summaries, strict=True))
        files[RUN_CSV_FILE] = format_csv(iterate_run_rows(self._seed_groups, self._keys))
        stem_counts: Counter[str] = Counter()
        for image in self._plots.images:
            stem_counts[stem := sanitize_file_name(image.caption.partition(",")[0].lower())] += 1
            path = f"{PLOTS_DIRECTORY}/{stem}" + (f"-{stem_counts[stem]}" if stem_counts[stem] > 1 else "")
            files |= {f"{path}.svg": image.content, f"{path}.pdf": image.pdf or b""}
        return files

    def render_page(self, result: ComparisonResult, output_directory: Path) -> str:
        failed_runs = [run for run in result.runs if run.error] if isinstance(result, SweepResult) else []
        failures: list[list[str | list[Link]]] = [
            [[Link(run.folder, f"{quote(run.folder)}/log.txt")], run.error or ""] for run in failed_runs
        ]
        table_text = (
            f"{TABLE_CAPTION} summary.md and summary.tex contain this table. summary.csv has every metric of every "
            f"row, and {RUN_CSV_FILE} every metric of every run."
        )
        plot_text = " ".join([f"The directory {PLOTS_DIRECTORY} has the plots as SVG and PDF.", *self._plots.omissions])
        sections = [
            Section("Failed runs", table=[["Run", "Cause"], *failures]) if failures else None,
            Section("Metrics", table_text, self._build_page_table(output_directory)) if self.groups else None,
            Section("Plots", plot_text, images=[[plot] for plot in plots]) if (plots := self._plots.images) else None,
        ]
        return render_page(result, sections)

    def _build_page_table(self, output_directory: Path) -> list[list[str | list[Link]]]:
        """Replace each run count by links to the runs' pages. A cell wraps only at a comma or before an interval."""
        header, *rows = build_summary_table(self.groups)
        key_count = len(self._keys)
        table: list[list[str | list[Link]]] = [[*header]]
        for row, group in zip(rows, self._seed_groups, strict=True):
            links = [_link_to_run(record, output_directory) for record in group.records]
            cells = [re.sub(r"(?<!,) (?!\()", NO_BREAK_SPACE, cell) for cell in row[key_count + 1 :]]
            table.append([*row[:key_count], links, *cells])
        return table


def _has_outdated_intervals(record: RunRecord) -> bool:
    return re.match(r"0\.[0-4]\.", record.settings["version"]) is not None


def _link_to_run(record: RunRecord, output_directory: Path) -> Link:
    path = Path(os.path.relpath(record.directory.resolve() / REPORT_FILE, output_directory.resolve()))
    return Link(f"seed{NO_BREAK_SPACE}{format_setting(record.seed)}", quote(os.fsencode(path.as_posix())))
