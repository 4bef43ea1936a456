"""The interface between commands and a task, which is an environment or an image dataset."""

import copy
import math
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from doorjamb.attacks.poisoner import Poisoner
from doorjamb.config.recipe import Recipe
from doorjamb.config.trigger import TriggerSettings
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.core.results.run import ThreatModel
from doorjamb.core.spaces import InputSpace, OutputSpace, Target
from doorjamb.core.trigger import build_trigger, is_in_region, load_trigger
from doorjamb.core.trigger_kinds.base import BaseTrigger, Bounds
from doorjamb.evaluation.media import ReportMedia
from doorjamb.exceptions import InputError
from doorjamb.models.model import Model, ModelSpec
from doorjamb.tasks.training_samples import TrainingSamples
from doorjamb.training.base import ResumableLearner
from doorjamb.utils.devices import resolve_device


class Closeable(AbstractContextManager):
    """A context manager that calls `close` on exit."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the environments that were opened, if any. Calling it again has no effect."""


@dataclass
class TrainingSetup(Closeable):
    """A learner that is ready to train, and the attack on it. The results remain available after `close`."""

    learner: ResumableLearner
    spec: ModelSpec
    settings: dict[str, Any]  # the learner's, with defaults filled in
    poisoner: Poisoner | None = None

    def get_model(self) -> Model:
        return Model(self.learner.network.eval(), self.spec, "the trained model")

    @property
    def last_checkpoint_step(self) -> float:
        """The step after which resuming from a checkpoint would lose recorded training samples."""
        return math.inf

    def get_samples(self) -> TrainingSamples | None:
        """After training, return the recorded samples, if any were requested."""
        return None

    def save_learner_files(self, directory: Path) -> None:
        """After training, write the learner's own files, if it has any."""

    def save_ledger(self, path: Path) -> tuple[int, ThreatModel | None]:
        """After training, write the ledger, and return the poisoned sample count and the threat model."""
        return 0, None


class Task(Closeable, ABC):
    inputs: InputSpace
    outputs: OutputSpace
    input_bounds: Bounds | None = None  # None for the range of pixel values
    digest: str | None  # of the inputs that the recipe does not specify; None for an in-memory object

    def __init__(self, recipe: Recipe) -> None:
        self.recipe, self.device = recipe, resolve_device(recipe.device)
        self.notes: list[str] = []  # copied to `Result.notes`

    @property
    @abstractmethod
    def example_inputs(self) -> np.ndarray:
        """A batch of clean inputs."""

    @abstractmethod
    def prepare_model(self, model: Model) -> Model:
        """Return the model under test on `device` with a complete spec; raise `InputError` if it is incompatible."""

    def validate_model(self, model: Model) -> Model:
        """`prepare_model` for a control or an initial model, whose action mode is not chosen by running episodes."""
        return self.prepare_model(model)

    @abstractmethod
    def build_training_setup(self, init: Model | None, trigger: BaseTrigger | None, samples: int = 0) -> TrainingSetup:
        """Training uses the recipe's attack if there is a `trigger`, and records `samples` training samples."""

    def validate_training(self, init: Model | None, trigger: BaseTrigger | None, samples: int) -> None:
        """Raise the errors that `build_training_setup` would raise, for a training that starts later."""
        self.build_training_setup(init, trigger, samples).close()

    def save_training_record(self, directory: Path) -> None:
        """Record in a run directory which inputs the model was trained on."""

    def copy_with_recipe(self, recipe: Recipe) -> Self:
        """Return a task for `recipe` that shares this task's environment factory or dataset."""
        task = copy.copy(self)
        task.recipe, task.notes = recipe, list(self.notes)
        return task

    @abstractmethod
    def evaluate_model(
        self, model: Model, control: Model | None, trigger: BaseTrigger | None
    ) -> tuple[EvaluateResult, ReportMedia]: ...

    @property
    def target(self) -> Target | None:
        if not (attack := self.recipe.attack) or attack.target is None:
            return None
        return Target.from_value(attack.target, self.outputs, attack.tolerance)

    def resolve_trigger(self, path: Path | None = None) -> BaseTrigger | None:
        """Return the trigger stored at `path`, or else the recipe's. Validate it, its target and its region."""
        recipe = self.recipe
        if path:
            trigger = load_trigger(path, self.inputs, self.input_bounds)
        elif recipe.trigger or recipe.attack:
            trigger = build_trigger(recipe.trigger or TriggerSettings(), self.inputs, recipe.seed, self.input_bounds)
        else:
            return None
        if trigger.is_condition and recipe.task.data:
            raise InputError("trigger.kind: condition applies only to policies; for images use attack.where.")
        _ = self.target
        trigger.validate_visibility(self.example_inputs)
        if recipe.attack and recipe.attack.where:
            is_in_region(recipe.attack.where, self.example_inputs, self.inputs)
        return trigger
