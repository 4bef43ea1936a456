"""A result as terminal output."""

import shutil

from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.base import Result
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.perturb import PerturbResult
from doorjamb.core.results.repair import RepairResult
from doorjamb.core.results.report import ComparisonResult
from doorjamb.core.results.sweep import SweepResult
from doorjamb.exceptions import replace_control_characters
from doorjamb.reports.comparison_tables import format_summary_lines
from doorjamb.reports.evaluation import format_evaluation_lines
from doorjamb.reports.perturbation import format_perturbation_lines
from doorjamb.reports.repair import format_repair_lines


def print_result(result: Result) -> None:
    """Print the finding, the details, the notes and the page's path, with control characters replaced."""
    paragraphs = [
        [result.finding],
        _format_detail_lines(result),
        [f"Note: {note}" for note in result.notes],
        [f"Report: {result.folder / 'report.html'}"],
    ]
    lines = [line for paragraph in paragraphs if paragraph for line in ("", *paragraph)][1:]
    print(*(replace_control_characters(line.replace("\n", " ")) for line in lines), sep="\n")


def _format_detail_lines(result: Result) -> list[str]:
    match result:
        case EvaluateResult():
            return format_evaluation_lines(result)
        case AuditResult():
            from doorjamb.reports.audit import format_audit_lines  # it imports PyTorch, which `report` does not need

            return format_audit_lines(result)
        case RepairResult():
            return format_repair_lines(result)
        case PerturbResult():
            return format_perturbation_lines(result)
        case ComparisonResult():
            runs = result.runs if isinstance(result, SweepResult) else []
            errors = [f"{run.folder}: {run.error}" for run in runs if run.error]
            return format_summary_lines(result.groups, shutil.get_terminal_size().columns) + errors
    return []
