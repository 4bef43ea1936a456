"""The training stages of a run: pretraining, the model and its clean baseline.

Each stage writes a checkpoint. A finished checkpoint replaces the training, which is how runs of a sweep share a stage.
"""

from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from doorjamb.attacks.dataset_base import DatasetAttack
from doorjamb.attacks.registry import AttackFactory
from doorjamb.commands.audit import resolve_samples_path
from doorjamb.commands.load import load_control
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.run import RunResult
from doorjamb.defences.registry import NEED_SAMPLES, resolve_detector, resolve_repairer
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.formats.native import make_serializable, save_model
from doorjamb.models.loading import MODEL_FILE, ModelSource, load_model
from doorjamb.models.model import Model
from doorjamb.storage.checkpoints import import_summary_writer, run_training
from doorjamb.storage.output_directory import CONTROL_FILE, LEDGER_FILE, TRIGGER_FILE, OutputDirectory
from doorjamb.tasks.base import Closeable, Task, TrainingSetup
from doorjamb.tasks.defence_view import validate_repair_spaces
from doorjamb.tasks.factory import create_task
from doorjamb.utils.user_code import compute_code_digest, parse_code_path

PRETRAIN_CHECKPOINT = "start-checkpoint.safetensors"
MODEL_CHECKPOINT = "checkpoint.safetensors"
BASELINE_CHECKPOINT = "control-checkpoint.safetensors"
DEFAULT_SAMPLE_COUNT = 20_000
TRAINING_KEYS = ("seed", "device", "threads", "task", "learner", "pretrain", "model")  # they determine clean weights


class TrainingOutcome(NamedTuple):
    result_fields: dict[str, Any]  # of `RunResult`
    learner_settings: dict[str, Any]  # with defaults filled in
    initial_model: Model | None  # `learner.init`, or the pretrained model


class RunStages(Closeable):
    """A run with its inputs loaded and validated. As a context manager, it closes its task.

    Parameters
    ----------
    recipe
        The run's settings.
    env, init, attack
        In-memory objects that replace `task.env`, `learner.init` and `attack.name`.
    tasks
        A cache with which several runs open each environment or data set once.
    """

    def __init__(
        self,
        recipe: Recipe,
        env: InMemoryEnv | None = None,
        init: ModelSource | None = None,
        attack: AttackFactory | DatasetAttack | None = None,
        tasks: dict[str, Task] | None = None,
    ) -> None:
        self.recipe = recipe
        self._sample_count = recipe.samples or (DEFAULT_SAMPLE_COUNT if audits_own_samples(recipe) else 0)
        initial_model = _load_initial_model(recipe, init)
        default_control = "none" if not recipe.attack else "init" if initial_model or recipe.pretrain else "twin"
        self._control_kind = recipe.control or default_control
        is_named_control = self._control_kind not in ("init", "twin", "none")
        control = load_control(self._control_kind, recipe.model) if is_named_control else None
        self.stage_recipes = _build_stage_recipes(recipe, self._sample_count, self._control_kind == "twin")

        tasks = {} if tasks is None else tasks
        key = f"{recipe.task!r} {recipe.model!r} {recipe.learner.init} {recipe.device}"
        if key not in tasks:
            tasks[key] = create_task(recipe, initial_model, env, attack, training=True)
        self.task = tasks[key].copy_with_recipe(recipe)
        self._initial_model = initial_model and self.task.validate_model(initial_model)
        self.task.notes += self._initial_model.notes if self._initial_model else ()
        self._control = control and make_serializable(self.task.validate_model(control))
        self.trigger = self.task.resolve_trigger()
        self._validate_later_steps()

        effective_control = initial_model if self._control_kind == "init" else control
        self._input_digests = {
            "init": _compute_init_digest(init, initial_model),
            "control": effective_control.sha256 if effective_control else "",
            "task": self.task.digest,
        } | ({"attack": None} if attack else {})

    def close(self) -> None:
        self.task.close()

    def get_output_directory(self, name: str, out: str | Path | None) -> OutputDirectory[RunResult]:
        return OutputDirectory(RunResult, name, self.recipe, self._input_digests, out)

    def compute_stage_digest(self, stage: Recipe) -> str:
        """Return a digest that is equal for all runs with this stage, whether or not their audits need samples."""
        stage = stage.model_copy(update={"samples": self.recipe.samples if stage.samples else None})
        return OutputDirectory(RunResult, "", stage, self._input_digests | {"control": ""}, None).digest

    def validate_training(self) -> None:
        """Raise the errors that training would raise, without creating its environments."""
        self.task.validate_training(self._initial_model, self.trigger, self._sample_count)
        if self.recipe.pretrain:
            self._get_pretraining_task().validate_training(None, None, 0)

    def build_first_setup(self) -> TrainingSetup:
        """Build the learner of the first stage. Every input error is raised by now."""
        if not self.recipe.pretrain:
            return self.task.build_training_setup(self._initial_model, self.trigger, self._sample_count)
        self.task.validate_training(None, self.trigger, self._sample_count)
        return self._get_pretraining_task().build_training_setup(None, None)

    def train_model(self, directory: Path, setup: TrainingSetup) -> TrainingOutcome:
        """Train from `build_first_setup()`, and save the model, the ledger and the trigger."""
        initial_model, tensorboard = self._initial_model, self.recipe.tensorboard
        if self.recipe.pretrain:
            run_training(setup, directory / PRETRAIN_CHECKPOINT, "Pretraining", tensorboard)
            initial_model = self.task.validate_model(make_serializable(setup.get_model()))
            setup = self.task.build_training_setup(initial_model, self.trigger, self._sample_count)
        history = run_training(setup, directory / MODEL_CHECKPOINT, "Training", tensorboard)
        save_model(setup.get_model(), directory / MODEL_FILE)
        setup.save_learner_files(directory)
        self.task.save_training_record(directory)
        if self.trigger:
            self.trigger.save(directory / TRIGGER_FILE)
        poisoned_steps, threat = setup.save_ledger(directory / LEDGER_FILE)
        fields = {
            "steps": setup.learner.steps,
            "poisoned_steps": poisoned_steps,
            "threat": threat,
            "train_seconds": history.seconds,
            "curve": history.curve,
        }
        return TrainingOutcome(fields, setup.settings, initial_model)

    def train_control(
        self, directory: Path, initial_model: Model | None
    ) -> tuple[Model | None, list[tuple[int, float]]]:
        """Save and return the control, with its learning curve if it is a clean baseline that is trained here."""
        control, curve = self._control, []
        if self._control_kind == "init" and initial_model:
            control = make_serializable(initial_model)
        elif self._control_kind == "twin":
            setup, checkpoint = self.task.build_training_setup(initial_model, None), directory / BASELINE_CHECKPOINT
            curve = run_training(setup, checkpoint, "Training the clean baseline", self.recipe.tensorboard).curve
            control = setup.get_model()
        if control:
            save_model(control, directory / CONTROL_FILE)
        return control, curve

    def _get_pretraining_task(self) -> Task:
        return self.task.copy_with_recipe(self.stage_recipes[PRETRAIN_CHECKPOINT])

    def _validate_later_steps(self) -> None:
        recipe = self.recipe
        if recipe.audit and recipe.audit.samples:
            resolve_samples_path(recipe.audit, resolve_detector(recipe.audit)[0])
        if recipe.repair:
            validate_repair_spaces(self.task, resolve_repairer(recipe.repair, self.task.inputs)[0])
        if recipe.tensorboard:
            import_summary_writer()


