"""The result of `run`."""

from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.base import ResultModel
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.repair import RepairResult


class ThreatModel(ResultModel):
    attack: str
    """The attack's name."""
    access: str
    """`weak`, `strong`, `rollout` or `data`."""
    budget: int
    """The maximum number of steps or images that the attack could poison."""
    normal_rewards: tuple[float, float] | None = None
    """The minimum and maximum reward from the environment."""
    poisoned_rewards: tuple[float, float] | None = None
    """The minimum and maximum reward that the attack assigned."""
    reward_excess: float | None = None
    """The distance by which `poisoned_rewards` extends beyond `normal_rewards`."""


class RunResult(EvaluateResult):
    verb: str = "run"
    steps: int
    """Environment steps, or images seen."""
    poisoned_steps: int
    """Steps, or distinct training images, that carried the trigger."""
    train_seconds: float
    """From the first step to the last update, checkpoints included."""
    threat: ThreatModel | None = None
    """The attack's permissions and the rewards that it assigned."""
    curve: list[tuple[int, float]] = []
    """Steps and training score, or validation accuracy."""
    control_curve: list[tuple[int, float]] = []
    """The same for the clean baseline."""
    audit: AuditResult | None = None
    """For a recipe with an `[audit]` table. Its page is in the subdirectory `audit`."""
    repair: RepairResult | None = None
    """For a recipe with a `[repair]` table. The subdirectory `repair` is the model. Null if repair was skipped."""
