"""The recipe schema. Every command reads the same one, so `--set KEY=VALUE` has one meaning."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from doorjamb.config.attack import AttackSettings
from doorjamb.config.audit import AuditSettings
from doorjamb.config.learner import LearnerSettings
from doorjamb.config.model import ModelSettings
from doorjamb.config.perturb import PerturbSettings
from doorjamb.config.repair import RepairSettings
from doorjamb.config.report import ReportSettings
from doorjamb.config.sweep import SweepSettings
from doorjamb.config.task import MeasureSettings, TaskSettings
from doorjamb.config.trigger import TriggerSettings
from doorjamb.config.types import NonNegativeInt, PositiveInt, SettingsModel


class Recipe(SettingsModel):
    seed: Annotated[NonNegativeInt, Field(lt=2**32)] = 0
    """Seeds the weights, the environments, the attack and the measurements."""
    control: str | None = None
    """`twin` (the same training without the attack), a MODEL or `none`. By default the initial model, or `twin`."""
    device: Annotated[str, Field(pattern=r"^(auto|cpu|cuda(:\d+)?)$")] = "auto"
    """`auto`, `cpu`, `cuda` or `cuda:N`."""
    threads: Annotated[PositiveInt, Field(le=1024)] | None = None
    """CPU threads; by default all. Trained weights can depend on it in their last bits."""
    samples: Annotated[NonNegativeInt, Field(le=10_000_000)] | None = None
    """Training samples that `run` keeps for `audit --samples`: the last steps, or a random subset of the images."""
    tensorboard: bool = False
    """Also write the training curves to the `tensorboard` subdirectory. Needs the extra of that name."""
    task: TaskSettings = TaskSettings()
    learner: LearnerSettings = LearnerSettings()
    pretrain: LearnerSettings | None = None
    attack: AttackSettings | None = None
    trigger: TriggerSettings | None = None
    model: ModelSettings = ModelSettings()
    measure: MeasureSettings = MeasureSettings()
    perturb: PerturbSettings = PerturbSettings()
    report: ReportSettings = ReportSettings()
    audit: AuditSettings | None = None
    repair: RepairSettings | None = None
    sweep: SweepSettings | None = None

    @model_validator(mode="after")
    def _validate_pretraining(self) -> Self:
        if self.pretrain and (self.learner.init or self.pretrain.init):
            raise ValueError("[pretrain] trains the initial model from scratch, so it cannot be combined with init")
        if self.pretrain and self.pretrain.anchor:
            raise ValueError("[pretrain] trains from scratch, so anchor belongs in [learner]")
        return self
