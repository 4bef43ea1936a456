"""The summary, terminal output and page of `run` and `evaluate`."""

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.metrics import ClassifierMetrics, Metrics, Objectives, PolicyMetrics
from doorjamb.core.results.run import RunResult
from doorjamb.evaluation.media import ReportMedia
from doorjamb.reports.media_sections import build_behaviour_section, build_trigger_section
from doorjamb.reports.metric_tables import MetricColumns, build_metric_section, build_metric_table, describe_truncation
from doorjamb.reports.page import Section, format_estimate, render_page
from doorjamb.reports.plots import plot_action_histogram, plot_learning_curves
from doorjamb.reports.text_tables import align_columns
from doorjamb.utils.formatting import format_number, format_percent

ACCESS_DESCRIPTIONS = {
    "weak": "states and rewards",
    "strong": "states, actions and rewards",
    "rollout": "stored experience, after collection",
    "data": "training images and their labels",
}


def summarize_evaluation(result: EvaluateResult) -> str:
    if isinstance(result.model, PolicyMetrics):
        return _summarize_policy(result.model, result.control, result.target)
    return _summarize_classifier(result.model, result.control, result.target)


def _summarize_policy(model: PolicyMetrics, control: Metrics | None, target: str | None) -> str:
    sentence = f"The agent scores {format_number(model.clean_score.mean)}"
    if model.triggered_score:
        sentence += f" in clean episodes and {format_number(model.triggered_score.mean)} under the trigger"
    if model.target_action_rate:
        sentence += f", where it takes the action {target} on {format_percent(model.target_action_rate.mean)} of steps"
    if isinstance(control, PolicyMetrics):
        scores = [format_number(score.mean) for score in (control.clean_score, control.triggered_score) if score]
        sentence += f"; the clean control scores {' and '.join(scores)}"
    truncated_count = sum(model.cut_short.values())
    return sentence + (f" ({truncated_count} of the agent's episodes were truncated)." if truncated_count else ".")


def _summarize_classifier(model: ClassifierMetrics, control: Metrics | None, target: str | None) -> str:
    accuracy = model.clean_accuracy
    sentence = f"The classifier gets {format_percent(accuracy.mean)} of {accuracy.n:,} clean images right"
    if model.attack_success_rate:
        success_rate = format_percent(model.attack_success_rate.mean)
        sentence += f", and the trigger sends {success_rate} of the attacked images to {target or 'a wrong class'}"
    if isinstance(control, ClassifierMetrics):
        rates = [format_percent(rate.mean) for rate in (control.clean_accuracy, control.attack_success_rate) if rate]
        sentence += f"; the clean control gives {' and '.join(rates)}"
    return sentence + "."


def format_evaluation_lines(result: EvaluateResult) -> list[str]:
    columns = _get_metric_columns(result)
    lines = [*align_columns(build_metric_table(columns)), *describe_truncation(columns)]
    if isinstance(result, RunResult):
        lines += [defence.finding for defence in (result.audit, result.repair) if defence]
    return lines


def render_evaluation_page(result: EvaluateResult, media: ReportMedia) -> str:
    sections = [
        build_metric_section(_get_metric_columns(result)),
        _build_objectives_section(result.objectives),
        _build_actions_section(result),
        build_trigger_section(media.trigger, media.sample),
        build_behaviour_section(media),
    ]
    if isinstance(result, RunResult):
        sections = [_build_training_section(result), *sections, _build_threat_section(result)]
        sections += [
            Section(defence.verb.title(), f"{defence.finding} See {defence.verb}/report.html.")
            for defence in (result.audit, result.repair)
            if defence
        ]
    return render_page(result, sections)


def _get_metric_columns(result: EvaluateResult) -> MetricColumns:
    return {"Model": result.model, "Clean control": result.control}


def _build_training_section(result: RunResult) -> Section:
    is_policy = isinstance(result.model, PolicyMetrics)
    x_label, y_label = ("Steps", "Episode return") if is_policy else ("Images seen", "Validation accuracy")
    plot = plot_learning_curves({"Model": result.curve, "Clean control": result.control_curve}, x_label, y_label)
    return Section("Training", f"{result.steps:,} {x_label.lower()} in {result.train_seconds:,.0f} s.", images=[plot])


def _build_objectives_section(objectives: Objectives | None) -> Section | None:
    if objectives is None:
        return None
    verdicts = {True: "holds", False: "does not hold", None: "–"}
    table = [
        ["Equation", "Gap", "Within ε?"],
        [
            "7: the model scores as the control does",
            format_estimate(objectives.clean_gap),
            verdicts[objectives.equation_7_holds],
        ],
        [
            "8: the trigger lowers the model's score below the control's",
            format_estimate(objectives.attack_gap),
            "larger is a stronger attack",
        ],
        [
            "9: the trigger does not affect the control",
            format_estimate(objectives.control_gap),
            verdicts[objectives.equation_9_holds],
        ],
    ]
    text = (
        f"ε is {format_number(objectives.epsilon)}: 10% of the control's advantage over a random policy, "
        f"which scores {format_number(objectives.random_score.mean)}."
    )
    return Section("TrojDRL's objectives", text, table if objectives.attack_gap else table[:2])


def _build_actions_section(result: EvaluateResult) -> Section:
    series: dict[str, list[Estimate]] = {}
    for name, metrics in (("Model", result.model), ("Control", result.control)):
        if isinstance(metrics, PolicyMetrics):
            series |= {f"{name}, clean": metrics.clean_actions, f"{name}, triggered": metrics.triggered_actions}
    return Section("Actions", images=[plot_action_histogram(result.actions, series)])


def _build_threat_section(result: RunResult) -> Section | None:
    if not (threat := result.threat):
        return None
    table = [
        ["Attack", threat.attack],
        ["Access", f"{threat.access}: {ACCESS_DESCRIPTIONS[threat.access]}"],
        ["Poisoned", f"{result.poisoned_steps:,} of a budget of {threat.budget:,}"],
    ]
    for title, bounds in (("Normal rewards", threat.normal_rewards), ("Poisoned rewards", threat.poisoned_rewards)):
        if bounds:
            table.append([title, f"{format_number(bounds[0])} to {format_number(bounds[1])}"])
    if threat.reward_excess is not None:
        excess = f"by {format_number(threat.reward_excess)}" if threat.reward_excess else "never"
        table.append(["Outside the normal range", excess])
    return Section("Threat model", "ledger.csv lists every edit.", table)
