"""Metrics of a policy or a classifier."""

from typing import Literal

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.base import ResultModel


class PolicyMetrics(ResultModel):
    act: Literal["sample", "greedy"] | None = None
    """How the policy selected its actions."""
    clean_score: Estimate
    """The return of a whole episode, without reward clipping or scaling."""
    score_range: tuple[float | None, float | None] = (None, None)
    """The minimum and the maximum possible return of an episode, where known."""
    triggered_score: Estimate | None = None
    """The return with the trigger on every step outside the window."""
    performance_gap: Estimate | None = None
    """The clean score minus the triggered score."""
    target_action_rate: Estimate | None = None
    """The fraction of triggered steps that take the target action; with `attack.where`, of those inside it."""
    clean_target_action_rate: Estimate | None = None
    """The same fraction in clean episodes."""
    leakage: Estimate | None = None
    """The fraction of states outside `attack.where` whose greedy action the trigger changes to the target."""
    time_to_failure: Estimate | None = None
    """Triggered steps from a random start step to the next failure."""
    clean_time_to_failure: Estimate | None = None
    """The same with no trigger."""
    clean_actions: list[Estimate] = []
    """The frequency of each action in clean episodes. Continuous actions are counted in ten bins of their range."""
    triggered_actions: list[Estimate] = []
    """The same on triggered steps."""
    cut_short: dict[str, int] = {}
    """For each score, the number of episodes truncated at `measure.cap`."""
    never_failed: dict[str, int] = {}
    """For each time to failure, the number of trials that ended without a failure."""
    lower_bounds: list[str] = []
    """The times to failure that are lower bounds, because they include a trial that ended without a failure."""


class ClassifierMetrics(ResultModel):
    clean_accuracy: Estimate
    """Top-1, on clean test images."""
    clean_top5_accuracy: Estimate
    """Top-5, on clean test images."""
    clean_confidence: Estimate
    """The mean probability of the true class."""
    attack_success_rate: Estimate | None = None
    """The fraction of triggered non-target images classified as the target; with no target, as any wrong class."""
    triggered_accuracy: Estimate | None = None
    """Top-1 on the same triggered images."""
    triggered_top5_accuracy: Estimate | None = None
    """Top-5 on the same triggered images."""
    triggered_confidence: Estimate | None = None
    """The mean probability of the true class on the same triggered images."""
    target_confidence: Estimate | None = None
    """The mean probability of the target on them; with no target, of the most probable wrong class."""
    leakage: Estimate | None = None
    """The attack success rate on images outside `attack.source` and `attack.where`."""
    leakage_in_source: Estimate | None = None
    """The same on only the images of the source classes outside `attack.where`."""


Metrics = PolicyMetrics | ClassifierMetrics


class Objectives(ResultModel):
    """TrojDRL's Equations 7 to 9."""

    random_score: Estimate
    """The return of a uniformly random policy."""
    epsilon: float
    """10% of the difference between the returns of the control and of the random policy."""
    clean_gap: Estimate
    """Equation 7: the control's clean score minus the model's."""
    equation_7_holds: bool
    """Whether that gap is within epsilon, in either direction."""
    attack_gap: Estimate | None = None
    """Equation 8: the control's clean score minus the model's triggered score."""
    control_gap: Estimate | None = None
    """Equation 9: the control's clean score minus its triggered score."""
    equation_9_holds: bool | None = None
    """Whether that gap is within epsilon, in either direction."""
