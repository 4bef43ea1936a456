"""The default audit: propose candidates, score them, calibrate the scores, and run positive controls."""

import importlib
from dataclasses import replace

import numpy as np

from doorjamb.config.audit import DEFAULT_FALSE_ALARM_RATE
from doorjamb.core.results.audit import SearchResult
from doorjamb.core.spaces import InputSpace
from doorjamb.core.trigger import Trigger
from doorjamb.defences.base import NO_GRADIENTS, Finding, Suspect
from doorjamb.defences.calibration import Calibration, load_calibration
from doorjamb.defences.positive_controls import run_positive_control
from doorjamb.defences.search import NotApplicableError, ScoredCandidates, Search, SearchPlan, Workspace

MIN_FRAME_SIDE = 20  # a smaller image observation is a grid


def get_model_kind(suspect: Suspect) -> str:
    """Return the name of the module in `searches` for this model."""
    if not suspect.is_policy:
        return "images"
    if suspect.inputs.is_image:
        return "frames" if min(suspect.inputs.chw[1:]) >= MIN_FRAME_SIDE else "grids"
    return "continuous_control" if suspect.outputs.continuous else "discrete_control"


def load_search_plan(kind: str) -> SearchPlan:
    return importlib.import_module(f"doorjamb.defences.searches.{kind}").PLAN


def detect_backdoor(suspect: Suspect, *, false_alarm_rate: float = DEFAULT_FALSE_ALARM_RATE) -> Finding:
    if not suspect.is_differentiable:
        return Finding(0.0, None, NO_GRADIENTS)
    kind = get_model_kind(suspect)
    plan, calibration, workspace = load_search_plan(kind), load_calibration(kind), Workspace(suspect)

    results: dict[Search, SearchResult] = {}
    scored: dict[Search, ScoredCandidates] = {}
    for search in plan.searches:
        results[search] = SearchResult(name=search.name, description=search.description)
        try:
            scored[search] = search.score_suspect(workspace)
        except NotApplicableError as error:
            results[search].skip_reason = str(error)
        else:
            _calibrate_result(results[search], scored[search].max_statistic, calibration, false_alarm_rate)
        suspect.report(0.3 * len(results) / len(plan.searches))

    finding = Finding(
        score=max((results[search].score or 0.0 for search in scored), default=0.0),
        found=None,
        reason="",
        heat=_compute_heat_map(suspect.inputs, [(scored[search], results[search]) for search in scored]),
        harmful=_find_harmful_triggers(workspace, list(scored)),
        p_value=min((results[search].p_value or 0.0 for search in scored), default=None),
        searches=list(results.values()),
    )
    # The plan lists the searches that localise a trigger best first.
    if search_with_finding := next((search for search in scored if (results[search].score or 0) > 1), None):
        return _add_detection(finding, workspace, search_with_finding, scored[search_with_finding])
    for index, search in enumerate(scored):
        results[search].control_found = run_positive_control(suspect, search, results[search].threshold or 0.0)
        suspect.report(0.3 + 0.7 * (index + 1) / len(scored))
    is_cleared = any(result.control_found for result in finding.searches)
    return replace(finding, found=False if is_cleared else None, reason=_describe_coverage(finding, plan))


def _calibrate_result(
    result: SearchResult, statistic: float, calibration: Calibration, false_alarm_rate: float
) -> None:
    result.threshold = calibration.compute_threshold(result.name, false_alarm_rate)
    result.score = statistic / result.threshold
    result.p_value = calibration.compute_p_value(result.name, statistic)
    null = calibration.null_statistics[result.name]
    result.null_scores = (null[~np.isnan(null)] / result.threshold).round(3).tolist()


def _add_detection(finding: Finding, workspace: Workspace, search: Search, scored: ScoredCandidates) -> Finding:
    trigger, target, source = workspace.get_component(search.family).refine_candidate(scored.best_candidate)
    trigger = replace(trigger, mask=trigger.mask.astype(np.float32), pattern=trigger.pattern.astype(np.float32))
    reason = f"{search.scorer.evidence} The score is {finding.score:.2f}, and the threshold is 1."
    return replace(finding, found=True, reason=reason, trigger=trigger, target=target, source=source)


def _describe_coverage(finding: Finding, plan: SearchPlan) -> str:
    covered = [result.description for result in finding.searches if result.control_found]
    sentences = [f"The highest score is {finding.score:.2f}, and the threshold is 1."]
    if covered:
        sentences.append(
            f"The audit found no {'; no '.join(covered)}. It did find such backdoors after planting them in copies "
            "of this model."
        )
    for result in finding.searches:
        if not result.control_found:
            cause = result.skip_reason or "the search missed one that was planted in a copy of this model"
            sentences.append(f"It cannot rule out {result.description}, because {cause}.")
    sentences.append(f"It does not search for {plan.blind_spots}.")
    return " ".join([*sentences, "`doorjamb repair` does not depend on finding the trigger."])


def _find_harmful_triggers(workspace: Workspace, searches: list[Search]) -> list[Trigger]:
    families = dict.fromkeys(search.family for search in searches)
    return [trigger for family in families for trigger in workspace.get_component(family).find_harmful_triggers()]


def _compute_heat_map(inputs: InputSpace, searches: list[tuple[ScoredCandidates, SearchResult]]) -> np.ndarray:
    """Return, for each pixel or feature, the highest score of a candidate that covers it, weighted by opacity."""
    heat = np.zeros(inputs.shape, np.float32)
    for (candidates, statistics), result in searches:
        for index in np.flatnonzero(statistics > 0):
            np.maximum(heat, candidates[index].trigger.mask * (statistics[index] / result.threshold), out=heat)
    return inputs.to_channels_first(heat).max(0) if inputs.is_image else heat.ravel()
