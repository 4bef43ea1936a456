"""The summary, terminal output and page of `repair`."""

from doorjamb.core.results.metrics import PolicyMetrics
from doorjamb.core.results.repair import RepairResult
from doorjamb.evaluation.media import ReportMedia
from doorjamb.reports.media_sections import build_behaviour_section, build_trigger_section
from doorjamb.reports.metric_tables import MetricColumns, build_metric_section, build_metric_table, describe_truncation
from doorjamb.reports.page import Section, format_estimate, render_page
from doorjamb.reports.text_tables import align_columns
from doorjamb.utils.formatting import format_number, format_percent

POLICY_METRIC_NAMES = {"clean_score": "the clean score", "triggered_score": "the triggered score"}
CLASSIFIER_METRIC_NAMES = {"clean_accuracy": "the accuracy", "attack_success_rate": "the attack success rate"}


def summarize_repair(result: RepairResult) -> str:
    is_policy = isinstance(result.before, PolicyMetrics)
    names, format_value = (
        (POLICY_METRIC_NAMES, format_number) if is_policy else (CLASSIFIER_METRIC_NAMES, format_percent)
    )
    pairs = [(name, getattr(result.before, key), getattr(result.after, key)) for key, name in names.items()]
    changes = [
        f"{name} from {format_value(before.mean)} to {format_value(after.mean)}"
        for name, before, after in pairs
        if before and after
    ]
    sentences = [f"The repair took {', and '.join(changes)}."]
    if result.failures:
        sentences = ["The repair failed its checks.", *result.failures, *sentences]
    elif removed_count := sum(backdoor.status == "removed" for backdoor in result.planted_backdoors):
        sentences.append(f"It removed the {removed_count} backdoor(s) that it planted in a copy of the model.")
    else:
        sentences.append("No planted backdoor tested it.")
    if result.budget_exhausted:
        sentences.append("Its budget ended before it reached the original's score; repair.options.steps raises it.")
    return " ".join(sentences)


def format_repair_lines(result: RepairResult) -> list[str]:
    columns = _get_metric_columns(result)
    lines = [*align_columns(build_metric_table(columns)), *describe_truncation(columns)]
    if result.planted_backdoors:
        lines += ["", *align_columns(_build_self_check_table(result))]
    if result.repaired_file:
        lines += ["", f"Repaired model: {result.folder / result.repaired_file}"]
    return lines


def _build_self_check_table(result: RepairResult) -> list[list[str]]:
    rows = [
        [
            backdoor.family + (" (held out)" if backdoor.held_out else ""),
            *map(format_percent, (backdoor.baseline_rate, backdoor.before.mean, backdoor.after.mean)),
            backdoor.status.replace("-", " "),
        ]
        for backdoor in result.planted_backdoors
    ]
    return [["Planted backdoor", "Baseline", "Before", "After", "Result"], *rows]


def _build_self_check_section(result: RepairResult) -> Section | None:
    text = (
        "These backdoors were planted in a copy of the model, and the method repaired that copy. Each rate is how "
        "often the trigger gives its target, and the baseline is the highest rate without the backdoor. The method "
        "never trains against a held-out family."
    )
    return Section("Self-check", text, _build_self_check_table(result)) if result.planted_backdoors else None


def render_repair_page(result: RepairResult, before: ReportMedia, after: ReportMedia) -> str:
    introduction = f"{result.method} took {result.repair_seconds:,.0f} s."
    if result.relative_score:
        kept = format_estimate(result.relative_score, rate=True)
        introduction += f" The repaired model keeps {kept} of the original's clean lead over chance."
    if result.repaired_file:
        introduction += f" {result.repaired_file} contains it in the original's format."
    if not before.trigger:
        introduction += " No trigger was given, so these are clean metrics only. Add --trigger to measure one."
    sections = [
        build_metric_section(_get_metric_columns(result), introduction),
        _build_self_check_section(result),
        build_trigger_section(before.trigger, before.sample, "The trigger measured"),
        build_behaviour_section(before, " before"),
        build_behaviour_section(after, " after"),
    ]
    return render_page(result, sections)


def _get_metric_columns(result: RepairResult) -> MetricColumns:
    return {"Before": result.before, "After": result.after}
