"""`report`: compare finished runs on one page."""

import hashlib
import os
from pathlib import Path

from doorjamb.commands.context import CommandContext, open_command
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.base import Result
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.perturb import PerturbResult
from doorjamb.core.results.repair import RepairResult
from doorjamb.core.results.report import ComparisonResult, ReportResult
from doorjamb.core.results.run import RunResult
from doorjamb.core.results.sweep import SweepResult
from doorjamb.exceptions import InputError
from doorjamb.reports.comparison import COMPARISON_OUTPUTS, PLOTS_DIRECTORY, Comparison
from doorjamb.reports.run_records import RunRecord, build_run_record
from doorjamb.storage.output_directory import RESULT_FILE, OutputDirectory, read_result
from doorjamb.utils.files import expand_user_path, read_json, write_atomically

RESULT_TYPES: dict[str, type[Result]] = {
    result_type.model_fields["verb"].default: result_type
    for result_type in (RunResult, EvaluateResult, AuditResult, RepairResult, PerturbResult, SweepResult, ReportResult)
}


def report(*directories: str | Path, out: str | Path | None = None, verbose: bool = True) -> ReportResult:
    """Compare finished runs. Runs that differ only in their seeds are averaged.

    Parameters
    ----------
    *directories
        Output directories of any command. A sweep contributes all its finished runs.
    out
        The output directory. By default `runs/report-<digest>`.
    verbose
        Whether to print status messages.

    Returns
    -------
    ReportResult
        The means and intervals of each group of seeds. Its `folder` has them as CSV, Markdown and LaTeX, and the plots.
    """
    if not directories:
        raise InputError("directories: name at least one output directory to compare.")
    with open_command(Recipe(), verbose=verbose, uses_torch=False) as context:
        results = [_read_any_result(expand_user_path(directory)) for directory in directories]
        records = {record.directory.resolve(): record for result in results for record in _load_records(result)}
        if not records:
            raise InputError("directories: they contain no finished run to compare.")
        digest = hashlib.sha256(b"\0".join(map(bytes, records))).hexdigest()
        sources = {"runs": digest if out is None else "any"}  # a named directory may hold any comparison
        output = context.open_output(ReportResult, out, COMPARISON_OUTPUTS, input_paths=records, sources=sources)

        result = ReportResult(notes=[note for result in results for note in _describe_failed_runs(result)])
        return save_comparison(context, output, result, list(records.values()))


def save_comparison[R: ComparisonResult](
    context: CommandContext, output: OutputDirectory[R], result: R, records: list[RunRecord]
) -> R:
    """Write the tables and plots of `records`, and save `result` with their groups."""
    comparison = Comparison(records)
    (output.path / PLOTS_DIRECTORY).mkdir(exist_ok=True)
    for name, content in comparison.render_files().items():
        write_atomically(output.path / name, content)
    fields = {"groups": comparison.groups, "auc": comparison.auc, "notes": result.notes + comparison.notes}
    return context.save_result(
        output, result.model_copy(update=fields), lambda saved: comparison.render_page(saved, output.path)
    )


def _read_any_result(directory: Path) -> Result:
    if not (directory / RESULT_FILE).is_file():
        raise InputError(f"{directory} has no {RESULT_FILE}. If it is an unfinished run, repeat its command.")
    if (command := str(read_json(directory / RESULT_FILE).get("verb"))) not in RESULT_TYPES:
        raise InputError(f"{directory} was written by {command!r:.40}, which has no metrics to compare.")
    return read_result(directory, RESULT_TYPES[command])


def _load_records(result: Result) -> list[RunRecord]:
    if isinstance(result, ReportResult):  # an earlier comparison, matched by a pattern such as runs/*
        return []
    if not isinstance(result, SweepResult):
        return [build_run_record(result, os.path.relpath(result.folder))]
    records = []
    for run in result.runs:
        if Path(run.folder).name != run.folder or run.folder in ("", ".."):
            raise InputError(f"{result.folder / RESULT_FILE} is damaged: it names a run outside its directory.")
        if run.status == "done":
            directory = result.folder / run.folder
            records.append(
                build_run_record(read_result(directory, RunResult), os.path.relpath(directory), run.settings)
            )
    return records


def _describe_failed_runs(result: Result) -> list[str]:
    failed_count = sum(run.status == "failed" for run in result.runs) if isinstance(result, SweepResult) else 0
    return [f"{failed_count:,} run(s) of {result.folder} failed, and are not in the table."] if failed_count else []
