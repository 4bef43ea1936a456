"""`run`: train a model, with or without an attack, and evaluate it."""

import logging
from pathlib import Path

from doorjamb.attacks.dataset_base import DatasetAttack
from doorjamb.attacks.registry import AttackFactory
from doorjamb.commands.audit import audit
from doorjamb.commands.context import open_command
from doorjamb.commands.repair import RepairPreconditionError, repair
from doorjamb.commands.run_stages import RunStages, audits_own_samples
from doorjamb.config.loading import Overrides, RecipeSource, Tables, read_recipe, resolve_recipe
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.audit import AuditResult
from doorjamb.core.results.repair import RepairResult
from doorjamb.core.results.run import RunResult
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.formats.native import read_model
from doorjamb.models.loading import MODEL_FILE, ModelSource
from doorjamb.reports.evaluation import render_evaluation_page
from doorjamb.storage.finished_runs import load_finished_run
from doorjamb.storage.output_directory import TRIGGER_FILE
from doorjamb.tasks.factory import collect_evaluation_fields

logger = logging.getLogger(__name__)


def run(
    recipe: RecipeSource,
    *,
    out: str | Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    set: Overrides = None,
    env: str | InMemoryEnv | None = None,
    init: ModelSource | None = None,
    attack: str | AttackFactory | DatasetAttack | None = None,
    verbose: bool = True,
) -> RunResult:
    """Train a model and evaluate it with its control. Repeating the call resumes or reuses the run.

    Parameters
    ----------
    recipe
        A bundled name, a TOML file, or a mapping of the same tables.
    env
        Replaces `task.env`: a Gymnasium id, `file.py:function`, an environment, or a function that returns one.
    init
        Replaces `learner.init`: the model to fine-tune, which may be a module.
    attack
        Replaces `attack.name`: a name, `file.py:name`, a subclass of `Attack`, or a function that poisons images.
    out
        The output directory. By default `runs/<name>-<digest>`.
    seed
        The seed of all random number generators.
    device
        `auto`, `cpu`, `cuda` or `cuda:N`.
    set
        Overrides of recipe keys, as a mapping or as `KEY=VALUE` strings.
    verbose
        Whether to print status messages and progress bars.

    Returns
    -------
    RunResult
        The metrics of the model and the control. Its `folder` can be loaded as the trained model.
    """
    name, tables = read_recipe(recipe)
    arguments = {"seed": seed, "device": device, "task.env": env, "learner.init": init, "attack.name": attack}
    settings = resolve_recipe(tables, set, arguments)
    if settings.sweep and (settings.sweep.over or settings.sweep.cases):
        raise InputError(f"{name} is a grid of runs: use `doorjamb sweep`, or add --set sweep=none for a single run.")
    env, attack = None if isinstance(env, str) else env, None if isinstance(attack, str) else attack
    with open_command(settings, verbose=verbose) as context:
        stages = context.resources.enter_context(RunStages(settings, env, init, attack))
        task, output = stages.task, stages.get_output_directory(name, out)
        if finished := load_finished_run(output):
            logger.info("%s is already finished, so its result is reused. To train again, delete it.", output.path)
            return finished
        setup = stages.build_first_setup()
        directory = context.resources.enter_context(output.acquire_directory())

        training_fields, learner_settings, initial_model = stages.train_model(directory, setup)
        del setup  # its rollout buffer is most of the memory
        control, control_curve = stages.train_control(directory, initial_model)

        logger.info("Measuring.")
        model = task.prepare_model(read_model(directory / MODEL_FILE))  # evaluate what was saved
        evaluation, media = task.evaluate_model(model, control and task.validate_model(control), stages.trigger)
        fields = collect_evaluation_fields(evaluation, task, model, stages.trigger)
        fields["verb"] = "run"
        fields["settings"]["learner"] |= learner_settings
        result = RunResult(**fields, **training_fields, control_curve=control_curve)
        result.audit = _audit_run(settings, directory, env, verbose)
        result.repair = _repair_run(settings, directory, env, verbose)

        result = context.save_result(output, result, lambda result: render_evaluation_page(result, media))
        for checkpoint in stages.stage_recipes:
            (directory / checkpoint).unlink(missing_ok=True)
        return result


def _audit_run(recipe: Recipe, directory: Path, env: InMemoryEnv | None, verbose: bool) -> AuditResult | None:
    if not recipe.audit:
        return None
    samples, overrides = directory if audits_own_samples(recipe) else None, _select_tables(recipe, "audit")
    return audit(
        directory / MODEL_FILE, env=env, samples=samples, set=overrides, out=directory / "audit", verbose=verbose
    )


def _repair_run(recipe: Recipe, directory: Path, env: InMemoryEnv | None, verbose: bool) -> RepairResult | None:
    if not recipe.repair:
        return None
    trigger, overrides = directory if (directory / TRIGGER_FILE).exists() else None, _select_tables(recipe, "repair")
    if recipe.trigger and recipe.trigger.function:  # a directory cannot provide code
        overrides |= recipe.model_dump(include={"trigger"}, exclude_unset=True)
    try:
        return repair(
            directory / MODEL_FILE, env=env, trigger=trigger, set=overrides, out=directory / "repair", verbose=verbose
        )
    except RepairPreconditionError as error:  # the run's own metrics remain valid
        logger.warning("%s", error)
        return None


def _select_tables(recipe: Recipe, command: str) -> Tables:
    """Return the settings that a run passes to `audit` or `repair`."""
    keys = {"seed", "device", "threads", "task", "measure", "report", command}
    return recipe.model_dump(include=keys, exclude_unset=True) | {"measure.held_out": bool(recipe.task.data)}
