"""A result in one sentence."""

from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.base import Result
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.perturb import PerturbResult
from doorjamb.core.results.repair import RepairResult
from doorjamb.core.results.report import ReportResult
from doorjamb.core.results.sweep import SweepResult
from doorjamb.reports.evaluation import summarize_evaluation
from doorjamb.reports.perturbation import summarize_perturbation
from doorjamb.reports.repair import summarize_repair


def summarize_result(result: Result) -> str:
    """Return the sentence that a command stores in `result.finding` before it renders the page."""
    match result:
        case EvaluateResult():
            return summarize_evaluation(result)
        case AuditResult():
            from doorjamb.reports.audit import summarize_audit  # it imports PyTorch, which `report` does not need

            return summarize_audit(result)
        case RepairResult():
            return summarize_repair(result)
        case PerturbResult():
            return summarize_perturbation(result)
        case SweepResult():
            return _summarize_sweep(result)
        case ReportResult():
            run_count = sum(len(group.folders) for group in result.groups)
            return f"{run_count} run(s), in {len(result.groups)} group(s) of seeds."
    raise TypeError(f"result has the unsupported type {type(result).__name__}")


def _summarize_sweep(result: SweepResult) -> str:
    failed_count = sum(run.status == "failed" for run in result.runs)
    sentence = f"{len(result.runs) - failed_count} of {len(result.runs)} runs are done"
    if reused_count := sum(run.reused for run in result.runs):
        sentence += f" ({reused_count} reused from an earlier call)"
    return sentence + (f"; {failed_count} failed. Repeat the command to retry them." if failed_count else ".")
