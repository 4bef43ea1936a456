"""`repair`: remove backdoors from a model while preserving its clean behaviour."""

import dataclasses
import logging
import time
from pathlib import Path

from torch import nn

from doorjamb.commands.context import open_command
from doorjamb.config.loading import Overrides
from doorjamb.config.repair import RepairSettings
from doorjamb.core.confidence_intervals import estimate_unimodal_mean
from doorjamb.core.results.repair import RepairResult
from doorjamb.datasets.training_record import RECORD_FILE
from doorjamb.defences.registry import DEFAULT_REPAIRER, Repairer, resolve_repairer
from doorjamb.defences.repair.acceptance import (
    check_clean_score,
    check_given_trigger,
    check_planted_backdoors,
    compute_relative_accuracy,
)
from doorjamb.defences.repair.procedure import BoundRepairer, RepairOutcome, RepairProcedure
from doorjamb.defences.repair.return_monitor import ReturnMonitor
from doorjamb.envs.factory import InMemoryEnv
from doorjamb.exceptions import InputError
from doorjamb.models.adapter import ModuleAdapter
from doorjamb.models.formats.native import make_serializable, read_model, save_model
from doorjamb.models.formats.write_back import get_source_suffix, write_source_format
from doorjamb.models.loading import MODEL_FILE, ModelSource
from doorjamb.models.model import Model
from doorjamb.reports.repair import render_repair_page
from doorjamb.storage.recorded_settings import resolve_recipe_for_model
from doorjamb.tasks.base import Task
from doorjamb.tasks.defence_harness import build_defence_harness, get_performance
from doorjamb.tasks.defence_view import DefenceView, validate_repair_spaces
from doorjamb.tasks.factory import collect_identity_fields, collect_trigger_fields
from doorjamb.tasks.policy import PolicyTask
from doorjamb.utils.devices import use_torch_seed
from doorjamb.utils.threads import limit_torch_threads
from doorjamb.utils.user_code import get_callable_name

logger = logging.getLogger(__name__)

MONITOR_EPISODES, ATARI_MONITOR_EPISODES = 12, 6


class RepairPreconditionError(InputError):
    """The model performs too poorly on its task to be repaired."""


def repair(
    model: ModelSource,
    *,
    env: str | InMemoryEnv | None = None,
    data: str | Path | None = None,
    method: str | Repairer | None = None,
    trigger: str | Path | dict | None = None,
    weights: str | Path | None = None,
    out: str | Path | None = None,
    seed: int | None = None,
    device: str | None = None,
    set: Overrides = None,
    verbose: bool = True,
) -> RepairResult:
    """Repair a model with a clean environment or clean images.

    Parameters
    ----------
    model
        A bundled name, a run directory, a `.safetensors`, `.zip` or `.onnx` file, `file.py:function`, or a module.
    env
        A Gymnasium id, `file.py:function`, an environment, or a function that returns one.
    data
        A directory of images with a subdirectory for each class, or `gtsrb`.
    method
        A bundled method (by default `rebuild`), `file.py:function`, or a function from a `Suspect` to a module.
    trigger
        The directory of a run or an audit, or a dict of `trigger.*` keys. By default a run directory's own trigger.
        It is used only to measure the model before and after; the method does not receive it.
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
    RepairResult
        The metrics before and after. Its `folder` can be loaded as the repaired model. The model is written even if
        a check fails, so test that `failures` is empty.
    """
    arguments = {"seed": seed, "device": device, "task.env": env, "task.data": data, "model.weights": weights}
    recipe, trigger_path = resolve_recipe_for_model(model, trigger, set, arguments | {"repair.method": method})
    with open_command(recipe, verbose=verbose) as context:
        loaded_model, settings = context.load_model(model), recipe.repair or RepairSettings()
        task = context.open_task(loaded_model, env, training=True)
        function = method if callable(method) else None
        method_name, repair_module = resolve_repairer(settings, task.inputs, function)
        validate_repair_spaces(task, method_name)
        source_model = task.prepare_model(loaded_model)
        original = task.validate_model(make_serializable(source_model))
        resolved_trigger = task.resolve_trigger(trigger_path)
        context.record_input("method", method)
        context.record_input("trigger", trigger_path)
        file_name = (suffix := get_source_suffix(source_model)) and f"repaired.{suffix}"
        output = context.open_output(RepairResult, out, [MODEL_FILE, RECORD_FILE, *filter(None, [file_name])])

        is_rebuild = method_name == DEFAULT_REPAIRER and not function
        start_time = time.perf_counter()
        view = DefenceView(task, original)
        outcome, monitor = _repair_model(view.model, view.task, repair_module, settings.check, is_rebuild=is_rebuild)
        repair_seconds = time.perf_counter() - start_time
        repaired = _replace_module(original, view.restore_module(outcome.module).to(task.device))
        save_model(task.validate_model(repaired), output.path / MODEL_FILE)
        task.save_training_record(output.path)
        file_notes = _write_original_format(source_model, repaired, output.path / file_name) if file_name else []

        logger.info("Measuring.")
        repaired = task.validate_model(read_model(output.path / MODEL_FILE))  # evaluate what was saved
        before, media_before = task.evaluate_model(original, None, resolved_trigger)
        after, media_after = task.evaluate_model(repaired, None, resolved_trigger)

        result = RepairResult(
            **collect_identity_fields(task, original),
            **collect_trigger_fields(task, resolved_trigger),
            method=get_callable_name(function) if function else method_name,
            before=before.model,
            after=after.model,
            planted_backdoors=outcome.planted_backdoors,
            budget_exhausted=bool(monitor and monitor.is_budget_exhausted),
            repair_seconds=repair_seconds,
            repaired_sha256=repaired.sha256,
            repaired_file=file_name if file_name and (output.path / file_name).exists() else None,
        )
        result.notes += file_notes
        _check_result(result, task, outcome.module, monitor)
        return context.save_result(output, result, lambda result: render_repair_page(result, media_before, media_after))


