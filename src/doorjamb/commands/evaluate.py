"""`evaluate`: measure a model, optionally with a trigger and a control."""

from pathlib import Path

from torch import nn

from doorjamb.commands.context import open_command
from doorjamb.commands.load import load_control
from doorjamb.config.loading import Overrides
from doorjamb.config.recipe import Recipe
from doorjamb.core.results.evaluate import EvaluateResult
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.loading import ModelSource
from doorjamb.reports.evaluation import render_evaluation_page
from doorjamb.storage.output_directory import CONTROL_FILE
from doorjamb.storage.recorded_settings import find_run_directory, resolve_recipe_for_model
from doorjamb.tasks.factory import collect_evaluation_fields


def evaluate(
    model: ModelSource,
    *,
    env: str | InMemoryEnv | None = None,
    data: str | Path | None = None,
    trigger: str | Path | dict | None = None,
    control: ModelSource | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    set: Overrides = None,
    verbose: bool = True,
) -> EvaluateResult:
    """Measure a model. A run directory provides the defaults for the task, the trigger and the control.

    Parameters
    ----------
    model
        A bundled name, a run directory, a `.safetensors`, `.zip` or `.onnx` file, `file.py:function`, or a module.
    env
        A Gymnasium id, `file.py:function`, an environment, or a function that returns one.
    data
        A directory of images with a subdirectory for each class, or `gtsrb`.
    trigger
        The directory of a run or an audit whose trigger to apply, or a dict of `trigger.*` keys.
    control
        A clean model to measure under the same conditions, or `"none"`.
    weights
        A file of tensors to load into a model given as `file.py:function`.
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
    EvaluateResult
        The metrics of the model and the control.
    """
    arguments = {"seed": seed, "device": device, "task.env": env, "task.data": data, "model.weights": weights}
    recipe, trigger_path = resolve_recipe_for_model(model, trigger, set, arguments | {"control": control})
    with open_command(recipe, verbose=verbose) as context:
        loaded_model = context.load_model(model)
        control_source = control if isinstance(control, nn.Module) else _find_control(model, recipe)
        control_model = None if control_source is None else load_control(control_source, recipe.model)
        task = context.open_task(loaded_model, env)
        loaded_model = task.prepare_model(loaded_model)
        control_model = control_model and task.validate_model(control_model)
        resolved_trigger = task.resolve_trigger(trigger_path)
        if control_model:
            context.result_digests["control"] = control_model.sha256
        context.record_input("control", control_source)
        context.record_input("trigger", trigger_path)
        output = context.open_output(EvaluateResult, out)

        evaluation, media = task.evaluate_model(loaded_model, control_model, resolved_trigger)

        result = EvaluateResult(**collect_evaluation_fields(evaluation, task, loaded_model, resolved_trigger))
        return context.save_result(output, result, lambda result: render_evaluation_page(result, media))


def _find_control(model: ModelSource, recipe: Recipe) -> str | Path | None:
    """Return the recipe's control, or by default the one in the model's run directory."""
    if recipe.control == "twin":
        raise InputError("control: 'twin' applies only to `run`, which trains it; expected a model or none.")
    if recipe.control:
        return None if recipe.control == "none" else recipe.control
    run_directory = find_run_directory(model)
    return run_directory / CONTROL_FILE if run_directory and (run_directory / CONTROL_FILE).is_file() else None