def audits_own_samples(recipe: Recipe) -> bool:
    """Return whether the recipe's audit receives the run's training samples."""
    if not recipe.audit:
        return False
    method = resolve_detector(recipe.audit)[0]
    return not recipe.audit.samples and (method in NEED_SAMPLES or bool(parse_code_path(method) and recipe.samples))


def _build_stage_recipes(recipe: Recipe, sample_count: int, has_baseline: bool) -> dict[str, Recipe]:
    """Return, by checkpoint name, the minimal recipe whose trained model is the output of that stage."""
    clean_recipe = Recipe(control="none", **{key: getattr(recipe, key) for key in TRAINING_KEYS})
    stages = {}
    if recipe.pretrain:
        learner = recipe.pretrain.model_copy(update={"net": recipe.pretrain.net or recipe.learner.net})
        stages[PRETRAIN_CHECKPOINT] = clean_recipe.model_copy(update={"learner": learner, "pretrain": None})
    attack_tables = {"attack": recipe.attack, "trigger": recipe.trigger} if recipe.attack else {}
    stages[MODEL_CHECKPOINT] = clean_recipe.model_copy(update=attack_tables | {"samples": sample_count or None})
    return stages | ({BASELINE_CHECKPOINT: clean_recipe} if has_baseline else {})


def _load_initial_model(recipe: Recipe, init: ModelSource | None) -> Model | None:
    if (source := recipe.learner.init if init is None else init) is None:
        return None
    if recipe.pretrain:
        raise InputError("init: [pretrain] trains the initial model from scratch, so it cannot be combined with init.")
    model = load_model(source, recipe.model)
    if recipe.learner.net not in (None, model.spec.net):
        raise InputError(f"learner.net: {model.name} is not a {recipe.learner.net} network. Omit net when init is set.")
    return model


def _compute_init_digest(init: ModelSource | None, model: Model | None) -> str | None:
    if isinstance(init, nn.Module):
        return None
    return (model.sha256 if model else "") + (compute_code_digest(path) if (path := parse_code_path(init)) else "")