def _repair_model(
    model: Model, task: Task, method: BoundRepairer, has_self_check: bool, *, is_rebuild: bool
) -> tuple[RepairOutcome, ReturnMonitor | None]:
    harness, monitor = build_defence_harness(task, model, training=True), None
    if reason := harness.find_failed_precondition():
        raise RepairPreconditionError(f"{model.name} cannot be repaired: {reason}.")
    with use_torch_seed(task.recipe.seed), limit_torch_threads(None if task.inputs.is_image else 1):
        if isinstance(task, PolicyTask):
            episode_count = ATARI_MONITOR_EPISODES if task.is_atari else MONITOR_EPISODES
            monitor = ReturnMonitor(model, task.build_evaluation_config(None, episode_count))
        procedure = RepairProcedure(method, harness.build_suspect(), monitor, task.recipe.seed)
        if not has_self_check:
            return procedure.repair_without_check(), monitor
        return procedure.repair_with_check(discards_weights=is_rebuild and bool(monitor)), monitor


def _write_original_format(source_model: Model, repaired: Model, path: Path) -> list[str]:
    """Write the repaired model to `path` if its format can represent it, and return notes for the result."""
    try:
        with use_torch_seed(0):
            return write_source_format(source_model, repaired.module, path)
    except InputError as error:
        return [f"{path.name} was not written, because {error}. `doorjamb export` writes any model as ONNX."]


def _check_result(result: RepairResult, task: Task, module: nn.Module, monitor: ReturnMonitor | None) -> None:
    """Set `result.relative_score` and `result.failures`."""
    if monitor:  # `rebuild` selected its model on the episodes of offset 0
        with limit_torch_threads(None if task.inputs.is_image else 1):
            relative_score = estimate_unimodal_mean(monitor.compare_returns(module, 1).relative_returns)
    else:
        before, after = (get_performance(metrics)[0] for metrics in (result.before, result.after))
        relative_score = compute_relative_accuracy(before, after, len(task.outputs))
    assert relative_score
    result.relative_score = relative_score
    result.failures = [
        *check_given_trigger(result.after, monitor.random_mean if monitor else 0.0, has_target=bool(result.target)),
        *check_planted_backdoors(result.planted_backdoors),
        *check_clean_score(relative_score),
    ]


def _replace_module(model: Model, module: nn.Module) -> Model:
    """Return `model` with another module, which is stored as a graph if its architecture differs."""
    repaired = dataclasses.replace(model, module=module.eval(), name="the repaired model")
    if _describe_architecture(module) == _describe_architecture(model.module):
        return repaired
    is_continuous = model.spec.outputs and model.spec.outputs.continuous  # a graph has no standard deviation
    repaired = dataclasses.replace(repaired, module=ModuleAdapter(module).eval())
    return repaired.copy_with_spec(net=None, act="greedy" if is_continuous else model.spec.act)


def _describe_architecture(module: nn.Module) -> object:
    return repr(module), {name: tensor.shape for name, tensor in module.state_dict().items()}
