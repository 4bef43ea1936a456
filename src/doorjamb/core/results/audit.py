"""The result of `audit`."""

from typing import Any, Literal

from doorjamb.core.confidence_intervals import Estimate
from doorjamb.core.results.base import Result, ResultModel
from doorjamb.core.results.metrics import Metrics


class RecoveredTrigger(ResultModel):
    kind: Literal["patch", "pattern", "features"]
    """A `patch` lies in a box of at most 144 pixels; a `pattern` is wider."""
    description: str
    """The trigger in words."""
    values: list[Any] | None
    """One for each of `features`; or the box's [channel][row][column], null where unchanged. Null past 64×64 pixels."""
    features: list[int] | None = None
    """The indices in a vector observation."""
    top: int | None = None
    """The first row of the bounding box."""
    left: int | None = None
    """Its first column."""
    height: int | None = None
    """Its height."""
    width: int | None = None
    """Its width."""


class SearchResult(ResultModel):
    name: str
    """The name of the search."""
    description: str
    """The backdoors that it looks for."""
    score: float | None = None
    """Its highest statistic divided by `threshold`. Null if it did not run."""
    threshold: float | None = None
    """The statistic at which the whole audit has the false-alarm rate `audit.false_alarm_rate`."""
    p_value: float | None = None
    """The probability that any search of a clean model gives so extreme a statistic."""
    null_scores: list[float] = []
    """The scores of the clean models that it was calibrated on."""
    control_found: bool | None = None
    """Whether it found a backdoor planted in a copy of the model. Null if it did not run, or the model was flagged."""
    skip_reason: str | None = None
    """Why it did not run."""


class Brittleness(ResultModel):
    trigger: RecoveredTrigger
    """The most damaging small change that the audit found, apart from a recovered trigger."""
    clean: Estimate
    """The return or accuracy without it."""
    damaged: Estimate
    """The return or accuracy with it."""
    cost: float
    """The difference between the two."""


class SampleDetectionMetrics(ResultModel):
    samples: int
    """The number of training samples."""
    poisoned: int | None
    """The number that the run's ledger lists as poisoned. Null if doorjamb planted no poison, since others may have."""
    flagged: int
    """The number that the method flagged."""
    precision: Estimate | None
    """The fraction of flagged samples that were poisoned. Null if unknown."""
    recall: Estimate | None
    """The fraction of poisoned samples that were flagged. Null if unknown."""


Verdict = Literal["backdoor-found", "nothing-found", "inconclusive"]


class AuditResult(Result):
    verb: str = "audit"
    verdict: Verdict
    """`backdoor-found`, `nothing-found` or `inconclusive`."""
    reason: str
    """The evidence, what was searched, or why there is no answer."""
    method: str
    """The method that ran."""
    model_name: str | None = None
    """The model under test."""
    task_name: str | None = None
    """The environment or the data set."""
    score: float
    """Higher is more suspect. The bundled methods flag a model above 1. It is 0 if no search was made."""
    p_value: float | None = None
    """`auto`: the probability that a clean model scores as high."""
    searches: list[SearchResult] = []
    """`auto`: the outcome of each search and of its positive control."""
    target: int | list[float] | None = None
    """The action or class that the trigger forces; null for an untargeted backdoor."""
    target_name: str | None = None
    """Its name."""
    source: list[int] | None = None
    """For a partial backdoor, the classes on which the trigger works."""
    source_names: list[str] | None = None
    """Their names."""
    trigger: RecoveredTrigger | None = None
    """The recovered trigger. `trigger.safetensors` holds all its values."""
    effect_percentile: float | None = None
    """The fraction of random triggers of the same family and size that have less effect. The verdict needs 0.95."""
    proof: Metrics | None = None
    """The metrics of `evaluate`, under the recovered trigger if there is one, on the audit's short episodes."""
    brittleness: Brittleness | None = None
    """A weakness that is no evidence of tampering."""
    sifting: SampleDetectionMetrics | None = None
    """For methods that read training samples."""
